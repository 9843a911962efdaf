"""The progress bar of a command that trains."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from minmax.runs.job import ProgressCallback
from minmax.runs.spec import Run

BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"


@contextmanager
def show_progress(runs: list[Run]) -> Iterator[ProgressCallback]:
    """Show a bar in which each of `runs` is weighted by its estimated duration, and yield its callback."""
    fractions: dict[str, float] = defaultdict(float)
    completed_count = 0
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if is_interactive else 30  # seconds; a log file needs few lines
    total = sum(run.variant_config.seconds() for run in runs) * (1 + 1e-9)
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, for which Python starts a process
    with tqdm(
        total=total, bar_format=BAR_FORMAT, mininterval=interval, maxinterval=60, smoothing=0.02
    ) as bar:

        def report_progress(run: Run, fraction: float) -> None:
            nonlocal completed_count
            if not fractions:
                bar.unpause()  # excludes startup and compilation from the estimated rate
            if run.run_id not in fractions and fraction < 1:
                fractions[run.run_id] = fraction  # includes the iterations of a checkpoint
                _add_untimed_progress(bar, fraction * run.variant_config.seconds())
            completed_count += (fraction == 1) - (fractions[run.run_id] == 1)
            increment, fractions[run.run_id] = fraction - fractions[run.run_id], fraction
            bar.set_description_str(f"{completed_count}/{len(runs)} runs, {run}", refresh=False)
            bar.update(increment * run.variant_config.seconds())

        yield report_progress


def _add_untimed_progress(bar: tqdm, amount: float) -> None:
    """Advance `bar` by `amount`, without changing the rate from which it estimates the remaining time."""
    bar.n += amount
    bar.initial += amount
    bar.last_print_n += amount
