"""The main program of a worker process.

It imports minmax only while it handles a job, so that an error during the import is reported like any other.
Its messages are pairs of a kind and a value: see `pool.run_jobs`.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of standard input closes
    os.killpg(0, signal.SIGKILL)


def _run_next_job(pipe: Connection, device: str, is_first: bool) -> None:
    from minmax.errors import UserError

    job = pipe.recv()
    try:
        if is_first:
            job.check_code()
        job(device, lambda run, fraction: pipe.send(("progress", (job.runs.index(run), fraction))))
    except UserError as error:
        pipe.send(("user_error", str(error)))
    else:
        pipe.send(("done", None))


def _serve_jobs(pipe: Connection, device: str) -> None:
    faulthandler.enable()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _run_next_job(pipe, device, is_first=True)
        while True:
            _run_next_job(pipe, device, is_first=False)
    except BaseException as error:
        summary = "".join(traceback.format_exception_only(error)).strip()
        with contextlib.suppress(ConnectionError):  # the parent has exited
            pipe.send(("crash", (summary, traceback.format_exc())))


if __name__ == "__main__":
    _serve_jobs(Connection(int(sys.argv[1])), sys.argv[2])
