"""What all methods share: their state, learning rates and rules, and one gradient step for each player."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from minmax import checks
from minmax.game import Game
from minmax.keys import Key
from minmax.rules import SGD, Rule, TensorDict, apply_rule

LearningRate = float | Callable[[int], float]  # a number, or a schedule over iterations from 0
Info = dict[str, Tensor]  # what a step reports: always "value", and "status" if the method can end a run


class Status(IntEnum):
    """The value of a step's "status" metric. Any but RUNNING ends a run of `solve`."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    DIVERGED = 3
    UNBOUNDED = 4
    STALLED = 5


class State(NamedTuple):
    """The players' flat vectors, and everything else that a method needs for its next step."""

    x: Tensor
    y: Tensor
    memory_x: TensorDict  # of x's update rule
    memory_y: TensorDict
    carry: TensorDict  # what the method itself keeps between steps
    t: Tensor  # the number of completed iterations


@dataclass(frozen=True)
class Method(ABC):
    """The base class of methods. `lr` and `rule` each take one shared value, or a pair (for x, for y).

    Both are omitted for a `Trainer` that has `optimizers`.
    """

    supports_optimizers: ClassVar[bool] = True  # False if the method differentiates through an update

    lr: LearningRate | tuple[LearningRate, LearningRate] | None = None
    _: KW_ONLY
    rule: Rule | tuple[Rule, Rule] = SGD()  # noqa: RUF009 (rules are immutable)

    def __post_init__(self) -> None:
        for lr in checks.split_pair("lr", self.lr):
            if self.lr is not None and not callable(lr):
                checks.check_number("lr", lr, "[0, inf)")
        if not all(isinstance(rule, Rule) for rule in checks.split_pair("rule", self.rule)):
            raise ValueError(f"rule must be an update rule such as minmax.Adam(), not {self.rule!r}")

    @cached_property
    def player_rules(self) -> tuple[Rule, Rule]:
        return checks.split_pair("rule", self.rule)

    def init(self, x: Tensor, y: Tensor) -> State:
        """Return the state before the first step, at the flat vectors `x` and `y`."""
        t = x.new_zeros((), dtype=torch.int64)
        return State(x, y, self.player_rules[0].init(x), self.player_rules[1].init(y), {}, t)

    def step(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        """Run one iteration. It changes nothing in place, and takes all its randomness from `key`."""
        next_state, info = self.move(game, state, key)
        return next_state._replace(t=state.t + 1), info

    @abstractmethod
    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        """Compute one iteration.

        Args:
            game: the oracles of the objectives.
            state: the current state.
            key: the source of all randomness.

        Returns:
            The next state, whose `t` the caller advances, and scalar metrics that include "value".
        """

    def get_learning_rate(self, player: int, state: State) -> float:
        """Return the learning rate of x (`player` 0) or y (`player` 1) at iteration `state.t`."""
        lr = checks.split_pair("lr", self.lr)[player]
        if lr is None:
            raise ValueError(f"{type(self).__name__} needs a learning rate, but lr is None")
        if callable(lr):
            lr = float(lr(int(state.t)))
            checks.check_number(f"lr at step {int(state.t)} of its schedule", lr, "[0, inf)")
        return lr

    def descend(self, game: Game, state: State, g: Tensor) -> State:
        """Return `state` after one step of x's rule against the gradient `g`, and x's projection."""
        x, memory = self._update_player(0, game, state, g)
        return state._replace(x=x, memory_x=memory)

    def ascend(self, game: Game, state: State, g: Tensor) -> State:
        """Return `state` after one step of y's rule along the gradient `g`, and y's projection."""
        y, memory = self._update_player(1, game, state, g)
        return state._replace(y=y, memory_y=memory)

    def _update_player(self, index: int, game: Game, state: State, g: Tensor) -> tuple[Tensor, TensorDict]:
        player, sign = (game.y, 1) if index else (game.x, -1)
        weights, memory = (state.y, state.memory_y) if index else (state.x, state.memory_x)
        rule, g = self.player_rules[index], player.clip_gradient(g)
        if player.optimizer is None:
            d, memory = apply_rule(rule, g, memory, player.sizes, player.find_idle(g))
            weights = torch.add(weights, d, alpha=sign * self.get_learning_rate(index, state))
        else:
            weights, memory = player.run_optimizer(weights, g, sign, rule, memory)
        return player.apply_projection(weights), memory

    def update_x(self, game: Game, state: State, key: Key, simultaneous: bool) -> tuple[State, Tensor]:
        """Take x's gradient step; if `simultaneous`, y's first one too, from the same point and batch."""
        value, gx, *gy = game.gradient(state.x, state.y, key, "xy" if simultaneous else "x")
        state = self.descend(game, state, gx)
        return (self.ascend(game, state, *gy) if simultaneous else state), value

    def run_ascent_steps(
        self, game: Game, state: State, value: Tensor, key: Key, k: int
    ) -> tuple[State, Tensor]:
        """Take `k` steps of y, each on a new batch. Return the state and the last value computed."""
        for i in range(k):
            value, gy = game.gradient(state.x, state.y, key.fold(i), "y")
            state = self.ascend(game, state, gy)
        return state, value


def check_method(method: Any, has_optimizers: bool = False) -> None:
    """Raise a ValueError unless `method` is a `Method` with exactly one of `lr` and torch optimizers."""
    if not isinstance(method, Method):
        raise ValueError(f"method must be a method with settings, such as minmax.GDA(lr=0.1), not {method!r}")
    name = type(method).__name__
    if not has_optimizers:
        if method.lr is None:
            raise ValueError(f"lr must be set, as in {name}(lr=0.1), unless a Trainer has optimizers")
    elif not method.supports_optimizers:
        raise ValueError(
            f"{name} differentiates through its updates, which torch.optim does not support: omit "
            "optimizers, and give the method lr and rule"
        )
    elif method.lr is not None or checks.split_pair("rule", method.rule) != (SGD(), SGD()):
        raise ValueError(f"optimizers replace the lr and rule of {name}: omit those two, or optimizers")


def get_status(info: Info) -> Status:
    """Return a step's status. A reported one takes precedence: a non-finite value may be only a rejection."""
    if "status" in info:
        return Status(int(info["status"]))
    return Status.RUNNING if math.isfinite(info["value"]) else Status.DIVERGED


def convert_metrics(info: Info) -> dict[str, Any]:
    """Convert a step's metrics to Python numbers, without the status."""
    return {name: value.item() for name, value in info.items() if name != "status"}
