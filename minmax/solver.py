"""Running a method on a function of two tensors, and reporting how the run ended."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch
from torch import Tensor

from minmax import checks
from minmax.adapters.players import PointPlayer, as_tensor
from minmax.adapters.problem import Function, Problem, Projections
from minmax.keys import Key
from minmax.methods.base import Method, Status, check_method, convert_metrics
from minmax.stationarity import Point
from minmax.termination import TerminationMonitor

Outcome = Literal["converged", "stalled", "max_steps", "diverged", "unbounded"]


@dataclass(frozen=True)
class Result:
    """Where a run of `solve` ended, and why."""

    x: Tensor
    y: Tensor
    value: float  # f(x, y)
    status: Outcome
    steps: int
    calls: dict[str, int]  # the method's values, gradients and Hessian products
    path_x: Tensor | None = field(default=None, repr=False)  # steps + 1 rows, of which the first is the start
    path_y: Tensor | None = field(default=None, repr=False)
    history: dict[str, list[Any]] | None = field(default=None, repr=False)  # what each step reported


def solve(
    f: Function,
    x0: Any,
    y0: Any,
    method: Method,
    steps: int = 1000,
    *,
    project: Projections = None,
    seed: int = 0,
    tol: float | None = None,
    path: bool = False,
) -> Result:
    """Run `method` on min_x max_y f(x, y) from (x0, y0).

    Args:
        f: ordinary PyTorch that returns a scalar. It may draw noise from the global generators.
        x0, y0: numbers, lists, arrays or tensors, of any shape. Numbers and lists compute in float64.
        method: a method with its settings, such as `GDA(lr=0.1)`.
        steps: the maximum number of iterations.
        project: maps a player's tensor to the nearest point of its feasible set, at the start and after
            every move; or a pair (for x, for y), of which either may be None.
        seed: fixes the method's randomness and f's.
        tol: stop once the last move and the distance to a stationary point are both at most this. Without
            it, a run stops early only at a fixed point. `AcceptReject` with `sigma` or `delta` stops only
            by its own halting rule.
        path: keep every iterate, and what each step reported.

    Returns:
        The last point and the status. A run that diverges returns its last finite point.
    """
    check_method(method)
    checks.check_count("steps", steps, 0)
    checks.check_seed(seed)
    if tol is not None:
        checks.check_number("tol", tol)
    x0, y0 = as_tensor("x0", x0, y0), as_tensor("y0", y0, x0)

    with Problem(f, x0, y0, project=project, player_type=PointPlayer) as problem:
        game, key = problem.create_game(), Key(int(seed))
        state = method.init(*Point(problem.x.start, problem.y.start).apply_projections(game))
        monitor = TerminationMonitor(method, problem.create_game(), state, key.fold(-1), tol, steps)
        points, step_metrics, status = [state[:2]], [], Status.RUNNING
        for t in range(steps):
            next_state, info = method.step(game, state, key.fold(t))
            status = monitor.check_step(state, next_state, info)
            if status == Status.DIVERGED:
                break
            state = next_state
            if path:
                points.append(state[:2])
                step_metrics.append(convert_metrics(info))
            if status != Status.RUNNING:
                break
        value = float(monitor.game.value(state.x, state.y, monitor.key))

    if status == Status.RUNNING:
        status = Status.DIVERGED if monitor.is_growing() or not math.isfinite(value) else Status.MAX_STEPS
    path_fields: dict[str, Any] = {}
    if path:
        xs, ys = (torch.stack(iterates) for iterates in zip(*points, strict=True))
        names = step_metrics[0] if step_metrics else ()
        history = {name: [metrics[name] for metrics in step_metrics] for name in names}
        path_fields = {"path_x": xs.view(-1, *x0.shape), "path_y": ys.view(-1, *y0.shape), "history": history}
    x, y = state.x.view(x0.shape), state.y.view(y0.shape)
    return Result(x, y, value, cast(Outcome, status.name.lower()), int(state.t), game.calls, **path_fields)
