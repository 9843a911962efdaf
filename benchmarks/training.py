"""Time CPU training against the baselines: the steps, and for the mixture and MNIST also `minmax run`."""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
from statistics import fmean, median
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple

import psutil
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.implementation import PEAK_SIZE
from minmax.experiments.base import Training
from minmax.keys import Key
from minmax.runs.pool import MALLOC
from minmax.runs.scheduling import count_cores
from minmax.runs.spec import plan_runs

WORKER_COUNT = count_cores()
ROUND_COUNT = 9
PEAK_STEPS = 20  # products in a round
# Every implementation gets one process per core. That is faster than threads when there are several seeds.
SINGLE_THREAD = {"OMP_NUM_THREADS": "1", "PJRT_NPROC": "1"}
SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # by default JAX reserves most of the memory


class Workload(NamedTuple):
    experiment: str
    variant: str
    round_steps: int  # iterations in each of the alternating rounds
    baselines: tuple[str, ...] = ()
    command_size: tuple[int, int] | None = None  # seeds per core and iterations of a complete command


WORKLOADS = {
    "mixture": Workload("mixture", "released", 100, ("plain", "jax"), (2, 1500)),
    "mnist": Workload("mnist", "released", 30, ("plain", "jax"), (1, 500)),
    "cesp-gan": Workload("cesp-gan", "cesp", 10, ("plain",)),
    "cifar": Workload("cifar", "gda", 3, ("plain",)),
    "omd": Workload("mixture", "omd", 300),
    "unrolled": Workload("mixture", "unrolled", 30),
}


def start_process(
    implementation: str, workload: Workload, round_count: int, steps: int, seed_count: int = 1
) -> psutil.Popen:
    """Start a single-threaded process of an implementation, which trains `seed_count` seeds in each round."""
    argv = [implementation, workload.experiment, workload.variant, round_count, steps, seed_count]
    command = [sys.executable, "-m", "benchmarks.implementation", *map(str, argv)]
    env = os.environ | MALLOC | SINGLE_THREAD | SHARED_GPU
    return psutil.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, env=env)


def read_timing(process: psutil.Popen) -> dict[str, Any]:
    """Let a process of `start_process` finish, and return its JSON output."""
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args} failed")
    return json.loads(output)


def time_alternating_rounds(workload: Workload) -> dict[str, list[float]]:
    """Return each implementation's seconds per seed and iteration, by round.

    The implementations alternate, so that a drift in the machine's speed affects all of them equally.
    """
    processes = {}
    for name in "peak", "minmax", *workload.baselines:
        steps = PEAK_STEPS if name == "peak" else workload.round_steps
        processes[name] = [start_process(name, workload, ROUND_COUNT, steps) for _ in range(WORKER_COUNT)]
        for process in processes[name]:
            process.stdout.readline()
    for _ in range(ROUND_COUNT):
        for group in processes.values():
            for process in group:
                process.stdin.write(b"\n")
            for process in group:
                process.stdout.readline()
    seconds = {}
    for name, group in processes.items():
        by_process = [read_timing(process)["iteration_seconds"] for process in group]
        seconds[name] = [fmean(times) / WORKER_COUNT for times in zip(*by_process, strict=True)]
    return seconds


def monitor_processes(processes: list[psutil.Popen]) -> tuple[float, float]:
    """Wait for `processes`. Return the seconds that they took, and their trees' peak memory in GB."""
    start_time, peak_bytes = time.perf_counter(), 0
    while running := [process for process in processes if process.poll() is None]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process_tree = [p for process in running for p in (process, *process.children(recursive=True))]
            peak_bytes = max(peak_bytes, sum(p.memory_info().rss for p in process_tree))
        time.sleep(0.2)
    if any(process.returncode for process in processes):
        raise RuntimeError(f"{processes[0].args} failed")
    return time.perf_counter() - start_time, peak_bytes / 1e9


