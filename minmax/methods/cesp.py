"""Curvature exploitation for the saddle point problem: Adolphs, Daneshmand, Lucchi and Hofmann (2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minmax import checks
from minmax.curvature import Eigenpair, Lanczos, Solver
from minmax.game import Game, PlayerGradient
from minmax.keys import Key
from minmax.methods.base import Info, Method, State


def find_extreme_eigenpairs(
    x: PlayerGradient, y: PlayerGradient, solver: Solver, starts: tuple[Tensor, Tensor], key: Key
) -> tuple[Eigenpair, Eigenpair]:
    """Find the smallest eigenpair of ∇²xx f and the largest of ∇²yy f."""
    eigen_x = solver.find_min_eigenpair(x.product, starts[0], key.fold(0), x.game.eager)
    eigen_y = solver.find_min_eigenpair(lambda v: -y.product(v), starts[1], key.fold(1), y.game.eager)
    return eigen_x, eigen_y._replace(value=-eigen_y.value)


@dataclass(frozen=True, kw_only=True)
class CESP(Method):
    """Simultaneous GDA, plus a step along each player's extreme curvature where it has the wrong sign:

        x ← x − η A ∇x f + [λx < 0] · λx/(2ρx) · sgn(vx · ∇x f) · vx
        y ← y + η B ∇y f + [λy > 0] · λy/(2ρy) · sgn(vy · ∇y f) · vy

    A and B are the rule's preconditioners. ρ bounds how fast the Hessian changes; it may be a pair.
    """

    rho: float | tuple[float, float] = 50.0
    solver: Solver = Lanczos()  # noqa: RUF009 (solvers are immutable)

    def __post_init__(self) -> None:
        super().__post_init__()
        for rho in checks.split_pair("rho", self.rho):
            checks.check_number("rho", rho)
        if isinstance(self.solver, type) or not hasattr(self.solver, "find_min_eigenpair"):
            raise ValueError(f"solver must be an eigen-solver such as minmax.Lanczos(), not {self.solver!r}")

    def init(self, x: Tensor, y: Tensor) -> State:
        return super().init(x, y)._replace(carry={"vx": torch.zeros_like(x), "vy": torch.zeros_like(y)})

    def move(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        value, (x, y) = game.expand(state.x, state.y, key.fold(0), "xy")
        starts = state.carry["vx"], state.carry["vy"]
        eigen_x, eigen_y = find_extreme_eigenpairs(x, y, self.solver, starts, key.fold(1))
        rho_x, rho_y = checks.split_pair("rho", self.rho)
        direction_x = _align_with_gradient(x.mask_unused_parameters(eigen_x.vector), x.g)
        direction_y = _align_with_gradient(y.mask_unused_parameters(eigen_y.vector), y.g)
        state = state._replace(
            x=state.x + eigen_x.value.clamp(max=0) / (2 * rho_x) * direction_x,
            y=state.y + eigen_y.value.clamp(min=0) / (2 * rho_y) * direction_y,
            carry={"vx": eigen_x.vector, "vy": eigen_y.vector},
        )
        info = {"value": value, "min_eig_x": eigen_x.value, "max_eig_y": eigen_y.value}
        info |= {"residual_x": eigen_x.residual, "residual_y": eigen_y.residual}
        return self.ascend(game, self.descend(game, state, x.g), y.g), info


def _align_with_gradient(v: Tensor, g: Tensor) -> Tensor:
    """Return sgn(v · g) · v, with sgn(0) = +1: otherwise CESP could not leave an exact stationary point."""
    return torch.where((v * g).sum() >= 0, v, -v)
