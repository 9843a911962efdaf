"""A bounded pool of worker processes, none of which outlives the command.

`concurrent.futures` would lose every job when one worker dies, and cannot keep a worker on the variant that
it has already compiled.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from multiprocessing.connection import Pipe, wait
from typing import Any

from minmax.errors import UserError
from minmax.runs.fingerprint import PACKAGE
from minmax.runs.job import Job, ProgressCallback

# Without these glibc returns each large tensor to the kernel, and every step pays for its pages again.
MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(2**31),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# By default idle threads spin, which makes a run of several threads many times slower on a busy machine.
OPENMP = {"OMP_WAIT_POLICY": "PASSIVE"}
GRACE_SECONDS = 120  # after a deadline; a job that has not paused by then is stopped at its last checkpoint
EXIT_TIMEOUT_SECONDS = 10
VariantKey = tuple[str, str]


class Worker:
    def __init__(self, device: str) -> None:
        self.device = device
        self.user_code_hash: str | None = None  # of the user's files that its last job imported
        self.pipe, child_pipe = Pipe()
        # The worker imports the same modules as this process. Its standard input closes when this one exits.
        python_path = os.pathsep.join(map(os.path.abspath, [*sys.path, str(PACKAGE.parent)]))
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(PACKAGE / "runs/worker.py"), str(child_pipe.fileno()), device],
            stdin=subprocess.PIPE,
            pass_fds=[child_pipe.fileno()],
            env=MALLOC | OPENMP | os.environ | {"PYTHONPATH": python_path},
            process_group=0,
        )
        child_pipe.close()

    def send_job(self, job: Job) -> None:
        self.user_code_hash = job.runs[0].user_code_hash
        with contextlib.suppress(ConnectionError):  # `receive_message` reports the worker's exit
            self.pipe.send(job)

    def receive_message(self) -> tuple[str, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT_SECONDS)
            return "crash", (_describe_exit(self.process.returncode), "")

    def kill_process(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the group includes its compiler
        self.pipe.close()
        self.process.communicate()


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "its process closed the connection to the command"
    if exit_code >= 0:
        return f"its process exited with code {exit_code}"
    hint = ", by a user or by the out-of-memory killer" if exit_code == -signal.SIGKILL else ""
    return f"its process was terminated with signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def run_jobs(jobs: list[Job], devices: list[str], report_progress: ProgressCallback) -> None:
    """Run `jobs`, which have a common deadline, with one worker process for each entry of `devices`."""
    queues: dict[VariantKey, deque[Job]] = {}
    for job in jobs:
        queues.setdefault(_get_variant(job), deque()).append(job)
    active_jobs: dict[Worker, Job] = {}
    workers: list[Worker] = []

    def assign_job(worker: Worker, previous: VariantKey | None) -> None:
        """Prefer the worker's previous variant, then one without a worker, then the most expensive."""
        active = {_get_variant(job) for job in active_jobs.values()}
        queued = [variant for variant, queue in queues.items() if queue and not queue[0].is_past_deadline()]
        if queued:
            variant = max(
                queued,
                key=lambda v: (
                    v == previous,
                    v not in active,
                    len(queues[v]) * queues[v][0].estimate_seconds(),
                ),
            )
            job = queues[variant].popleft()
            # A user's file may change global state, such as the default dtype. Other runs must not see that.
            if worker.user_code_hash not in (None, job.runs[0].user_code_hash):
                stop_worker(worker)
                worker = spawn_worker(worker.device)
            active_jobs[worker] = job
            worker.send_job(job)

    def spawn_worker(device: str) -> Worker:
        workers.append(Worker(device))
        return workers[-1]

    def stop_worker(worker: Worker) -> None:
        workers.remove(worker)
        worker.kill_process()

    try:
        for device in devices[: len(jobs)]:
            assign_job(spawn_worker(device), None)
        while active_jobs:
            ready_pipes = wait([worker.pipe for worker in active_jobs], timeout=1)
            if jobs[0].is_past_deadline(GRACE_SECONDS):
                break
            for worker in [worker for worker in active_jobs if worker.pipe in ready_pipes]:
                match worker.receive_message():
                    case "progress", (index, fraction):
                        report_progress(active_jobs[worker].runs[index], fraction)
                    case "user_error", message:
                        raise UserError(message)
                    case "crash", (error, traceback_text):
                        stop_worker(worker)
                        active_jobs.pop(worker).record_lost_runs(error, traceback_text)
                        if any(queues.values()):
                            assign_job(spawn_worker(worker.device), None)
                    case "done", _:
                        job = active_jobs.pop(worker)
                        for finished_run in () if job.is_past_deadline() else job.runs:
                            report_progress(finished_run, 1)
                        assign_job(worker, _get_variant(job))
    finally:
        for worker in workers:
            worker.kill_process()


def _get_variant(job: Job) -> VariantKey:
    return job.runs[0].variant_key
