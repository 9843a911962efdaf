"""Whether a point lies near a stationary point of f, decided by Newton's method.

A Newton step is a distance in the players' coordinates. Unlike the gradient's norm, it does not change when
f, or one player's part of f, is multiplied by a constant. Under a projection, the projected gradient replaces
the gradient.
"""

import math
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from minmax.constraints import ProjectedGradient
from minmax.curvature import MatVec
from minmax.game import Game, PlayerGradient
from minmax.keys import Key

DEFAULT_TOLERANCE = 1e-3  # the distance within which a point counts as stationary
MAX_DENSE_SIZE = 200  # up to this many coordinates, the Hessian is formed as a matrix
MAX_NEWTON_STEPS = 20
MAX_BASIS_ELEMENTS = 2**22  # the memory for reorthogonalisation in a matrix-free Newton step
PROBE_COUNT = 8  # random vectors per estimate of row norms or of rounding errors
MAX_ROW_SPREAD = 16  # rows whose norms are within this factor of the largest are not rescaled


class NotConvergedError(Exception):
    """An iterative solver reached its limit of Hessian-vector products."""


class Point(NamedTuple):
    """Both players' flat vectors."""

    x: Tensor
    y: Tensor

    @property
    def machine_epsilon(self) -> float:
        return max(torch.finfo(part.dtype).eps for part in self)

    def to_vector(self, players: str = "xy") -> Tensor:
        """Concatenate the coordinates of `players`."""
        return torch.cat([to_float64(getattr(self, player)) for player in players])

    def add_step(self, step: Tensor, players: str = "xy") -> "Point":
        """Return the point with `step` added to the coordinates of `players`."""
        sizes = [len(getattr(self, player)) for player in players]
        parts = zip(players, (self.to_vector(players) + step).split(sizes), strict=True)
        return self._replace(**{player: part.to(getattr(self, player)) for player, part in parts})

    def apply_projections(self, game: Game, players: str = "xy") -> "Point":
        """Return the point with each of `players` projected onto its feasible set."""
        return self._replace(**{p: getattr(game, p).apply_projection(getattr(self, p)) for p in players})


def to_float64(tensor: Tensor) -> Tensor:
    """Convert to float64 on the CPU, where the norm of a float32 vector cannot overflow or underflow."""
    return tensor.cpu().double()


def sample_probe(size: int, index: int) -> Tensor:
    """Return the `index`-th of a fixed sequence of vectors, with random signs and magnitudes in [1, 1.5]."""
    uniform = Key(index).uniform(size, like=torch.empty(0, dtype=torch.float64, device="cpu")) - 0.5
    return uniform + torch.where(uniform < 0, -1, 1)


def build_matrix(multiply: MatVec, size: int) -> Tensor:
    """Return the matrix of a linear map on vectors of `size` elements."""
    return torch.stack([multiply(column) for column in torch.eye(size, dtype=torch.float64, device="cpu")], 1)


def estimate_row_norms(multiply: MatVec, size: int) -> Tensor:
    """Estimate the norm of each row of a matrix of `size` columns from products with random vectors."""
    squares = [multiply(sample_probe(size, index)).square() for index in range(PROBE_COUNT)]
    return torch.stack(squares).mean(0).sqrt()


def compute_row_scale(row_norms: Tensor) -> Tensor:
    """Return factors of at least 1 that bring each nonzero row to within MAX_ROW_SPREAD of the largest."""
    max_norm = row_norms.amax(-1, keepdim=True)
    return torch.where(row_norms > 0, max_norm / (MAX_ROW_SPREAD * row_norms), 1).clamp(min=1)


def compute_gradient(game: Game, point: Point, key: Key, players: str) -> Tensor:
    """Return the gradient of f with respect to `players`, as one float64 vector."""
    return torch.cat([to_float64(part) for part in game.gradient(*point, key, players)[1:]])


def has_noise(game: Game, point: Point, keys: list[Key]) -> bool:
    """Test whether the gradient of f at `point` differs between any of `keys`."""
    gradients = (compute_gradient(game, point, key, "xy").nan_to_num() for key in keys)
    first = next(gradients)
    return any(not torch.equal(gradient, first) for gradient in gradients)


