"""A user's function and players as a `Game`, for the length of one `with` block."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from minmax import checks
from minmax.adapters.autograd import AutogradGuard, compute_gradients_by_backward, find_graph_leaves
from minmax.adapters.discovery import find_referenced_modules, observe_module_calls
from minmax.adapters.generators import preserve_generators, seed_generators
from minmax.adapters.module_state import ModuleState
from minmax.adapters.players import ModelPlayer, Projection, as_tensor, has_parameters, materialize_player
from minmax.adapters.tensors import is_identical
from minmax.game import Game, Objective, PlayerGradient, TensorsByPlayer, compute_gradients
from minmax.keys import Key
from minmax.torch_internals import get_version, run_backward

Function = Callable[..., Tensor]
Projections = Projection | tuple[Projection | None, Projection | None] | None

MISSING_DERIVATIVE = re.compile(r"derivative for \S*backward\S* is not implemented|double backward|donated")


class Problem:
    """Makes f(x, y, *arguments) a function of two flat vectors and a key, as methods expect.

    Each evaluation seeds the global generators from its key, and starts from the same module state. Leaving
    the block restores the generators, and also the parameters and modules unless a step was committed.

    `x`, `y`, `loss_x` and `project` are as for `Trainer`. `warn_detached` warns of a player that its
    objective's graph does not reach. Parameters in `retained` stay in the flat vectors even if frozen.
    """

    def __init__(
        self,
        f: Function,
        x: Any,
        y: Any,
        *arguments: Any,
        loss_x: Function | None = None,
        project: Projections = None,
        warn_detached: bool = False,
        retained: Iterable[Tensor] = (),
        player_type: type[ModelPlayer] = ModelPlayer,
    ) -> None:
        if torch.is_inference_mode_enabled():
            raise ValueError(
                "minmax needs gradients, which torch.inference_mode disables: call it outside that block, "
                "or under torch.no_grad"
            )
        project_x, project_y = checks.split_pair("project", project)
        if not callable(f):
            raise ValueError(f"f must be a function of both players, not {type(f).__name__}")
        for name, option in (("loss_x", loss_x), ("project", project_x), ("project", project_y)):
            if option is not None and not callable(option):
                raise ValueError(f"{name} must be a function, not {option!r}")
        self.x, self.y = player_type("x", x, project_x, retained), player_type("y", y, project_y, retained)
        if {w.data_ptr() for w in self.x.tensors} & {w.data_ptr() for w in self.y.tensors} - {0}:
            raise ValueError("x and y share a parameter, which cannot both descend and ascend")
        self.device = self.x.start.device
        if self.y.start.device != self.device:
            raise ValueError(f"x and y must be on one device, not {self.device} and {self.y.start.device}")
        self._arguments, self._f, self._loss_x = (x, y, *arguments), f, loss_x
        self._noisy = bool(arguments)  # the argument is a batch
        self._unchecked_players = {self.x: "loss_x" if loss_x else "f", self.y: "f"} if warn_detached else {}
        self._parameters = self.x.tensors + self.y.tensors
        self._guard = AutogradGuard(self._parameters)
        self._state = ModuleState(self._parameters)
        for module in (*self.x.modules, *self.y.modules, *find_referenced_modules([f, loss_x, *arguments])):
            self._state.register_module(module)
        self._uncommitted = [self.x, self.y]
        self._objective_name, self._rejection_source = "f", "f"

    @classmethod
    def from_point(
        cls, f: Function, x: Any, y: Any, batch: Any = None, project: Projections = None
    ) -> "Problem":
        """Create the problem for inspecting one point, given by its coordinates or by players."""
        x, y = materialize_player(x), materialize_player(y)
        x, y = (p if has_parameters(p) else as_tensor(n, p, q) for n, p, q in (("x", x, y), ("y", y, x)))
        return cls(f, x, y, project=project) if batch is None else cls(f, x, y, batch, project=project)

    def create_game(self) -> Game:
        """Create a game with its own count of calls."""
        f = self._create_objective("f", self._f)
        loss_x = self._create_objective("loss_x", self._loss_x) if self._loss_x else None
        return ModelGame(f, self.x, self.y, loss_x, noisy=self._noisy, problem=self)

    def commit_step(self, x: Tensor, y: Tensor, accepted: bool) -> None:
        """Leave the new flat vectors `x` and `y` in the players.

        Unless `accepted`, only a player that moved nevertheless keeps the changes to its modules. They come
        from f at the unmoved x if that was evaluated, since a rejected proposal may give NaN.
        """
        sources = "write", "f" if accepted else self._rejection_source, "loss_x"
        for player, flat in ((self.x, x), (self.y, y)):
            if accepted or not (flat is player.start or is_identical(flat, player.start)):
                player.load_vector(flat)
                self._uncommitted.remove(player)
                modules = self._state.list_modules() if accepted else self._find_own_modules(player)
                self._state.commit_changes(modules, sources)

    def _find_own_modules(self, player: ModelPlayer) -> list[nn.Module]:
        roots = list(player.modules)
        own, opposing = set(player.tensors), set((self.y if player is self.x else self.x).tensors)
        for module in self._state.list_modules():  # a list of parameters does not say which modules hold them
            if not own.isdisjoint(module.parameters()) and opposing.isdisjoint(module.parameters()):
                roots.append(module)
        return [module for root in roots for module in root.modules()]

    def __enter__(self) -> Self:
        device_type = self.device.type
        with ExitStack() as stack:
            stack.enter_context(preserve_generators(self.device))
            # A surrounding autocast is meant for f, not for the methods' own arithmetic.
            is_autocast = torch.is_autocast_enabled(device_type)
            self._autocast_dtype = torch.get_autocast_dtype(device_type) if is_autocast else None
            if is_autocast:
                stack.callback(torch.clear_autocast_cache)
                stack.enter_context(torch.autocast(device_type, enabled=False))
            for tensor in (self.x.bare_tensor, self.y.bare_tensor):
                if tensor is not None and not tensor.requires_grad:
                    stack.callback(tensor.requires_grad_().requires_grad_, False)
            stack.callback(self._restore_uncommitted, {w: w.requires_grad for w in self._parameters})
            stack.enter_context(self._guard.install_patches())
            stack.enter_context(observe_module_calls(self._observe_module))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> None:
        self._stack.close()
        if isinstance(error, RuntimeError) and MISSING_DERIVATIVE.search(cause := str(error)):
            hint = ". Use torch.nn.attention.sdpa_kernel(SDPBackend.MATH)" if "attention" in cause else ""
            raise RuntimeError(f"a second derivative is required, but is missing: {cause}{hint}") from error

    def _restore_uncommitted(self, requires_grad: dict[Tensor, bool]) -> None:
        self._state.restore_original()
        for player in self._uncommitted:
            player.restore_parameters()
            for w in player.tensors:
                w.requires_grad_(requires_grad[w])

    def _observe_module(self, module: nn.Module) -> None:
        self._state.register_module(module, temporary=True)
        self._guard.observe_module(module)

    def _create_objective(self, name: str, f: Function) -> Objective:
        if self._autocast_dtype:
            f = torch.autocast(self.device.type, self._autocast_dtype)(f)

        def evaluate_objective(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            seed_generators(int(key.state) % 2**63, self.device)
            self._state.undo_evaluation()
            self._objective_name, self._guard.needs_backward = name, False
            torch.clear_autocast_cache()  # it may hold casts of other weights
            value = _validate_value(name, f(*self._arguments))
            self._guard.verify_transformed_calls()
            if self._unchecked_players:
                self._warn_if_detached(name, value)
            return value if value.itemsize >= self.x.start.itemsize else value.to(self.x.start.dtype)

        return evaluate_objective

    def _warn_if_detached(self, name: str, value: Tensor) -> None:
        for player in self.x, self.y:
            if self._unchecked_players.get(player) == name:
                del self._unchecked_players[player]
                if not self._guard.needs_backward and find_graph_leaves([value]).isdisjoint(player.tensors):
                    warnings.warn(
                        f"{name} gives {player.name} no gradient: check for a detach()", stacklevel=3
                    )

    def record_changes(self, players: str) -> None:
        """Record what an evaluation changed, also in the backward pass that differentiated `players`."""
        sources = [self._objective_name]
        if self._objective_name == "f" and self.x.is_at_start:
            self._rejection_source = "f_at_start"
            sources.append(self._rejection_source)
        self.x.reattach_storages()
        self.y.reattach_storages()
        self._state.record_changes(sources, self._collect_writes)
        for name in players:  # the method is about to update their flat vectors
            getattr(self, name).collect_writes()

    def _collect_writes(self) -> set[Tensor]:
        return {*self.x.collect_writes(), *self.y.collect_writes()}

    def get_revision(self) -> int:
        """Return a counter that increases whenever a tensor that a graph may have saved changes."""
        self._collect_writes()
        write_count = self.x.write_count + self.y.write_count + self._state.reset_count
        return write_count + sum(map(get_version, self._parameters))

    def compute_gradients(self, value: Tensor, leaves: list[Tensor], graph: bool) -> list[Tensor | None]:
        """Differentiate the last evaluation's `value`; with `graph`, differentiably."""
        if not self._guard.needs_backward:
            if not graph and value.requires_grad and all(w.requires_grad for w in leaves):
                return run_backward(value, leaves)
            return compute_gradients(value, leaves, graph, retain=graph)
        if graph:
            raise ValueError(
                "a second derivative is required through an autograd.Function that calls a player's module, "
                "such as a reentrant checkpoint: use torch.utils.checkpoint with use_reentrant=False"
            )
        parameters = [w for module in self._state.list_modules() for w in module.parameters(False)]
        return compute_gradients_by_backward(value, leaves, self._parameters + parameters)


