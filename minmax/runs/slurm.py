"""Running jobs as Slurm arrays, through submitit."""

import contextlib
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minmax.errors import UserError
from minmax.experiments.base import Training
from minmax.runs.hardware import probe_gpus
from minmax.runs.job import Job, ProgressCallback, get_work_directory
from minmax.runs.pool import MALLOC

LOG_LINE_COUNT = 50  # of a killed task's log, copied into its crash record
MAX_PARALLEL_TASKS = 256  # of one array
DEFAULT_MINUTES = 60
CPU_TASK_MEMORY, GPU_TASK_MEMORY = "4G", "16G"
# Slurm's commands take options from the environment, and sbatch prefers those to the script's. These would
# filter the queue, or replace an option that logs, requeueing or the tasks' environment depend on.
CONFLICTING_VARIABLES = (
    *("SQUEUE_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_OPEN_MODE"),
    *("SBATCH_NO_REQUEUE", "SBATCH_SIGNAL", "SBATCH_EXPORT", "SBATCH_WAIT"),
    *("SLURM_MEM_PER_", "SLURM_CPU_BIND"),  # of an enclosing allocation; srun would apply them to each task
)


class _Task:
    def __call__(self, job: Job, device: str) -> None:
        job.check_code()
        if device != "cpu" and (problem := probe_gpus().get(device, "PyTorch finds no GPU in the task.")):
            raise UserError(problem)
        job(device)

    def checkpoint(self, job: Job, device: str) -> Any:
        """Called on pre-emption and near the time limit. The job resumes from its own checkpoints."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, job, device)


@dataclass(frozen=True)
class Slurm:
    partition: str | None = None
    minutes: int | None = None  # of one allocation; a job that needs more is requeued
    gpus: int = 1  # for each task that trains networks: 1, or 0 for the CPU

    def __post_init__(self) -> None:
        if self.minutes is not None and self.minutes < 5:
            raise UserError(
                "--time must be at least 5 minutes, since a task is requeued 90 s before its limit."
            )

    def get_device(self) -> str:
        """Return the device on which tasks train networks."""
        return "cuda:0" if self.gpus else "cpu"

    def run_jobs(self, jobs: list[Job], report_progress: ProgressCallback) -> None:
        """Submit `jobs` and wait for them. An interrupt cancels them, and leaves the checkpoints."""
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs sbatch, which is not on the PATH. Run this on a login node.")
        log_directory = get_work_directory(jobs[0].output_directory) / "slurm"
        pending_tasks: dict[str, tuple[Any, Job]] = {}
        try:
            for tasks, array_jobs in self._submit_arrays(jobs, log_directory):
                pending_tasks |= {
                    task.job_id: (task, job) for task, job in zip(tasks, array_jobs, strict=True)
                }
                _print_line(
                    f"Submitted {len(tasks)} Slurm tasks from {tasks[0].job_id}. Logs: {log_directory}"
                )
            _wait_for_tasks(pending_tasks, report_progress)
        finally:
            if pending_tasks:
                _run_slurm_command("scancel", *{name.partition("_")[0] for name in pending_tasks})

    def _submit_arrays(self, jobs: list[Job], directory: Path) -> Iterator[tuple[list[Any], tuple[Job, ...]]]:
        """Submit arrays within the cluster's size limit, and yield the tasks and the jobs of each."""
        config = _run_slurm_command("scontrol", "show", "config").stdout
        limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
        array_size = max(1, min(map(int, limits), default=1001))
        # A cluster that does not allocate memory may declare 1 MB a node, and reject a request for more.
        allocates_memory = bool(re.search(r"^SelectTypeParameters.*MEMORY", config, re.MULTILINE))
        jobs_by_options: dict[Slurm, list[Job]] = {self: [], replace(self, gpus=0): []}
        for job in jobs:
            is_training = isinstance(job.runs[0].variant_config, Training)
            jobs_by_options[self if is_training else replace(self, gpus=0)].append(job)
        for options, group in jobs_by_options.items():
            for array_jobs in batched(group, array_size):
                try:
                    tasks = options._submit_array(array_jobs, directory, allocates_memory)
                except UserError as error:
                    if options == self or not self.partition or "invalid partition" in str(error).lower():
                        raise
                    # A partition of GPUs may reject tasks that request none.
                    tasks = replace(options, partition=None)._submit_array(
                        array_jobs, directory, allocates_memory
                    )
                yield tasks, array_jobs

    def _submit_array(self, jobs: tuple[Job, ...], log_directory: Path, allocates_memory: bool) -> list[Any]:
        try:
            import submitit
        except ImportError as error:
            raise UserError('--slurm needs submitit. In the checkout, run: pip install ".[slurm]"') from error
        overridden_prefixes = (
            *(["SBATCH_PARTITION"] if self.partition else []),
            *(["SBATCH_TIMELIMIT"] if self.minutes else []),
            *([] if self.gpus else ["SBATCH_GPU", "SBATCH_GRES", "SBATCH_MEM_PER_GPU"]),
        )
        variables = [name for name in os.environ if not name.startswith(overridden_prefixes)]
        has_memory_variable = any(name.startswith("SBATCH_MEM_PER_") for name in variables)
        memory = GPU_TASK_MEMORY if self.gpus else CPU_TASK_MEMORY
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=1000)
        executor.update_parameters(
            job_name="minmax",
            time=self.minutes or DEFAULT_MINUTES,
            partition=self.partition,
            gpus_per_node=self.gpus or None,
            mem=memory if allocates_memory and not has_memory_variable else None,
            array_parallelism=MAX_PARALLEL_TASKS,
            additional_parameters={"requeue": True},
            setup=[f"export {name}={value}" for name, value in MALLOC.items()],
        )
        try:
            with _hide_variables(*overridden_prefixes):
                return executor.map_array(_Task(), jobs, [self.get_device()] * len(jobs))
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm rejected the jobs: {str(error).strip()}") from error


