"""A statistical test for the (ε, δ, ω, Q)-equilibrium of Keswani et al. (2022)."""

import math
from dataclasses import dataclass
from typing import Any

from minmax import checks
from minmax.adapters.problem import Function, Problem, Projections
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.accept_reject import AcceptReject
from minmax.stationarity import DEFAULT_TOLERANCE, Point, has_noise, is_near_stationary_point
from minmax.termination import compute_gradient_norm_y, is_proposal_defective, is_y_stationary

Z = 1.959963984540054  # the standard normal's 97.5% quantile


def compute_wilson_interval(successes: int, n: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a probability, from `successes` in `n` trials."""
    checks.check_count("successes", successes, 0)
    checks.check_count("n", n, max(1, successes))

    def compute_lower_bound(k: int) -> float:
        return (k + Z**2 / 2 - Z * math.sqrt(k * (n - k) / n + Z**2 / 4)) / (n + Z**2) if k else 0.0

    return compute_lower_bound(successes), 1 - compute_lower_bound(n - successes)


def decide_equilibrium(
    y_is_stationary: bool, improved: int, undecided: int, proposals: int, omega: float
) -> bool | None:
    """Decide whether a point is an equilibrium, from the counts of independent proposals in a `Certificate`.

    The verdict is None if the 95% interval of the probability of an improvement contains `omega`. A True
    verdict counts the `undecided` proposals as improvements.
    """
    if not y_is_stationary or compute_wilson_interval(improved, proposals)[0] > omega:
        return False
    return True if compute_wilson_interval(improved + undecided, proposals)[1] <= omega else None


@dataclass(frozen=True)
class Certificate:
    """Whether y has stopped ascending, and how often a new proposal still lowers L by more than δ."""

    grad_norm_y: float  # of the projected gradient, if y has a projection
    improved: int
    undecided: int  # proposals whose ascent failed or reached its step limit
    proposals: int  # 1 if the proposal is deterministic
    probability: float  # improved / proposals
    interval: tuple[float, float] | None  # Wilson's, at 95%; None if the proposal is deterministic
    is_equilibrium: bool | None  # None if the proposals cannot decide


def certify(
    f: Function,
    x: Any,
    y: Any,
    batch: Any = None,
    *,
    method: AcceptReject,
    project: Projections = None,
    proposals: int = 200,
    seed: int = 0,
) -> Certificate:
    """Test that y is stationary, and that a proposal improves on (x, y) with probability at most ω.

    A gradient proposal on an f without noise, such as on a fixed batch, is not random. It is evaluated once,
    and the verdict is about f on that batch alone.

    Args:
        f, x, y, batch, project: as for `diagnose`. The players are left unchanged.
        method: supplies ε, δ, ω, the proposals and y's ascent. Its rules start from their initial state.
            Without `eps`, y must be within 1e-3 of a stationary point of f(x, ·).
        proposals: the number of random proposals. A verdict of True needs at least 3.84/ω.
        seed: the proposals are independent of those that `solve` draws, even with the same seed.

    Returns:
        The counts, the interval of the probability, and the verdict.
    """
    if not isinstance(method, AcceptReject):
        raise ValueError(f"method must be an AcceptReject, which defines the equilibrium, not {method!r}")
    if method.omega is None:
        raise ValueError("omega must be set, as the probability to test against")
    checks.check_count("proposals", proposals)
    checks.check_seed(seed)
    root_key = Key(int(seed)).fold(-2)
    keys, point_key = [root_key.fold(index) for index in range(proposals)], root_key.fold(-1)
    with Problem.from_point(f, x, y, batch, project) as problem:
        game, point = problem.create_game(), Point(problem.x.start, problem.y.start)
        distance = float((point.apply_projections(game).to_vector() - point.to_vector()).norm())
        if not distance <= DEFAULT_TOLERANCE:
            raise ValueError(f"x and y must be feasible, but project moves them by {distance:g}")
        grad_norm_y = compute_gradient_norm_y(game, point, point_key)
        y_is_stationary = is_y_stationary(method, game, point, point_key, DEFAULT_TOLERANCE)
        if method.sigma or has_noise(game, point, [point_key, *keys]):
            outcomes = [_test_improvement(method, game, point, key) for key in keys]
            improved, undecided = outcomes.count(True), outcomes.count(None)
            interval = compute_wilson_interval(improved, proposals)
            verdict = decide_equilibrium(y_is_stationary, improved, undecided, proposals, method.omega)
        else:
            outcome = _test_deterministic_improvement(method, game, point, keys[0])
            improved, undecided, proposals, interval = int(outcome is True), int(outcome is None), 1, None
            verdict = y_is_stationary and (None if undecided else improved <= method.omega)
    return Certificate(grad_norm_y, improved, undecided, proposals, improved / proposals, interval, verdict)


def _test_improvement(method: AcceptReject, game: Game, point: Point, key: Key) -> bool | None:
    """Return whether one proposal lowers L by more than δ, or None if an ascent failed."""
    proposal, last_value = method.sample_proposal(game, method.init(*point), key.fold(0))
    response = method.compute_response(game, proposal, last_value, key)
    reference = method.compute_response(game, proposal._replace(x=point.x), last_value, key)
    if any(ascent.reached_max_steps or ascent.value.isnan() for ascent in (response, reference)):
        return None
    return bool(method.estimate_gain(game, response, reference, key) > method.delta)


def _test_deterministic_improvement(method: AcceptReject, game: Game, point: Point, key: Key) -> bool | None:
    """As `_test_improvement`, but None also if the step fails only by overshoot or rounding."""
    is_solution = is_near_stationary_point(game, point, key, DEFAULT_TOLERANCE)
    if is_solution and not method.delta:  # a step gains something at any distance, however small
        return False
    outcome = _test_improvement(method, game, point, key)
    if outcome is False and is_proposal_defective(method, game, method.init(*point), key):
        return False if is_solution else None
    return outcome
