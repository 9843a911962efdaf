"""The projected gradient of a player that is constrained to a feasible set, and its derivative.

With P the Euclidean projection onto that set, g the gradient at z, and w = z − σg, the projected gradient is
(z − P(w)) / σ. It equals g away from the boundary, and is zero exactly at a constrained stationary point.
The step size σ is positive for x and negative for y. Vectors are float64 on the CPU.
"""

import math

import torch
from torch import Tensor

from minmax.game import Player

MIN_MAGNITUDE = 0.01  # finite differences treat smaller coordinates as if they had this magnitude


class ProjectedGradient:
    """The projected gradient of `player` at its flat vector `flat`, as `value` and its rounding `error`."""

    def __init__(self, player: Player, flat: Tensor, gradient: Tensor, step_size: float) -> None:
        self._player, self._flat, self._step_size = player, flat, step_size
        machine_epsilon = torch.finfo(flat.dtype).eps
        coordinates, shift = flat.cpu().double(), step_size * gradient
        # A shift that is lost in rounding would not show that the gradient points out of the feasible set.
        shifted = coordinates - shift.sign() * shift.abs().maximum(machine_epsilon * coordinates.abs())
        normal = self._compute_normal(shifted)
        self.value = gradient + normal / step_size
        self.error = normal.sign().abs() * 4 * machine_epsilon * shifted.abs().max() / abs(step_size)
        self._spacing = math.sqrt(machine_epsilon) * max(MIN_MAGNITUDE, float(shifted.abs().max()))
        # P has no derivative on the boundary, so it is differentiated away from it, on the side of w.
        offset = 2 * self._spacing
        nearby_normal = self._compute_normal(shifted + offset) + self._compute_normal(shifted - offset)
        self._center = shifted + offset * torch.where(normal != 0, normal, -nearby_normal).sign()

    def _compute_normal(self, coordinates: Tensor) -> Tensor:
        """Return w − P(w) for w = `coordinates`. It is exactly zero where P changes nothing."""
        flat = coordinates.to(self._flat)
        return flat.cpu().double() - self._player.apply_projection(flat).cpu().double()

    def _differentiate_normal(self, vector: Tensor) -> Tensor:
        """Return (I − P′) `vector`, by central differences because P need not support autograd."""
        spacing = self._spacing / (float(vector.abs().max()) or 1.0)
        forward, backward = (self._compute_normal(self._center + s * vector) for s in (spacing, -spacing))
        return (forward - backward) / (2 * spacing)

    def apply_chain_rule(self, direction: Tensor, gradient_change: Tensor) -> Tensor:
        """Return the derivative of `value` along `direction`, given the derivative of g along it."""
        return gradient_change + self._differentiate_normal(direction / self._step_size - gradient_change)

    def apply_transposed_chain_rule(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """Return the derivatives of `value` · `vector` with respect to z and to g."""
        normal = self._differentiate_normal(vector)
        return normal / self._step_size, vector - normal
