"""Time a `Trainer` step relative to a hand-written `torch.optim` loop for the same method."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minmax

LR, BETAS = 2e-4, (0.5, 0.999)
TARGET = 1.1  # the maximum time of a step, as a multiple of the loop's
Step = Callable[[], Any]


@dataclass
class GAN:
    G: nn.Module
    D: nn.Module
    real: Tensor
    latent_size: int
    k: int = 1  # steps of D

    def sample_fake(self) -> Tensor:
        return self.G(torch.randn(len(self.real), self.latent_size))

    def compute_value(self, fake: Tensor) -> Tensor:
        real_logits, fake_logits = self.D(torch.cat([self.real, fake])).chunk(2)
        return -(F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean())

    def compute_generator_loss(self) -> Tensor:
        return F.softplus(-self.D(self.sample_fake())).mean()


def build_mlp(widths: list[int], slope: float, dropout_count: int = 0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for i, sizes in enumerate(pairwise(widths[:-1])):
        layers += [nn.Linear(*sizes), nn.LeakyReLU(slope), *[nn.Dropout(0.3)] * (i < dropout_count)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def build_mixture_gan() -> GAN:
    return GAN(
        build_mlp([256, 128, 128, 2], 0), build_mlp([2, 128, 128, 1], 0), torch.randn(512, 2), 256, k=6
    )


def build_mnist_gan() -> GAN:
    G = build_mlp([100, 256, 512, 1024, 784], 0.2).append(nn.Tanh())
    return GAN(
        G, build_mlp([784, 1024, 512, 256, 1], 0.2, dropout_count=2), torch.rand(128, 784) * 2 - 1, 100
    )


def build_cifar_gan() -> GAN:
    leaky = nn.LeakyReLU(0.2)
    G, D = nn.Sequential(nn.Linear(100, 4096), leaky, nn.Unflatten(1, (256, 4, 4))), nn.Sequential()
    for channels in pairwise([256, 128, 128, 128]):
        G.extend([nn.ConvTranspose2d(*channels, 4, 2, 1), leaky])
    for i, channels in enumerate(pairwise([3, 64, 128, 128, 256])):
        D.extend([nn.Conv2d(*channels, 3, 2 if i else 1, 1), leaky])
    G.extend([nn.Conv2d(128, 3, 3, 1, 1), nn.Tanh()])
    D.extend([nn.Flatten(), nn.Dropout(0.4), nn.Linear(4096, 1)])
    return GAN(G, D, torch.rand(64, 3, 32, 32) * 2 - 1, 100)


# The builder and the number of rounds.
CASES = {"mixture": (build_mixture_gan, 200), "mnist": (build_mnist_gan, 60), "cifar": (build_cifar_gan, 16)}


def build_manual_step(gan: GAN, has_acceptance_test: bool) -> Step:
    """Build an alternating GDA step, optionally with the acceptance test, without unused gradients."""
    x, y = list(gan.G.parameters()), list(gan.D.parameters())
    optimizer_x, optimizer_y = torch.optim.Adam(x, LR, BETAS), torch.optim.Adam(y, LR, BETAS, maximize=True)

    def run_gda_step() -> float:
        optimizer_x.zero_grad()
        gan.compute_generator_loss().backward(inputs=x)
        optimizer_x.step()
        for _ in range(gan.k):
            with torch.no_grad():
                fake = gan.sample_fake()
            optimizer_y.zero_grad()
            value = gan.compute_value(fake)
            value.backward()
            optimizer_y.step()
        return value.item()

    def run_accept_reject_step() -> None:
        with torch.no_grad():
            saved_weights, initial_value = [w.clone() for w in x + y], gan.compute_value(gan.sample_fake())
        run_gda_step()
        with torch.no_grad():
            if not gan.compute_value(gan.sample_fake()) < initial_value:
                torch._foreach_copy_([*x, *y], saved_weights)

    return run_accept_reject_step if has_acceptance_test else run_gda_step


def build_trainer_step(gan: GAN, has_acceptance_test: bool, has_optimizers: bool) -> Step:
    options: dict[str, Any] = {"k": gan.k, "simultaneous": False}
    optimizers = None
    if has_optimizers:
        optimizers = (
            torch.optim.Adam(gan.G.parameters(), LR, BETAS),
            torch.optim.Adam(gan.D.parameters(), LR, BETAS),
        )
    else:
        options |= {"lr": LR, "rule": minmax.Adam(BETAS)}
    method = minmax.AcceptReject(compare="fresh", **options) if has_acceptance_test else minmax.GDA(**options)
    return minmax.Trainer(
        gan.G,
        gan.D,
        lambda *_: gan.compute_value(gan.sample_fake()),
        method,
        optimizers=optimizers,
        loss_x=lambda *_: gan.compute_generator_loss(),
    ).step


def time_steps(steps: list[Step], round_count: int) -> Iterator[list[float]]:
    """Yield each round's CPU seconds per step function, in alternating order, after one warm-up round."""
    for i in range(-1, round_count):
        seconds = {}
        for step in steps[:: 1 if i % 2 else -1]:
            start_time = time.process_time()
            step()
            seconds[step] = time.process_time() - start_time
        if i >= 0:
            yield [seconds[step] for step in steps]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, (build_gan, round_count) in CASES.items():
        for method, update in product(("GDA", "AcceptReject"), ("rule", "optimizers")):
            gan, has_acceptance_test = build_gan(), method == "AcceptReject"
            steps = [
                build_trainer_step(copy.deepcopy(gan), has_acceptance_test, update == "optimizers"),
                build_manual_step(gan, has_acceptance_test),
            ]
            times = list(time_steps(steps, round_count))
            low, ratio, high = statistics.quantiles([a / b for a, b in times], method="inclusive")
            trainer_ms, manual_ms = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
            print(
                f"{name:8}{method:13}{update:11} Trainer {trainer_ms:6.1f} ms, by hand {manual_ms:6.1f} ms: "
                f"{ratio:.2f}x (quartiles {low:.2f} to {high:.2f}; target at most {TARGET}x)"
            )


if __name__ == "__main__":
    main()