class Hessian:
    """The Hessian of f with respect to `players`, as products with float64 vectors on the CPU.

    It is valid until `game` is evaluated at another point. Rows of a block that hold only rounding error,
    such as those of a bias before a normalisation layer, are set to zero so that scaling cannot amplify them.
    """

    ERROR_EXPONENT = 1.0  # a product's relative error is proportional to this power of the machine epsilon

    def __init__(self, game: Game, point: Point, key: Key, players: str = "xy") -> None:
        self.game, self.point, self.key, self.players = game, point, key, players
        self.sizes = {player: len(getattr(point, player)) for player in players}
        self.size = sum(self.sizes.values())
        self.is_dense = self.size <= MAX_DENSE_SIZE
        self.relative_error = 16 * point.machine_epsilon**self.ERROR_EXPONENT
        self._row_masks = {player: self._find_significant_rows(player) for player in players}

    @cached_property
    def _gradients(self) -> list[PlayerGradient]:
        return self.game.expand(*self.point, self.key, self.players)[1]

    def _multiply_columns(self, player: str, vector: Tensor) -> Tensor:
        norm, gradient = float(vector.norm()) or 1.0, self._gradients[self.players.index(player)]
        return norm * to_float64(gradient.product((vector / norm).to(gradient.g), self.players))

    def _split_rows(self, vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.players, vector.split(list(self.sizes.values())), strict=True))

    def _find_significant_rows(self, player: str) -> Tensor:
        """Mark the rows of `player`'s columns that are additive, as exact products are and errors are not."""
        signal, error = torch.zeros(2, self.size, dtype=torch.float64, device="cpu")
        for index in range(0, PROBE_COUNT, 2):
            first, second = (sample_probe(self.sizes[player], index + offset) for offset in (0, 1))
            products = [self._multiply_columns(player, vector) for vector in (first, second, first + second)]
            signal += products[0].abs() + products[1].abs()
            error += (products[0] + products[1] - products[2]).abs()
        return ~(error > signal / 16)

    def _multiply_significant(self, player: str, vector: Tensor) -> Tensor:
        masks = [self._split_rows(self._row_masks[other])[player] for other in self.players]
        is_significant = torch.stack(masks).any(0)
        return self._row_masks[player] * self._multiply_columns(player, is_significant * vector)

    @cached_property
    def _column_matrices(self) -> dict[str, Tensor]:
        return {
            player: build_matrix(partial(self._multiply_significant, player), size)
            for player, size in self.sizes.items()
        }

    def _multiply_player(self, player: str, vector: Tensor) -> Tensor:
        if self.is_dense:
            return self._column_matrices[player] @ vector
        return self._multiply_significant(player, vector)

    def multiply_vector(self, vector: Tensor) -> Tensor:
        """Multiply the whole Hessian by `vector`."""
        return torch.stack([self._multiply_player(*item) for item in self._split_rows(vector).items()]).sum(0)

    def multiply_block(self, row_player: str, column_player: str, vector: Tensor) -> Tensor:
        """Multiply one block, such as ∇²xy f, by `vector`."""
        return self._split_rows(self._multiply_player(column_player, vector))[row_player]

    def get_loss_block(self, player: str) -> MatVec:
        """Return the Hessian of the loss that `player` minimises: ∇²xx f, or −∇²yy f."""
        return lambda vector: (1 if player == "x" else -1) * self.multiply_block(player, player, vector)


class FiniteDifferenceHessian(Hessian):
    """The Hessian from central differences of the gradient, for an f without second derivatives."""

    ERROR_EXPONENT = 2 / 3

    def _multiply_columns(self, player: str, vector: Tensor) -> Tensor:
        magnitude = max(1.0, float(getattr(self.point, player).abs().max()))
        spacing = self.point.machine_epsilon ** (1 / 3) * magnitude / (float(vector.abs().max()) or 1.0)
        points = [self.point.add_step(sign * spacing * vector, player) for sign in (1, -1)]
        forward, backward = (compute_gradient(self.game, at, self.key, self.players) for at in points)
        return (forward - backward) / (2 * spacing)


