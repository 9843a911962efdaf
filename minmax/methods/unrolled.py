"""The unrolled GAN of Metz, Poole, Pfau and Sohl-Dickstein (2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minmax import checks
from minmax.game import Game, compute_inner_product
from minmax.keys import Key
from minmax.methods.base import Info, Method, State


class _GradientY(torch.autograd.Function):
    """∇y f as a differentiable function of (x, y).

    The backward pass evaluates f again, since a user's module holds one set of weights at a time. A traced
    step shares the two evaluations.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, game: Game, key: Key) -> tuple[Tensor, Tensor]:
        ctx.point, ctx.game = (x.detach(), y.detach(), key), game
        value, gy = game.gradient(x.detach(), y.detach(), key, "y")
        return value, gy

    @staticmethod
    def backward(ctx: Any, _: Tensor, v: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, y, key = ctx.point
        if ctx.game.eager:  # a forward pass may write to parameters, and this one is only a repetition
            x, y = x.clone(), y.clone()
        _, (gradient,) = ctx.game.expand(x, y, key, "y")
        dx, dy = gradient.product(v, "xy").split([len(x), len(y)])
        return dx, dy, None, None


@dataclass(frozen=True, kw_only=True)
class Unrolled(Method):
    """x descends f(x, y_k(x)), differentiated through k steps of y's own rule on one batch.

    y itself takes only the first of those steps.
    """

    supports_optimizers = False

    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("k", self.k)

    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        with torch.enable_grad():
            unrolled = state._replace(x=state.x.detach().requires_grad_())
            evaluations = []
            for _ in range(self.k):
                evaluations.append(_GradientY.apply(unrolled.x, unrolled.y, game, key))
                unrolled = self.ascend(game, unrolled, evaluations[-1][1])
        x, y = unrolled.x.detach(), unrolled.y.detach()
        _, (direct, via_y) = game.expand(x, y, key, "xy", graph=False, f=game.loss_x)
        (indirect,) = torch.autograd.grad(compute_inner_product([unrolled.y], [via_y.g]), unrolled.x)
        value, gy = (tensor.detach() for tensor in evaluations[0])
        return self.ascend(game, self.descend(game, state, direct.g + indirect), gy), {"value": value}
