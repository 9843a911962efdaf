"""The bivariate function of Adolphs et al., on which GDA converges to a point that is not a local saddle."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minmax import CESP, GDA, Adagrad, checks
from minmax.diagnosis import diagnose
from minmax.engine.batch import create_batch_stepper
from minmax.experiments.base import AnalyticExperiment, Checks, Outputs, Scale
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import Method
from minmax.solver import solve
from minmax.stationarity import Point

STATIONARY_POINTS = {
    "z0": (0.0, 0.0),
    "z1": (-2 - math.sqrt(2), 2 + math.sqrt(2)),
    "z2": (-2 + math.sqrt(2), 2 - math.sqrt(2)),
}
START = (-3.0, -1.0)  # of the paths in Figures 1 and 3
X_RANGE, Y_RANGE = (-5.0, 1.5), (-2.0, 4.5)
CONVERGENCE_RADIUS = 0.05  # the largest final distance from a stationary point that counts as convergence


def f(x: Tensor, y: Tensor) -> Tensor:
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - (y**2) ** 2 / 4


def run_from_starts(
    method: Method, starts: Tensor, steps: int, sigma: float = 0.0, first_seed: int = 0
) -> Tensor:
    """Run `method` on f from many points at once.

    Args:
        method: a method with its settings.
        starts: one row (x, y) for each run.
        steps: the number of iterations.
        sigma: the standard deviation of the Gaussian noise that is added to each gradient.
        first_seed: the seed of the first run. The other runs have the seeds that follow it.

    Returns:
        The final point of each run, as a row (x, y).
    """

    def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
        if not sigma:
            return f(x[0], y[0])
        noise = sigma * key.normal(2, like=x[0])
        return f(x[0], y[0]) + noise[0] * x[0] + noise[1] * y[0]

    def create_game(_: Tensor) -> Game:
        return Game(compute_value, Player([()]), Player([()]), noisy=bool(sigma))

    keys = first_seed + torch.arange(len(starts))
    stepper = create_batch_stepper(method, create_game, Point(*starts.split(1, dim=1)), keys)
    for _ in range(steps):
        stepper.run_step()
    return torch.cat(stepper.get_state()[:2], 1)


def compute_basins(method: Method, side: int, steps: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Run `method` from each point of a `side` × `side` grid, in which y increases by row.

    Each entry of the result is the index of the run's limit in `STATIONARY_POINTS`, or 3 for none.
    """
    xs, ys = (torch.linspace(*bounds, side, dtype=dtype) for bounds in (X_RANGE, Y_RANGE))
    starts = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).view(-1, 2)
    final_points = run_from_starts(method, starts, steps)
    targets = final_points.new_tensor(list(STATIONARY_POINTS.values()))
    distance, nearest = (final_points[:, None] - targets).norm(dim=2).min(1)
    return torch.where(distance <= CONVERGENCE_RADIUS, nearest, 3).view(side, side).to(torch.uint8)


@dataclass(frozen=True, kw_only=True)
class CespToy(AnalyticExperiment):
    """One trajectory, a fine map of the basins, and the authors' 14 × 14 grid of initial points."""

    steps: int = 5000
    side: int = 200
    grid_lr: float = 0.001
    grid_steps: int = 20_000

    setting_limits = AnalyticExperiment.setting_limits | {"side": 2000}

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("side", self.side, 2)
        checks.check_count("grid_steps", self.grid_steps)
        checks.check_number("grid_lr", self.grid_lr)

    def seconds(self) -> float:
        return 1 + self.steps * (3e-4 + 2e-8 * self.side**2) + self.grid_steps * 2e-4

    def run_seed(self, seed: int) -> Outputs:
        result = solve(f, *START, self.method, self.steps, path=True)
        assert result.path_x is not None and result.path_y is not None
        maps = {
            "basins": compute_basins(self.method, self.side, self.steps),
            "grid": compute_basins(replace(self.method, lr=self.grid_lr), 14, self.grid_steps, torch.float64),
        }
        counts = {f"{name}_ends": _count_limits(basins.numpy()) for name, basins in maps.items()}
        path = torch.stack([result.path_x, result.path_y], 1).float()
        points = {name: _classify_point(*point) for name, point in STATIONARY_POINTS.items()}
        return {"x": float(result.x), "y": float(result.y), "points": points, "path": path, **counts, **maps}

    def replay_seed(self, seed: int, stored: Outputs) -> tuple[str, Outputs, Outputs]:
        skipped = dict.fromkeys(["basins", "basins_ends"])
        return "path and grid", stored | skipped, replace(self, side=2).run_seed(seed) | skipped

    def check_record(self, record: dict[str, Any]) -> Checks:
        for name in "basins", "grid":
            expected = _count_limits(record["samples"][name])
            yield f"{name}_ends and the map", record["metrics"][f"{name}_ends"] == expected


def _count_limits(basins: np.ndarray) -> dict[str, int]:
    counts = np.bincount(basins.ravel(), minlength=4).tolist()
    return dict(zip([*STATIONARY_POINTS, "none"], counts, strict=True))


def _classify_point(x: float, y: float) -> dict[str, Any]:
    report = diagnose(f, x, y)
    names = ("grad_norm", "min_eig_x", "max_eig_y", "is_local_saddle", "gda_stable")
    jacobian = [[value.real, value.imag] for value in report.jacobian_eigenvalues or ()]
    return {"x": x, "y": y, "jacobian": jacobian} | {name: getattr(report, name) for name in names}


# The sources give no learning rate for Adagrad on this function. It divides by gradients of order 10 to 100,
# so 0.5 gives steps close to those without it.
ROWS = {
    "gda": CespToy(method=GDA(0.01)),
    "cesp": CespToy(method=CESP(0.01, rho=50.0)),
    "gda-adagrad": CespToy(method=GDA(0.5, rule=Adagrad()), grid_lr=0.5),
    "cesp-adagrad": CespToy(method=CESP(0.5, rho=50.0, rule=Adagrad()), grid_lr=0.5),
}
REDUCED_SCALES = {
    "quick": Scale(1, {"side": 60}),
    "tiny": Scale(1, {"steps": 100, "side": 8, "grid_steps": 100}),
}
