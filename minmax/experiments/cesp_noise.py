"""Figure 1b of Adolphs et al.: GDA with noisy gradients on the function of `cesp_toy`."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from minmax import GDA, checks
from minmax.experiments.base import AnalyticExperiment, Checks, Outputs, Scale
from minmax.experiments.cesp_toy import START, STATIONARY_POINTS, run_from_starts

SEED_BLOCK_SIZE = 100  # consecutive seeds that run as one batch, which costs about as much as one seed
PAPER_SIGMAS = (0.0, 1.0, 5.0)


@dataclass(frozen=True, kw_only=True)
class NoisyGradients(AnalyticExperiment):
    """Stores a seed's final point for each of `sigmas`, the standard deviations of the noise."""

    steps: int = 10_000  # the paper gives no length
    sigmas: tuple[float, ...] = (*PAPER_SIGMAS, 10.0)  # the last is ours, and decides no claim
    start: tuple[float, float] = START

    def __post_init__(self) -> None:
        super().__post_init__()
        for sigma in self.sigmas:
            checks.check_number("sigmas", sigma, "[0, inf)")
        for coordinate in checks.split_pair("start", self.start):
            checks.check_number("start", coordinate, "(-inf, inf)")

    def seconds(self) -> float:
        return len(self.sigmas) * (1 + self.steps * 3e-4) / SEED_BLOCK_SIZE

    def run_seed(self, seed: int) -> Outputs:
        index = seed % SEED_BLOCK_SIZE
        final_points = _run_seed_block(self, seed - index)[index]
        return {"final_points": final_points, "near_origin": _classify_points(final_points.tolist())}

    def check_record(self, record: dict[str, Any]) -> Checks:
        expected = _classify_points(record["samples"]["final_points"].tolist())
        yield "near_origin and the final points", record["metrics"]["near_origin"] == expected


@lru_cache(maxsize=1)
def _run_seed_block(config: NoisyGradients, first_seed: int) -> Tensor:
    """Return the final points of `SEED_BLOCK_SIZE` seeds, indexed by seed, σ and coordinate."""
    starts = torch.tensor([checks.split_pair("start", config.start)] * SEED_BLOCK_SIZE, dtype=torch.float64)
    by_sigma = [run_from_starts(config.method, starts, config.steps, s, first_seed) for s in config.sigmas]
    return torch.stack(by_sigma, dim=1)


def _classify_points(points: list[list[float]]) -> list[bool]:
    """Return whether each point is nearer the origin than the local saddle. A non-finite point is not."""
    origin, saddle = STATIONARY_POINTS["z0"], STATIONARY_POINTS["z1"]
    return [math.dist(point, origin) < math.dist(point, saddle) for point in points]


ROWS = {"gda": NoisyGradients(method=GDA(0.001))}
REDUCED_SCALES = {"quick": Scale(20, {"steps": 2000}), "tiny": Scale(1, {"steps": 10})}
