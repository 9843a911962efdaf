"""Time training on a GPU against the baselines. All processes set up in parallel, then run sequentially."""

from statistics import median

import psutil

from benchmarks.training import (
    PEAK_STEPS,
    WORKLOADS,
    format_times,
    format_utilization,
    read_timing,
    start_process,
)

ROUND_COUNT = 3
# The number of batched seeds, and the number of iterations per round.
ROUND_SIZES = {"mixture": (20, 300), "mnist": (20, 200), "cesp-gan": (3, 200), "cifar": (5, 200)}


def start_gpu_process(implementation: str, name: str) -> psutil.Popen:
    seed_count, steps = ROUND_SIZES[name]
    if implementation == "plain":  # it cannot batch seeds, so one seed is timed
        seed_count, steps = 1, steps // 5
    if implementation == "peak":
        seed_count, steps = 1, PEAK_STEPS
    return start_process(implementation, WORKLOADS[name], ROUND_COUNT, steps, seed_count)


def compare_implementations(names: list[str]) -> None:
    processes = {
        name: {
            implementation: start_gpu_process(implementation, name)
            for implementation in ("peak", "minmax", *WORKLOADS[name].baselines)
        }
        for name in names
    }
    for processes_by_implementation in processes.values():
        for process in processes_by_implementation.values():
            process.stdout.readline()  # blocks until the process has set up
    for name, processes_by_implementation in processes.items():
        print(f"\n{name} {WORKLOADS[name].variant}: {ROUND_SIZES[name][0]} seeds at once", flush=True)
        minmax_seconds = product_seconds = float("nan")
        for implementation, process in processes_by_implementation.items():
            try:
                timing = read_timing(process)
            except RuntimeError:
                print(f"  {implementation} was not timed: it failed with the error above.")
                continue
            seconds = median(timing["iteration_seconds"])
            if implementation == "peak":
                product_seconds = seconds
                continue
            if implementation == "minmax":
                minmax_seconds = seconds
                comparison = format_utilization(WORKLOADS[name], seconds, product_seconds)
            else:
                comparison = f"minmax is {seconds / minmax_seconds:.2f}x an iteration"
            times = f"{format_times(timing['iteration_seconds'])}, setup {timing['setup_seconds']:.0f} s"
            print(f"  {implementation:7}{times}, {comparison}", flush=True)
