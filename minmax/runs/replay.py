"""Running the initial steps of a stored run again, and measuring the difference from its record."""

import math
from typing import Any

import torch

from minmax.experiments.base import AnalyticExperiment, Experiment, Training
from minmax.experiments.data import STAND_IN, MissingData
from minmax.runs import records
from minmax.runs.hardware import probe_gpus
from minmax.runs.loop import Loop
from minmax.runs.provenance import find_variant, is_user_record, restore_run
from minmax.runs.records import Record
from minmax.runs.spec import load_data

# Relative, for a run in bfloat16. It is about a dozen times the largest difference that was measured between
# the initial steps in bfloat16 and in float32, 4e-3, so the replay may use either.
BFLOAT16_TOLERANCE = 5e-2


class ReplayUnavailable(Exception):
    """This machine lacks the run's data, or the package lacks its code. The record may still be valid."""


def compute_relative_error(stored: Any, actual: Any, floor: float = 1.0) -> float:
    """Return the largest relative error between two JSON values, or infinity if a non-number differs.

    `floor` is the smallest denominator.
    """
    if isinstance(stored, dict) and isinstance(actual, dict) and stored.keys() == actual.keys():
        return compute_relative_error(list(stored.values()), [actual[name] for name in stored], floor)
    if isinstance(stored, list) and isinstance(actual, list) and len(stored) == len(actual):
        pairs = zip(stored, actual, strict=True)
        return max((compute_relative_error(*pair, floor) for pair in pairs), default=0.0)
    numbers = [value for value in (stored, actual) if isinstance(value, int | float) and math.isfinite(value)]
    if len(numbers) == 2:
        return abs(stored - actual) / max(abs(stored), floor)
    if stored is None and isinstance(actual, float) and not numbers:  # null stands for a non-finite number
        return 0.0
    return 0.0 if stored == actual else math.inf


def compare_initial_steps(stored: Record, actual: Record) -> float:
    """Return the largest relative error between the `opening` fields of two training records."""
    a, b = stored["opening"], actual["opening"]
    value_error = compute_relative_error(a["values"], b["values"])
    return max(value_error, compute_relative_error(a["moves"], b["moves"], floor=1e-12))


def get_tolerance(record: Record) -> float:
    """Return the largest relative error that a replay of `record` may have."""
    tolerance = (find_variant(record) or Experiment).replay_tolerance
    is_bfloat16 = record["environment"].get("precision") == "bfloat16"
    return max(tolerance, BFLOAT16_TOLERANCE) if is_bfloat16 else tolerance


def replay_record(record: Record) -> tuple[str, float, float]:
    """Repeat a record's initial steps or analytic run. Return what was run, its error and the tolerance."""
    if is_user_record(record):
        raise ReplayUnavailable("its code is in a user's file, which verification does not execute")
    config = restore_run(record).variant_config
    if isinstance(config, AnalyticExperiment):
        return *_replay_analytic(config, record), get_tolerance(record)
    assert isinstance(config, Training)
    return *_replay_training(config, record), get_tolerance(record)


def _replay_training(config: Training, record: Record) -> tuple[str, float]:
    # A seed draws the same inputs on every device, so a CPU can replace a GPU.
    has_usable_gpu = probe_gpus().get("cuda:0") == ""
    device = torch.device(record["environment"]["device"] if has_usable_gpu else "cpu")
    stored_precision = record["environment"]["precision"]
    if stored_precision == "float32":  # its machine may have lacked bfloat16
        config = config.force_float32()
    try:
        data = load_data(config, stand_in=record["data"] == STAND_IN)
    except MissingData as error:
        raise ReplayUnavailable(f"missing data ({record['data']})") from error
    if data.source != record["data"]:
        raise ReplayUnavailable(f"it used {record['data']}, and this machine has {data.source}")
    loop = Loop(config, data.rows.to(device), "eager")
    progress = loop.start_run(record["seed"])
    steps = next(loop.advance_runs([record["seed"]], [progress], observe=False))
    # Without native bfloat16 the replay is in float32, since PyTorch's emulation takes minutes.
    precision = loop.get_precision()
    scope = f"to step {steps}" + (f", in {precision}" if precision != stored_precision else "")
    return scope, compare_initial_steps(record, progress.results)


def _replay_analytic(config: AnalyticExperiment, record: Record) -> tuple[str, float]:
    stored = record["metrics"] | {name: records.array(v).tolist() for name, v in record["samples"].items()}
    scope, expected, outputs = config.replay_seed(record["seed"], stored)
    actual = {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in outputs.items()}
    return scope, compute_relative_error(expected, actual)
