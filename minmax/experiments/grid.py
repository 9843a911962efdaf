"""Twenty-five Gaussians on a square grid. No setting was tuned on this mixture."""

from dataclasses import dataclass
from itertools import product

from minmax.experiments.base import Scale
from minmax.experiments.gaussians import COMPARED_METHODS, UniformMixture
from minmax.experiments.mixture import create_equal_budget_variants


@dataclass(frozen=True, kw_only=True)
class Grid(UniformMixture):
    std: float = 0.05

    CENTERS = tuple(product((-4.0, -2.0, 0.0, 2.0, 4.0), (-4.0, -2.0, 0.0, 2.0, 4.0)))


ROWS = create_equal_budget_variants(Grid, COMPARED_METHODS)
REDUCED_SCALES = {
    "quick": Scale(variant_names=()),
    "tiny": Scale(1, {"steps": 2, "every": 2, "batch": 16}, reference_steps=1500),
}