def compute_projected_gradient(game: Game, point: Point, key: Key, player: str) -> ProjectedGradient:
    """Project `player`'s gradient, with a step size of about 1/curvature.

    A shorter step would miss a nearby boundary. The move is limited to a quarter of the coordinates' size.
    """
    flat, gradient = getattr(point, player), compute_gradient(game, point, key, player)
    magnitude = max(1.0, float(flat.abs().max()))
    error = _estimate_gradient_error(game, point, key, player, gradient, magnitude)
    gradient_change = error / (4 * point.machine_epsilon)  # over a distance of `magnitude`
    step_size = magnitude / (float((4 * gradient.abs() + gradient_change).max()) or 1.0)
    return ProjectedGradient(
        getattr(game, player), flat, gradient, step_size if player == "x" else -step_size
    )


class _Linearization:
    """The projected gradients of `players` at `point` as one vector, and products with its Jacobian.

    A player without a projection contributes its gradient, and its rows of the Hessian.
    """

    def __init__(self, game: Game, point: Point, key: Key, players: str, hessian_type: type[Hessian]) -> None:
        self.arguments, self._hessian_type = (game, point, key, players), hessian_type
        self.gradient = compute_gradient(game, point, key, players)
        self.gradient_error = _estimate_gradient_error(*self.arguments, self.gradient)
        self._projected: list[tuple[slice, ProjectedGradient]] = []
        for player in players:
            if getattr(game, player).project:
                rows = slice(len(point.x)) if player == "x" else slice(-len(point.y), None)
                projected = compute_projected_gradient(game, point, key, player)
                self.gradient[rows] = projected.value
                self.gradient_error[rows] += projected.error
                self._projected.append((rows, projected))

    @cached_property
    def hessian(self) -> Hessian:
        return self._hessian_type(*self.arguments)

    @property
    def relative_error(self) -> float:
        if self._projected:
            return 16 * math.sqrt(
                self.hessian.point.machine_epsilon
            )  # of the projection's finite differences
        return self.hessian.relative_error

    def multiply_vector(self, vector: Tensor) -> Tensor:
        product = self.hessian.multiply_vector(vector)
        for rows, projected in self._projected:
            product[rows] = projected.apply_chain_rule(vector[rows], product[rows])
        return product

    def multiply_transposed(self, vector: Tensor) -> Tensor:
        direct, via_gradient = torch.zeros_like(vector), vector.clone()
        for rows, projected in self._projected:
            direct[rows], via_gradient[rows] = projected.apply_transposed_chain_rule(vector[rows])
        return direct + self.hessian.multiply_vector(via_gradient)


def find_stationary_point(
    game: Game,
    start: Point,
    key: Key,
    tolerance: float,
    max_products: int,
    players: str = "xy",
    hessian_type: type[Hessian] = Hessian,
) -> Point | None:
    """Run Newton's method on `players`; return the stationary point within `tolerance` of `start`, or None.

    One short Newton step is not sufficient: beside the singularity of log x the steps are short, but grow.
    Raises NotConvergedError if `max_products` Hessian-vector products per linear solve cannot decide.
    """
    point, min_step_norm = start, 0.0
    for iteration in range(MAX_NEWTON_STEPS):
        system = _Linearization(game, point, key, players, hessian_type)
        if not system.gradient.isfinite().all():
            return None
        if (system.gradient.abs() <= system.gradient_error).all():
            break
        try:
            step = _compute_newton_step(system, 2 * tolerance, max_products)
        except NotConvergedError:
            if iteration == 0:
                raise
            break
        if step is None:
            return None
        point = point.add_step(step, players).apply_projections(game, players)
        if not (point.to_vector() - start.to_vector()).norm() <= tolerance:
            return None
        if step.norm() <= min_step_norm:
            break
        min_step_norm = min_step_norm or system.hessian.relative_error * float(step.norm())
    return point


def is_near_stationary_point(
    game: Game, point: Point, key: Key, tolerance: float, players: str = "xy"
) -> bool:
    """Return whether `find_stationary_point` succeeds, by finite differences if f has no Hessian."""
    search = partial(find_stationary_point, game, point, key, tolerance, 10_000, players)
    try:
        try:
            return search(Hessian) is not None
        except (RuntimeError, ValueError):  # autograd cannot differentiate f twice
            return search(FiniteDifferenceHessian) is not None
    except NotConvergedError:
        return False


