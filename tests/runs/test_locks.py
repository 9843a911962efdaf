"""Locks, with `flock` and on a simulated file system that lacks it."""

import errno
import fcntl
import socket
import threading
import time

import pytest

from minmax import locks


def disable_flock(monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)


@pytest.mark.parametrize("has_flock", [True, False])
def test_live_holder_keeps_lock_and_waiter_says_so(tmp_path, monkeypatch, capsys, has_flock):
    monkeypatch.setattr(locks, "NOTICE_SECONDS", 0.1)
    if not has_flock:
        disable_flock(monkeypatch)
    has_acquired = threading.Event()

    def acquire_lock():
        with locks.hold_lock(tmp_path / "a.lock", "seed 3"):
            has_acquired.set()

    with locks.hold_lock(tmp_path / "a.lock", "seed 3"):
        assert not capsys.readouterr().err
        threading.Thread(target=acquire_lock, daemon=True).start()
        assert not has_acquired.wait(2)  # longer than the lease
    assert has_acquired.wait(30)
    assert capsys.readouterr().err.count("Waiting for another process that holds seed 3") == 1


def test_lock_of_failed_node_expires(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    with locks.hold_lock(tmp_path / "a.lock", "seed 3"):
        (file,) = tmp_path.iterdir()
        contents = file.read_text()
    assert socket.gethostname() in contents
    file.write_text(contents.replace(socket.gethostname(), "other-node"))
    start_time = time.monotonic()
    with locks.hold_lock(tmp_path / "a.lock", "seed 3"):
        assert locks.LEASE_SECONDS <= time.monotonic() - start_time < 30
