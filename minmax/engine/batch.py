"""Running a method from many starts at once, through one traced and vectorised step."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from minmax import checks, termination
from minmax.adapters.players import PointPlayer, Projection, as_tensor, project_tensor
from minmax.adapters.problem import Function, Problem, Projections
from minmax.engine.batch_stationarity import are_near_stationary_points
from minmax.engine.stepper import CompileWarning, Stepper
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.accept_reject import AcceptReject
from minmax.methods.base import Info, Method, State, Status, check_method
from minmax.stationarity import (
    DEFAULT_TOLERANCE,
    MAX_DENSE_SIZE,
    Point,
    has_noise,
    is_near_stationary_point,
    to_float64,
)
from minmax.torch_internals import pytree

STATUS_KEY = "batch_status"  # in `State.carry`
STATUS_NAMES = np.array([status.name.lower() for status in Status])
SEED_STRIDE = 0x9E3779B97F4A7C15  # odd and large, so that the keys of different seeds do not overlap

BatchOracle = Callable[[Tensor, Tensor], Sequence[Tensor]]  # from x and y to f, ∇x f and ∇y f, by row


@dataclass(frozen=True)
class BatchResult:
    """Where the runs of `solve_batch` ended, and why. The first axis of each field indexes the starts."""

    x: Tensor
    y: Tensor
    value: Tensor  # f(x, y)
    status: np.ndarray  # of strings, as in `Result`


def solve_batch(
    f: Function,
    x0: Any,
    y0: Any,
    method: Method,
    steps: int = 1000,
    *,
    project: Projections = None,
    seed: int = 0,
    tol: float | None = None,
) -> BatchResult:
    """Run `method` on min_x max_y f(x, y) from every start (x0[i], y0[i]).

    Args:
        f: as for `solve`, a function of one point. It may not draw noise or branch on a tensor's value.
        x0, y0: lists, arrays or tensors, whose first axes index the starts and have equal length.
        method: a method whose step does not branch on a tensor's value.
        steps: the number of iterations. Unlike in `solve`, a run does not stop when it converges.
        project: as for `solve`. Like f, it may not branch on a tensor's value.
        seed: fixes the method's randomness, which is independent between starts.
        tol: the largest last move, and distance to a stationary point, of a run that has converged.

    Returns:
        The last points and the statuses. A run that diverges returns its last finite point.

    Raises:
        ValueError: if `f`, `project` or `method` cannot be batched.
    """
    check_method(method)
    checks.check_count("steps", steps, 0)
    checks.check_seed(seed)
    if tol is not None:
        checks.check_number("tol", tol)
    x0, y0 = as_tensor("x0", x0, y0), as_tensor("y0", y0, x0)
    if not (x0.dim() and y0.dim() and len(x0) == len(y0) > 0):
        shapes = f"{tuple(x0.shape)} and {tuple(y0.shape)}"
        raise ValueError(f"x0 and y0 must have first axes of equal, nonzero length, not the shapes {shapes}")
    starts, key = Point(x0.reshape(len(x0), -1), y0.reshape(len(y0), -1)), Key(int(seed))

    def create_problem() -> Problem:
        return Problem(f, x0[0].clone(), y0[0].clone(), project=project, player_type=PointPlayer)

    def create_game(_: Tensor | None = None) -> Game:
        player_x, player_y = map(
            _create_player, (x0.shape[1:], y0.shape[1:]), checks.split_pair("project", project)
        )
        return Game(lambda x, y, _: f(*x, *y).reshape(()), player_x, player_y)

    with create_problem() as problem:
        if project is not None:
            game = problem.create_game()
            points = [Point(*start).apply_projections(game) for start in zip(*starts, strict=True)]
            starts = Point(*map(torch.stack, zip(*points, strict=True)))
        for index in {0, len(x0) // 2, len(x0) - 1}:
            if has_noise(problem.create_game(), _select_start(starts, index), [key.fold(0), key.fold(1)]):
                raise ValueError("f draws random numbers, so it cannot be batched: call solve for each start")

    guarded_method = _GuardedMethod(method)
    keys = torch.arange(len(x0), device=x0.device) + int(seed) * SEED_STRIDE % 2**62
    stepper = create_batch_stepper(cast(Method, guarded_method), create_game, starts, keys)
    states = {}
    for t in range(steps):
        if t in ((steps + 1) // 2, steps - 1):
            states[t] = stepper.get_state()
        stepper.run_step()
    final = stepper.get_state()
    halfway, previous = states.get((steps + 1) // 2, final), states.get(steps - 1, final)

    oracle = _trace_oracle(create_game(), starts)
    with torch.no_grad():
        values = oracle(final.x, final.y)[0]
    statuses = final.carry[STATUS_KEY].cpu().clone()
    is_running = statuses <= guarded_method.max_running_status
    has_diverged = _detect_divergence(starts, halfway, final) | ~values.isfinite().cpu()
    statuses[is_running & has_diverged] = Status.DIVERGED
    with create_problem() as problem:
        game = problem.create_game()
        is_halted = is_running & (statuses == Status.CONVERGED)
        statuses[is_halted] = Status.RUNNING
        if steps and guarded_method.seeks_stationary_point:
            is_candidate = statuses == Status.RUNNING
            converged_indices = _detect_convergence(method, game, oracle, previous, final, is_candidate, tol)
            statuses[converged_indices] = Status.CONVERGED
        for index in (is_halted & (statuses == Status.RUNNING)).nonzero().flatten().tolist():
            old, new = _select_start(previous, index), _select_start(final, index)
            monitor = termination.TerminationMonitor(method, game, old, key, tol, max_steps=1)
            statuses[index] = monitor.check_step(old, new, {"status": new.carry[STATUS_KEY]})
    statuses[statuses == Status.RUNNING] = Status.MAX_STEPS
    return BatchResult(final.x.view(x0.shape), final.y.view(y0.shape), values, STATUS_NAMES[statuses.numpy()])


def create_batch_stepper(
    method: Method, create_game: Callable[[Tensor], Game], starts: Point, keys: Tensor
) -> Stepper:
    """Trace `method` for one run per row of `starts` and element of `keys`, or raise a ValueError."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("error", "Tracing failed", CompileWarning)
            state = torch.vmap(method.init)(*starts)
            return Stepper(
                method, create_game, keys[:0], state, keys, "traced", report=False, allow_constants=True
            )
    except CompileWarning as warning:
        raise ValueError(
            "f, project and method cannot be batched. None may branch on a tensor's value or convert it to a "
            "number, which excludes a learning rate schedule, and AcceptReject with eps or without k. Use "
            "torch.where, or call solve for each start"
        ) from warning.__context__


