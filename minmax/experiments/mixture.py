"""The GAN of Keswani et al. on a mixture of four Gaussians, evaluated by the number of learned modes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from minmax import GDA, OMD, AcceptReject, Adam, Unrolled, checks, recommended
from minmax.experiments.base import Checks, Experiment, Observation, Scale, Training
from minmax.experiments.controls import RandomAccept, SameBatchTest
from minmax.experiments.data import Data
from minmax.experiments.networks import (
    apply_mlp,
    compute_gan_value,
    compute_wasserstein_value,
    get_dense_shapes,
    initialize_weights,
)
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import State

CENTERS = [(0.0, 1.0), (1.0, 0.0), (0.0, -1.0), (-1.0, 0.0)]
G, D = get_dense_shapes(256, 128, 128, 2), get_dense_shapes(2, 128, 128, 1)
# A mode is learned if at least MIN_MODE_FRACTION of the samples lie within MODE_RADIUS of its center.
MODE_RADIUS, MIN_MODE_FRACTION = 0.25, 0.02
SAMPLE_COUNT, STORED_SAMPLE_COUNT = 5120, 256
GRADIENT_BUDGET = 10_500  # of the released variant: 1,500 iterations, with one gradient for x and six for y
OBSERVATION_COUNT = 15


def generate_samples(x: list[Tensor], count: int, key: Key) -> Tensor:
    """Return `count` points from the generator with weights `x`."""
    return apply_mlp(x, key.normal(count, 256, like=x[0]), torch.relu)


def count_nearby_samples(points: Tensor, centers: Tensor, radius: float) -> Tensor:
    """Count, for each of `centers`, the `points` within `radius` of it."""
    return ((points[:, None] - centers).norm(dim=2) <= radius).sum(0)


def count_modes(fractions: list[float], min_fraction: float = MIN_MODE_FRACTION) -> int:
    """Count the learned modes, given the fraction of the samples within `MODE_RADIUS` of each center."""
    return sum(fraction >= min_fraction for fraction in fractions)


@dataclass(frozen=True, kw_only=True)
class Mixture(Training):
    steps: int = 1500
    batch: int = 512
    every: int = 100
    std: float = 0.01
    loss: Literal["gan", "wasserstein"] = "gan"  # the Wasserstein critic is clipped to ±0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("std", self.std)
        checks.check_choice("loss", self.loss, ("gan", "wasserstein"))

    def load(self, stand_in: bool = False) -> Data:
        # The first center is listed twice, which gives the authors' weights 0.4, 0.2, 0.2, 0.2.
        return Data(torch.tensor([CENTERS[0], *CENTERS]), "synthetic")

    def seconds(self) -> float:
        ascent_cost = (getattr(self.method, "k", 1) or 1) * (2 if isinstance(self.method, Unrolled) else 1)
        return self.steps * (1 + ascent_cost) * 1e-3 * self.batch / 512

    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        orthogonal = partial(torch.nn.init.orthogonal_, gain=0.8)
        return initialize_weights(G, orthogonal, key.fold(0)), initialize_weights(D, orthogonal, key.fold(1))

    def game(self, data: Tensor) -> Game:
        def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            centers = key.fold(0).sample_rows(self.batch, data)
            real = centers + self.std * key.fold(1).normal(self.batch, 2, like=data)
            logits = apply_mlp(y, torch.cat([real, generate_samples(x, self.batch, key.fold(2))]), torch.relu)
            return compute_gan_value(logits) if self.loss == "gan" else compute_wasserstein_value(logits)

        clip = None if self.loss == "gan" else lambda y: y.clamp(-0.1, 0.1)
        return Game(compute_value, Player(G), Player(D, clip), noisy=True)

    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        points = generate_samples(Player(G).split(state.x), SAMPLE_COUNT, key)
        samples = points[:STORED_SAMPLE_COUNT].half() if self.stores_samples(int(state.t)) else None
        return Observation(self.compute_metrics(points, data), samples)

    def stores_samples(self, t: int) -> bool:
        """Return whether the record includes the samples of iteration `t`."""
        return t % 300 == 0 or t == self.steps

    def compute_metrics(self, points: Tensor, data: Tensor) -> dict[str, Any]:
        """Return the metrics of the generated `points`, for the centers in `data`."""
        mode_fractions, target_fractions = (
            count_nearby_samples(points, data[1:], radius).double() / len(points)
            for radius in (MODE_RADIUS, 0.1)
        )
        return {
            "modes": count_modes(mode_fractions.tolist()),
            "on_target": float(target_fractions.sum()),
            "share_within": {"0.25": mode_fractions.tolist(), "0.1": target_fractions.tolist()},
        }

    def check_record(self, record: dict[str, Any]) -> Checks:
        metrics, fractions = record["metrics"], record["metrics"]["share_within"]
        yield "modes and share_within", metrics["modes"] == count_modes(fractions["0.25"])
        yield "on_target and share_within", math.isclose(metrics["on_target"], sum(fractions["0.1"]))
        points = torch.tensor(record["samples"][str(record["settings"]["steps"])]).double()
        sample_fractions = count_nearby_samples(points, torch.tensor(CENTERS), MODE_RADIUS) / len(points)
        # By Hoeffding's inequality, 256 samples exceed this error with a probability below 1e-8.
        errors = [abs(a - b) for a, b in zip(sample_fractions.tolist(), fractions["0.25"], strict=True)]
        yield "share_within and the samples", max(errors) <= 0.2


@dataclass(frozen=True, kw_only=True)
class FourGaussians(Mixture):
    """The same mixture, with only the final samples stored. Its records are a third of the size."""

    stored_name = "Four"

    def stores_samples(self, t: int) -> bool:
        return t == self.steps


def create_equal_budget_variants(
    create_config: Callable[..., Mixture], methods: dict[str, GDA | AcceptReject]
) -> dict[str, Experiment]:
    """Create a variant for each of `methods`, with as many steps as `GRADIENT_BUDGET` allows."""
    variants: dict[str, Experiment] = {}
    for name, method in methods.items():
        steps = GRADIENT_BUDGET // (1 + (method.k or 1))
        variants[name] = create_config(method=method, steps=steps, every=steps // OBSERVATION_COUNT)
    return variants


LR, ADAM = (1e-3, 1e-4), Adam(betas=(0.5, 0.999), eps=1e-8)
STATED = AcceptReject(
    LR, rule=ADAM, k=6, omega=None, skip=4, simultaneous=True, reuse_value=True, compare="accepted"
)
RELEASED = replace(STATED, reverse=True, undo="x", compare="previous")
GDA_K6 = GDA(LR, rule=ADAM, k=6)
ROWS = {
    "released": Mixture(method=RELEASED),
    "stated": Mixture(method=STATED),
    "gda": Mixture(method=GDA(LR, rule=ADAM)),
    "gda-k6": Mixture(method=GDA_K6),
    "omd": Mixture(method=OMD(LR, rule=ADAM), loss="wasserstein"),
    "unrolled": Mixture(method=Unrolled(LR, rule=ADAM, k=6)),
}

ABLATION_METHODS: dict[str, GDA | AcceptReject] = {
    "forward": replace(RELEASED, reverse=False),
    "coin": RandomAccept.from_method(RELEASED, accept_probability=0.5),  # as the released variant's test
    "fresh": replace(RELEASED, compare="fresh", reuse_value=False),
    "paired": SameBatchTest.from_method(RELEASED),
    "undo-players": replace(RELEASED, undo="players"),
    "undo-all": replace(RELEASED, undo="all"),
    "released-k1": replace(RELEASED, k=1),
    "released-k3": replace(RELEASED, k=3),
}
# The best settings of the hyperparameter search. For the released variant they are the paper's.
TUNED_METHODS: dict[str, GDA | AcceptReject] = {
    "recommended": recommended(GRADIENT_BUDGET // 2),
    "gda-tuned": GDA((6e-4, 1e-4), rule=ADAM, k=6),
}
EXTRA_VARIANTS = create_equal_budget_variants(FourGaussians, ABLATION_METHODS | TUNED_METHODS)
SEEDS = {"released": 200, "gda-k6": 200} | dict.fromkeys(ABLATION_METHODS, 40)
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 300}, (*ROWS, "coin", "recommended"), reference_steps=1500),
    "tiny": Scale(2, {"steps": 4, "every": 2, "batch": 16}, reference_steps=1500),
}