@contextlib.contextmanager
def _hide_variables(*prefixes: str) -> Iterator[None]:
    """Temporarily unset the environment variables that start with `prefixes` or `CONFLICTING_VARIABLES`."""
    names = [name for name in os.environ if name.startswith((*CONFLICTING_VARIABLES, *prefixes))]
    hidden_values = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden_values)


def _run_slurm_command(*argv: str) -> subprocess.CompletedProcess[str]:
    with _hide_variables():
        return subprocess.run(argv, capture_output=True, text=True)


def _print_line(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def _wait_for_tasks(pending_tasks: dict[str, tuple[Any, Job]], report_progress: ProgressCallback) -> None:
    """Remove each of `pending_tasks` when it ends. While none runs, print Slurm's reasons."""
    poll_seconds, last_reasons = 1.0, set[str]()
    while pending_tasks:
        time.sleep(poll_seconds := min(1.05 * poll_seconds, 30))  # increases, to limit the controller's load
        # submitit's own check needs an accounting database, which some clusters lack.
        queue = _run_slurm_command("squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T %r")
        if queue.returncode:
            _print_line(f"squeue failed, and will be retried: {queue.stderr.strip()}")
            continue
        rows = re.findall(r"^(\S+) (\S+) ?(.*)$", queue.stdout, re.MULTILINE)
        statuses = {name: (state, reason) for name, state, reason in rows if name in pending_tasks}
        for name in pending_tasks.keys() - statuses.keys():
            task, job = pending_tasks.pop(name)
            job.record_lost_runs(*_read_failure(task))
            for run in job.runs:
                report_progress(run, 1)
        if all(state == "PENDING" for state, _ in statuses.values()):
            counts = Counter(reason for _, reason in statuses.values() if reason != "None")
            if counts.keys() - last_reasons:
                _print_line(f"Pending in Slurm: {', '.join(f'{n} for {r}' for r, n in counts.items())}.")
            last_reasons = set(counts)


def _read_failure(task: Any) -> tuple[str, str]:
    """Return why an ended task may have left no record, and its traceback or the end of its log."""
    from submitit.core.utils import pickle_load

    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # a killed task stores no outcome
        outcome, traceback_text = pickle_load(task.paths.result_pickle)
        if outcome == "error":
            exception = re.split(r"^  .*\n", traceback_text, flags=re.MULTILINE)[-1]
            return exception.strip(), traceback_text
    log = task.paths.stderr
    lines = log.read_text(errors="replace").strip().splitlines()[-LOG_LINE_COUNT:] if log.is_file() else []
    detail = f"; {log} ends with: {' | '.join(lines[-3:])}" if lines else f", and {log} is empty or missing"
    return f"its Slurm task {task.job_id} ended early{detail}", "\n".join(lines)
