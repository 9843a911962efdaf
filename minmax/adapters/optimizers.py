"""Updates by a user's `torch.optim` optimizers, which change parameters and their own state in place."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from minmax.adapters.players import ModelPlayer, project_tensor
from minmax.adapters.problem import Problem
from minmax.adapters.tensors import is_on_host
from minmax.methods.base import State
from minmax.rules import SGD, Rule, apply_rule

SNAPSHOT_KEY = "torch_optimizer"  # holds an `_OptimizerSnapshot` in `State.memory_x` and `State.memory_y`
UNSUPPORTED_OPTIMIZERS = {
    torch.optim.LBFGS: "evaluates the objective itself",
    torch.optim.SparseAdam: "needs sparse gradients, and the methods' gradients are dense",
}


def check_optimizers(optimizers: Any) -> None:
    """Raise a ValueError unless `optimizers` is a pair of optimizers that `Trainer` can step."""
    is_pair = isinstance(optimizers, tuple | list) and len(optimizers) == 2
    if not is_pair or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ValueError(f"optimizers must be two torch.optim optimizers (for x, for y), not {optimizers!r}")
    for optimizer in optimizers:
        name = type(optimizer).__name__
        # Those of Lightning and Accelerate would count, skip or unscale each of a step's several updates.
        if isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            raise ValueError(f"optimizers holds the wrapper {name}: pass its .optimizer instead")
        for optimizer_type, reason in UNSUPPORTED_OPTIMIZERS.items():
            if isinstance(optimizer, optimizer_type):
                raise ValueError(f"optimizers cannot hold {name}, which {reason}")


def update_scale(scaler: torch.amp.GradScaler, derivative_sum: Tensor) -> None:
    """Update `scaler` as after a step whose gradients sum to `derivative_sum`."""
    # A scaler learns of an overflow only by unscaling the gradients of an optimizer.
    probe = torch.zeros_like(derivative_sum)
    probe.grad = derivative_sum.clone()
    optimizer: Any = SimpleNamespace(param_groups=[{"params": [probe]}])
    scaler.unscale_(optimizer)
    scaler.update()


class _OptimizerSnapshot(NamedTuple):
    """An optimizer's state and settings. It shares their tensors, so a step must work on `copy_tensors()`."""

    state: dict[Tensor, dict[str, Any]]
    groups: list[dict[str, Any]]

    @classmethod
    def from_optimizer(cls, optimizer: Optimizer) -> "_OptimizerSnapshot":
        return cls(dict(optimizer.state), [dict(group) for group in optimizer.param_groups])

    def copy_tensors(self) -> "_OptimizerSnapshot":
        state = {
            w: {name: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for name, v in entries.items()}
            for w, entries in self.state.items()
        }
        return self._replace(state=state)

    def load_into(self, optimizer: Optimizer) -> None:
        optimizer.state.clear()
        optimizer.state.update(self.state)
        for group, settings in zip(optimizer.param_groups, self.groups, strict=True):
            group.update(settings)


@contextmanager
def attach_optimizer_states(
    optimizers: Sequence[Optimizer], state: State
) -> Iterator[Callable[[State], None]]:
    """Put the state of `optimizers` (a pair, or none) into `state`, where a method can keep or discard it.

    Yields a function that commits a later `State`. Without that call, the optimizers are restored.
    """
    memories: list[dict[str, Any]] = [state.memory_x, state.memory_y]
    for optimizer, memory in zip(optimizers, memories, strict=False):
        memory[SNAPSHOT_KEY] = _OptimizerSnapshot.from_optimizer(optimizer)

    def commit_state(next_state: State) -> None:
        memories[:] = next_state.memory_x, next_state.memory_y

    try:
        yield commit_state
    finally:
        for optimizer, memory in zip(optimizers, memories, strict=False):
            memory[SNAPSHOT_KEY].load_into(optimizer)


