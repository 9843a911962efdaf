"""The expected time and disk space of pending runs, from the records of earlier ones."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from minmax import shipped
from minmax.errors import UserError
from minmax.experiments.base import Experiment, Training
from minmax.keys import Key
from minmax.runs import records
from minmax.runs.checksums import hash_json
from minmax.runs.execute import find_pending_runs
from minmax.runs.provenance import get_settings, restore_run
from minmax.runs.records import Record
from minmax.runs.scheduling import Options, select_devices, select_engine
from minmax.runs.seeds import format_seeds
from minmax.runs.slurm import MAX_PARALLEL_TASKS
from minmax.runs.spec import Run

RECORD_BYTES = 20_000  # for a variant without a record
MAX_EXTRAPOLATION = 100  # a record of a run that is shorter by a larger factor measures mostly its overhead


@dataclass(frozen=True)
class Estimate:
    """The cost of one run."""

    seconds: float
    record_bytes: float = RECORD_BYTES
    hardware: str | None = None  # of the measurement; None for the experiment's formula
    is_gpu_time: bool = False  # or else the time on one core


def estimate_run(run: Run, output_directory: Path, options: Options, device: str) -> Estimate:
    """Estimate the cost of `run` from its variant's records, whether shipped or in `output_directory`.

    Records of `device`'s type are preferred to those of a CPU. Then the nearest settings are preferred, the
    same processor, the same instruction set and the same engine, in that order.
    """
    config, groups = run.variant_config, defaultdict(list)
    for directory in shipped.RECORDS, output_directory:
        for record in records.read_all_records(directory, f"{run.variant_name}-seed").values():
            if _is_comparable(record, run, device):
                conditions = [record["environment"].get(name) for name in ("hardware", "engine")]
                groups[hash_json([record["settings"], *conditions])].append(record)

    on_local_gpu = device != "cpu" and not options.slurm
    local_hardware = records.get_hardware_name(torch.device(device if on_local_gpu else "cpu"))
    candidates = []
    for group in groups.values():
        ratio, environment = _compute_cost_ratio(run, group[0]), group[0]["environment"]
        if 0 < ratio <= MAX_EXTRAPOLATION:
            hardware, is_gpu_time = environment["hardware"], environment["device"] != "cpu"
            rank = (
                is_gpu_time,
                get_settings(group[0]) == run.stored_settings,
                -abs(math.log(ratio)),
                hardware == local_hardware,
                hardware.rpartition("(")[2] == local_hardware.rpartition("(")[2],
                environment.get("engine") == (options.engine or select_engine(config)),
            )
            seconds = ratio * median(record["seconds"] for record in group)
            record_bytes = len(records.encode_record(group[0]))
            candidates.append((rank, Estimate(seconds, record_bytes, hardware, is_gpu_time)))
    if not candidates:
        return Estimate(config.estimate_local_seconds())
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _is_comparable(record: Record, run: Run, device: str) -> bool:
    is_same_variant = (record["experiment"], record["method"]) == (run.experiment, run.variant_name)
    if not is_same_variant or record["status"] != "finished" or not record["seconds"]:
        return False
    if record["environment"]["device"] != "cpu":
        return device != "cpu"
    if not isinstance(run.variant_config, Training):
        return True
    precision = run.variant_config.select_precision(torch.device("cpu"))
    return str(precision) == f"torch.{record['environment'].get('precision')}"


def _compute_cost_ratio(run: Run, record: Record) -> float:
    """Return the cost of `run` relative to that of `record`, or 0 if its settings cannot be restored."""
    if get_settings(record) == run.stored_settings:
        return 1
    try:
        return run.variant_config.seconds() / restore_run(record).variant_config.seconds()
    except (UserError, ZeroDivisionError):
        return 0


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def format_dry_run(
    runs: list[Run], output_directory: Path, options: Options, list_variants: bool = True
) -> str:
    """Count those of `runs` that have no result in `output_directory`, with their time and disk space."""
    pending_runs, runs_by_variant = find_pending_runs(runs, output_directory), defaultdict(list)
    for run in pending_runs:
        runs_by_variant[(*run.variant_key, run.variant_config)].append(run)
    count = len(pending_runs)
    devices = [options.slurm.get_device()] * MAX_PARALLEL_TASKS if options.slurm else select_devices(options)
    lines, estimates, checkpoint_sizes = [], [], []
    for (experiment, variant_name, config), group in runs_by_variant.items():
        estimate = estimate_run(group[0], output_directory, options, devices[0])
        estimates += [estimate] * len(group)
        checkpoint_sizes += [_estimate_checkpoint_bytes(config)] * len(group)
        if list_variants:
            basis = f"from records of {estimate.hardware}" if estimate.hardware else "without a record"
            seeds, duration = format_seeds([run.seed for run in group]), format_duration(estimate.seconds)
            name = f"{experiment} {variant_name}"
            lines.append(f"{name}: seeds {seeds}, {config.steps:,} steps, {duration} each, {basis}")
    lines.append(f"{count} to run, {len(runs) - count} already in {output_directory}.")
    if pending_runs:
        concurrent_count = min(count, len(devices)) if devices[0] == "cpu" else count
        checkpoint_bytes = sum(sorted(checkpoint_sizes)[-concurrent_count:])
        record_bytes = sum(estimate.record_bytes for estimate in estimates)
        lines.append(_format_time(estimates, devices[:count]))
        lines.append(
            f"Disk: about {record_bytes / 1e6:,.1f} MB of records, "
            f"and up to {checkpoint_bytes / 1e6:,.0f} MB of checkpoints meanwhile."
        )
    return "\n".join(lines)


def _estimate_checkpoint_bytes(config: Experiment) -> int:
    """Count the weights, and up to three vectors like them."""
    return 4 * sum(w.nbytes for w in config.weights(Key(0))) if isinstance(config, Training) else 0


def _format_time(estimates: list[Estimate], devices: list[str]) -> str:
    measured_seconds = [e.seconds for e in estimates if e.is_gpu_time or devices[0] == "cpu"]
    cpu_seconds = [e.seconds for e in estimates if not e.is_gpu_time and devices[0] != "cpu"]
    parts = []
    if measured_seconds:
        duration = format_duration(max(sum(measured_seconds) / len(devices), *measured_seconds))
        parts.append(f"about {duration} with {len(devices)} at a time")
    if cpu_seconds:
        parts.append(
            f"{format_duration(sum(cpu_seconds))} on one CPU core for {len(cpu_seconds)} runs that have no "
            "record from a GPU, where networks take much less"
        )
    text = f"Time: {', and '.join(parts)}. Compilation is not included."
    if formula_seconds := [estimate.seconds for estimate in estimates if not estimate.hardware]:
        fraction = sum(formula_seconds) / (sum(estimate.seconds for estimate in estimates) or 1)
        text += (
            f" {fraction:.0%} of that is a rough estimate, for {len(formula_seconds)} runs without a record."
        )
    return text
