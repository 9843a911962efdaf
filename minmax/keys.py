"""Randomness as an argument.

A `Key` names a stream of SplitMix64, a generator whose n-th output is a hash of n. Nothing is consumed by a
draw, so the same key gives the same numbers on any device, in any order, alone or in a batch of seeds, and
a checkpoint needs no generator state. Being plain arithmetic, a draw also compiles into the step that
uses it, where `torch.randn` stays serial.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MASK = 2**64 - 1


def _hash_int64(n: Any) -> Any:
    """Return the n-th output of SplitMix64 as a signed integer, for a Python integer or an int64 tensor."""
    if isinstance(n, int):  # unbounded, so it needs a mask where a tensor overflows
        z = n * 0x9E3779B97F4A7C15 & MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        return (z ^ z >> 31) - (z >> 63 << 64)
    z = n * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ ((z >> shift) & (MASK >> shift))) * (multiplier - 2**64)
    return z ^ ((z >> 31) & (MASK >> 31))


def _convert_to_uniform(bits: Tensor) -> Tensor:
    """Convert the low 24 bits, the precision of float32, to a float in [0, 1)."""
    return (bits & (2**24 - 1)).to(torch.int32).to(torch.float32) * 2.0**-24


@dataclass(frozen=True)
class Key:
    """A stream of random numbers.

    In a traced step the seed and the iteration are tensors. They enter through `offset` alone, so that
    folding stays in Python and out of the graph.
    """

    state: int
    offset: Tensor | int = 0

    @classmethod
    def from_tensors(cls, seed: Tensor, t: Tensor) -> "Key":
        """Create the key of iteration `t` of the run with `seed`, from two int64 scalars."""
        return cls(0, _hash_int64(_hash_int64(seed) + t))

    def fold(self, index: int) -> "Key":
        """Return an independent stream for each `index`."""
        return Key(_hash_int64(_hash_int64(self.state - 1) + index), self.offset)

    def _generate_bits(self, n: int, device: torch.device) -> Tensor:
        return _hash_int64(torch.arange(n, device=device) + (self.offset + self.state))

    def uniform(self, *shape: int, like: Tensor) -> Tensor:
        """Sample uniformly from [0, 1), with the dtype and device of `like`."""
        bits = self._generate_bits(math.prod(shape), like.device)
        return _convert_to_uniform(bits).view(shape).to(like.dtype)

    def normal(self, *shape: int, like: Tensor) -> Tensor:
        """Sample standard normals by the Box-Muller transform, with the dtype and device of `like`."""
        n = math.prod(shape)
        bits = self._generate_bits((n + 1) // 2, like.device)
        radius = torch.sqrt(-2 * torch.log(1 - _convert_to_uniform(bits)))
        angle = 2 * math.pi * _convert_to_uniform(bits >> 32)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:n].view(shape).to(like.dtype)

    def sample_rows(self, n: int, rows: Tensor) -> Tensor:
        """Sample `n` of `rows`, with replacement."""
        return rows[(self._generate_bits(n, rows.device) & (2**62 - 1)) % len(rows)]
