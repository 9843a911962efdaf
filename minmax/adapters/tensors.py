"""Detecting and undoing writes to a user's tensors.

Version counters cannot do this: writes through `.data` and BatchNorm's kernels do not increment them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
MIN_NUMPY_SIZE = 2**14  # from this many elements, NumPy's vectorised comparison is faster than torch.equal
HOST_DEVICE_TYPE = "cpu"  # reading a result from any other device waits for its queued kernels


def is_on_host(tensor: Tensor) -> bool:
    """Return whether reading `tensor` needs no synchronization."""
    return tensor.device.type == HOST_DEVICE_TYPE


def read_scalars(scalars: Mapping[str, Tensor]) -> dict[str, Any]:
    """Convert one-element tensors to Python numbers, with one host synchronization per device."""
    numbers: dict[str, Any] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        group = {name: s.reshape(()).to(dtype) for name, s in scalars.items() if s.device == device}
        numbers |= dict(zip(group, torch.stack(list(group.values())).tolist(), strict=True))
    for name, scalar in scalars.items():
        if not scalar.is_floating_point():
            numbers[name] = bool(numbers[name]) if scalar.dtype == torch.bool else int(numbers[name])
    return {name: numbers[name] for name in scalars}


def has_same_format(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and device."""
    return first.shape == second.shape and first.dtype == second.dtype and first.device == second.device


def view_bits(tensor: Tensor) -> Tensor:
    """Return a view of a real floating-point tensor in which NaN equals itself, or else `tensor`."""
    return tensor.view(INTEGER_DTYPES[tensor.element_size()]) if tensor.is_floating_point() else tensor


def is_identical(first: Tensor, second: Tensor) -> bool:
    """Return whether two detached tensors have the same format and values."""
    if not has_same_format(first, second):
        return False
    if first.numel() >= MIN_NUMPY_SIZE and first.is_cpu and first.is_floating_point():
        # Unlike `Tensor.numpy`, DLPack leaves the storage resizable.
        return np.array_equal(np.from_dlpack(view_bits(first)), np.from_dlpack(view_bits(second)))
    return torch.equal(first, second) or torch.equal(view_bits(first), view_bits(second))


def compare_pairs(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[bool]:
    """Return whether each pair is identical, with at most one host synchronization per device."""
    results: dict[int, bool] = {}
    pending: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, (first, second) in enumerate(pairs):
        if not is_on_host(first) and has_same_format(first, second):
            pending[first.device][index] = (view_bits(first) == view_bits(second)).all()
        else:
            results[index] = is_identical(first, second)
    for flags in pending.values():
        results.update(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True))
    return [results[index] for index in sorted(results)]
