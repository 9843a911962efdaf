"""GDA with an annealed weight decay on y and an annealed step for x. It is from neither paper."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minmax import checks
from minmax.game import Game, flatten_tensors
from minmax.methods.base import State
from minmax.methods.baselines import GDA
from minmax.rules import Adam


@dataclass(frozen=True, kw_only=True)
class Graduated(GDA):
    """y's steps also shrink it by the fraction `decay`. That and x's step halve every `half_life` steps.

    A discriminator with small weights is smooth, so its gradient still reaches samples that lie far from the
    data. As the decay decreases it resolves finer detail, and by then x moves too little to drop a mode.
    """

    decay: float
    half_life: float
    simultaneous: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("decay", self.decay, "[0, 1)")
        checks.check_number("half_life", self.half_life)

    def _compute_schedule(self, state: State, like: Tensor) -> Tensor:
        return torch.exp2(-state.t.to(like.dtype) / self.half_life)

    def descend(self, game: Game, state: State, g: Tensor) -> State:
        next_state = super().descend(game, state, g)
        x = state.x.lerp(next_state.x, self._compute_schedule(state, next_state.x))
        return next_state._replace(x=game.x.apply_projection(x))

    def ascend(self, game: Game, state: State, g: Tensor) -> State:
        next_state = super().ascend(game, state, g)
        y = next_state.y * (1 - self.decay * self._compute_schedule(state, next_state.y))
        if any(idle := game.y.find_idle(g)):  # as in AdamW, a parameter without a gradient does not decay
            parts = zip(idle, game.y.split(next_state.y), game.y.split(y), strict=True)
            y = flatten_tensors(undecayed if is_idle else decayed for is_idle, undecayed, decayed in parts)
        return next_state._replace(y=game.y.apply_projection(y))


def recommended(steps: int) -> Graduated:
    """Create the method with the best settings of a hyperparameter search on small GANs.

    Args:
        steps: the length of the run. x's step is 1/32 of its initial size after that many iterations, so a
            longer run needs a larger value from the start.

    Returns:
        A `Graduated` method.
    """
    checks.check_count("steps", steps)
    return Graduated((1.5e-3, 1e-3), rule=Adam(betas=(0.0, 0.999)), decay=4e-3, half_life=steps / 5)