class _GuardedMethod:
    """Wraps `method` to keep each run's status in its state, and to leave the point of an ended run fixed."""

    def __init__(self, method: Method) -> None:
        self.method = method
        # A halt of AcceptReject is final only once y is stationary, which a traced step cannot test.
        self.max_running_status = Status.CONVERGED if isinstance(method, AcceptReject) else Status.RUNNING
        self._reports_status = False

    @property
    def seeks_stationary_point(self) -> bool:
        """Whether convergence is decided by the distance to a stationary point. Valid after tracing."""
        if isinstance(self.method, AcceptReject):
            return termination.seeks_stationary_point(self.method) and bool(self.method.omega)
        return not self._reports_status

    def init(self, x: Tensor, y: Tensor) -> State:
        state = self.method.init(x, y)
        return state._replace(carry=state.carry | {STATUS_KEY: torch.full_like(state.t, Status.RUNNING)})

    def step(self, game: Game, state: State, key: Key) -> tuple[State, Info]:
        carry = dict(state.carry)
        status = carry.pop(STATUS_KEY)
        new, info = self.method.step(game, state._replace(carry=carry), key)
        self._reports_status = "status" in info
        total = new.x.sum() + new.y.sum()
        is_finite = (total if self._reports_status else total + info["value"]).abs() < math.inf
        new_status = torch.where(is_finite, info.get("status", Status.RUNNING), Status.DIVERGED)
        is_running = status <= self.max_running_status
        advances = is_running & (new_status != Status.DIVERGED)
        x, y = torch.where(advances, new.x, state.x), torch.where(advances, new.y, state.y)
        carry = new.carry | {STATUS_KEY: torch.where(is_running, new_status, status)}
        return new._replace(x=x, y=y, carry=carry), {}


def _create_player(shape: torch.Size, project: Projection | None) -> Player:
    if project is None:
        return Player([shape])
    return Player([shape], lambda flat: project_tensor(project, flat.view(shape).clone()).to(flat).flatten())


def _select_start[Batch](batch: Batch, index: int) -> Batch:
    return pytree.tree_map(lambda leaf: leaf[index].clone(), batch)


def _trace_oracle(game: Game, starts: Point) -> BatchOracle:
    from minmax.engine.graph import trace_step  # the tracer takes a second to import

    inputs = _select_start(starts, 0)
    return torch.vmap(
        trace_step(lambda x, y: game.gradient(x, y, Key(0), "xy"), inputs, allow_constants=True)
    )


def _join_players(batch: Point | State) -> Tensor:
    return torch.cat([to_float64(batch.x), to_float64(batch.y)], 1)


def _detect_divergence(starts: Point, halfway: State, final: State) -> Tensor:
    start_norms, halfway_norms, norms = (_join_players(at).norm(dim=1) for at in (starts, halfway, final))
    scales = start_norms.clamp(min=1)
    return (norms > termination.DIVERGENCE_RATIO * scales) | termination.has_grown(
        norms, halfway_norms, scales
    )


def _detect_convergence(
    method: Method,
    game: Game,
    oracle: BatchOracle,
    previous: State,
    final: State,
    is_candidate: Tensor,
    tolerance: float | None,
) -> Tensor:
    """Return the indices of the candidates whose last move and distance to a stationary point are small."""
    points, machine_epsilon = _join_players(final), Point(final.x, final.y).machine_epsilon
    tolerance = tolerance or (DEFAULT_TOLERANCE if isinstance(method, AcceptReject) else None)
    norms = points.norm(dim=1).tolist()
    tolerances = points.new_tensor(
        [tolerance or termination.compute_default_tolerance(norm, machine_epsilon) for norm in norms]
    )
    indices = (is_candidate & ((points - _join_players(previous)).norm(dim=1) <= tolerances)).nonzero()[:, 0]

    def compute_gradient(rows: Tensor) -> Tensor:
        parts = zip(rows.split([final.x.shape[1], final.y.shape[1]], 1), final[:2], strict=True)
        # In two conversions, so that the backward pass does not create float64 on MPS.
        _, *gradients = oracle(*(part.to(like.dtype).to(like.device) for part, like in parts))
        return _join_players(Point(*gradients))

    if points.shape[1] <= MAX_DENSE_SIZE and not (game.x.project or game.y.project):
        with suppress(RuntimeError):  # autograd cannot differentiate f twice
            arguments = points[indices], tolerances[indices], machine_epsilon
            return indices[are_near_stationary_points(compute_gradient, *arguments)]
    is_near = [
        is_near_stationary_point(
            game, _select_start(Point(final.x, final.y), i), Key(0), float(tolerances[i])
        )
        for i in indices.tolist()
    ]
    return indices[indices.new_tensor(is_near, dtype=torch.bool)]
