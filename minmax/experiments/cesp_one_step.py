"""Lemma 9 of Adolphs et al.: one step from near the origin, an undesired stationary point of `cesp_toy`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from minmax import checks
from minmax.experiments import cesp_toy
from minmax.experiments.base import AnalyticExperiment, Checks, Outputs, Scale
from minmax.keys import Key

GAMMA_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # the multiples of γ at which escapes are counted


@dataclass(frozen=True, kw_only=True)
class OneStep(AnalyticExperiment):
    """Draws starts uniformly from the paper's γ-neighbourhood of the origin: the square |x|, |y| ≤ γ.

    It stores the starts and the final points in units of γ.
    """

    steps: int = 1
    gamma: float = 0.005  # a quarter of CESP's curvature step at the origin, λy / (2ρ) = 2 / 100
    start_count: int = 1000

    setting_limits = AnalyticExperiment.setting_limits | {"start_count": 10**6}

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("gamma", self.gamma)
        checks.check_count("start_count", self.start_count)

    def seconds(self) -> float:
        return 1 + self.steps * (3e-4 + 2e-7 * self.start_count)

    def run_seed(self, seed: int) -> Outputs:
        gammas = self.gamma * torch.tensor(GAMMA_FACTORS, dtype=torch.float64).view(-1, 1, 1)
        starts = 2 * Key(seed).uniform(self.start_count, 2, like=gammas) - 1
        points = cesp_toy.run_from_starts(self.method, (gammas * starts).view(-1, 2), self.steps)
        points_by_factor = (points.view(len(gammas), -1, 2) / gammas).float()
        final_points = points_by_factor[GAMMA_FACTORS.index(1)]
        return {
            "escape_count": _count_escapes(final_points.numpy()),
            "escape_counts_by_factor": [_count_escapes(points) for points in points_by_factor.numpy()],
            "starts": starts.float(),
            "final_points": final_points,
        }

    def check_record(self, record: dict[str, Any]) -> Checks:
        expected = _count_escapes(record["samples"]["final_points"])
        yield "escape_count and the final points", record["metrics"]["escape_count"] == expected


def _count_escapes(points: np.ndarray) -> int:
    """Count the `points`, in units of γ, that are outside the γ-neighbourhood."""
    return int((np.abs(points).max(1) > 1).sum())


ROWS = {name: OneStep(method=cesp_toy.ROWS[name].method) for name in ("gda", "cesp")}
REDUCED_SCALES = {"tiny": Scale(1, {"start_count": 10})}
