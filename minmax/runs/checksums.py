"""Checksums of records, which stay valid when another JSON library rewrites the file.

The checksum is of Python's serialization, which distinguishes 1, 1.0 and -0.0. Other libraries do not, so
the types of integer-valued numbers are restored before a rewritten record is checked.
"""

import base64
import copy
import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

CONVERTERS: dict[str, Callable[[Any], int | float]] = {"i": int, "f": lambda n: n + 0.0, "z": lambda n: -0.0}
# Records of minmax 0.1 and 0.2 have no `number_types`. They store integers under these keys.
LEGACY_INTEGER_KEYS = {
    *("format", "seed", "environment", "calls", "shape", "steps", "batch", "every", "curvature_every"),
    *("images", "k", "skip", "products", "basis", "tol", "side", "grid_steps", "dimensions", "proposals"),
    *("modes", "counts", "improved", "d", "iterations", "basins_ends", "grid_ends"),
}
MAX_LEGACY_CANDIDATES = 2048


class _Number(NamedTuple):
    """An integer-valued number and its location."""

    container: Any
    path: tuple[str | int, ...]
    value: int | float

    def convert_to_type(self, type_code: str) -> None:
        if type_code != "z" or self.value == 0:
            self.container[self.path[-1]] = CONVERTERS[type_code](self.value)
        else:
            self.convert_to_type("f")


def hash_json(value: Any) -> str:
    """Return a 64-bit hash of a JSON value, in hexadecimal. The order of keys does not affect it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def add_checksum(body: dict[str, Any]) -> dict[str, Any]:
    """Return the record that consists of `body`, its `number_types` and its `checksum`."""
    type_codes = "".join(_get_type_code(number.value) for number in _find_numbers(body))
    body = body | {"number_types": base64.b64encode(zlib.compress(type_codes.encode())).decode()}
    return body | {"checksum": hash_json(body)}


def restore_record(parsed: dict[str, Any]) -> dict[str, Any]:
    """Return `parsed` with its original number types, or raise a `ValueError` if its checksum is wrong."""
    checksum = parsed["checksum"]
    body = {key: value for key, value in parsed.items() if key != "checksum"}
    for candidate in chain([body], _generate_candidates(body)):
        if hash_json(candidate) == checksum:
            return candidate | {"checksum": checksum}
    raise ValueError(f"the contents do not match the checksum {checksum}")


def _get_type_code(value: int | float) -> str:
    if isinstance(value, int):
        return "i"
    return "z" if value == 0 and math.copysign(1, value) < 0 else "f"


def _find_numbers(container: Any, path: tuple[str | int, ...] = ()) -> Iterator[_Number]:
    for key in sorted(container) if isinstance(container, dict) else range(len(container)):
        value = container[key]
        if isinstance(value, dict | list):
            yield from _find_numbers(value, (*path, key))
        elif type(value) is int or (isinstance(value, float) and value.is_integer()):
            yield _Number(container, (*path, key), value)


def _generate_candidates(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield one copy of `body` repeatedly, with equal values and different number types."""
    body = copy.deepcopy(body)
    numbers = list(_find_numbers(body))
    if "number_types" in body:
        type_codes = zlib.decompress(base64.b64decode(body["number_types"])).decode()
        for number, type_code in zip(numbers, type_codes, strict=True):
            number.convert_to_type(type_code)
        yield body
        return

    # An option such as `--set rho=50`, or a user's metric, can have another type than the usual one.
    groups = defaultdict(list)
    for number in numbers:
        number.convert_to_type(_guess_type_code(number.path))
        if number.path[0] in ("settings", "seconds"):
            groups[number.path].append(number)
        elif number.path[0] in ("metrics", "opening") or (number.path[0] == "curves" and number.path[-1]):
            groups[tuple(key for key in number.path if isinstance(key, str))].append(number)
    changes = []
    for path, group in groups.items():
        if path[0] not in ("curves", "opening"):
            changes.append((group, "f" if _guess_type_code(group[0].path) == "i" else "i"))
        if any(number.value == 0 for number in group):
            changes.append((group, "z"))
    subsets = chain.from_iterable(combinations(changes, size) for size in range(len(changes) + 1))
    for subset in islice(subsets, MAX_LEGACY_CANDIDATES):
        changed = [(number, type_code) for group, type_code in subset for number in group]
        for number, type_code in changed:
            number.convert_to_type(type_code)
        yield body
        for number, _ in changed:
            number.convert_to_type(_guess_type_code(number.path))


def _guess_type_code(path: tuple[str | int, ...]) -> str:
    if path[0] == "curves":  # pairs of an iteration and a value
        return "f" if path[-1] else "i"
    return "i" if LEGACY_INTEGER_KEYS.intersection(path) else "f"