def _estimate_gradient_error(
    game: Game, point: Point, key: Key, players: str, gradient: Tensor, min_magnitude: float = 0.0
) -> Tensor:
    """Measure how much each element of `gradient` changes when the coordinates change by rounding.

    Coordinates under `min_magnitude` are perturbed as if they had that magnitude.
    """
    epsilons = torch.cat([torch.full_like(to_float64(part), torch.finfo(part.dtype).eps) for part in point])
    spacing = epsilons * point.to_vector().abs().clamp(min=min_magnitude)
    error = torch.zeros_like(gradient)
    for index in range(PROBE_COUNT):
        neighbor = point.add_step(2 * spacing * sample_probe(len(spacing), index))
        change = compute_gradient(game, neighbor, key, players) - gradient
        error = error.maximum(change.abs().nan_to_num(0, 0))
    return 2 * error


def _compute_newton_step(system: _Linearization, max_norm: float, max_products: int) -> Tensor | None:
    """Return the shortest d with J d = −gradient up to rounding, or None if ‖d‖ exceeds `max_norm`."""
    gradient, size = system.gradient, len(system.gradient)
    row_norms = estimate_row_norms(system.multiply_vector, size)
    has_curvature = row_norms > 0
    if not row_norms.isfinite().all():
        return None
    if gradient[~has_curvature].any():
        # Without curvature an exact gradient is constant, so one that varies noticeably is rounding error.
        error = _estimate_gradient_error(*system.arguments, compute_gradient(*system.arguments), 1.0)
        if (gradient.abs() > 16 * error)[~has_curvature].any():
            return None
        del system.hessian  # those evaluations invalidated its graph
    if not has_curvature.any():
        return torch.zeros_like(gradient)
    # Scaling the rows leaves the solution unchanged, and removes the scale of f and of each player.
    scale = has_curvature * compute_row_scale(row_norms) / row_norms.max()
    target, target_error = -scale * gradient, scale * system.gradient_error
    if not system.hessian.is_dense:
        max_residual = float(target_error.norm() + math.sqrt(system.relative_error / 16) * target.norm())
        return _solve_least_squares(system, scale, target, max_residual, max_norm, max_products)
    matrix = scale[:, None] * build_matrix(system.multiply_vector, size)
    step = solve_dense_system(matrix, target, target_error, system.relative_error)
    return step if step.norm() <= max_norm else None


def solve_dense_system(matrix: Tensor, target: Tensor, target_error: Tensor, relative_error: float) -> Tensor:
    """Return the shortest d with `matrix` d = `target` up to rounding. Leading axes index several systems."""
    left, singular_values, right = torch.linalg.svd(matrix)
    components = (left * target[..., None]).sum(-2)
    component_error = (left.abs() * target_error[..., None]).sum(-2)
    component_error += relative_error * target.norm(dim=-1, keepdim=True)
    coefficients = torch.where(components.abs() > component_error, components / singular_values, 0)
    return (right * coefficients[..., None]).sum(-2)


def _solve_least_squares(
    system: _Linearization,
    scale: Tensor,
    target: Tensor,
    max_residual: float,
    max_norm: float,
    max_products: int,
) -> Tensor | None:
    """Solve diag(scale) J d = target for the Jacobian J, by conjugate gradients on the normal equations.

    Returns None as soon as ‖d‖ is known to exceed `max_norm`.
    """
    solution, direction = torch.zeros_like(target), torch.zeros_like(target)
    residual, previous_square = target, math.inf
    basis = target.new_empty(min(max_products // 2, MAX_BASIS_ELEMENTS // len(target)), len(target))
    for iteration in range(max_products // 2):
        if residual.norm() <= max_residual:
            return solution
        descent = system.multiply_transposed(scale * residual)
        # The iterates grow in norm, and the remaining correction is at least ‖residual‖² / ‖descent‖ long.
        if not (solution.norm() <= max_norm and residual @ residual <= max_norm * descent.norm()):
            return None
        # Rounding destroys the orthogonality of the descent directions, which delays convergence severalfold.
        descent = descent - (basis[:iteration] @ descent) @ basis[:iteration]
        square = float(descent @ descent)
        if not square or iteration == len(target) <= len(basis):  # the directions span the whole space
            return solution
        if iteration < len(basis):
            basis[iteration] = descent / math.sqrt(square)
        direction = descent + square / previous_square * direction
        image = scale * system.multiply_vector(direction)
        step_size = square / (image @ image)
        solution, residual = solution + step_size * direction, residual - step_size * image
        previous_square = square
    raise NotConvergedError
