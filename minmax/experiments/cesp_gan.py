"""The GAN of Adolphs et al. on MNIST: the extreme curvature of each player, with and without CESP."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from minmax import CESP, GDA, SGD, Adagrad, Lanczos, PowerIteration, checks
from minmax.curvature import Solver
from minmax.experiments import data as datasets
from minmax.experiments.base import Observation, Scale, Training
from minmax.experiments.data import Data
from minmax.experiments.networks import (
    apply_mlp,
    compute_gan_value,
    convert_to_uint8,
    get_dense_shapes,
    initialize_weights,
    leaky_relu,
)
from minmax.game import Game, Player, PlayerGradient
from minmax.keys import Key
from minmax.methods.base import State
from minmax.methods.cesp import find_extreme_eigenpairs

G, D = get_dense_shapes(10, 100, 784), get_dense_shapes(784, 100, 1)
REFERENCE_SOLVER = Lanczos(tol=1e-3, products=300, basis=40)
SNAPSHOT_COUNT = 5  # samples are stored at the end of each fifth of a run


def generate_samples(x: list[Tensor], count: int, key: Key) -> Tensor:
    """Return `count` flat images in [0, 1] from the generator with weights `x`."""
    return apply_mlp(x, key.normal(count, 10, like=x[0]), leaky_relu).sigmoid()


def compute_diversity(images: Tensor) -> float:
    """Return the standard deviation of a pixel across the flat `images`, averaged over the pixels."""
    return float(images.std(0, correction=0).mean())


def compute_energy_distance(a: Tensor, b: Tensor) -> float:
    """Return 2 E‖A − B‖ − E‖A − A′‖ − E‖B − B′‖ over the rows of `a` and `b`: near 0 for one distribution."""
    a, b = a.double(), b.double()  # cdist subtracts squared norms, which cancel for nearly equal images
    return float(2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean())


@dataclass(frozen=True, kw_only=True)
class CespGan(Training):
    steps: int = 20_000
    batch: int = 1000
    every: int = 50
    curvature_every: int = 500  # a converged solve costs as much as dozens of iterations

    use_threads = True
    observation_settings = (*Training.observation_settings, "curvature_every")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("curvature_every", self.curvature_every)

    def load(self, stand_in: bool = False) -> Data:
        digits, source = datasets.load_mnist(stand_in)
        return Data(digits[:, :-1].contiguous(), source)

    def seconds(self) -> float:
        solver = getattr(self.method, "solver", None)
        product_count = getattr(solver, "products", 0) or getattr(solver, "steps", -1) + 1
        return self.steps * (0.007 + 0.012 * product_count + 5 / self.curvature_every) * self.batch / 1000

    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        glorot = torch.nn.init.xavier_uniform_
        return initialize_weights(G, glorot, key.fold(0)), initialize_weights(D, glorot, key.fold(1))

    def sample_real_and_fake(self, x: list[Tensor], data: Tensor, key: Key) -> tuple[Tensor, Tensor]:
        """Return a batch of real images and a batch of generated ones."""
        real = key.fold(0).sample_rows(self.batch, data) / 255
        return real, generate_samples(x, self.batch, key.fold(1))

    def game(self, data: Tensor) -> Game:
        def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            # Two passes through D, so that x's Hessian products exclude the real images.
            logits = [apply_mlp(y, images, leaky_relu) for images in self.sample_real_and_fake(x, data, key)]
            return compute_gan_value(torch.cat(logits))

        return Game(compute_value, Player(G), Player(D), noisy=True)

    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        t = int(state.t)
        batch_key, needs_curvature = key.fold(t), t % self.curvature_every == 0 or t == self.steps
        value, (x, y) = self.game(data).expand(state.x, state.y, batch_key, "xy", graph=needs_curvature)
        weights_x, weights_y = Player(G).split(state.x), Player(D).split(state.y)
        real, fake = self.sample_real_and_fake(weights_x, data, batch_key)
        margins = torch.cat([apply_mlp(weights_y, real, leaky_relu), -apply_mlp(weights_y, fake, leaky_relu)])
        metrics = {
            "value": float(value),
            "grad_norm_squared": float(x.g @ x.g + y.g @ y.g),
            "accuracy": float((margins > 0).double().mean()),  # of the discriminator
            "diversity": compute_diversity(fake),
        }
        if needs_curvature:
            metrics["energy_distance"] = compute_energy_distance(real, fake)
            metrics |= self._measure_curvature(x, y, state, batch_key.fold(2))
        if t == 0 or t * SNAPSHOT_COUNT % self.steps:
            return Observation(metrics)
        return Observation(metrics, convert_to_uint8(generate_samples(weights_x, 25, key)).view(-1, 28, 28))

    def _measure_curvature(
        self, x: PlayerGradient, y: PlayerGradient, state: State, key: Key
    ) -> dict[str, float]:
        """Return both extreme eigenvalues and their residuals, with one name suffix for each solver."""
        zero_vectors = torch.zeros_like(state.x), torch.zeros_like(state.y)
        solvers: dict[str, tuple[Solver, tuple[Tensor, Tensor]]] = {
            "": (REFERENCE_SOLVER, zero_vectors),
            "_power": (PowerIteration(), zero_vectors),
        }
        if isinstance(self.method, CESP) and isinstance(self.method.solver, Lanczos):
            solvers["_training"] = self.method.solver, (state.carry["vx"], state.carry["vy"])
        metrics: dict[str, float] = {}
        for suffix, (solver, start_vectors) in solvers.items():
            min_pair, max_pair = find_extreme_eigenpairs(x, y, solver, start_vectors, key)
            values = {"min_eig_x": min_pair.value, "max_eig_y": max_pair.value}
            values |= {"residual_x": min_pair.residual, "residual_y": max_pair.residual}
            metrics |= {name + suffix: float(value) for name, value in values.items()}
        return metrics


# Figure 5. The paper gives η = 0.01 and 1/(2ρ) = 0.05. The released code multiplies both by 10 for the
# generator, and uses Adagrad only there.
RULE = Adagrad(initial=0.1), SGD()
PAPER_GDA = GDA((0.1, 0.01), rule=RULE)
PAPER_CESP = CESP((0.1, 0.01), rule=RULE, rho=(1.0, 10.0), solver=PowerIteration())
# The paper's text, read literally: Adagrad and the same η and ρ for both players.
TEXT_RULE = Adagrad(initial=1e-8)
TRAINING_LANCZOS = Lanczos(tol=0, products=4)
create_variant = partial(CespGan, steps=10_000, curvature_every=250)
ROWS = {
    "paper-gda": create_variant(method=PAPER_GDA),
    "paper-power": create_variant(method=PAPER_CESP),
    "paper-lanczos": create_variant(method=replace(PAPER_CESP, solver=TRAINING_LANCZOS)),
    "text-gda": create_variant(method=GDA(0.01, rule=TEXT_RULE)),
    "text-power": create_variant(method=CESP(0.01, rule=TEXT_RULE, rho=10.0, solver=PowerIteration())),
}

# The released code's defaults, for twice the paper's length.
DEFAULT_LR, DEFAULT_RHO = (0.05, 0.005), (5.0, 50.0)
CODE_DEFAULT_VARIANTS = {
    "gda": CespGan(method=GDA(DEFAULT_LR, rule=RULE)),
    "cesp-power": CespGan(method=CESP(DEFAULT_LR, rule=RULE, rho=DEFAULT_RHO, solver=PowerIteration())),
    "cesp": CespGan(method=CESP(DEFAULT_LR, rule=RULE, rho=DEFAULT_RHO, solver=TRAINING_LANCZOS)),
}
# Shorter runs with a multiple of the paper's ρ, which divides the curvature step by that factor.
SCREENING_STEPS = 6000
SCREENING_VARIANTS = {
    f"{name}-rho-x{factor}": create_variant(
        method=replace(PAPER_CESP, rho=(1.0 * factor, 10.0 * factor), solver=solver), steps=SCREENING_STEPS
    )
    for name, solver, factors in (
        ("power", PowerIteration(), [3]),
        ("lanczos", TRAINING_LANCZOS, [10, 30, 100]),
    )
    for factor in factors
}
EXTRA_VARIANTS = CODE_DEFAULT_VARIANTS | SCREENING_VARIANTS
SEEDS = {"paper-gda": 5, "paper-power": 5, "paper-lanczos": 5, "text-gda": 1, "text-power": 1}
SEEDS |= dict.fromkeys(SCREENING_VARIANTS, 1)
PAPER_VARIANT_NAMES = "paper-gda", "paper-power", "paper-lanczos"
SUMMARY_METRICS = "min_eig_x", "max_eig_y", "grad_norm_squared", "accuracy", "energy_distance"
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 20, "every": 4, "curvature_every": 20, "batch": 100}, PAPER_VARIANT_NAMES),
    "tiny": Scale(1, {"steps": 2, "every": 1, "curvature_every": 2, "batch": 8}, PAPER_VARIANT_NAMES),
}
