"""A test of the theorem of Keswani et al. that the number of oracle calls is independent of the dimension."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from minmax import AcceptReject, checks
from minmax.experiments.base import AnalyticExperiment, Outputs, Scale
from minmax.keys import Key
from minmax.solver import solve

R2 = 10.0
B = (2 + math.sqrt(5)) * R2  # |f| ≤ B, since 2 + √5 is the norm of each coordinate's quadratic form


def compute_objective(w: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sum F1 over the coordinates with weights `w` in [½, 1], and damp the sum so that it is bounded.

    It is a quadratic form of bounded norm over 1 + ‖(x, y)‖²/R², so neither b nor L depends on d. It is
    concave in x near the origin and convex in y far from it. The min-max value is 0, at the origin.
    """
    wx = w * x
    return (4 * (wx @ y) - 3 * (wx @ x) - (w * y) @ y) / (1 + (x @ x + y @ y) / R2)


@dataclass(frozen=True, kw_only=True)
class Dimension(AnalyticExperiment):
    """Each metric is a list over `dimensions`. `sigma` is the proposal's length, at every dimension."""

    steps: int = 5000
    dimensions: tuple[int, ...] = (10, 100, 1000, 10**4, 10**5, 10**6)

    setting_limits = AnalyticExperiment.setting_limits | {"dimensions": 10**7}

    def __post_init__(self) -> None:
        super().__post_init__()
        for d in self.dimensions:
            checks.check_count("dimensions", d)
        for name in "delta", "omega":  # the bound b/(δω) needs both
            checks.check_number(name, getattr(self.method, name))

    def seconds(self) -> float:
        return sum(0.2 + 6e-6 * d for d in self.dimensions)

    def run_seed(self, seed: int) -> Outputs:
        results = [self._solve_in_dimension(d, seed) for d in self.dimensions]
        return {name: [result[name] for result in results] for name in results[0]}

    def replay_seed(self, seed: int, stored: Outputs) -> tuple[str, Outputs, Outputs]:
        reduced = replace(self, dimensions=self.dimensions[:4])
        expected = {name: values[:4] for name, values in stored.items()}
        return f"d ≤ {max(reduced.dimensions):,}", expected, reduced.run_seed(seed)

    def _solve_in_dimension(self, d: int, seed: int) -> Outputs:
        method, w = self.method, torch.linspace(0.5, 1, d)
        assert isinstance(method, AcceptReject) and method.omega
        if method.sigma:
            method = replace(method, sigma=method.sigma / math.sqrt(d))
        x0, y0 = (Key(seed).fold(-3).fold(player).normal(d, like=w) for player in range(2))
        initial_point = 1.5 * x0 / x0.norm(), y0 / y0.norm()
        first_result = solve(partial(compute_objective, w), *initial_point, method, 1, seed=seed)
        result = solve(partial(compute_objective, w), *initial_point, method, self.steps, seed=seed)
        return {
            "d": d,
            "status": result.status,
            "iterations": result.steps,
            "calls": sum(result.calls.values()),
            "first_value": first_result.value,
            "value": result.value,
            "bound": B / (method.delta * (method.omega or 1)),
        }


GRADIENT = AcceptReject((0.1, 0.4), eps=1e-3, delta=1e-3, omega=0.05, compare="accepted")
ROWS = {"gradient": Dimension(method=GRADIENT), "gaussian": Dimension(method=replace(GRADIENT, sigma=0.3))}
REDUCED_SCALES = {
    "quick": Scale(1, {"dimensions": (10, 100, 1000, 10**4, 10**5)}),
    "tiny": Scale(1, {"dimensions": (10, 100)}),
}
