"""Figure 7 of Adolphs et al.: the GAN of `cesp_gan`, with a separate loss for the generator."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from minmax.experiments.base import Scale
from minmax.experiments.cesp_gan import PAPER_CESP, PAPER_GDA, CespGan
from minmax.experiments.networks import apply_mlp, leaky_relu
from minmax.game import Game
from minmax.keys import Key


@dataclass(frozen=True, kw_only=True)
class TwoLossGan(CespGan):
    """G descends the non-saturating loss −E log D(G(z)), whose Hessian gives λx. D ascends f."""

    steps: int = 40_000
    every: int = 200
    curvature_every: int = 1000

    def game(self, data: Tensor) -> Game:
        def compute_generator_loss(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            _, fake = self.sample_real_and_fake(x, data, key)
            return F.softplus(-apply_mlp(y, fake, leaky_relu)).mean()

        return replace(super().game(data), loss_x=compute_generator_loss)


ROWS = {"gda": TwoLossGan(method=PAPER_GDA), "cesp-power": TwoLossGan(method=PAPER_CESP)}
SUMMARY_METRICS = "min_eig_x", "max_eig_y", "grad_norm_squared", "accuracy", "energy_distance"
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 20, "every": 4, "curvature_every": 20, "batch": 100}),
    "tiny": Scale(1, {"steps": 2, "every": 1, "curvature_every": 2, "batch": 8}),
}
