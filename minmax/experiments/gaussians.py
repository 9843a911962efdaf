"""The base class of mixtures with equally weighted modes, on which no setting was tuned."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from minmax import GDA, AcceptReject
from minmax.experiments import mixture
from minmax.experiments.base import Checks
from minmax.experiments.data import Data
from minmax.experiments.mixture import MODE_RADIUS, count_modes, count_nearby_samples

# A mode is learned if the fraction of samples within MODE_RADIUS is at least this multiple of its weight.
MIN_MODE_WEIGHT_RATIO = 0.1
TARGET_RADIUS_STDS = 3  # a sample is on target within this many standard deviations of a center
BASELINES: dict[str, GDA | AcceptReject] = {"released": mixture.RELEASED, "gda-k6": mixture.GDA_K6}
COMPARED_METHODS = mixture.TUNED_METHODS | BASELINES


def _count_uniform_modes(counts: dict[str, Any]) -> int:
    fractions = [count / counts["all"] for count in counts["near"]]
    return count_modes(fractions, MIN_MODE_WEIGHT_RATIO / len(fractions))


@dataclass(frozen=True, kw_only=True)
class UniformMixture(mixture.Mixture):
    stored_name = "Even"
    CENTERS: ClassVar[tuple[tuple[float, float], ...]]

    def load(self, stand_in: bool = False) -> Data:
        return Data(torch.tensor(self.CENTERS), "synthetic")

    def get_mode_radius(self) -> float:
        """Return the distance from a center within which a sample counts towards that mode."""
        return MODE_RADIUS

    def stores_samples(self, t: int) -> bool:
        return t == self.steps

    def compute_metrics(self, points: Tensor, data: Tensor) -> dict[str, Any]:
        mode_counts = count_nearby_samples(points, data, self.get_mode_radius()).tolist()
        target_counts = count_nearby_samples(points, data, TARGET_RADIUS_STDS * self.std).tolist()
        counts = {"all": len(points), "near": mode_counts, "on_target": target_counts}
        on_target = sum(target_counts) / len(points)
        return {"modes": _count_uniform_modes(counts), "on_target": on_target, "counts": counts}

    def check_record(self, record: dict[str, Any]) -> Checks:
        metrics, counts = record["metrics"], record["metrics"]["counts"]
        on_target = sum(counts["on_target"]) / counts["all"]
        yield "modes and counts", metrics["modes"] == _count_uniform_modes(counts)
        yield "on_target and counts", math.isclose(metrics["on_target"], on_target)
