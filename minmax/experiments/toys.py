"""The three bivariate functions of Keswani et al., on which GDA and OMD miss the global min-max."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from minmax import GDA, OMD, AcceptReject, checks
from minmax.diagnosis import diagnose
from minmax.equilibrium import certify
from minmax.experiments.base import AnalyticExperiment, Checks, Outputs, Scale
from minmax.solver import solve


def f1(x: Tensor, y: Tensor) -> Tensor:
    return -3 * x**2 - y**2 + 4 * x * y


def f2(x: Tensor, y: Tensor) -> Tensor:
    return 3 * x**2 + y**2 + 4 * x * y


def f3(x: Tensor, y: Tensor) -> Tensor:
    return (4 * x**2 - (y - 3 * x + 0.05 * x**3) ** 2 - 0.1 * y**4) * torch.exp(-(x**2 + y**2) / 100)


FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"F1": f1, "F2": f2, "F3": f3}


@dataclass(frozen=True, kw_only=True)
class Toys(AnalyticExperiment):
    """Stores metrics and a trajectory for each of `FUNCTIONS`."""

    steps: int = 400
    start: tuple[float, float] = (5.5, 5.5)
    proposals: int = 200  # drawn to certify the final point of accept/reject

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("proposals", self.proposals)
        for coordinate in checks.split_pair("start", self.start):
            checks.check_number("start", coordinate, "(-inf, inf)")

    def seconds(self) -> float:
        return 1 + self.proposals / 80 if isinstance(self.method, AcceptReject) else 0.4

    def run_seed(self, seed: int) -> Outputs:
        outputs: Outputs = {}
        initial_point = checks.split_pair("start", self.start)
        for name, f in FUNCTIONS.items():
            result = solve(f, *initial_point, self.method, self.steps, seed=seed, path=True)
            assert result.path_x is not None and result.path_y is not None
            path, diagnosis = torch.stack([result.path_x, result.path_y], 1), diagnose(f, result.x, result.y)
            outputs[f"{name}_path"] = path.float()
            outputs[name] = {
                "status": result.status,
                "x": float(result.x),
                "y": float(result.y),
                "value": result.value,
                "steps": result.steps,
                "calls": result.calls,
                "distance": math.hypot(result.x, result.y),
                # A cycle may end near the origin by chance; this tells whether the path stays there.
                "farthest_in_last_quarter": float(path[-max(1, len(path) // 4) :].norm(dim=1).max()),
                "grad_norm": diagnosis.grad_norm,
                "min_eig_x": diagnosis.min_eig_x,
                "max_eig_y": diagnosis.max_eig_y,
            }
            if isinstance(self.method, AcceptReject) and result.status == "converged":
                certificate = certify(
                    f, result.x, result.y, method=self.method, proposals=self.proposals, seed=seed
                )
                outputs[name] |= {"grad_norm_y": certificate.grad_norm_y, "improved": certificate.improved}
                # Stored only where they differ from the defaults, so that earlier records replay unchanged.
                if certificate.undecided:
                    outputs[name]["undecided"] = certificate.undecided
                if certificate.proposals != self.proposals:
                    outputs[name]["proposals"] = certificate.proposals
        return outputs

    def check_record(self, record: dict[str, Any]) -> Checks:
        for name, path in record["samples"].items():
            metrics, (x, y) = record["metrics"][name.removesuffix("_path")], path[-1].tolist()
            expected = {"x": x, "y": y, "distance": math.hypot(x, y)}
            matches = (math.isclose(metrics[k], v, rel_tol=1e-5, abs_tol=1e-5) for k, v in expected.items())
            yield f"the final point and {name}", all(matches)


@dataclass(frozen=True, kw_only=True)
class Deltas(AnalyticExperiment):
    """Measures the distance from the origin at which accept/reject halts, for each δ."""

    steps: int = 400
    deltas: tuple[float, ...] = (0.3, 0.03, 0.003, 0.0003)

    def __post_init__(self) -> None:
        super().__post_init__()
        for delta in self.deltas:
            checks.check_number("deltas", delta)

    def seconds(self) -> float:
        return float(len(self.deltas))

    def run_seed(self, seed: int) -> Outputs:
        assert isinstance(self.method, AcceptReject)
        methods = [replace(self.method, delta=delta) for delta in self.deltas]
        outputs = {}
        for name in "F1", "F3":
            results = (solve(FUNCTIONS[name], 5.5, 5.5, method, self.steps, seed=seed) for method in methods)
            outputs[name] = {"distances": [math.hypot(result.x, result.y) for result in results]}
        return outputs


STATED = AcceptReject(0.05, sigma=0.5, eps=1e-3, delta=0.03, omega=1 / 21, compare="accepted")
ROWS = {
    "stated": Toys(method=STATED),
    "gda": Toys(method=GDA(0.05)),
    "omd": Toys(method=OMD(0.05)),
    "gda-k6": Toys(method=GDA(0.05, k=6)),  # a control: more ascent, but no acceptance test
    "deltas": Deltas(method=STATED),
}
SEEDS = {"gda": 1, "omd": 1, "gda-k6": 1, "deltas": 20}  # the baselines are deterministic
SUMMARY_METRICS = "F1.distance", "F2.distance", "F3.distance"
REDUCED_SCALES = {
    "quick": Scale(1),
    "tiny": Scale(1, {"steps": 30}, variant_overrides={"stated": {"steps": 400, "proposals": 5}}),
}
