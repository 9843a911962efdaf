"""Figure 4 of Adolphs et al.: a classifier against an adversary that reweights its training examples.

The paper gives no width, penalty weight, learning rates, ρ or feature scaling. Ours were fixed before the
reported seeds were run, and were not tuned for a result.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minmax import CESP, GDA, Lanczos, PowerIteration, checks
from minmax.experiments.base import Checks, Observation, Scale, Training
from minmax.experiments.data import Data
from minmax.experiments.networks import apply_mlp, get_dense_shapes, initialize_weights
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import State

EXAMPLE_COUNT, FEATURE_COUNT = 569, 30


@cache
def load_wisconsin() -> Data:
    """Load the Breast Cancer Wisconsin (Diagnostic) data, as rows of standardised features and a label.

    It is by W. H. Wolberg, W. N. Street and O. L. Mangasarian (1995), and is bundled with scikit-learn.
    """
    from sklearn.datasets import load_breast_cancer

    features, labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    features = (features - features.mean(0)) / features.std(0, correction=0)
    return Data(torch.cat([features, labels[:, None]], 1).float(), "Breast Cancer Wisconsin")


@dataclass(frozen=True, kw_only=True)
class RobustClassifier(Training):
    """f = Σ pᵢ · lossᵢ − `penalty` · Σ (pᵢ − 1/n)², where x is the network's weights and y is p."""

    steps: int = 1500
    batch: int = EXAMPLE_COUNT
    every: int = 75
    width: int = 8  # of the hidden layer
    penalty: float = float(EXAMPLE_COUNT)  # the paper's λ

    setting_limits = Training.setting_limits | {"width": 128}  # the dense Hessian has 32 rows for each unit

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("width", self.width)
        checks.check_number("penalty", self.penalty)
        if self.batch != EXAMPLE_COUNT:
            raise ValueError(f"batch must be {EXAMPLE_COUNT}, the whole data set, not {self.batch}")

    @property
    def classifier(self) -> Player:
        return Player(get_dense_shapes(FEATURE_COUNT, self.width, 1))

    def load(self, stand_in: bool = False) -> Data:
        return load_wisconsin()

    def seconds(self) -> float:
        return self.steps * ((1.5e-3 if isinstance(self.method, CESP) else 2e-4) + 0.1 / self.every)

    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        x = initialize_weights(self.classifier.shapes, torch.nn.init.xavier_uniform_, key)
        return x, torch.full((EXAMPLE_COUNT,), 1 / EXAMPLE_COUNT)

    def game(self, data: Tensor) -> Game:
        def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            losses = F.softplus(-_compute_margins(x, data))
            return (y[0] * losses).sum() - self.penalty * (y[0] - 1 / EXAMPLE_COUNT).square().sum()

        return Game(compute_value, self.classifier, Player([(EXAMPLE_COUNT,)]))

    def compute_spectrum(self, x: Tensor, y: Tensor, data: Tensor) -> Tensor:
        """Return the eigenvalues of the dense ∇²xx f at the flat vectors `x` and `y`, in ascending order."""
        game = self.game(data)
        compute_gradient = torch.func.grad(lambda x: game.f(game.x.split(x), [y], Key(0)))
        return torch.linalg.eigvalsh(torch.func.jacrev(compute_gradient, chunk_size=64)(x).double())

    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        t = int(state.t)
        value, (x, y) = self.game(data).expand(state.x, state.y, key, "xy")
        spectrum = self.compute_spectrum(state.x, state.y, data)
        metrics = {
            "min_eig_x": float(spectrum[0]),
            "grad_norm_squared": float(x.g @ x.g + y.g @ y.g),
            "accuracy": float((_compute_margins(self.classifier.split(state.x), data) > 0).double().mean()),
            "value": float(value),
            "max_eig_x": float(spectrum[-1]),
        }
        power_estimate = PowerIteration().find_min_eigenpair(x.product, state.x, key.fold(t))
        metrics["min_eig_x_power"] = float(power_estimate.value)
        if t == self.steps and isinstance(self.method, CESP):
            estimate = self.method.solver.find_min_eigenpair(x.product, state.carry["vx"], key.fold(t))
            metrics["min_eig_x_training"] = float(estimate.value)
        return Observation(metrics, torch.cat([state.x, state.y]) if t == self.steps else None)

    def check_record(self, record: dict[str, Any]) -> Checks:
        point = torch.tensor(record["samples"][str(record["settings"]["steps"])])
        config = replace(self, width=record["settings"]["width"])
        spectrum = config.compute_spectrum(point[:-EXAMPLE_COUNT], point[-EXAMPLE_COUNT:], self.load().rows)
        error = abs(record["metrics"]["min_eig_x"] - float(spectrum[0]))
        yield "min_eig_x and the final weights", error <= 1e-5 * float(spectrum.abs().max())


def _compute_margins(x: list[Tensor], data: Tensor) -> Tensor:
    """Return each example's logit, with the sign that is positive for a correct prediction."""
    return apply_mlp(x, data[:, :-1], torch.sigmoid)[:, 0] * (2 * data[:, -1] - 1)


LR, RHO = (0.5, 4e-4), 10.0
ROWS = {
    "gda": RobustClassifier(method=GDA(LR)),
    # The paper names a solver only for its GAN, so `cesp` approximates the exact eigenpair of its Eq. 20.
    "cesp": RobustClassifier(method=CESP(LR, rho=RHO, solver=Lanczos(tol=0, products=8))),
    "cesp-power": RobustClassifier(method=CESP(LR, rho=RHO, solver=PowerIteration())),
}
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 75, "every": 25}),
    "tiny": Scale(1, {"steps": 2, "every": 1}),
}