class OptimizerPlayer(ModelPlayer):
    """A player whose optimizer steps as a pure function: from any flat vector and any earlier state."""

    optimizer: Optimizer

    def attach_optimizer(self, optimizer: Optimizer, has_scaler: bool) -> None:
        """Set `optimizer`, or raise a ValueError unless it minimises over the trainable parameters."""
        subject = f"the optimizer of {self.name}"
        if any(group.get("maximize") for group in optimizer.param_groups):
            raise ValueError(f"{subject} has maximize=True: both must minimise, and the trainer negates ∇y f")
        self._optimized = {w for group in optimizer.param_groups for w in group["params"]}
        if any(w.requires_grad and w not in self.names for w in self._optimized):
            raise ValueError(
                f"{subject} has trainable parameters that are not in {self.name}: the order of optimizers "
                "is (for x, for y)"
            )
        trainable = (w for w, is_idle in zip(self.tensors, self.idle, strict=True) if not is_idle)
        if missing := [self.names[w] for w in trainable if w not in self._optimized]:
            raise ValueError(f"{subject} lacks the parameters {missing}: add them to it, or freeze them")
        self.optimizer, self._has_scaler = optimizer, has_scaler

    def run_optimizer(
        self, flat: Tensor, g: Tensor, sign: int, rule: Rule, memory: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        if g.requires_grad or flat.requires_grad:
            raise ValueError("an update by torch.optim is not differentiable: omit optimizers")
        memory, idle = dict(memory), self.find_idle(g)
        memory.pop(SNAPSHOT_KEY).copy_tensors().load_into(self.optimizer)
        self.load_parameters(flat)
        self._step_optimizer(g * -sign, idle)  # a copy, since optimizers may write to gradients
        self.reattach_storages()
        self.write_count += 1  # fused optimizers do not increment the parameters' version counters
        next_flat, self._may_be_written = self._read_vector(), False
        if not isinstance(rule, SGD):  # such as the extrapolation of `OMD`
            displacement, memory = apply_rule(rule, next_flat - flat, memory, self.sizes, idle)
            next_flat = flat + displacement
        return next_flat, memory | {SNAPSHOT_KEY: _OptimizerSnapshot.from_optimizer(self.optimizer)}

    def _step_optimizer(self, g: Tensor, idle: list[bool]) -> None:
        """Step against the flat gradient `g`, and leave every `.grad` as it was."""
        previous = {w: w.grad for w in self._optimized}
        try:
            for w in previous:
                w.grad = None
            for w, part, is_idle in zip(self.tensors, self.split(g), idle, strict=True):
                if not is_idle and w in previous:
                    # Fused optimizers require a gradient with the memory format of its parameter.
                    w.grad = part.to(w.dtype) if w.is_contiguous() else torch.empty_like(w).copy_(part)
            self.optimizer.step()
        finally:
            for w, gradient in previous.items():
                w.grad = gradient


class InPlacePlayer(OptimizerPlayer):
    """A player for a method that neither reads its weights nor returns to earlier ones, so nothing is copied.

    Its flat vector is a one-element placeholder, which becomes NaN when a gradient is not finite.
    """

    def _read_vector(self) -> Tensor:
        return max(self._storages, key=Tensor.element_size).new_zeros(1)

    def load_vector(self, flat: Tensor) -> None:
        pass

    def load_parameters(self, flat: Tensor) -> list[Tensor]:
        return self.tensors

    def restore_parameters(self) -> None:
        pass

    def run_optimizer(
        self, flat: Tensor, g: Tensor, sign: int, rule: Rule, memory: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        g = -g if sign > 0 else g.contiguous()
        is_finite = g.sum().isfinite()
        if not (is_on_host(g) or self._has_scaler):  # a branch would wait for the device
            self._step_optimizer(torch.where(is_finite, g, 0), self.idle)
        elif is_finite:
            self._step_optimizer(g, self.idle)
        return torch.where(is_finite, flat, torch.nan), memory

    def apply_projection(self, flat: Tensor) -> Tensor:
        if self.project:
            for w in self.tensors:
                if w.requires_grad:
                    w.detach().copy_(project_tensor(self.project, w.detach()))
        return flat


class InPlaceProblem(Problem):
    """A problem of two `InPlacePlayer`s. As in a hand-written loop, every evaluation changes module state."""

    def record_changes(self, players: str) -> None:
        pass
