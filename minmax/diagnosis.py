"""Classification of a point by the second-order conditions of Adolphs et al. (2019) and Jin et al. (2020)."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from minmax import checks
from minmax.adapters.problem import Function, Problem, Projections
from minmax.definiteness import Curvature, CurvatureClassifier, find_min_eigenvalue, has_vanished
from minmax.keys import Key
from minmax.stationarity import (
    DEFAULT_TOLERANCE,
    Hessian,
    NotConvergedError,
    Point,
    build_matrix,
    compute_gradient,
    find_stationary_point,
)

Verdicts = tuple[bool | None, bool | None, bool | None]  # is_local_saddle, is_local_minimax, gda_stable

NEWTON_PRODUCT_FACTOR = 10  # a linear solve with the indefinite Hessian converges slower than an eigen-solve

# Why a curvature is not positive, in order of precedence. `subject` names a player.
EXPLANATIONS = {
    Curvature.NEGATIVE: "{subject} can improve along a direction of curvature",
    Curvature.CONSTRAINED: "constrained: {subject} is stationary on the boundary of its feasible set, where "
    "the Hessian of f does not decide",
    Curvature.NOT_CONVERGED: "the eigenvalue of {subject} has not converged: allow more products",
    Curvature.DEGENERATE: "degenerate: {subject} has a direction of vanishing curvature",
}


@dataclass(frozen=True)
class Diagnosis:
    """The measurements at one point, and verdicts that are None where the measurements cannot decide."""

    grad_norm: float
    min_eig_x: float  # of ∇²xx f
    max_eig_y: float  # of ∇²yy f
    residuals: tuple[float, float]  # ‖Hv − λv‖ of those two
    is_local_saddle: bool | None  # stationary, with x at a strict minimum and y at a strict maximum
    gda_stable: bool | None  # stationary, and attracts GDA with equal, small enough learning rates
    reason: str  # for `is_stationary`, `is_local_saddle` and `is_local_minimax`
    jacobian_eigenvalues: tuple[complex, ...] | None  # of the field (−∇x f, ∇y f), for small problems
    is_stationary: bool | None  # within `tol` of a stationary point
    is_local_minimax: bool | None  # stationary, y at a strict maximum, x at a strict minimum of max_y f


def diagnose(
    f: Function,
    x: Any,
    y: Any,
    batch: Any = None,
    *,
    project: Projections = None,
    tol: float = DEFAULT_TOLERANCE,
    products: int = 300,
    seed: int = 0,
) -> Diagnosis:
    """Test whether (x, y) is a local saddle or a local minimax point of f, and whether it attracts GDA.

    Args:
        f: called as f(x, y), or as f(x, y, batch) if there is a batch.
        x, y: numbers, arrays or tensors as for `solve`, or players as for `Trainer`. They are left unchanged.
        batch: passed to f unchanged.
        project: as for `solve` or `Trainer`. A point is then stationary if its projected gradient is zero.
        tol: the largest distance from (x, y) to a stationary point.
        products: the limit of Hessian-vector products for each eigen-solve and each solve with ∇²yy f. A
            Newton step may take ten times as many.
        seed: fixes f's noise, which is the same for all products, and the eigen-solver's initial vector.

    Returns:
        The gradient norm and eigenvalues at (x, y), and the verdicts on the stationary point within `tol`.
    """
    checks.check_number("tol", tol)
    checks.check_count("products", products)
    checks.check_seed(seed)
    key = Key(int(seed))
    with Problem.from_point(f, x, y, batch, project) as problem:
        game, point = problem.create_game(), Point(problem.x.start, problem.y.start)
        grad_norm = float(compute_gradient(game, point, key, "xy").norm())
        _require_finite("f or its gradient", float(game.value(*point, key)), grad_norm)
        hessian = Hessian(game, point, key)
        eigen_x = find_min_eigenvalue(hessian, "x", hessian.get_loss_block("x"), products)
        eigen_y = find_min_eigenvalue(hessian, "y", hessian.get_loss_block("y"), products)
        _require_finite("f's Hessian", eigen_x.value, eigen_y.value)
        spectrum = _compute_jacobian_spectrum(hessian) if hessian.is_dense else None

        is_stationary: bool | None = None
        stationary_point: Point | None = point
        with suppress(NotConvergedError):
            stationary_point = find_stationary_point(game, point, key, tol, NEWTON_PRODUCT_FACTOR * products)
            is_stationary = stationary_point is not None
        # If both players' curvatures are at least μ > 0, the Newton step is at most ‖∇f‖ / μ long.
        min_curvature = min(eigen.value - eigen.residual for eigen in (eigen_x, eigen_y))
        if is_stationary is None and project is None and grad_norm <= tol * min_curvature:
            is_stationary = True

        verdicts: Verdicts = False, False, False
        reason = f"not stationary: no stationary point within tol = {tol:g}"
        if project is None:
            reason += "; if x or y is constrained, pass project"
        if stationary_point is not None:
            classifier = CurvatureClassifier(game, point, stationary_point, key, tol, products)
            verdicts, reason = _classify_point(classifier, hessian.is_dense)

    # A point that may not be stationary gets no positive verdict.
    is_saddle, is_minimax, is_stable = (verdict and is_stationary for verdict in verdicts)
    if is_stationary is None and None in (is_saddle, is_minimax):
        reason = "the Newton step has not converged: allow more products"
    return Diagnosis(
        grad_norm=grad_norm,
        min_eig_x=eigen_x.value + 0.0,  # adding zero removes the sign of −0.0
        max_eig_y=0.0 - eigen_y.value,
        residuals=(eigen_x.residual, eigen_y.residual),
        is_local_saddle=is_saddle,
        gda_stable=is_stable,
        reason=reason,
        jacobian_eigenvalues=spectrum,
        is_stationary=is_stationary,
        is_local_minimax=is_minimax,
    )


def _require_finite(name: str, *values: float) -> None:
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{name} is not finite at this point")


def _classify_point(classifier: CurvatureClassifier, is_dense: bool) -> tuple[Verdicts, str]:
    curvatures = {player: classifier.classify_player(player) for player in "xy"}
    is_saddle, reason = _decide_saddle(curvatures)
    if is_saddle:
        # The Schur complement is at least ∇²xx f, and the Jacobian's symmetric part is negative definite.
        return (True, True, True), reason
    is_stable = _decide_gda_stability(classifier) if is_dense and not classifier.constrained_players else None
    subject, curvature = "y", curvatures["y"]
    if curvature is Curvature.POSITIVE:
        subject, curvature = "x under y's response", classifier.classify_schur_complement()
    if curvature is Curvature.POSITIVE:
        saddle_verdict = "undecided as a local saddle" if is_saddle is None else "not a local saddle"
        reason = (
            "a local minimax point, with y at a strict maximum and x at a strict minimum under y's response; "
            f"{saddle_verdict} (for fixed y, {reason})"
        )
    elif curvature is not Curvature.CONSTRAINED or subject == "y":
        minimax_reason = EXPLANATIONS[curvature].format(subject=subject)
        reason = reason if minimax_reason == reason else f"{reason}; {minimax_reason}"
    return (is_saddle, curvature.is_minimum, is_stable), reason


def _decide_saddle(curvatures: dict[str, Curvature]) -> tuple[bool | None, str]:
    for curvature, explanation in EXPLANATIONS.items():
        for player in curvatures:
            if curvatures[player] is curvature:
                return curvature.is_minimum, explanation.format(subject=player)
    return True, "stationary, with x at a strict minimum and y at a strict maximum"


def _compute_jacobian_spectrum(hessian: Hessian) -> tuple[complex, ...]:
    """Return the eigenvalues of the Jacobian of (−∇x f, ∇y f), by increasing real part."""
    jacobian = build_matrix(hessian.multiply_vector, hessian.size)
    _require_finite("f's Hessian", float(jacobian.abs().max()))
    jacobian[: hessian.sizes["x"]] *= -1
    return tuple(sorted(torch.linalg.eigvals(jacobian).tolist(), key=lambda value: (value.real, value.imag)))


def _decide_gda_stability(classifier: CurvatureClassifier) -> bool | None:
    neighbor_spectrum, spectrum = map(_compute_jacobian_spectrum, classifier.iterate_hessians())
    growth_rate = spectrum[-1].real
    # The Jacobian is not symmetric, so rounding can move a repeated eigenvalue by its square root.
    error = math.sqrt(classifier.point.machine_epsilon) * max(map(abs, spectrum))
    if abs(growth_rate) <= error or has_vanished(growth_rate, neighbor_spectrum[-1].real):
        return None
    return growth_rate < 0
