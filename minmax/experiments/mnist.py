"""The GAN of Keswani et al. on the zeros and ones of MNIST, evaluated by whether it generates both."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minmax import AcceptReject, recommended
from minmax.experiments import data as datasets
from minmax.experiments.base import Checks, Observation, Scale
from minmax.experiments.controls import RandomAccept
from minmax.experiments.data import Data
from minmax.experiments.image_gan import ALTERNATING, RELEASED, ImageGAN
from minmax.experiments.networks import apply_mlp, convert_to_uint8, get_dense_shapes, leaky_relu
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import State

MIN_DIGIT_FRACTION = 0.05  # of the samples, for the rarer digit, in a run that generates both


@lru_cache(maxsize=1)
def fit_digit_classifier(data: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of a logistic regression on `data`, with scikit-learn's default penalty."""
    pixels, labels = data[:, :-1].cpu() / 255, data[:, -1].cpu().float()
    w, b = torch.zeros(784, requires_grad=True), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([w, b], max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(pixels @ w + b, labels, reduction="sum") + w @ w / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return w.detach().to(data.device), b.detach().to(data.device)


@dataclass(frozen=True, kw_only=True)
class Mnist(ImageGAN):
    steps: int = 1000
    batch: int = 128
    every: int = 50

    G = get_dense_shapes(100, 256, 512, 1024, 784)
    D = get_dense_shapes(784, 1024, 512, 256, 1)
    seeds_at_once = 20

    def load(self, stand_in: bool = False) -> Data:
        """Load rows of 784 pixels and a label."""
        digits, source = datasets.load_mnist(stand_in)
        return Data(digits[digits[:, -1] <= 1], source)

    def seconds(self) -> float:
        return self.steps * (0.034 if isinstance(self.method, AcceptReject) else 0.022) * self.batch / 128

    def game(self, data: Tensor) -> Game:
        return super().game(data[:, :-1])

    def generate_images(self, x: list[Tensor], count: int, key: Key) -> Tensor:
        return apply_mlp(x, key.normal(count, 100, like=x[0]), leaky_relu).tanh()

    def apply_discriminator(self, y: list[Tensor], images: Tensor, dropout_key: Key | None) -> Tensor:
        return apply_mlp(y, images, leaky_relu, (0.3, 0.3), dropout_key)

    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        images = (self.generate_images(Player(self.G).split(state.x), 1000, key) + 1) / 2
        w, b = fit_digit_classifier(data)
        one_count = int((images @ w + b > 0).sum())
        metrics = {"ones": one_count / 1000, "both_digits": has_both_digits(one_count / 1000)}
        if int(state.t) < self.steps:
            return Observation(metrics)
        metrics["ones_in_data"] = float(data[:, -1].double().mean())
        return Observation(metrics, convert_to_uint8(images[:25]).view(-1, 28, 28))

    def check_record(self, record: dict[str, Any]) -> Checks:
        metrics = record["metrics"]
        yield "both_digits and ones", metrics["both_digits"] == has_both_digits(metrics["ones"])


def has_both_digits(one_fraction: float, min_fraction: float = MIN_DIGIT_FRACTION) -> bool:
    """Return whether the rarer digit has at least `min_fraction` of the samples."""
    return min(one_fraction, 1 - one_fraction) >= min_fraction - 1e-9  # allows for rounding


def compute_skip_probability(t: Tensor) -> Tensor:
    """Return the probability of skipping the acceptance test at iteration `t`."""
    return 1 / (4 + torch.exp((t / 20_000) ** 2))


compute_skip_probability.stored_name = "annealed"  # type: ignore[attr-defined]

METHOD = replace(RELEASED, skip=5)
ROWS = {
    "released": Mnist(method=METHOD),
    "stated": Mnist(method=replace(METHOD, compare="accepted")),
    "annealed": Mnist(method=replace(METHOD, skip=compute_skip_probability)),
    "gda": Mnist(method=ALTERNATING),
}
EXTRA_VARIANTS = {
    "coin": Mnist(method=RandomAccept.from_method(METHOD, accept_probability=0.4)),  # as METHOD's test
    "recommended": Mnist(method=recommended(Mnist.steps)),
    "released-tuned": Mnist(method=replace(METHOD, lr=(1e-3, 2e-4))),
    "gda-tuned": Mnist(method=replace(ALTERNATING, lr=(1e-3, 1e-3))),
}
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 100}, tuple(ROWS)),
    "tiny": Scale(1, {"steps": 2, "every": 1, "batch": 8}),
}
