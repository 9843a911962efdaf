"""The summary of finished runs that `minmax run` prints."""

from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from minmax.runs import records
from minmax.runs.records import Record
from minmax.runs.spec import Run


def group_results(runs: list[Run], results: list[Record]) -> dict[tuple[str, str], list[Record]]:
    """Return the `results` of `runs` in order of seed, by `Run.variant_key`. Empty groups are omitted."""
    results_by_id, groups = {record["id"]: record for record in results}, defaultdict(list)
    for run in runs:
        if run.run_id in results_by_id:
            groups[run.variant_key].append(results_by_id[run.run_id])
    return {key: sorted(group, key=lambda record: record["seed"]) for key, group in groups.items()}


def describe_fallbacks(variant_name: str, group: list[Record]) -> list[str]:
    """Return a line for each slower engine that the variant's runs used in place of the requested one."""
    counts = Counter(record["environment"]["engine"] for record in group if "requested_engine" in record)
    return [
        f"The step of {variant_name} could not be {'traced' if engine == 'eager' else 'compiled'}, "
        f"so {count} of {len(group)} runs used the slower {engine} engine."
        for engine, count in counts.items()
    ]


def format_run_summary(runs: list[Run], results: list[Record], output_directory: Path) -> str:
    """Summarize the `results` of `runs` by variant: statuses, median metrics, crashes and directories."""
    lines = []
    for (experiment, variant_name), group in group_results(runs, results).items():
        statuses = ", ".join(f"{n} {status}" for status, n in Counter(r["status"] for r in group).items())
        medians = _format_medians([record["metrics"] for record in group if record["status"] == "finished"])
        lines.append(f"{experiment} {variant_name}: {statuses}" + (f"; median {medians}" if medians else ""))
        lines += [f"  {line}" for line in describe_fallbacks(variant_name, group)]
        for record in group:
            if record["status"] == "crashed":
                lines.append(f"  seed {record['seed']} crashed: {record['error']}")
                if record.get("traceback"):
                    path = records.get_record_path(output_directory, record)
                    lines.append(f"    The traceback is in {path}")
    if unfinished_count := len(runs) - len(results):
        lines.append(f"{unfinished_count} of {len(runs)} runs are unfinished. The same command resumes them.")
    directories = {str(records.get_record_path(output_directory, record).parent) for record in results}
    return "\n".join([*lines, *(f"Records: {directory}" for directory in sorted(directories))])


def _format_medians(metrics: list[dict[str, float | None]]) -> str:
    """Format the medians of the first three numeric metrics."""
    names = [name for name, v in (metrics or [{}])[0].items() if type(v) in (int, float) and name != "steps"]
    columns = {name: [v for run in metrics if (v := run.get(name)) is not None] for name in names[:3]}
    return ", ".join(f"{name} {median(values):.3g}" for name, values in columns.items())
