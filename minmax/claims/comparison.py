"""The table that compares a user's runs with the shipped runs of the same experiment."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from scipy import stats

from minmax import shipped
from minmax.claims.evidence import RecordsByVariant
from minmax.claims.selection import group_by_variant
from minmax.claims.stats import ALPHA, Proportion
from minmax.experiments import EXPERIMENTS, get_paper_variants, get_summary_metrics, get_variants
from minmax.runs import records
from minmax.runs.provenance import get_settings
from minmax.runs.records import Record

DEFAULT_METRIC_COUNT = 3
ORACLE_HEADINGS = {"gradient": "gradients", "value": "values", "hessian": "Hessian products"}
UNCOMPARED_SETTINGS = {"name", "method", "steps", "every"}  # the table shows them, or they affect no metric


def load_shipped_variants(experiment: str, variant_names: Sequence[str]) -> RecordsByVariant:
    """Return the shipped records of those of `variant_names` that have any."""
    if experiment not in EXPERIMENTS or not variant_names:
        return {}
    root = shipped.get_records_directory()
    directories = (records.get_experiment_directory(root, experiment, protocol) for protocol in (True, False))
    stored = [record for directory in directories for record in records.load_records(directory).values()]
    return group_by_variant(stored, experiment, variant_names)


def format_comparison(experiment: str, measured: RecordsByVariant) -> str:
    """Tabulate the oracle calls and final metrics of `measured`, and of the experiment's shipped variants.

    Args:
        experiment: its name, or the reference to its file.
        measured: the finished and diverged runs of at least one variant, by the name to display.

    Returns:
        The table, followed by notes on its intervals and on settings that differ.
    """
    baselines = load_shipped_variants(experiment, list(get_variants(experiment)))
    reference = next((group[0] for group in baselines.values()), None)
    groups = measured | {
        f"{name} (shipped)": group
        for name, group in baselines.items()
        # An extra variant with other experiment settings solves another problem.
        if name in get_paper_variants(experiment) or not _format_differences(group[0], reference)
    }
    metric_names = get_summary_metrics(experiment) or _select_metrics(groups)
    rows = [_create_row(name, group, metric_names) for name, group in groups.items()]
    headings = [heading for heading in rows[0] if any(row[heading] not in ("0", "") for row in rows)]
    table = [headings, *([row[heading] for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in table
    ]
    lines.append(f"Means of the runs that did not diverge, with {1 - ALPHA:.0%} confidence intervals.")
    for name, group in groups.items():
        if differences := _format_differences(group[0], reference):
            lines.append(f"{name} has {differences}.")
    return "\n".join(lines)


def _flatten_numbers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """Yield the scalars in nested dictionaries by dotted name. None stands for a non-finite number."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_numbers(value, f"{prefix}{name}.")
        elif isinstance(value, int | float | None):
            yield prefix + name, value


def _select_metrics(groups: RecordsByVariant) -> list[str]:
    finished = [r for group in groups.values() for r in group if r["status"] == "finished"]
    metrics = finished[0]["metrics"] if finished else {}
    return [name for name, _ in _flatten_numbers(metrics) if name != "steps"][:DEFAULT_METRIC_COUNT]


def _count_calls(record: Record, oracle: str) -> float:
    """Count a run's calls of `oracle`. An analytic experiment stores them among its metrics."""
    numbers = _flatten_numbers({"calls": record["calls"], "metrics": record["metrics"]})
    return sum(count or 0 for name, count in numbers if name.endswith(f"calls.{oracle}"))


def _create_row(name: str, group: list[Record], metric_names: Sequence[str]) -> dict[str, str]:
    """Return a variant's cells by heading."""
    finished = [record for record in group if record["status"] == "finished"]
    row = {"variant": name, "seeds": str(len(group)), "diverged": str(len(group) - len(finished))}
    row["steps"] = f"{fmean(record['settings']['steps'] for record in group):,.0f}"
    for oracle, heading in ORACLE_HEADINGS.items():
        row[heading] = f"{fmean(_count_calls(r, oracle) for r in finished):,.0f}" if finished else ""
    metrics = [dict(_flatten_numbers(record["metrics"])) for record in finished]
    for metric_name in metric_names:
        heading = f"metrics.{metric_name}" if metric_name in row else metric_name
        row[heading] = format_mean([run[metric_name] for run in metrics if metric_name in run])
    return row


def format_mean(values: list[Any]) -> str:
    """Format the mean of `values` with Wilson's interval if they are booleans, and otherwise Student's."""
    if not values:
        return ""
    if None in values:
        return "not finite"
    if all(isinstance(value, bool) for value in values):
        return str(Proportion.from_outcomes(values))
    mean, count = fmean(values), len(values)
    if count == 1:
        return f"{mean:.3g}"
    standard_error = math.dist(values, [mean] * count) / math.sqrt(count * (count - 1))
    margin = stats.t.ppf(1 - ALPHA / 2, count - 1) * standard_error
    return f"{mean:.3g} [{mean - margin:.3g}, {mean + margin:.3g}]"


def _format_differences(record: Record, reference: Record | None) -> str:
    """List the data and experiment settings in which `record` differs from `reference`, if there is one."""
    if reference is None:
        return ""
    actual, expected = (get_settings(r) | {"data": r["data"]} for r in (record, reference))
    return ", ".join(
        f"{setting} = {value} instead of {expected[setting]}"
        for setting, value in actual.items()
        if setting not in UNCOMPARED_SETTINGS and expected.get(setting, value) != value
    )
