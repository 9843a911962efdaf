"""Variants of accept/reject that serve only as controls, each with one of its five steps replaced."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from torch import Tensor

from minmax import checks
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.accept_reject import AcceptReject, Response
from minmax.methods.base import State


class Control(AcceptReject):
    FIXED_SETTINGS: ClassVar[dict[str, Any]] = {}  # these override the settings of the controlled method

    @classmethod
    def from_method(cls, method: AcceptReject, **changes: Any) -> Self:
        """Return the control for `method`, with `changes` applied to its settings."""
        settings = {setting.name: getattr(method, setting.name) for setting in fields(method)}
        return cls(**settings | cls.FIXED_SETTINGS | changes)


@dataclass(frozen=True, kw_only=True)
class RandomAccept(Control):
    """Replaces the test: a proposal passes with `accept_probability`, independently of f."""

    stored_name = "Coin"
    FIXED_SETTINGS: ClassVar[dict[str, Any]] = {"delta": 1e30}  # unused, but part of the records' checksums

    accept_probability: float = field(metadata={"stored_name": "heads"})

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("heads", self.accept_probability, "[0, 1]")

    def test_proposal(self, game: Game, response: Response, reference: Response, key: Key) -> Tensor:
        return key.fold(4).fold(0).uniform(like=response.state.x) < self.accept_probability


@dataclass(frozen=True, kw_only=True)
class SameBatchTest(Control):
    """Replaces the response: it is evaluated on the reference's batch, so the batch's noise cancels."""

    stored_name = "Paired"
    FIXED_SETTINGS: ClassVar[dict[str, Any]] = {"compare": "fresh", "reuse_value": True}

    def compute_response(self, game: Game, state: State, last_value: Tensor, key: Key) -> Response:
        state = super().compute_response(game, state, last_value, key).state
        return Response(state, game.value(state.x, state.y, key.fold(3)))  # the batch of the "fresh" value
