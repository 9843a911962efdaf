"""Everything that a forward pass can change in a module, other than the players' trainable parameters.

That is: buffers, frozen parameters, attributes, and the arrays, lists, dicts and sets among those. A method
evaluates its objectives several times in a step. Each evaluation starts from the same state, and the step
commits the first change to each value, so that BatchNorm and the like advance once.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minmax.adapters.distributed import check_replica
from minmax.adapters.tensors import compare_pairs, has_same_format, is_identical, view_bits
from minmax.torch_internals import get_registries

ABSENT = object()  # the value of a key that a dict does not have
CONTAINER_TYPES = (dict, list, set, deque)
IMMUTABLE_TYPES = {bool, int, float, str, type(None)}


class _Slot(ABC):
    """One mutable object, with copies of its contents."""

    def __init__(self, target: Any, original: Any) -> None:
        self.target = target
        self.original = original
        self.start = original  # what each evaluation starts from
        self.changes: dict[str, Any] = {}  # by source

    @abstractmethod
    def has_contents(self, contents: Any) -> bool: ...

    @abstractmethod
    def read_contents(self) -> Any: ...

    @abstractmethod
    def write_contents(self, contents: Any) -> None: ...

    def merge_changes(self, first: Any, second: Any) -> Any:
        """Return `first`, with the changes of `second` that do not conflict."""
        return first

    def record_change(self, source: str) -> None:
        if source not in self.changes:
            self.changes[source] = self.read_contents()

    def commit_changes(self, sources: Sequence[str]) -> None:
        if self.changes:
            changes = [self.changes[source] for source in sources if source in self.changes]
            self.write_contents(reduce(self.merge_changes, changes or [self.original]))


class _TensorSlot(_Slot):
    """A tensor is restored in place, so that its views and other references to it stay valid."""

    def __init__(self, target: Tensor) -> None:
        super().__init__(target, target.data.clone())
        self.storage = target.data

    def has_contents(self, contents: Tensor) -> bool:
        return self.target.is_set_to(self.storage) and is_identical(self.storage, contents)

    def read_contents(self) -> Tensor:
        return self.target.data.clone()

    def write_contents(self, contents: Tensor) -> None:
        if not has_same_format(contents, self.storage):
            self.target.data = contents.clone()
            return
        # A storage that was replaced may be read-only, and an expanded one always is.
        is_writable = self.target.is_set_to(self.storage) and self.storage.is_contiguous()
        self.target.data = self.storage
        if is_writable or not is_identical(self.storage, contents):
            self.storage.copy_(contents)

    def merge_changes(self, first: Tensor, second: Tensor) -> Tensor:
        if not has_same_format(first, self.original):
            return first
        if not has_same_format(second, self.original):
            return second
        return torch.where(view_bits(first) == view_bits(self.original), second, first)


class _ArraySlot(_Slot):
    def has_contents(self, contents: np.ndarray) -> bool:
        return self.target.tobytes() == contents.tobytes()

    def read_contents(self) -> np.ndarray:
        return self.target.copy()

    def write_contents(self, contents: np.ndarray) -> None:
        self.target[...] = contents


class _CollectionSlot(_Slot):
    def has_contents(self, contents: list[Any]) -> bool:
        return len(self.target) == len(contents) and all(map(is_, self.target, contents))

    def read_contents(self) -> list[Any]:
        return list(self.target)

    def write_contents(self, contents: list[Any]) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(contents)


class _DictSlot(_Slot):
    def has_contents(self, contents: dict[Any, Any]) -> bool:
        target = self.target
        has_same_keys = len(target) == len(contents) and all(map(is_, target, contents))
        return has_same_keys and all(map(is_, target.values(), contents.values()))

    def read_contents(self) -> dict[Any, Any]:
        contents = dict(self.target)
        for key, value in contents.items():
            # The evaluation's graph is freed or stale by the time that another evaluation reads the value.
            if isinstance(value, Tensor) and not value.is_leaf and value is not self.original.get(key):
                contents[key] = value.detach()
        return contents

    def write_contents(self, contents: dict[Any, Any]) -> None:
        self.target.clear()
        self.target.update(contents)

    def merge_changes(self, first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
        merged = first.copy()
        for key in first | second:
            if first.get(key, ABSENT) is self.original.get(key, ABSENT):
                merged[key] = second.get(key, ABSENT)
        return {key: value for key, value in merged.items() if value is not ABSENT}

    def record_change(self, source: str) -> None:
        earlier = self.changes.get(source, self.original)
        self.changes[source] = self.merge_changes(earlier, self.read_contents())


class _ScriptBuffersSlot(_DictSlot):
    """The buffers of a TorchScript module, which are in a mapping with fixed keys."""

    def has_contents(self, contents: dict[Any, Any]) -> bool:
        return all(map(is_, self.target.values(), contents.values()))

    def write_contents(self, contents: dict[Any, Any]) -> None:
        for name, buffer in contents.items():
            self.target[name] = buffer


def _create_container_slot(target: Any, items: Any) -> _Slot:
    if isinstance(target, dict):
        return _DictSlot(target, dict(items))
    return _CollectionSlot(target, list(items))


class _Snapshot:
    """The slots of one module, without those of its submodules."""

    def __init__(self, module: nn.Module, visited_ids: set[int]) -> None:
        self.slots: list[_Slot] = []
        self.submodules: list[nn.Module] = []
        self.ids: list[int] = []
        # Most of a module's containers are empty dicts of hooks. They get a slot only once they are filled.
        self._empty: list[Any] = []
        pending: list[Any] = [vars(module)]
        if isinstance(module, torch.jit.ScriptModule):
            _, buffers = get_registries(module)
            self.slots.append(_ScriptBuffersSlot(buffers, dict(buffers)))
            pending += [*module.buffers(recurse=False), *module.parameters(recurse=False), *module.children()]
        while pending:
            value = pending.pop()
            if type(value) in IMMUTABLE_TYPES:
                continue
            if isinstance(value, CONTAINER_TYPES):
                if not value:
                    self._empty.append(value)
                elif id(value) not in visited_ids:
                    self._add_slot(_create_container_slot(value, value), visited_ids)
                    pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, nn.Module):
                self.submodules.append(value)
            elif isinstance(value, Tensor) and id(value) not in visited_ids and _is_restorable(value):
                self._add_slot(_TensorSlot(value), visited_ids)
            elif type(value) is np.ndarray and value.flags.writeable and id(value) not in visited_ids:
                self._add_slot(_ArraySlot(value, value.copy()), visited_ids)

    def _add_slot(self, slot: _Slot, visited_ids: set[int]) -> None:
        self.slots.append(slot)
        self.ids.append(id(slot.target))
        visited_ids.add(id(slot.target))

    def list_slots(self) -> list[_Slot]:
        if any(self._empty):
            self.slots += [_create_container_slot(target, ()) for target in self._empty if target]
            self._empty = [target for target in self._empty if not target]
        return self.slots


def _select_changed_slots(slots: list[_Slot]) -> list[_Slot]:
    """Return the slots that differ from their `start`. Tensors are compared in one batch."""
    attached = [s for s in slots if isinstance(s, _TensorSlot) and s.target.is_set_to(s.storage)]
    is_same = dict(zip(attached, compare_pairs((s.storage, s.start) for s in attached), strict=True))
    return [s for s in slots if not (is_same[s] if s in is_same else s.has_contents(s.start))]


def _is_restorable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__  # it has no storage
    return is_dense and not (tensor.is_meta or is_wrapper or nn.parameter.is_lazy(tensor))


class ModuleState:
    """Records, resets and commits evaluations' changes to modules, except to the players' `parameters`."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.reset_count = 0  # how many times `undo_evaluation` has changed something
        self._parameters = set(parameters)
        self._parameter_storages = {w.untyped_storage().data_ptr() for w in self._parameters}
        self._visited_ids = {id(w) for w in self._parameters}
        self._snapshots: dict[nn.Module, _Snapshot] = {}
        self._temporary: list[nn.Module] = []
        self._changed: list[_Slot] = []

    def list_modules(self) -> list[nn.Module]:
        return list(self._snapshots)

    def register_module(self, module: nn.Module, temporary: bool = False) -> None:
        """Take a snapshot of `module` and its submodules, unless there is one.

        A `temporary` snapshot is dropped if the evaluation changes nothing in it, since an objective may
        construct new modules, such as `nn.MSELoss()`, on every call.
        """
        if module in self._snapshots:
            return
        check_replica(module)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            return  # its first call changes its class, which cannot be undone
        snapshot = self._snapshots[module] = _Snapshot(module, self._visited_ids)
        snapshot.slots = [slot for slot in snapshot.slots if not self._is_parameter_view(slot.target)]
        if temporary:
            self._temporary.append(module)
        for submodule in snapshot.submodules:
            self.register_module(submodule, temporary)

    def _is_parameter_view(self, value: Any) -> bool:
        if not torch.is_tensor(value) or value.untyped_storage().data_ptr() not in self._parameter_storages:
            return False
        # Frozen and trainable parameters can lie side by side in one storage.
        address = value.data_ptr()
        return any(0 <= address - w.data_ptr() < w.nbytes for w in self._parameters)

    def undo_evaluation(self) -> None:
        """Undo the last evaluation's changes."""
        for slot in self._changed:
            slot.write_contents(slot.start)
        self.reset_count += bool(self._changed)
        self._changed = []

    def record_changes(self, sources: Sequence[str], find_written: Callable[[], Collection[Tensor]]) -> None:
        """Record what an evaluation changed, under the labels `sources`, by which `commit_changes` selects.

        Later evaluations see its writes to the parameters that `find_written` returns. So they also see the
        changes to the modules that hold those, such as an initializer's flag, which get the label "write".
        """
        if not self._snapshots:
            return
        self._correct_temporary_snapshots()
        snapshots = self._snapshots.items()
        owners = {slot: module for module, snapshot in snapshots for slot in snapshot.list_slots()}
        changed = _select_changed_slots(list(owners))
        written = find_written() if changed else ()
        for slot in changed:
            module = owners[slot]
            if slot.target is get_registries(module)[0]:
                self._check_parameters(module, slot)
            if written and any(w in written for w in module.parameters()):
                slot.record_change("write")
                slot.start = slot.changes["write"]
            else:
                for source in sources:
                    slot.record_change(source)
            self._changed.append(slot)
        for module in self._temporary:
            if not any(slot.changes for slot in self._snapshots[module].slots):
                self._visited_ids.difference_update(self._snapshots.pop(module).ids)
        self._temporary = []

    def _correct_temporary_snapshots(self) -> None:
        """Remove from snapshots that were taken during a call what the caller had set for just that call.

        That is the mode of `eval()` followed by `train()`, and the tensors of `torch.func.functional_call`.
        """
        for module in self._temporary:
            slots = {id(slot.target): slot for slot in self._snapshots[module].slots}
            if "training" in vars(module):
                slots[id(vars(module))].original["training"] = module.training
            parameters, buffers = (slots.get(id(registry)) for registry in get_registries(module))
            if parameters and not parameters.has_contents(parameters.original):
                for slot in filter(None, (parameters, buffers)):
                    slot.original = slot.start = slot.read_contents()

    def _check_parameters(self, module: nn.Module, slot: _Slot) -> None:
        for name, parameter in slot.original.items():
            if parameter in self._parameters and slot.target.get(name) is not parameter:
                raise ValueError(
                    f"the forward pass replaced the trainable parameter {name!r} of "
                    f"{type(module).__name__}: write to it in place, or run the module on one batch first"
                )

    def commit_changes(self, modules: Iterable[nn.Module], sources: Sequence[str]) -> None:
        """Apply the changes of `sources` to `modules`. In a conflict, the earlier source has precedence."""
        for module in modules:
            if snapshot := self._snapshots.pop(module, None):
                for slot in snapshot.slots:
                    slot.commit_changes(sources)
        self._temporary = [module for module in self._temporary if module in self._snapshots]

    def restore_original(self) -> None:
        """Undo every change that has not been committed."""
        self._correct_temporary_snapshots()
        # In reverse, because a later snapshot may share a container or a storage with an earlier one.
        for snapshot in reversed(self._snapshots.values()):
            for slot in snapshot.slots:
                slot.start = slot.original
            for slot in _select_changed_slots(snapshot.list_slots()):
                slot.write_contents(slot.original)
