"""Any method, inside an ordinary PyTorch training loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from minmax import checks
from minmax.adapters.batches import AveragedGame, BatchSource
from minmax.adapters.distributed import broadcast_start, find_process_group, find_replicas, suspend_replicas
from minmax.adapters.optimizer_state import LAYOUT_KEYS, OptimizerState
from minmax.adapters.optimizers import (
    InPlacePlayer,
    InPlaceProblem,
    OptimizerPlayer,
    attach_optimizer_states,
    check_optimizers,
    update_scale,
)
from minmax.adapters.players import ModelPlayer, materialize_player
from minmax.adapters.problem import Problem, Projections
from minmax.adapters.tensors import read_scalars
from minmax.keys import Key
from minmax.methods.base import Method, Status, check_method, get_status
from minmax.methods.baselines import GDA

Function = Callable[..., Any]
RESERVED_METRICS = ("accepted", "status", "skipped", "_weight_sum", "_derivative_sum")


class Trainer:
    """Trains x to minimise and y to maximise `value(x, y, batch)`.

    Args:
        x, y: each a module, a tensor, or a list or dict of those. `value` receives them as given.
        value: returns f as a scalar, or a pair of f and a dict of scalar metrics. It is called several times
            a step, and may draw from the global generators of torch, NumPy and Python: evaluations that are
            compared see the same noise.
        method: any method. It is an attribute, so `dataclasses.replace` can change a setting between steps,
            though not the class of the method or of its rule.
        optimizers: `torch.optim` optimizers (for x, for y), both set up to minimise. They replace the
            method's `lr` and `rule`.
        loss_x: what x descends instead of f, such as the non-saturating loss. Called like `value`.
        project: maps a weight tensor to its feasible set after every move; or a pair (for x, for y), of
            which either may be None.
        max_grad_norm: clips the norm of a player's gradient before each update; or a pair, like `project`.
        accumulate: each batch is a list or tuple of micro-batches, over which all evaluations are averaged.
        scaler: scales the objectives for float16 gradients. `step` updates it.
        process_group: the ranks over which all evaluations are averaged. By default it is that of the
            players' `DistributedDataParallel` modules, if there are any.
        seed: of all randomness inside `step`. By default it is drawn from torch's global generator.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        value: Function,
        method: Method,
        *,
        optimizers: tuple[Optimizer, Optimizer] | None = None,
        loss_x: Function | None = None,
        project: Projections = None,
        max_grad_norm: float | tuple[float | None, float | None] | None = None,
        accumulate: bool = False,
        scaler: GradScaler | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        seed: int | None = None,
    ) -> None:
        check_method(method, has_optimizers=optimizers is not None)
        if optimizers is not None:
            check_optimizers(optimizers)
        if not isinstance(accumulate, bool):
            raise ValueError(f"accumulate must be True or False, not {accumulate!r}")
        if not isinstance(scaler, GradScaler | None):
            raise ValueError(f"scaler must be a torch.amp.GradScaler, not {scaler!r}")
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        checks.check_seed(seed)
        self.x, self.y = materialize_player(x), materialize_player(y)
        self.value, self.method, self.loss_x, self.project = value, method, loss_x, project
        self.optimizers, self.max_grad_norm, self.accumulate = optimizers, max_grad_norm, accumulate
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self.seed, self.steps = int(seed), 0
        players = self._read_players(include_frozen=False).values()
        self._replicas = find_replicas(module for player in players for module in player.modules)
        self._process_group = find_process_group(self._replicas, process_group)
        if self._process_group is not None:
            parameters = [w for player in players for w in player.tensors]
            self.seed = broadcast_start(parameters, self.seed, self._process_group)
        with suspend_replicas(self._replicas):
            problem = self._create_problem(value, loss_x, None)
        # Freeing a large block raises glibc's mmap threshold, which has a maximum of 32 MiB. Otherwise each
        # step returns its temporaries to the kernel, and the next step page-faults them in again.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        self._method_types = _get_method_types(method)
        self._optimizer_state = OptimizerState(method, {"x": problem.x, "y": problem.y})

    def step(self, batch: Any = None, *, batches: Iterator[Any] | None = None) -> dict[str, Any]:
        """Run one iteration.

        Args:
            batch: passed unchanged to every call of `value` and `loss_x`.
            batches: in place of `batch`, an iterator that supplies a new batch wherever the method takes
                one, such as for each of y's `k` steps.

        Returns:
            Python numbers for a logger: "value", the metrics of the method and of the objectives, the counts
            of calls and, with a `scaler`, whether an overflow "skipped" an update.

        Raises:
            FloatingPointError: if the value or the new weights are not finite. Like any other error, it
                leaves the players, the optimizers and the trainer as they were, except that `GDA` with
                `optimizers` keeps the finite updates that it has made.
        """
        self._check_method()
        source = BatchSource(batch, batches, self.accumulate)
        with ExitStack() as stack:
            stack.enter_context(suspend_replicas(self._replicas))
            # The players are read on every step, since the caller may have changed, frozen or replaced them.
            problem = self._create_problem(
                source.bind_function("value", self.value),
                self.loss_x and source.bind_function("loss_x", self.loss_x),
                batch,
                warn_detached=not self.steps,
                retained=self._optimizer_state.list_parameters(),
            )
            stack.enter_context(source.separate_generators(problem.device))
            stack.enter_context(problem)
            metrics = self._run_method(problem, source)
        self.steps += 1
        return metrics

    def _run_method(self, problem: Problem, source: BatchSource) -> dict[str, Any]:
        """Compute one iteration on the open `problem`, and commit it if it is finite."""
        self._optimizer_state.align_parameters(self.method, {"x": problem.x, "y": problem.y})
        scale = self.scaler.scale(torch.ones((), device=problem.device)) if self.scaler else None
        game = AveragedGame(problem.create_game(), source, self._process_group, scale)
        t = torch.full((), self.steps, device=problem.device)
        state = self._optimizer_state.create_state(problem.x.start, problem.y.start, t)
        is_in_place = isinstance(problem, InPlaceProblem)
        reversible_optimizers = () if is_in_place else self.optimizers or ()
        with attach_optimizer_states(reversible_optimizers, state) as commit_optimizers:
            state, info = self.method.step(game, state, Key(self.seed).fold(self.steps))
            objective_metrics = game.select_metrics(info["value"])
            calls = {f"{kind}_calls": count for kind, count in game.calls.items()}
            if duplicates := sorted(objective_metrics.keys() & {*info, *calls, *RESERVED_METRICS}):
                raise ValueError(f"the metric names {duplicates} are reserved by the trainer: rename them")
            sums = {"_weight_sum": state.x.sum() + state.y.sum(), "_derivative_sum": game.derivative_sum}
            metrics = read_scalars(info | objective_metrics | sums)
            weight_sum, derivative_sum = map(metrics.pop, sums)
            has_overflowed = not math.isfinite(derivative_sum)
            has_diverged = get_status(metrics) in (Status.DIVERGED, Status.UNBOUNDED)
            if (has_diverged or not math.isfinite(weight_sum)) and not has_overflowed:
                outcome = "only its finite gradients were applied" if is_in_place else "was not applied"
                raise FloatingPointError(
                    f"step {self.steps} diverged or met NaN (value {metrics['value']:g}) and {outcome}: "
                    "check the batch, or lower lr"
                )
            # A forward pass that is not finite may have written NaN to buffers, which must not be committed.
            if not has_overflowed or (is_in_place and game.has_finite_values()):
                problem.commit_step(state.x, state.y, accepted=metrics.get("accepted", True))
                commit_optimizers(state)
                self._optimizer_state.store_state(state)
            elif "accepted" in metrics:
                metrics["accepted"] = False
        if self.scaler:
            update_scale(self.scaler, game.derivative_sum)
            metrics["skipped"] = has_overflowed
        metrics.pop("status", None)
        return metrics | calls

    @torch.inference_mode(False)
    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the trainer. As with an optimizer, it excludes the players' weights."""
        players = self._read_players()
        self._optimizer_state.align_parameters(self.method, players)
        header = {"method": type(self.method).__name__, "seed": self.seed, "steps": self.steps}
        return header | self._optimizer_state.state_dict(players)

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a snapshot.

        Args:
            state: the result of `state_dict`. Its optimizer state goes to the parameters of the same names.

        Raises:
            ValueError: if `state` does not match the method, the rule or the players. Nothing then changes.
        """
        self._check_method()
        method_name = type(self.method).__name__
        if state.get("method") != method_name:
            raise ValueError(f"state['method'] is {state.get('method')!r}, expected {method_name!r}")
        checks.check_seed(state.get("seed"))
        checks.check_count("state['steps']", state.get("steps"), 0)
        entries = {key: value for key, value in state.items() if key not in ("method", "seed", "steps")}
        # A state without parameter names is for those that are trainable now.
        has_names = LAYOUT_KEYS["x"] in state
        self._optimizer_state.load_state_dict(entries, self.method, self._read_players(has_names))
        self.seed, self.steps = state["seed"], state["steps"]

    def _read_players(self, include_frozen: bool = True) -> dict[str, ModelPlayer]:
        retained = self._optimizer_state.list_parameters() if include_frozen else []
        return {name: ModelPlayer(name, getattr(self, name), retained=retained) for name in "xy"}

    def _create_problem(self, f: Function, loss_x: Function | None, batch: Any, **options: Any) -> Problem:
        problem_type: type[Problem] = Problem
        if self.optimizers:
            # A subclass of GDA may compute with the flat vectors.
            problem_type = InPlaceProblem if type(self.method) is GDA else Problem
            options["player_type"] = InPlacePlayer if type(self.method) is GDA else OptimizerPlayer
        problem = problem_type(f, self.x, self.y, batch, loss_x=loss_x, project=self.project, **options)
        norms, optimizers = checks.split_pair("max_grad_norm", self.max_grad_norm), self.optimizers
        for index, player in enumerate((problem.x, problem.y)):
            if norms[index] is not None:
                checks.check_number("max_grad_norm", norms[index])
            player.max_grad_norm = norms[index]
            if optimizers and isinstance(player, OptimizerPlayer):
                player.attach_optimizer(optimizers[index], has_scaler=self.scaler is not None)
        return problem

    def _check_method(self) -> None:
        check_method(self.method, has_optimizers=self.optimizers is not None)
        if _get_method_types(self.method) != self._method_types:
            raise ValueError("the class of the method or of its rule has changed: create a new Trainer")


def _get_method_types(method: Method) -> list[type]:
    return [type(part) for part in (method, *checks.split_pair("rule", method.rule))]
