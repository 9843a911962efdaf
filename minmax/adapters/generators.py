"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_generator_states(device: torch.device) -> list[Any]:
    """Return the states of the host's generators and of `device`'s."""
    states = [random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()]
    if device.type in ("cuda", "mps"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def set_generator_states(states: list[Any], device: torch.device) -> None:
    """Restore the result of `get_generator_states`."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).set_rng_state(states[3], device)


@contextmanager
def preserve_generators(device: torch.device) -> Iterator[None]:
    """Restore the state of the host's generators and of `device`'s on leaving the block."""
    states = get_generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the host's generators and `device`'s with an integer in [0, 2**63)."""
    random.seed(seed)
    np.random.seed(seed >> 31)  # other bits than torch's, whose CPU generator is the same Mersenne Twister
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
