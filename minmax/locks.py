"""Locks between processes, also on different nodes of a shared file system."""

import fcntl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

NOTICE_SECONDS = 2  # of waiting, after which a message is printed
LEASE_SECONDS = 60


@contextmanager
def hold_lock(path: Path, resource_name: str) -> Iterator[None]:
    """Hold the lock at `path`, and print `resource_name` if another process makes this one wait.

    The kernel releases a `flock` when its process exits. A file system without `flock` gets a lease, which
    its holder renews in a thread, and which expires `LEASE_SECONDS` after the holder's node fails.
    """
    lock: filelock.BaseFileLock
    if _supports_flock(path.parent):
        lock = filelock.FileLock(path)
    else:
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
    try:
        lock.acquire(timeout=NOTICE_SECONDS)
    except filelock.Timeout:
        print(f"Waiting for another process that holds {resource_name} ({lock.lock_file}).", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _supports_flock(directory: Path) -> bool:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
