"""A user's modules and tensors as players, whose parameters map to one flat vector."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minmax.adapters.tensors import compare_pairs, has_same_format
from minmax.game import Player, flatten_tensors
from minmax.torch_internals import COMPILED_MODULE_PREFIX, copy_tensors

Projection = Callable[[Tensor], Tensor]


def as_tensor(name: str, point: Any, device_source: Any = None) -> Tensor:
    """Copy the argument `name`, a finite `point`, to a tensor: in float64 unless it is floating point.

    A `point` without a device takes that of the tensor `device_source`. MPS has float32 in place of float64.
    """
    source = next((tensor for tensor in (point, device_source) if isinstance(tensor, Tensor)), None)
    device = torch.get_default_device() if source is None else source.device
    if not isinstance(point, Tensor):
        try:
            point = torch.tensor(np.array(point), device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            hint = ": use minmax.Trainer" if has_parameters(point) else ""
            kind = type(point).__name__
            raise ValueError(f"{name} must be a number, an array or a tensor, not {kind}{hint}") from error
    if not point.isfinite().all():
        raise ValueError(f"{name} must be finite")
    dtype = point.dtype if point.is_floating_point() or point.is_complex() else torch.float64
    if dtype == torch.float64 and device.type == "mps":
        dtype = torch.float32
    return point.detach().to(dtype, copy=True).to(device)


def _iterate_members(player: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield everything in nested lists and dicts, each with its dotted path."""
    if isinstance(player, Mapping | list | tuple):
        for key, member in player.items() if isinstance(player, Mapping) else enumerate(player):
            yield from _iterate_members(member, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, player


def materialize_player(player: Any) -> Any:
    """Return `player`, as a list if it is an iterator such as `module.parameters()`."""
    is_iterator = isinstance(player, Iterable) and not hasattr(player, "__getitem__")
    return list(player) if is_iterator and not isinstance(player, nn.Module) else player


def has_parameters(player: Any) -> bool:
    """Return whether `player` is something to train, rather than the coordinates of a point."""
    return any(
        isinstance(member, nn.Module) or (torch.is_tensor(member) and member.requires_grad and member.is_leaf)
        for _, member in _iterate_members(player)
    )


def project_tensor(project: Projection, tensor: Tensor) -> Tensor:
    """Return `project(tensor)`, or raise a ValueError if that has another shape."""
    shape, projected = tensor.shape, project(tensor)
    if getattr(projected, "shape", None) != shape:
        raise ValueError("project must return a tensor of the shape that it is given")
    return projected


class ModelPlayer(Player):
    """The parameters of a module, of a tensor, or of a list or dict of either.

    A flat vector is copied into the parameters themselves, so closures and tied weights need no care.
    `project` applies to each parameter. `tensors` are those in the flat vector, which initially is `start`:
    the trainable ones, and the frozen ones in `retained`, which have optimizer state.
    """

    def __init__(
        self, name: str, player: Any, project: Projection | None = None, retained: Iterable[Tensor] = ()
    ) -> None:
        self.name = name
        self.modules: list[nn.Module] = []
        self.names: dict[Tensor, str] = {}  # of every parameter, frozen or not
        for path, member in _iterate_members(player):
            if isinstance(member, nn.Module):
                self.modules.append(member)
                for parameter_name, parameter in member.named_parameters(path):
                    self.names.setdefault(parameter, parameter_name.replace(COMPILED_MODULE_PREFIX, ""))
            elif isinstance(member, Tensor):
                self.names.setdefault(member, path)
            else:
                kind = type(member).__name__
                raise ValueError(f"{name} must be a module, a tensor or a list of them, but holds {kind}")
        self.bare_tensor = player if isinstance(player, Tensor) else None
        retained = set(retained)
        self.tensors = [w for w in self.names if w.requires_grad or w is player or w in retained]
        self._validate_tensors()
        super().__init__([w.shape for w in self.tensors], project)
        self.idle = [not w.requires_grad and w is not player for w in self.tensors]
        self._storages = [w.data for w in self.tensors]
        self.start = self._original = self._read_vector()
        self.write_count = 0  # of the detected writes by forward passes
        self._may_be_written = False

    def _read_vector(self) -> Tensor:
        """Copy the parameters into a new flat vector, which becomes the loaded one."""
        self._loaded = torch.cat([w.reshape(-1) for w in self._storages])
        self._loaded_parts = self.split(self._loaded.data)
        return self._loaded

    def _validate_tensors(self) -> None:
        name = self.name
        if any(nn.parameter.is_lazy(w) for w in self.tensors):
            raise ValueError(f"{name} has lazy parameters: run it on one batch first")
        if not sum(w.numel() for w in self.tensors):
            raise ValueError(f"{name} has nothing to train: it is empty, or nothing in it requires grad")
        if len(devices := {w.device for w in self.tensors}) > 1:
            raise ValueError(f"{name} must be on one device, not {' and '.join(sorted(map(str, devices)))}")
        for w in self.tensors:
            if not w.is_leaf:
                raise ValueError(f"{name} holds a tensor that is computed from others: pass those instead")
            if w.is_inference():
                raise ValueError(f"{name} was created under torch.inference_mode, so it has no gradient")
            if w.dtype not in (torch.float32, torch.float64):
                hint = "; for half precision use torch.autocast" if w.is_floating_point() else ""
                raise ValueError(f"{name} must be float32 or float64, not {w.dtype}{hint}")

    def apply_projection(self, flat: Tensor) -> Tensor:
        """Project each trainable parameter of `flat`, and reset each frozen one."""
        if not self.project and all(w.requires_grad for w in self.tensors):
            return flat
        parts = self.split(flat)
        for index, w in enumerate(self.tensors):
            if self.idle[index] and not w.requires_grad:
                parts[index] = self._storages[index].clone()
            elif self.project:
                parts[index] = project_tensor(self.project, parts[index].clone())  # it may work in place
        return flatten_tensors(parts).to(flat.dtype)

    @property
    def is_at_start(self) -> bool:
        return self._loaded.data_ptr() == self.start.data_ptr()

    def load_parameters(self, flat: Tensor) -> list[Tensor]:
        """Copy `flat` into the parameters for an evaluation, and return them."""
        if flat.data_ptr() != self._loaded.data_ptr():
            self.collect_writes()
        self.load_vector(flat)
        self._may_be_written = True
        return self.tensors

    def load_vector(self, flat: Tensor) -> None:
        """Copy `flat` into the parameters, unless they hold it."""
        # Methods change nothing in place, so one address means one value. A needless copy would also
        # invalidate the graphs that Hessian-vector products still use.
        if flat.data_ptr() != self._loaded.data_ptr():
            self._loaded, self._loaded_parts = flat, self.split(flat.data)
            with torch.no_grad():
                copy_tensors(self.tensors, self._loaded_parts)

    def reattach_storages(self) -> None:
        """Convert each assignment `w.data = ...` by an evaluation into an in-place write."""
        for w, storage in zip(self.tensors, self._storages, strict=True):
            if not w.is_set_to(storage):
                if not has_same_format(w, storage):
                    raise ValueError(
                        f"the forward pass changed the shape, dtype or device of {self.name}'s parameter "
                        f"{self.names[w]!r}: run it on one batch first"
                    )
                storage.copy_(w.data.clone())  # the two may overlap
                w.data = storage

    def collect_writes(self) -> list[Tensor]:
        """Copy the parameters that evaluations wrote to into the loaded flat vector, and return them.

        The method then updates the written values, as an optimizer does after a forward pass. This compares
        every weight, so callers defer it while the writes can remain in the parameters.
        """
        if not self._may_be_written:
            return []
        self._may_be_written = False
        indices = self._find_differences(self._loaded_parts)
        if indices and self._original is self.start:
            self._original = self.start.clone()
        for index in indices:
            self._loaded_parts[index].copy_(self._storages[index])
        self.write_count += len(indices)
        return [self.tensors[index] for index in indices]

    def _find_differences(self, parts: list[Tensor]) -> list[int]:
        pairs = [(w, part.to(w.dtype)) for w, part in zip(self._storages, parts, strict=True)]
        return [index for index, is_same in enumerate(compare_pairs(pairs)) if not is_same]

    def restore_parameters(self) -> None:
        """Undo every load and every write of a forward pass."""
        for w, storage in zip(self.tensors, self._storages, strict=True):
            if not w.is_set_to(storage):
                w.data = storage
        parts, has_moved = self.split(self._original), self._loaded is not self._original
        for index in range(len(parts)) if has_moved else self._find_differences(parts):
            self._storages[index].copy_(parts[index])


class PointPlayer(ModelPlayer):
    """One tensor that no caller holds, and that therefore aliases each flat vector instead of copying it.

    A write by the objective lands in the flat vector, so there is nothing to compare or to restore.
    """

    def load_parameters(self, flat: Tensor) -> list[Tensor]:
        if flat.data_ptr() != self._loaded.data_ptr() or not self.write_count:
            storage = flat.data if len(self.shapes[0]) == 1 else flat.data.view(self.shapes[0])
            self._loaded, self._storages, self.tensors[0].data = flat, [storage], storage
            self.write_count += 1  # earlier graphs have saved this tensor
        return self.tensors

    def restore_parameters(self) -> None:
        pass
