"""When a run of `solve` ends, and with which status."""

import math
from typing import Any

import torch
from torch import Tensor

from minmax.game import Game
from minmax.keys import Key
from minmax.methods.accept_reject import AcceptReject
from minmax.methods.base import Info, Method, State, Status, get_status
from minmax.stationarity import (
    DEFAULT_TOLERANCE,
    Point,
    compute_gradient,
    compute_projected_gradient,
    is_near_stationary_point,
)

# Distances from the origin, as multiples of the initial one.
DIVERGENCE_RATIO = 1e20  # the run stops
FINAL_GROWTH_RATIO = 1e6  # at the step limit, the run has diverged if it is still growing

MAX_STEP_HALVINGS = 60
MAX_LIST_SIZE = 128  # up to this many coordinates, Python computes a norm faster than two kernel calls


class TerminationMonitor:
    """Decides the status after each step of `method`, given the `tol` and `steps` of `solve`.

    It has a `game` and a `key` of its own, so that its evaluations are not counted as the method's.
    """

    def __init__(
        self, method: Method, game: Game, start: State, key: Key, tolerance: float | None, max_steps: int
    ) -> None:
        self.game, self.key = game, key
        self._tolerance, self._max_steps = tolerance, max_steps
        self._accept_reject = method if isinstance(method, AcceptReject) else None
        self._machine_epsilon = Point(start.x, start.y).machine_epsilon
        self._norms = [_compute_norm(start.x, start.y)]
        self._initial_scale = max(1.0, self._norms[0])
        self._step_count = self._next_test_step = 0

    def check_step(self, old: State, new: State, info: Info) -> Status:
        """Return the status after the step from `old` to `new`, which reported `info`."""
        self._step_count += 1
        self._norms.append(_compute_norm(new.x, new.y))
        status = get_status(info)
        if status != Status.UNBOUNDED and not self._norms[-1] <= DIVERGENCE_RATIO * self._initial_scale:
            return Status.DIVERGED
        if self._accept_reject:
            return self._check_accept_reject_step(self._accept_reject, old, new, status)
        if "status" not in info and status == Status.RUNNING:
            tolerance = compute_default_tolerance(self._norms[-1], self._machine_epsilon)
            if self._has_converged(old, new, tolerance):
                return Status.CONVERGED
        return status

    def is_growing(self) -> bool:
        """Apply `has_grown` to the iterates so far."""
        return has_grown(self._norms[-1], self._norms[len(self._norms) // 2], self._initial_scale)

    def _has_converged(self, old: State, new: State, default_tolerance: float) -> bool:
        """Require a short move too, since CESP may be leaving the stationary point."""
        tolerance = max_move = self._tolerance or default_tolerance
        if not self._tolerance and self._step_count < self._max_steps:
            max_move = self._machine_epsilon * self._norms[-1]
        previous_norm, norm = self._norms[-2:]
        if abs(norm - previous_norm) > max_move + 1000 * self._machine_epsilon * norm:
            return False  # by the triangle inequality, without computing the move
        if _compute_norm(new.x - old.x, new.y - old.y) > max_move or not self._schedule_test():
            return False
        return is_near_stationary_point(self.game, Point(new.x, new.y), self.key, tolerance)

    def _schedule_test(self) -> bool:
        """Allow a stationarity test at the last step, and otherwise at geometrically growing intervals."""
        if self._step_count < min(self._next_test_step, self._max_steps):
            return False
        self._next_test_step = self._step_count + 1 + self._step_count // 10
        return True

    def _check_accept_reject_step(
        self, method: AcceptReject, old: State, new: State, status: Status
    ) -> Status:
        # An ascent that ends at ‖∇y f‖ < eps limits the precision of both players.
        tolerance = self._tolerance or DEFAULT_TOLERANCE * (10 if method.eps else 1)
        if status == Status.RUNNING and seeks_stationary_point(method) and method.omega:
            return Status.CONVERGED if self._has_converged(old, new, tolerance) else status
        if status != Status.CONVERGED:
            return status

        point, y_has_moved = Point(new.x, new.y), not torch.equal(old.y, new.y)
        if y_has_moved and not self._schedule_test():
            return Status.RUNNING
        if not is_y_stationary(method, self.game, point, self.key, tolerance):
            return Status.RUNNING if y_has_moved else Status.STALLED
        if not seeks_stationary_point(method) and not is_proposal_defective(method, self.game, new, self.key):
            return Status.CONVERGED
        if is_near_stationary_point(self.game, point, self.key, tolerance):
            return Status.CONVERGED
        # A proposal that fails beside an inexact response may pass once y's ascent has finished.
        y_is_final = not y_has_moved or is_y_stationary(method, self.game, point, self.key, tolerance / 1000)
        return Status.STALLED if y_is_final else Status.RUNNING


def compute_default_tolerance(norm: float, machine_epsilon: float) -> float:
    """Return the distance to a stationary point that counts as convergence, at a point of length `norm`."""
    return min(max(1e-6, 1000 * machine_epsilon * max(1.0, norm)), DEFAULT_TOLERANCE)


def has_grown[Norm: (float, Tensor)](norm: Norm, halfway_norm: Norm, initial_scale: Norm) -> Any:
    """Test whether the last iterate is far from the origin, and grew tenfold in the run's second half."""
    return (norm > FINAL_GROWTH_RATIO * initial_scale) & (norm > 10 * halfway_norm)


def seeks_stationary_point(method: AcceptReject) -> bool:
    """Test for gradient proposals with δ = 0, which are accepted all the way to a stationary point."""
    return not method.sigma and not method.delta


def compute_gradient_norm_y(game: Game, point: Point, key: Key) -> float:
    """Return ‖∇y f‖, or the norm of the projected gradient if y has a projection."""
    if game.y.project:
        return float(compute_projected_gradient(game, point, key, "y").value.norm())
    return float(compute_gradient(game, point, key, "y").norm())


def is_y_stationary(method: AcceptReject, game: Game, point: Point, key: Key, tolerance: float) -> bool:
    """Test ‖∇y f‖ ≤ `method.eps` or, without `eps`, that f(x, ·) is stationary within `tolerance` of y."""
    if method.eps:
        return compute_gradient_norm_y(game, point, key) <= method.eps
    return is_near_stationary_point(game, point, key, tolerance, "y")


def is_proposal_defective(method: AcceptReject, game: Game, state: State, key: Key) -> bool:
    """Test whether proposals from `state` fail by overshoot or rounding, rather than for lack of a gain of δ.

    That is so if the step leaves x unchanged before its projection, if rounding hides its gain, or if it is a
    gradient step of which some fraction gains more than δ.
    """
    proposal, last_value = method.sample_proposal(game, state, key.fold(0))
    step = proposal.x - state.x
    if not step.any() and not _has_unprojected_step(method, game, state, key.fold(0)):
        return True
    value, gradient = game.gradient(state.x, state.y, key.fold(0), "x")
    if method.sigma:
        # With compare="response" the test already takes a gain that rounding hides from the gradients.
        rounding_error = torch.finfo(value.dtype).eps * abs(float(value))
        typical_gain = method.sigma * float(gradient.norm())
        return method.compare != "response" and rounding_error > max(method.delta, typical_gain / 100)
    if not method.delta:
        return True  # away from a stationary point, a sufficiently short gradient step always gains
    reference = method.compute_response(game, proposal._replace(x=state.x), last_value, key)
    for _ in range(MAX_STEP_HALVINGS):
        if not abs(gradient @ step) > method.delta:
            break
        response = method.compute_response(game, proposal._replace(x=state.x + step), last_value, key)
        if method.estimate_gain(game, response, reference, key) > method.delta:
            return True
        step = step / 2
    return False


def _has_unprojected_step(method: AcceptReject, game: Game, state: State, key: Key) -> bool:
    """Test whether the proposal of `key` moves x when x's projection is disabled."""
    project, game.x.project = game.x.project, None
    try:
        return not torch.equal(method.sample_proposal(game, state, key)[0].x, state.x)
    finally:
        game.x.project = project


def _compute_norm(x: Tensor, y: Tensor) -> float:
    if x.numel() + y.numel() <= MAX_LIST_SIZE:
        return math.hypot(*x.tolist(), *y.tolist())
    return math.hypot(*(float(torch.linalg.vector_norm(part)) for part in (x, y)))
