"""Gradient descent-ascent and two first-order variants of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from minmax import checks
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.base import Info, Method, State
from minmax.rules import Optimistic, Rule


@dataclass(frozen=True, kw_only=True)
class GDA(Method):
    """x ← x − η∇x f, and k times y ← y + η∇y f.

    If `simultaneous`, y's first step uses the same point and batch as x's. Otherwise `first_player` moves
    first, and the other player sees the result.
    """

    k: int = 1
    simultaneous: bool = True
    first_player: Literal["x", "y"] = "x"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("k", self.k)
        checks.check_choice("simultaneous", self.simultaneous, (True, False))
        checks.check_choice("first_player", self.first_player, ("x", "y"))
        if self.simultaneous and self.first_player == "y":
            raise ValueError("first_player='y' needs simultaneous=False")

    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        if self.first_player == "y":
            state, value = self.run_ascent_steps(game, state, state.y.new_zeros(()), key.fold(1), self.k)
            return self.update_x(game, state, key.fold(0), simultaneous=False)[0], {"value": value}
        state, value = self.update_x(game, state, key.fold(0), self.simultaneous)
        state, value = self.run_ascent_steps(game, state, value, key.fold(1), self.k - self.simultaneous)
        return state, {"value": value}


@dataclass(frozen=True, kw_only=True)
class OMD(GDA):
    """Optimistic mirror descent: GDA along 2g(t) − g(t−1). With `rule=Adam()` it is optimistic Adam."""

    @cached_property
    def player_rules(self) -> tuple[Rule, Rule]:
        rule_x, rule_y = checks.split_pair("rule", self.rule)
        return Optimistic(rule_x), Optimistic(rule_y)


@dataclass(frozen=True, kw_only=True)
class Extragradient(Method):
    """Look one GDA step ahead, then step from the old point along the gradients at the lookahead point.

    Both gradients are taken on one batch, and both enter the rule's state.
    """

    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        lookahead, value = self.update_x(game, state, key, simultaneous=True)
        _, gx, gy = game.gradient(lookahead.x, lookahead.y, key, "xy")
        origin = lookahead._replace(x=state.x, y=state.y)
        return self.ascend(game, self.descend(game, origin, gx), gy), {"value": value}
