"""The accept/reject algorithm: Keswani, Mangoubi, Sachdeva and Vishnoi (2022)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from minmax import checks
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.base import Info, Method, State, Status
from minmax.rules import TensorDict

MAX_ASCENT_STEPS = 10_000  # without `k`
MIN_ASCENT_MOVE = 1e-5  # without `eps` and `k`, the ascent ends at the first step that moves y less than this
UNBOUNDED_VALUE = 1e30  # an ascent that passes this value is taken to be unbounded, well before it overflows
UNBOUNDED_DISTANCE = 1e12  # how far along the gradient an unfinished ascent is tested for linear growth


class Response(NamedTuple):
    """The result of y's ascent from one x."""

    state: State
    value: Tensor  # the estimate of L(x, y): +inf if the ascent is unbounded, NaN if it failed
    reached_max_steps: bool = False

    def check_finite(self) -> Tensor:
        return self.value.isfinite() & (self.state.x.sum() + self.state.y.sum()).isfinite()


class Decision(NamedTuple):
    """The outcome of the acceptance test, as boolean scalars."""

    accepted: Tensor
    finite: Tensor  # the proposal's value and weights are finite
    first: Tensor  # no earlier proposal was accepted
    unbounded: Tensor  # y's ascent has no maximum, from the proposal or from the current x


