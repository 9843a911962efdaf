"""Lookahead-minmax (Chavdarova et al., 2021), compared with the shipped methods on four Gaussians.

Every `period` iterations, both players return to a fraction `alpha` of the way from their last snapshot.

    minmax run mixture --method tutorials/lookahead.py:METHOD --seeds 0-4
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minmax import GDA, Adam, Game, Key, State


@dataclass(frozen=True, kw_only=True)
class Lookahead(GDA):
    period: int = 5  # each field is a setting, as in `--set period=50`
    alpha: float = 0.5

    def init(self, x: Tensor, y: Tensor) -> State:
        return super().init(x, y)._replace(carry={"x": x, "y": y})  # checkpoints include `carry`

    def move(self, game: Game, state: State, key: Key) -> tuple[State, dict[str, Tensor]]:
        state, info = super().move(game, state, key)
        # `torch.where` selects without `if`, so that the step can be traced and compiled.
        ends_period = (state.t + 1) % self.period == 0
        x = torch.where(ends_period, state.carry["x"].lerp(state.x, self.alpha), state.x)
        y = torch.where(ends_period, state.carry["y"].lerp(state.y, self.alpha), state.y)
        snapshot_x = torch.where(ends_period, x, state.carry["x"])
        snapshot_y = torch.where(ends_period, y, state.carry["y"])
        return state._replace(x=x, y=y, carry={"x": snapshot_x, "y": snapshot_y}), info


# The settings of the shipped `gda-k6`, so that the two differ only in the lookahead.
METHOD = Lookahead(lr=(1e-3, 1e-4), rule=Adam(betas=(0.5, 0.999), eps=1e-8), k=6)
