"""The assignment of runs to hardware: devices, engines, threads, and groups of seeds."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from minmax.engine.stepper import Engine, has_compiler
from minmax.errors import UserError
from minmax.experiments.base import Experiment, Training
from minmax.runs.hardware import count_cores, get_memory_bytes, probe_gpus
from minmax.runs.job import Job
from minmax.runs.slurm import Slurm
from minmax.runs.spec import Run

WORKER_BYTES = 2**31  # the most that a worker on a CPU needs


@dataclass(frozen=True)
class Options:
    """Execution options. None of them changes a seed's random numbers."""

    device: str | None = None  # "cpu", "cuda" or "cuda:N"; by default every GPU, or else the CPU
    workers: int | None = None  # by default one per GPU, or one per core
    engine: Engine | None = None  # by default the fastest for a run of that length
    seeds_at_once: int | None = None  # by default 1 on a CPU, and the experiment's own number on a GPU
    minutes: float | None = None  # the timeout, after which runs are checkpointed and stopped
    checkpoint_seconds: float = 20
    slurm: Slurm | None = None


def select_devices(options: Options) -> list[str]:
    """Return the device of each worker. By default, a GPU that PyTorch cannot use is reported and skipped."""
    requested = (options.device or "cuda").strip().lower()
    if requested != "cpu":
        if not requested.startswith("cuda"):
            raise UserError(f"Unknown device {options.device!r}. Choose cpu, cuda or cuda:N.")
        problems = {gpu: problem for gpu, problem in probe_gpus().items() if requested in ("cuda", gpu)}
        gpus = [gpu for gpu, problem in problems.items() if not problem]
        explanation = " ".join(dict.fromkeys(filter(None, problems.values())))
        if options.device and not gpus:
            reason = explanation or f"PyTorch finds {len(probe_gpus())} CUDA devices. Use --device cpu."
            raise UserError(f"{requested} was requested, but {reason}")
        if explanation:
            _print_once(f"Using only {', '.join(gpus) or 'the CPU'}: {explanation}")
        if gpus:
            return [gpus[i % len(gpus)] for i in range(options.workers or len(gpus))]
    return ["cpu"] * (options.workers or max(1, min(count_cores(), get_memory_bytes() // WORKER_BYTES)))


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr)


def select_engine(config: Experiment) -> Engine:
    """Select by the run's length. Tracing takes a few seconds, and a first compilation about twenty.

    The seed count is ignored, so that a seed's result is bitwise identical alone and among others.
    """
    if not isinstance(config, Training) or config.seconds() < 1:
        return "eager"
    return "compiled" if config.steps >= 1000 or config.seconds() > 120 else "traced"


def create_jobs(
    runs: list[Run], pending_runs: list[Run], output_directory: Path, devices: list[str], options: Options
) -> list[Job]:
    """Group `runs` into jobs for workers on `devices`, and return the jobs that have `pending_runs`."""
    on_cpu = devices[0] == "cpu"
    deadline = None if options.minutes is None else time.time() + 60 * options.minutes
    runs_by_variant: dict[Experiment, list[Run]] = defaultdict(list)
    # Groups and threads depend on all requested runs, so that resuming changes neither.
    pending_ids = {run.run_id for run in pending_runs}
    for run in runs:
        runs_by_variant[run.variant_config].append(run)
    engines = {config: options.engine or select_engine(config) for config in runs_by_variant}
    if "compiled" in engines.values() and not options.slurm and not has_compiler():
        print("No C++ compiler found: running uncompiled, which takes up to twice as long.", file=sys.stderr)
        engines = {config: "traced" if engine == "compiled" else engine for config, engine in engines.items()}
    jobs = []
    for config, variant_runs in runs_by_variant.items():
        group_size, thread_count = 1, 1
        if isinstance(config, Training):
            seeds_per_worker = -(-len(variant_runs) // max(1, len(devices) // len(runs_by_variant)))
            default_size = 1 if on_cpu else min(config.seeds_at_once, seeds_per_worker)
            group_size = options.seeds_at_once or default_size
            if config.use_threads and on_cpu and not options.slurm:
                thread_count = max(1, count_cores() // min(len(runs), len(devices)))
        for i in range(0, len(variant_runs), group_size):
            group = tuple(variant_runs[i : i + group_size])
            if any(run.run_id in pending_ids for run in group):
                engine, interval = engines[config], options.checkpoint_seconds
                jobs.append(Job(group, output_directory, engine, thread_count, interval, deadline))
    return jobs