@dataclass(frozen=True, kw_only=True)
class AcceptReject(Method):
    """Propose x' = x + Δ, let y ascend f(x', ·), and keep the pair only if that lowers L by more than δ.

    L(x, y) is the value that the ascent reaches from y. The first proposal is always accepted, and the
    algorithm halts after 1/ω rejections in a row. The defaults are this rule, as the talk states it.

    Attributes:
        sigma: Δ is Gaussian with this standard deviation. Without it, Δ is a step of x's rule.
        eps: y ascends until ‖∇y f‖ < eps.
        k: y takes k steps, or at most k if `eps` is given too. With neither, `solve` ascends until a step
            moves y less than 1e-5, and `Trainer` takes k = 1, since a noisy gradient never vanishes.
        delta: the minimum improvement that is accepted.
        omega: halt after 1/omega rejections in a row; None never halts.
        compare: what L(x', y) is compared with. "response" is L(x, y), by the same ascent on the same
            batches. "accepted" is the last accepted value: the same on a deterministic f once y is
            stationary, but on a noisy f one low batch blocks all later proposals. The released code uses
            "previous", the last proposal's value, and "fresh", f(x, y) on a batch of its own.
        reverse: accept when the value rises, as the released code does on the mixture.
        undo: what a rejection discards of the proposal: "x", both "players", or "all", which includes the
            rules' state. With compare="response", y's ascent from the unmoved x replaces a discarded one.
        skip: accept untested on every skip-th iteration, or with a probability given as a function of t.
        simultaneous: y's first step shares the point and batch of x's gradient step.
        reuse_value: test the value that y's last step computed, and save an evaluation.
    """

    sigma: float | None = None
    eps: float | None = None
    k: int | None = None
    delta: float = 0.0
    omega: float | None = 0.02
    compare: Literal["response", "accepted", "previous", "fresh"] = "response"
    reverse: bool = False
    undo: Literal["x", "players", "all"] = "players"
    skip: int | Callable[[Tensor], Tensor] | None = None
    simultaneous: bool = False
    reuse_value: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, interval in (("sigma", "(0, inf)"), ("eps", "(0, inf)"), ("omega", "(0, 1]")):
            if getattr(self, name) is not None:
                checks.check_number(name, getattr(self, name), interval)
        for name in ("k", "skip"):
            if getattr(self, name) is not None and not (name == "skip" and callable(self.skip)):
                checks.check_count(name, getattr(self, name))
        for name in ("reverse", "simultaneous", "reuse_value"):
            checks.check_choice(name, getattr(self, name), (True, False))
        checks.check_number("delta", self.delta, "[0, inf)")
        checks.check_choice("compare", self.compare, ("response", "accepted", "previous", "fresh"))
        checks.check_choice("undo", self.undo, ("x", "players", "all"))
        if self.sigma and self.simultaneous:
            raise ValueError("simultaneous needs gradient proposals: omit sigma")

    def init(self, x: Tensor, y: Tensor) -> State:
        state = super().init(x, y)
        counters = {"accepts": state.t.clone(), "rejections": state.t.clone()}
        return state._replace(carry={"reference": x.new_full((), math.inf), **counters})

    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        # 1. Propose x' = x + Δ.
        proposal, last_value = self.sample_proposal(game, state, key.fold(0))
        # 2. Let y respond, which estimates L(x', y), and obtain the value to compare it with.
        response = self.compute_response(game, proposal, last_value, key)
        reference = self.compute_reference(game, state, proposal, last_value, key)
        # 3. Test whether L fell by more than δ.
        passed = self.test_proposal(game, response, reference, key)
        decision = self._decide_acceptance(state, response, reference, passed, key)
        # 4. Select the proposal or the current point.
        next_state = self.select_state(game, state, response, reference, decision)
        # 5. Halt after 1/ω rejections in a row.
        status = self.check_halting(next_state, response, reference, decision)
        info = {"value": response.value, "reference": reference.value, "accepted": decision.accepted}
        return next_state, info | {"status": status}

    def sample_proposal(self, game: Game, state: State, key: Key) -> tuple[State, Tensor]:
        """Return the state with x' = x + Δ, Δ ~ Q, and the value of f that sampling computed, or NaN."""
        if self.sigma is None:
            return self.update_x(game, state, key, self.simultaneous)
        x = state.x + self.sigma * key.normal(len(state.x), like=state.x)
        return state._replace(x=game.x.apply_projection(x)), x.new_full((), math.nan)

    def compute_response(self, game: Game, state: State, last_value: Tensor, key: Key) -> Response:
        """Run y's ascent on f(state.x, ·). `last_value` is the value that `sample_proposal` returned."""
        if self.eps or not (self.k or game.noisy):
            return self._ascend_until_stationary(game, state, key.fold(1))
        step_count = (self.k or 1) - self.simultaneous
        state, last_value = self.run_ascent_steps(game, state, last_value, key.fold(1), step_count)
        return Response(state, last_value if self.reuse_value else game.value(state.x, state.y, key.fold(2)))

    def compute_reference(
        self, game: Game, state: State, proposal: State, last_value: Tensor, key: Key
    ) -> Response:
        """Return the value that `compare` names, with the state at the unmoved x that it belongs to."""
        if self.compare == "response":
            return self.compute_response(game, proposal._replace(x=state.x), last_value, key)
        if self.compare == "fresh":
            return Response(state, game.value(state.x, state.y, key.fold(3)))
        return Response(state, state.carry["reference"])

    def test_proposal(self, game: Game, response: Response, reference: Response, key: Key) -> Tensor:
        """Return whether `response` improves on `reference` by more than δ, as a boolean scalar."""
        if self.reverse:
            passed = response.value > reference.value + self.delta
        elif self.compare == "response" and game.eager and not game.noisy:
            passed = self.estimate_gain(game, response, reference, key) > self.delta
        else:
            passed = response.value < reference.value - self.delta
        if game.noisy and self.compare == "response" and not self.delta:
            passed |= response.value == reference.value  # a half-precision f rounds most gains to zero
        return passed

    def estimate_gain(self, game: Game, response: Response, reference: Response, key: Key) -> Tensor:
        """Return L(x, y) − L(x', y), from ∇x f if the values' rounding error could decide the test.

        The trapezoidal rule is exact on a quadratic, and does not depend on a constant term of f.
        """
        gain = reference.value - response.value
        rounding_error = 4 * torch.finfo(gain.dtype).eps * reference.value.abs()
        if not (gain.isfinite() and (gain - self.delta).abs() <= rounding_error):
            return gain
        old, new = reference.state, response.state
        old_gradient, new_gradient = (game.gradient(at.x, at.y, key.fold(2), "x")[1] for at in (old, new))
        return (old_gradient + new_gradient) @ (old.x - new.x) / 2

    def select_state(
        self, game: Game, state: State, response: Response, reference: Response, decision: Decision
    ) -> State:
        """Return the next state: the response if it was accepted, and otherwise what `undo` specifies."""
        select = partial(_select_tensors, game.eager)
        accepted, finite, new = decision.accepted, decision.finite, response.state
        keep_x = accepted | decision.unbounded  # so that an unbounded run shows the direction of y
        keep_y = finite | keep_x if self.undo == "x" else keep_x
        # A traced run ends at a non-finite gradient step, so it need not spend passes guarding the moments.
        keep_memory_x = accepted if self.undo == "all" else finite if game.eager or self.sigma else True
        keep_memory_y, fallback_y, fallback_memory_y = keep_memory_x, {"y": state.y}, state.memory_y
        if self.compare == "response" and self.undo != "x":
            # Without this ascent y would never become stationary, and every proposal would fail.
            keep_memory_y, is_valid = accepted, reference.check_finite()
            fallback_y = select(is_valid, {"y": reference.state.y}, fallback_y)
            fallback_memory_y = select(is_valid, reference.state.memory_y, fallback_memory_y)
        keep_value = finite if self.compare == "previous" else accepted
        return state._replace(
            x=select(keep_x, {"x": new.x}, {"x": state.x})["x"],
            y=select(keep_y, {"y": new.y}, fallback_y)["y"],
            memory_x=select(keep_memory_x, new.memory_x, state.memory_x),
            memory_y=select(keep_memory_y, new.memory_y, fallback_memory_y),
            carry={
                "reference": torch.where(keep_value, response.value, reference.value),
                "accepts": state.carry["accepts"] + accepted,
                "rejections": torch.where(accepted, 0, state.carry["rejections"] + 1),
            },
        )

    def check_halting(
        self, state: State, response: Response, reference: Response, decision: Decision
    ) -> Tensor:
        """Return the `Status` of the run at the selected `state`, as an integer scalar."""
        halted = state.carry["rejections"] >= (math.ceil(1 / self.omega - 1e-9) if self.omega else 2**62)
        # A random proposal may leave the domain of f once; a gradient step that does so will do it again.
        if self.sigma:
            diverged = halted & (decision.first | reference.value.isnan())
        else:
            diverged = ~decision.finite & ~response.value.isposinf()
        ascent = reference if self.compare == "response" else response
        halt_status = Status.MAX_STEPS if ascent.reached_max_steps else Status.CONVERGED
        status = torch.where(diverged, Status.DIVERGED, torch.where(halted, halt_status, Status.RUNNING))
        return torch.where(decision.unbounded, Status.UNBOUNDED, status)

    def _decide_acceptance(
        self, state: State, response: Response, reference: Response, passed: Tensor, key: Key
    ) -> Decision:
        """Accept a finite proposal that passed the test, is the first, or falls on a `skip` iteration."""
        finite, first = response.check_finite(), state.carry["accepts"] == 0
        accepted = passed | first
        if callable(self.skip):
            accepted |= key.fold(4).uniform(like=state.x) < self.skip(state.t)
        elif self.skip:
            accepted |= state.t % self.skip == 0
        unbounded = response.value.isposinf() & reference.value.isposinf()
        return Decision(finite & accepted, finite, first, unbounded)

    def _ascend_until_stationary(self, game: Game, state: State, key: Key) -> Response:
        initial_value, gradient = game.gradient(state.x, state.y, key, "y")
        value, threshold = initial_value, self.eps or 1.0
        residual = self._measure_ascent_residual(game, state, None, gradient)
        for _ in range(self.k or MAX_ASCENT_STEPS):
            if not (residual >= threshold and abs(float(value)) < UNBOUNDED_VALUE):
                break
            previous_y, state = state.y, self.ascend(game, state, gradient)
            value, gradient = game.gradient(state.x, state.y, key, "y")
            residual = self._measure_ascent_residual(game, state, previous_y, gradient)
        if residual < threshold:
            return Response(state, value)
        if not value >= initial_value or (math.isnan(residual) and value < UNBOUNDED_VALUE):
            return Response(state, value * math.nan)  # y's learning rate is too large, or f is NaN
        if value >= UNBOUNDED_VALUE or (not self.k and _grows_linearly(game, state, value, gradient, key)):
            return Response(state, torch.full_like(value, math.inf))
        return Response(state, value, reached_max_steps=not self.k)

    def _measure_ascent_residual(
        self, game: Game, state: State, previous_y: Tensor | None, gradient: Tensor
    ) -> float:
        """Return ‖∇y f‖ if `eps` is set, and otherwise y's last move divided by the minimum move."""
        if not self.eps:
            if previous_y is None:
                return math.inf if gradient.any() else 0.0
            rounding_error = 2 * torch.finfo(state.y.dtype).eps * float(previous_y.norm())
            return float((state.y - previous_y).norm()) / max(MIN_ASCENT_MOVE, rounding_error)
        gradient_norm = float(gradient.norm())
        if game.y.project and previous_y is not None:  # at a boundary the move vanishes, but not the gradient
            move_norm = float((state.y - previous_y).norm())
            if game.y.optimizer is None:
                lr = self.get_learning_rate(1, state)
            else:
                lr = max(float(group["lr"]) for group in game.y.optimizer.param_groups)
            return min(gradient_norm, move_norm / (lr or 1))
        return gradient_norm


def _select_tensors(
    eager: bool, condition: Tensor | bool, first: TensorDict, second: TensorDict
) -> TensorDict:
    """Return `first` if `condition` holds and otherwise `second`, without a branch unless `eager`."""
    if eager or isinstance(condition, bool):
        return first if condition else second
    return {name: torch.where(condition, first[name], second[name]) for name in second}


def _grows_linearly(game: Game, state: State, value: Tensor, gradient: Tensor, key: Key) -> bool:
    """Test f far along `gradient`, since a linear ascent never reaches UNBOUNDED_VALUE."""
    distant_y = game.y.apply_projection(state.y + gradient / gradient.norm() * UNBOUNDED_DISTANCE)
    return bool(game.value(state.x, distant_y, key) - value > 1e-4 * UNBOUNDED_DISTANCE * gradient.norm())
