"""Data-parallel training with `torch.distributed`.

`DistributedDataParallel` averages only what `backward` writes to `.grad`. The trainer therefore suspends it,
and averages each value, gradient and Hessian-vector product itself, so that all ranks decide alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minmax.adapters.patching import ThreadValue
from minmax.torch_internals import broadcast_buffers

# While these are False, a replica's forward pass only moves its inputs to the device and calls its module.
SYNCHRONIZATION_FLAGS = (
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "find_unused_parameters",
    "static_graph",
)

_suspended_replicas = ThreadValue[list[DistributedDataParallel]]()


def find_replicas(roots: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    """Return the `DistributedDataParallel` modules among `roots` and their submodules."""
    return [m for root in roots for m in root.modules() if isinstance(m, DistributedDataParallel)]


def find_process_group(replicas: list[DistributedDataParallel], process_group: Any) -> Any:
    """Return the one group of `replicas` and `process_group`, or None."""
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a torch.distributed.ProcessGroup, not {process_group!r}")
    groups = {process_group, *(replica.process_group for replica in replicas)} - {None}
    if len(groups) > 1:
        raise ValueError("process_group and the DistributedDataParallel players must have one process group")
    return groups.pop() if groups else None


def check_replica(module: nn.Module) -> None:
    """Raise a ValueError for a `DistributedDataParallel` module whose gradients would not be averaged."""
    if isinstance(module, DistributedDataParallel) and module not in (_suspended_replicas.value or ()):
        raise ValueError(
            "a DistributedDataParallel module must be a player of a Trainer, or part of one, so that its "
            "gradients are averaged. Anywhere else, use its .module"
        )


@contextmanager
def suspend_replicas(replicas: list[DistributedDataParallel]) -> Iterator[None]:
    """Turn off the communication of `replicas`. If the block succeeds, synchronize their buffers."""
    flags = [{name: getattr(replica, name) for name in SYNCHRONIZATION_FLAGS} for replica in replicas]
    try:
        for replica in replicas:
            vars(replica).update(dict.fromkeys(SYNCHRONIZATION_FLAGS, False))
        with _suspended_replicas.override_value(replicas):
            yield
        for replica in replicas:
            replica.require_forward_param_sync = True
            broadcast_buffers(replica)
    finally:
        for replica, values in zip(replicas, flags, strict=True):
            vars(replica).update(values)


def broadcast_start(parameters: list[Tensor], seed: int, group: Any) -> int:
    """Copy the `parameters` of the group's first rank to all ranks, and return that rank's `seed`."""
    shared_seed = torch.tensor(seed, device=parameters[0].device)
    for tensor in (shared_seed, *(w.detach() for w in parameters)):
        contiguous = tensor.contiguous()
        dist.broadcast(contiguous, group=group, group_src=0)
        tensor.copy_(contiguous)
    return int(shared_seed)


def average_over_ranks(tensors: dict[str, Tensor], group: Any) -> dict[str, Tensor]:
    """Return the mean of each of `tensors` over the ranks of `group`, from one collective call."""
    names = sorted(tensors)
    flat = torch.cat([tensors[name].reshape(-1) for name in names])
    dist.all_reduce(flat, group=group)
    parts = dict(zip(names, flat.split([tensors[name].numel() for name in names]), strict=True))
    return {name: (parts[name] / group.size()).to(t.dtype).view(t.shape) for name, t in tensors.items()}
