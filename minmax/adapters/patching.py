"""Temporary replacement of class attributes, where torch offers no suitable hook.

A class is shared by all threads. Each replacement therefore looks up a `ThreadValue`, and behaves like the
original in a thread that has not set one.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_patches: dict[tuple[type, str], tuple[Any, int]] = {}  # the original attribute, and the open blocks' count


class ThreadValue[T](threading.local):
    """A variable that each thread sets separately, and that is None by default."""

    value: T | None = None

    @contextmanager
    def override_value(self, value: T | None) -> Iterator[None]:
        previous, self.value = self.value, value
        try:
            yield
        finally:
            self.value = previous


@contextmanager
def patch_attribute(owner: type, name: str, replacement: Any) -> Iterator[None]:
    """Set `owner.name` to `replacement` until the last of any overlapping blocks exits, in any order."""
    with _lock:
        original, count = _patches.get((owner, name), (vars(owner).get(name), 0))
        _patches[owner, name] = original, count + 1
        if not count:
            setattr(owner, name, replacement)
    try:
        yield
    finally:
        with _lock:
            original, count = _patches.pop((owner, name))
            if count > 1:
                _patches[owner, name] = original, count - 1
            elif original is None:  # the attribute was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, original)
