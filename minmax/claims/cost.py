"""The time that an experiment's runs took, and the time that its full scale takes on a CPU."""

from statistics import fmean

from minmax.claims.evidence import RecordsByVariant, format_count
from minmax.claims.selection import select_eligible_records
from minmax.experiments import get_full_seeds, get_variants
from minmax.experiments.suites import list_variant_names
from minmax.runs.records import Record


def is_cpu_record(record: Record) -> bool:
    """Return whether the run trained on a CPU."""
    return record["environment"]["device"] == "cpu"


def select_notebook_runs(records: list[Record], experiment: str) -> RecordsByVariant:
    """Select the eligible records of the variants that a full build of the experiment's notebook trains."""
    return select_eligible_records(records, experiment, variant_names=list_variant_names(experiment))


def format_cost(records: list[Record], experiment: str) -> str:
    """Format the CPU time of the full experiment, followed by the time of its eligible GPU runs, if any."""
    cost = format_cpu_cost(records, experiment)
    eligible_runs = [run for runs in select_notebook_runs(records, experiment).values() for run in runs]
    if gpu_runs := [run for run in eligible_runs if not is_cpu_record(run)]:
        gpu_names = " and ".join(sorted({run["environment"]["hardware"] for run in gpu_runs}))
        duration = _format_minutes(sum(run["seconds"] for run in gpu_runs))
        run_count = format_count(len(gpu_runs), "recorded run")
        cost += f"; {run_count} took {duration} GPU-minutes on {gpu_names}"
    return cost


def format_cpu_cost(records: list[Record], experiment: str) -> str:
    """Format the CPU time of all variants and seeds. A variant with no complete CPU run is estimated."""
    records_by_variant = select_notebook_runs(records, experiment)
    configs = {name: get_variants(experiment)[name] for name in list_variant_names(experiment)}
    total_seconds, estimated_configs = 0.0, []
    for variant, config in configs.items():
        durations = [
            run["seconds"]
            for run in records_by_variant.get(variant, [])
            if run["protocol"] and run["status"] == "finished" and is_cpu_record(run)
        ]
        total_seconds += fmean(durations or [config.seconds()]) * len(get_full_seeds(experiment, variant))
        if not durations:
            estimated_configs.append(config)
    cost = f"{_format_minutes(total_seconds)} core-minutes"
    if estimated_configs:
        cost += ", estimated" if len(estimated_configs) == len(configs) else ", partly estimated"
    if any(getattr(config, "bfloat16", False) for config in estimated_configs):
        cost += " for bfloat16"  # float32 takes several times as long
    return cost


def _format_minutes(seconds: float) -> str:
    return f"{seconds / 60:,.{1 if seconds < 600 else 0}f}"
