"""The dense case of `find_stationary_point`, vectorised over many points."""

from collections.abc import Callable

import torch
from torch import Tensor

from minmax.game import compute_gradients, convert_to_dense
from minmax.stationarity import MAX_NEWTON_STEPS, compute_row_scale, solve_dense_system

MAX_HESSIAN_ELEMENTS = 2**22  # of all the matrices that are held at once

BatchGradient = Callable[[Tensor], Tensor]  # from float64 points on the CPU, one per row, to their gradients


def are_near_stationary_points(
    compute_gradient: BatchGradient, points: Tensor, tolerances: Tensor, machine_epsilon: float
) -> Tensor:
    """Test for each row of `points` whether Newton's method converges within its element of `tolerances`."""
    chunk_size = MAX_HESSIAN_ELEMENTS // points.shape[1] ** 2
    chunks = zip(points.split(chunk_size), tolerances.split(chunk_size), strict=True)
    return torch.cat([_run_newton(compute_gradient, *chunk, machine_epsilon) for chunk in chunks])


def _run_newton(
    compute_gradient: BatchGradient, starts: Tensor, tolerances: Tensor, machine_epsilon: float
) -> Tensor:
    points, min_step_norms = starts.clone(), torch.zeros_like(tolerances)
    is_active = torch.ones_like(tolerances, dtype=torch.bool)
    for iteration in range(MAX_NEWTON_STEPS):
        if not is_active.any():
            break
        steps = torch.zeros_like(points)
        steps[is_active] = _compute_newton_steps(compute_gradient, points[is_active], machine_epsilon)
        points += steps
        is_active = ((points - starts).norm(dim=1) <= tolerances) & (steps.norm(dim=1) > min_step_norms)
        if iteration == 0:
            min_step_norms = 16 * machine_epsilon * steps.norm(dim=1)
    return (points - starts).norm(dim=1) <= tolerances


def _compute_newton_steps(compute_gradient: BatchGradient, points: Tensor, machine_epsilon: float) -> Tensor:
    """Return the Newton step from each row of `points`, or NaN where there is none."""
    with torch.enable_grad():
        leaves = [points.clone().requires_grad_()]
        gradients = compute_gradient(leaves[0])
        # The points are independent, so one backward pass gives a row of every Hessian.
        rows = [compute_gradients(total, leaves, graph=False, retain=True) for total in gradients.sum(0)]
    hessians = torch.stack([convert_to_dense(row, leaves)[0] for row in rows], 1)
    gradients, row_norms = gradients.detach(), hessians.norm(dim=2)
    errors = 4 * machine_epsilon * (hessians.abs() * points.abs()[:, None]).sum(2)
    is_solvable = ((gradients + row_norms).isfinite() & ((row_norms > 0) | (gradients == 0))).all(1)
    steps = torch.full_like(points, torch.nan)
    steps[(gradients == 0).all(1)] = 0  # even if the Hessian is not finite
    scale = compute_row_scale(row_norms[is_solvable])
    matrices, targets = scale[..., None] * hessians[is_solvable], -scale * gradients[is_solvable]
    steps[is_solvable] = solve_dense_system(
        matrices, targets, scale * errors[is_solvable], 16 * machine_epsilon
    )
    return steps