def time_command(
    implementation: str, workload: Workload, seeds_per_core: int, steps: int
) -> tuple[float, float]:
    """Return the seconds and the peak GB of `minmax run`, or of a baseline's processes."""
    if implementation != "minmax":
        processes = [
            start_process(implementation, workload, seeds_per_core, steps) for _ in range(WORKER_COUNT)
        ]
        for process in processes:
            process.stdin.close()
        return monitor_processes(processes)
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "minmax", "run", workload.experiment, f"--method={workload.variant}"]
        command += [f"--seeds=0-{seeds_per_core * WORKER_COUNT - 1}", f"--steps={steps}"]
        command += ["--engine=compiled", "--out", output_directory]
        return monitor_processes([psutil.Popen(command, stdout=DEVNULL)])


def count_step_flops(workload: Workload) -> int:
    config = plan_runs(workload.experiment, [workload.variant], [0])[0].variant_config
    assert isinstance(config, Training)
    data = config.load().rows
    state = config.create_initial_state(data, Key(0))
    with FlopCounterMode(display=False) as counter:
        config.method.step(config.game(data), state, Key(0))
    return counter.get_total_flops()


def format_times(seconds: list[float]) -> str:
    """Format the median and the range of `seconds` in milliseconds."""
    return f"{1e3 * median(seconds):8.3f} ms ({1e3 * min(seconds):.3f} to {1e3 * max(seconds):.3f})"


def format_utilization(workload: Workload, iteration_seconds: float, product_seconds: float) -> str:
    """Format the FLOP/s of `workload` as a fraction of those of the implementation "peak"."""
    flops, peak_flops = count_step_flops(workload) / iteration_seconds, 2 * PEAK_SIZE**3 / product_seconds
    return f"{flops / peak_flops:.0%} of the float32 peak of {peak_flops / 1e9:.0f} GFLOP/s"


def compare_implementations(name: str, full: bool) -> None:
    """Print the times of minmax and its baselines on the workload `name`, at the paper's length if `full`."""
    workload = WORKLOADS[name]
    print(f"\n{workload.experiment} {workload.variant}", flush=True)
    uncached, cached = (
        read_timing(start_process("minmax", workload, 0, workload.round_steps))["setup_seconds"]
        for _ in range(2)
    )
    print(f"  compilation: {uncached:.0f} s uncached, {cached:.0f} s cached")
    seconds = time_alternating_rounds(workload)
    utilization = format_utilization(workload, median(seconds["minmax"]), median(seconds.pop("peak")))
    print(f"  minmax {format_times(seconds['minmax'])}, {utilization}")
    for baseline in workload.baselines:
        ratios = [theirs / ours for theirs, ours in zip(seconds[baseline], seconds["minmax"], strict=True)]
        speedup = f"minmax is {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {baseline:7}{format_times(seconds[baseline])}, {speedup}", flush=True)
    if workload.command_size:
        seeds_per_core, steps = workload.command_size
        if full:
            seeds_per_core = math.ceil(20 / WORKER_COUNT)
            steps = plan_runs(workload.experiment, [workload.variant], [0])[0].variant_config.steps
        print(f"  complete command, {seeds_per_core * WORKER_COUNT} seeds of {steps:,} iterations")
        for implementation in seconds:
            wall_seconds, peak_gb = time_command(implementation, workload, seeds_per_core, steps)
            print(f"  {implementation:7}{wall_seconds:6.1f} s, {peak_gb:.1f} GB", flush=True)


def measure_scaling() -> None:
    """Print how time and memory change with the number of steps and of seeds."""
    print("\nmixture gda, at ten times the steps and the seeds")
    workload = Workload("mixture", "gda", 1)
    time_command("minmax", workload, 1, 1)  # fills the compilation cache
    for seeds_per_core, steps in (1, 1000), (1, 10_000), (10, 1000):
        wall_seconds, peak_gb = time_command("minmax", workload, seeds_per_core, steps)
        size = f"{seeds_per_core * WORKER_COUNT:2} seeds of {steps:6,}"
        print(f"  {size}: {wall_seconds:5.1f} s, {peak_gb:.2f} GB")