@dataclass
class ModelGame(Game):
    """Reports each evaluation to its `Problem`, and each missing gradient to the player."""

    problem: Problem = field(kw_only=True)

    def _differentiate_value(
        self, value: Tensor, players: str, leaves: TensorsByPlayer, graph: bool
    ) -> list[Tensor | None]:
        gradients = self.problem.compute_gradients(value, [w for p in players for w in leaves[p]], graph)
        remaining = iter(gradients)
        for player in players:
            getattr(self, player).idle = [next(remaining) is None for _ in leaves[player]]
        return gradients

    def _evaluate_objective(
        self, f: Objective, x: Tensor, y: Tensor, key: Key, players: str, graph: bool
    ) -> tuple[Tensor, list[PlayerGradient]]:
        value, gradients = super()._evaluate_objective(f, x, y, key, players, graph)
        self.problem.record_changes(players)
        if not graph:
            return value, gradients
        # The closure holds only the parts: a reference cycle would keep the graph until garbage collection.
        revision, player_parts = self.problem.get_revision(), [gradient.parts for gradient in gradients]

        def refresh_graph() -> None:
            nonlocal revision
            if revision != self.problem.get_revision():
                # On copies, so that the forward pass does not write to the method's state again.
                _, recomputed = self._evaluate_objective(f, x.clone(), y.clone(), key, players, graph)
                for parts, gradient in zip(player_parts, recomputed, strict=True):
                    parts[:] = gradient.parts
                revision = self.problem.get_revision()

        return value, [replace(gradient, refresh_graph=refresh_graph) for gradient in gradients]


def _validate_value(name: str, value: Any) -> Tensor:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
        value = value[0]  # the metrics are for `Trainer.step`
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must return a scalar tensor, not {type(value).__name__}")
    if value.numel() != 1 or not value.is_floating_point():
        raise ValueError(f"{name} must return a real scalar, not {value.dtype} of shape {tuple(value.shape)}")
    if value.is_inference():
        raise ValueError(f"{name} has no gradient, because it was computed under torch.inference_mode")
    if not value.requires_grad and value.isfinite():
        raise ValueError(
            f"{name} has no gradient: compute it from trainable parameters of the players, without detach(), "
            "item() or torch.no_grad"
        )
    return value.reshape(()) if value.dim() else value
