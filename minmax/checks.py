"""Checks of settings, each with an error that names the setting."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


def check_number(name: str, value: Any, interval: str = "(0, inf)") -> None:
    """Require a finite number in an interval written as in mathematics, such as "(0, 1]"."""
    low, high = map(float, interval[1:-1].split(","))
    if isinstance(value, Real) and not isinstance(value, bool):
        real = float(value)
        closed_bounds = [low] * (interval[0] == "[") + [high] * (interval[-1] == "]")
        if math.isfinite(real) and (low < real < high or real in closed_bounds):
            return
    raise ValueError(f"{name} must be a number in {interval}, not {value!r}")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, at least {minimum}, not {value!r}")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def split_pair(name: str, value: Any) -> tuple[Any, Any]:
    """Split a setting that is one value for both players, or a pair (for x, for y)."""
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair (for x, for y), not {value!r}")
    return value[0], value[1]


def check_seed(value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
        raise ValueError(f"seed must be an integer in [0, 2**63), not {value!r}")
