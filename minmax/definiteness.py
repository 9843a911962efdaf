"""The signs of the Hessian's diagonal blocks and of its Schur complement, at a stationary point.

Each matrix M is scaled to D M D with a diagonal D before its smallest eigenvalue is compared with rounding
error. That keeps the signs of the eigenvalues, and stops a stiff coordinate from hiding a flat one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minmax.curvature import Lanczos, MatVec
from minmax.game import Game
from minmax.keys import Key
from minmax.stationarity import (
    PROBE_COUNT,
    Hessian,
    NotConvergedError,
    Point,
    build_matrix,
    compute_row_scale,
    estimate_row_norms,
    sample_probe,
    to_float64,
)

MAX_SCALING_PASSES = 8
VANISHING_RATIO = 1 / 16


class Curvature(Enum):
    """The sign of the smallest eigenvalue of a symmetric matrix."""

    POSITIVE = auto()
    NEGATIVE = auto()
    DEGENERATE = auto()
    NOT_CONVERGED = auto()
    CONSTRAINED = auto()  # the player is on the boundary of its feasible set, where the sign does not decide

    @property
    def is_minimum(self) -> bool | None:
        return {Curvature.POSITIVE: True, Curvature.NEGATIVE: False}.get(self)


class MinEigenvalue(NamedTuple):
    value: float
    residual: float  # ‖Mv − λv‖
    matrix_norm: float
    converged: bool


def has_vanished(value: float, neighbor_value: float) -> bool:
    """Test whether an eigenvalue tends to zero at the stationary point, as the curvature of x³ does."""
    return abs(value) < VANISHING_RATIO * abs(neighbor_value)


def find_min_eigenvalue(hessian: Hessian, player: str, multiply: MatVec, max_products: int) -> MinEigenvalue:
    """Find the smallest eigenvalue of the symmetric map `multiply` on the coordinates of `player`.

    It is NaN if the matrix is not finite, and an upper bound if Lanczos reaches `max_products`.
    """
    size = hessian.sizes[player]
    if hessian.is_dense:
        matrix = build_matrix(multiply, size)
        if not matrix.isfinite().all():
            return MinEigenvalue(math.nan, math.nan, math.nan, converged=False)
        values, vectors = torch.linalg.eigh(matrix)
        residual = (matrix @ vectors[:, 0] - values[0] * vectors[:, 0]).norm()
        return MinEigenvalue(float(values[0]), float(residual), float(values.abs().max()), converged=True)

    # Lanczos computes in the player's dtype, so the matrix is normalised to keep squares within its range.
    probe = sample_probe(size, 0)
    unit, product_norms = float(multiply(probe).norm() / probe.norm()) or 1.0, []

    def multiply_normalized(vector: Tensor) -> Tensor:
        product = multiply(to_float64(vector))
        product_norms.append(float(product.norm()))
        return (product / unit).to(vector)

    # A random start holds only 1/√n of any one eigenvector, and a larger residual could hide that much.
    solver = Lanczos(tol=1e-3 / math.sqrt(size), products=max_products)
    start, key = torch.zeros_like(getattr(hessian.point, player)), hessian.key.fold("xy".index(player))
    value, _, residual = solver.find_min_eigenpair(multiply_normalized, start, key)
    converged = len(product_norms) < max_products
    return MinEigenvalue(unit * float(value), unit * float(residual), max(product_norms), converged)


class _MatrixSum(NamedTuple):
    """A symmetric matrix as a sum of terms. Its rounding error is relative to the terms, which may cancel."""

    terms: Sequence[MatVec]
    relative_error: float

    @classmethod
    def from_block(cls, hessian: Hessian, player: str) -> "_MatrixSum":
        return cls([hessian.get_loss_block(player)], hessian.relative_error)

    def multiply_vector(self, vector: Tensor) -> Tensor:
        return torch.stack([term(vector) for term in self.terms]).sum(0)

    def apply_scale(self, scale: Tensor) -> "_MatrixSum":
        def multiply_scaled(term: MatVec, vector: Tensor) -> Tensor:
            return scale * term(scale * vector)

        return self._replace(terms=[partial(multiply_scaled, term) for term in self.terms])

    def estimate_row_norms(self, size: int) -> Tensor:
        return torch.stack([estimate_row_norms(term, size) for term in self.terms]).sum(0)

    def compute_scale(self, size: int, max_products: int) -> Tensor:
        """Return the diagonal of a D that equilibrates the rows of D M D, by Ruiz's iteration."""
        scale = torch.ones(size, dtype=torch.float64, device="cpu")
        for _ in range(min(MAX_SCALING_PASSES, max_products // PROBE_COUNT)):
            row_scale = compute_row_scale(self.apply_scale(scale).estimate_row_norms(size))
            if not row_scale.max() > 2:
                break
            scale = scale * row_scale.sqrt()
        return scale


class CurvatureClassifier:
    """Classifies curvature at the stationary `point` that Newton's method reached from `start`.

    Newton's method only approaches a degenerate stationary point, so a small curvature of either sign remains
    where it stops. That is recognised by being far smaller than at a neighbour within `tolerance` of `start`.
    """

    def __init__(
        self, game: Game, start: Point, point: Point, key: Key, tolerance: float, max_products: int
    ) -> None:
        self.game, self.point, self.key, self.max_products = game, point, key, max_products
        self.constrained_players = [p for p in "xy" if _is_near_boundary(game, point, p, tolerance)]
        coordinates = start.to_vector()
        # The gradient of x³ is lost in rounding within √eps of its root, where Newton's method cannot move.
        offset = (32 * math.sqrt(start.machine_epsilon) * coordinates.abs()).clamp(max=tolerance)
        self.neighbor = start.add_step(offset * sample_probe(len(offset), 0))
        if not game.value(*self.neighbor, key).isfinite():
            self.neighbor = start

    def iterate_hessians(self) -> Iterator[Hessian]:
        """Yield the Hessian at the neighbour, then at the stationary point, which invalidates the first."""
        for point in self.neighbor, self.point:
            yield Hessian(self.game, point, self.key)

    def classify_player(self, player: str) -> Curvature:
        """Classify ∇²xx f, or −∇²yy f."""
        if player in self.constrained_players:
            return Curvature.CONSTRAINED
        return self._classify_matrix(player, partial(_MatrixSum.from_block, player=player))

    def classify_schur_complement(self) -> Curvature:
        """Classify ∇²xx f − ∇²xy f (∇²yy f)⁻¹ ∇²yx f, the Hessian of max_y f. Requires ∇²yy f ≺ 0."""
        if self.constrained_players:
            return Curvature.CONSTRAINED
        try:
            return self._classify_matrix("x", partial(_build_schur_complement, self.max_products))
        except NotConvergedError:
            return Curvature.NOT_CONVERGED

    def _classify_matrix(self, player: str, build: Callable[[Hessian], _MatrixSum]) -> Curvature:
        size, scale, eigenvalues = len(getattr(self.point, player)), None, []
        for hessian in self.iterate_hessians():
            matrix = build(hessian)
            scale = matrix.compute_scale(size, self.max_products) if scale is None else scale
            matrix = matrix.apply_scale(scale)
            eigenvalue = find_min_eigenvalue(hessian, player, matrix.multiply_vector, self.max_products)
            eigenvalues.append(eigenvalue)
        neighbor, eigenvalue = eigenvalues
        term_norm = float(matrix.estimate_row_norms(size).max())
        error = matrix.relative_error * max(eigenvalue.matrix_norm, term_norm)
        is_significant = abs(eigenvalue.value) > error and not has_vanished(eigenvalue.value, neighbor.value)
        # An estimate is the curvature along some direction, so a negative one decides before convergence.
        if is_significant and eigenvalue.value < 0:
            return Curvature.NEGATIVE
        if not eigenvalue.converged:
            return Curvature.NOT_CONVERGED
        if is_significant and eigenvalue.value > error + eigenvalue.residual:
            return Curvature.POSITIVE
        return Curvature.DEGENERATE


def _is_near_boundary(game: Game, point: Point, player: str, tolerance: float) -> bool:
    """Test whether `player`'s projection moves either of two opposite points about `tolerance` away."""
    if not getattr(game, player).project:
        return False
    coordinates = point.to_vector(player)
    rounding_error = 16 * point.machine_epsilon * float(coordinates.abs().max())
    offset = max(tolerance, 16 * rounding_error) * sample_probe(len(coordinates), 0)
    for neighbor in point.add_step(offset, player), point.add_step(-offset, player):
        change = neighbor.apply_projections(game, player).to_vector(player) - neighbor.to_vector(player)
        if change.abs().max() > max(rounding_error, tolerance / 1000):
            return True
    return False


def _build_schur_complement(max_products: int, hessian: Hessian) -> _MatrixSum:
    block_y = _MatrixSum.from_block(hessian, "y")
    scale = block_y.compute_scale(hessian.sizes["y"], max_products)
    multiply_y = block_y.apply_scale(scale).multiply_vector
    eigenvalue = find_min_eigenvalue(hessian, "y", multiply_y, max_products)
    if not eigenvalue.value > 0:
        raise NotConvergedError
    if hessian.is_dense:
        solve_y: MatVec = torch.linalg.inv(build_matrix(multiply_y, hessian.sizes["y"])).mv
    else:
        solve_y = partial(_solve_positive_definite, multiply_y, hessian.relative_error, max_products)

    def multiply_response_term(vector: Tensor) -> Tensor:
        response = scale * solve_y(scale * hessian.multiply_block("y", "x", vector))
        return hessian.multiply_block("x", "y", response)

    condition_number = eigenvalue.matrix_norm / eigenvalue.value
    terms = [hessian.get_loss_block("x"), multiply_response_term]
    return _MatrixSum(terms, hessian.relative_error * condition_number)


def _solve_positive_definite(multiply: MatVec, tolerance: float, max_products: int, target: Tensor) -> Tensor:
    """Solve M v = target by conjugate gradients, to a relative residual of `tolerance`."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(max_products):
        if residual.norm() <= tolerance * target.norm():
            return solution
        image, square = multiply(direction), residual @ residual
        step_size = square / (direction @ image)
        solution, residual = solution + step_size * direction, residual - step_size * image
        direction = residual + (residual @ residual) / square * direction
    raise NotConvergedError
