"""The training scheme of the MNIST and CIFAR-10 experiments of Keswani et al."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from minmax import GDA, AcceptReject, Adam
from minmax.experiments.base import Training
from minmax.experiments.networks import Shapes, compute_gan_value, initialize_weights
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import State

LR, ADAM = 2e-4, Adam(betas=(0.5, 0.999), eps=1e-7)
ALTERNATING = GDA(LR, rule=ADAM, simultaneous=False)
RELEASED = AcceptReject(LR, rule=ADAM, k=1, omega=None, compare="fresh")


@dataclass(frozen=True, kw_only=True)
class ImageGAN(Training):
    """G descends the non-saturating loss and D ascends f, both with dropout. The acceptance test has none."""

    G: ClassVar[Shapes]
    D: ClassVar[Shapes]

    @abstractmethod
    def generate_images(self, x: list[Tensor], count: int, key: Key) -> Tensor:
        """Return `count` images in [−1, 1] from the generator with weights `x`."""

    @abstractmethod
    def apply_discriminator(self, y: list[Tensor], images: Tensor, dropout_key: Key | None) -> Tensor:
        """Return a logit for each image. A `dropout_key` of None disables dropout."""

    def sample_real_and_fake(self, x: list[Tensor], data: Tensor, key: Key) -> Tensor:
        """Return a batch of real images followed by a batch of generated ones."""
        fake = self.generate_images(x, self.batch, key.fold(0))
        return torch.cat([(key.fold(1).sample_rows(self.batch, data) / 127.5 - 1).to(fake.dtype), fake])

    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        glorot = torch.nn.init.xavier_uniform_
        x = initialize_weights(self.G, glorot, key.fold(0))
        return x, initialize_weights(self.D, glorot, key.fold(1))

    def game(self, data: Tensor) -> Game:
        def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            images = self.sample_real_and_fake(x, data, key)
            return compute_gan_value(self.apply_discriminator(y, images, key.fold(2)))

        def evaluate_without_dropout(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            images = self.sample_real_and_fake(x, data, key)
            return compute_gan_value(self.apply_discriminator(y, images, None))

        def compute_generator_loss(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            images = self.generate_images(x, self.batch, key.fold(0))
            return F.softplus(-self.apply_discriminator(y, images, key.fold(2)).float()).mean()

        players = Player(self.G), Player(self.D)
        return Game(
            compute_value,
            *players,
            loss_x=compute_generator_loss,
            evaluation_objective=evaluate_without_dropout,
            noisy=True,
        )

    def create_initial_state(self, data: Tensor, key: Key) -> State:
        """Return the initial state, in which D has taken one step."""
        state, game = super().create_initial_state(data, key), self.game(data)
        _, gradient_y = game.gradient(state.x, state.y, key.fold(2), "y")
        return self.method.ascend(game, state, gradient_y)
