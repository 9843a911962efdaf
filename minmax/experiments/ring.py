"""Eight Gaussians on a circle, at three data scales. No setting was tuned on this mixture."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from minmax import checks
from minmax.experiments.base import Scale
from minmax.experiments.data import Data
from minmax.experiments.gaussians import COMPARED_METHODS, UniformMixture
from minmax.experiments.mixture import MODE_RADIUS, TUNED_METHODS, create_equal_budget_variants


@dataclass(frozen=True, kw_only=True)
class Ring(UniformMixture):
    std: float = 0.02
    data_scale: float = 1.0  # multiplies the centers and the radius within which a mode is counted

    CENTERS = tuple((2 * math.cos(i * math.pi / 4), 2 * math.sin(i * math.pi / 4)) for i in range(8))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("data_scale", self.data_scale)

    def load(self, stand_in: bool = False) -> Data:
        return Data(self.data_scale * torch.tensor(self.CENTERS), "synthetic")

    def get_mode_radius(self) -> float:
        return self.data_scale * MODE_RADIUS


ROWS = create_equal_budget_variants(Ring, COMPARED_METHODS)
DATA_SCALES = {"small": 0.2, "large": 5.0}  # by variant name suffix; the radii are 0.4 and 10
EXTRA_VARIANTS = {
    f"{name}-{suffix}": config
    for suffix, scale in DATA_SCALES.items()
    for name, config in create_equal_budget_variants(
        partial(Ring, std=scale * Ring.std, data_scale=scale), TUNED_METHODS
    ).items()
}
SEEDS = dict.fromkeys(EXTRA_VARIANTS, 6)
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 300}, ("released", "recommended"), reference_steps=1500),
    "tiny": Scale(1, {"steps": 2, "every": 2, "batch": 16}, reference_steps=1500),
}
