"""Run an experiment from Python, and get its results as pandas DataFrames."""

import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from minmax.claims import comparison
from minmax.errors import UserError, resolve_name
from minmax.experiments import get_base_variant_name, get_full_seeds, get_variants, resolve_variants
from minmax.experiments.user_files import FileReference
from minmax.runs import records
from minmax.runs.execute import execute_runs
from minmax.runs.records import Record
from minmax.runs.scales import ENGINE, SCALES, plan_at_scale
from minmax.runs.scheduling import Options
from minmax.runs.seeds import parse_seeds
from minmax.runs.spec import Run, override_variant, plan_runs, remove_duplicate_runs
from minmax.runs.summary import describe_fallbacks, group_results

RUN_COLUMNS = ["experiment", "variant", "seed"]


@dataclass(frozen=True, repr=False)
class Results:
    """The runs of one experiment. A run that diverged is a result, and one that crashed is not.

    Attributes:
        experiment: its name, or its file as the caller gave it.
        records: for each variant that has results, its records in order of seed.
        changes: the settings that the caller changed, with their values.
        scale: "shipped" if nothing had to be trained, and otherwise the scale of the training.
        crashes: the records of the runs that crashed.
        missing_variants: the requested variants that have no results.
    """

    experiment: str
    records: dict[str, list[Record]]
    changes: dict[str, Any]
    scale: str
    crashes: list[Record]
    missing_variants: list[str]

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row per run: experiment, variant, seed, run_status, then the final metrics and oracle calls.

        The name of a nested metric is joined with dots, as in `F1.distance`. A missing one is NaN.
        """
        table = [
            dict(zip(RUN_COLUMNS, (self.experiment, variant, record["seed"]), strict=True))
            | {"run_status": record["status"], "calls": record["calls"]}
            | record["metrics"]
            for variant, group in self.records.items()
            for record in group
        ]
        return pd.json_normalize(table) if table else pd.DataFrame(columns=[*RUN_COLUMNS, "run_status"])

    @cached_property
    def curves(self) -> pd.DataFrame:
        """One row per observation: experiment, variant, seed, metric, step and value."""
        table = [
            (self.experiment, variant, record["seed"], metric, step, value)
            for variant, group in self.records.items()
            for record in group
            for metric, curve in record["curves"].items()
            for step, value in curve
        ]
        frame = pd.DataFrame(table, columns=[*RUN_COLUMNS, "metric", "step", "value"])
        return frame.astype({"seed": int, "step": int, "value": float})

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The settings of each variant, as its records store them."""
        return {variant: group[0]["settings"] for variant, group in self.records.items()}

    @property
    def is_reduced(self) -> bool:
        """Whether any requested variant has fewer seeds than a full run, or other settings or data."""
        if self.missing_variants or self.scale not in ("shipped", "full"):
            return True
        return any(
            len(group) < len(get_full_seeds(self.experiment, variant))
            or not all(record["protocol"] for record in group)
            for variant, group in self.records.items()
        )

    def list_records(self) -> list[Record]:
        """Return the records of all variants."""
        return [record for group in self.records.values() for record in group]

    def get_samples(self, variant: str, seed: int | None = None, name: str | int = "") -> np.ndarray | None:
        """Return an array that a run stored.

        Args:
            variant: the run's variant.
            seed: by default, the lowest.
            name: the array's name, or the iteration of generated samples. By default, the last iteration.

        Returns:
            The array, or None if the run did not store it, as when it diverged earlier.
        """
        if variant not in self.records:
            variant = resolve_name("variant", variant, [*get_variants(self.experiment), *self.records])
        group = self.records.get(variant, [])
        record = next((record for record in group if seed is None or record["seed"] == seed), None)
        if record is None:
            raise UserError(f"{self.experiment} {variant} has no result for seed={seed}.")
        return records.get_samples(record, name)

    def format_comparison(self) -> str:
        """Return a table of these runs and the shipped ones: oracle calls, and metrics with intervals."""
        if not self.records:
            raise UserError(f"{self.experiment} has no results to compare.")
        return comparison.format_comparison(self.experiment, self.records)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(group)} of {variant}" for variant, group in self.records.items())
        return f"<Results of {self.experiment}: {counts or 'no runs'}>"


def run_experiment(
    experiment: str | Path,
    variants: str | Iterable[str] | None = None,
    seeds: str | int | Iterable[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    scale: str = "full",
    directory: str | Path = "runs",
    options: Options | None = None,
) -> Results:
    """Train the runs that are missing, reuse those that are finished, and print how many of each there were.

    Args:
        experiment: a name that `minmax run` takes, such as "mixture", or the path of a file with `ROWS`.
        variants: names, or "FILE.py:NAME" for an instance of `Method`. By default, those of the paper.
        seeds: one seed, several, or text such as "0-4,9". By default, those of the scale. A variant
            that draws no random numbers always has its one run.
        settings: values by `--set` name. "delta" applies to every variant, and "stated.delta" to one.
            None keeps the variant's value.
        scale: "full" has the paper's seeds and steps, and "quick" has fewer. "shipped" loads the records
            that come with minmax, and trains only the variants whose settings or seeds those do not cover.
        directory: where records and checkpoints are stored.
        options: the device, the number of workers and the like. By default, all the hardware is used.

    Returns:
        The results of the requested runs.
    """
    scale = resolve_name("scale", scale, ("shipped", *SCALES))
    experiment, names = resolve_variants(experiment, variants, "variant")
    shipped_names = [name for name in names if FileReference not in (type(experiment), type(name))]
    seed_list = _parse_seed_argument(seeds)
    seeds_by_variant = {
        name: seed_list if len(get_full_seeds(experiment, name)) > 1 else None for name in names
    }
    overrides = _split_settings(experiment, names, settings or {})
    changes = {name: _select_changes(experiment, name, overrides[name]) for name in names}

    loaded: dict[str, list[Record]] = {}
    if scale == "shipped":
        loaded = _load_shipped(experiment, {n: seeds_by_variant[n] for n in shipped_names if not changes[n]})
        scale = "shipped" if len(loaded) == len(names) else "full"
    requested_runs = [
        run
        for name in names
        if name not in loaded
        for run in _plan_variant(scale, experiment, name, seeds_by_variant[name], overrides[name])
    ]
    runs = remove_duplicate_runs(requested_runs)
    directory, options = Path(directory).expanduser(), options or Options()
    stored = records.load_records(directory) if runs else {}
    trained = [stored[run.run_id] for run in runs if run.run_id in stored]
    pending_count = 0
    # `minmax figures` does the training for its notebooks. A notebook reports the runs that it lacks, and
    # continues on the shipped ones, so that its later calls are also checked before any training.
    if requests_file := os.environ.get("MINMAX_REQUESTS"):
        if len(trained) < len(runs):
            Path(requests_file).write_bytes(pickle.dumps(read_requests(Path(requests_file)) + runs))
            return run_experiment(experiment, shipped_names, scale="shipped")
    elif runs:
        pending_count = len(runs) - sum(record["status"] != "crashed" for record in trained)
        trained = execute_runs(runs, directory, replace(options, engine=options.engine or ENGINE[scale]))
        if len(trained) < len(runs):
            raise UserError(
                f"The time limit ended the training after {len(trained)} of {len(runs)} runs. "
                "The same call resumes it."
            )

    counts = {
        "loaded from the shipped records": sum(map(len, loaded.values())),
        f"trained at the {scale} scale": pending_count,
        f"already finished at the {scale} scale": len(runs) - pending_count,
    }
    summary = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    print(f"Runs of {experiment}: {summary or 'none at this scale'}.")
    crashes = [record for record in trained if record["status"] == "crashed"]
    for crash in crashes:
        print(f"{crash['method']} seed {crash['seed']} crashed: {crash['error']}")
    completed = group_results(requested_runs, [record for record in trained if record["status"] != "crashed"])
    groups = {name: loaded.get(name) or completed.get((experiment, name), []) for name in names}
    for name, group in groups.items():
        for line in describe_fallbacks(name, group):
            print(line)
    all_changes = {setting: value for name in names for setting, value in changes[name].items()}
    by_variant = {name: group for name, group in groups.items() if group}
    missing_variants = [name for name in names if name not in by_variant]
    return Results(experiment, by_variant, all_changes, scale, crashes, missing_variants)


def read_requests(file: Path) -> list[Run]:
    """Return the runs that `run_experiment` left untrained while MINMAX_REQUESTS named `file`."""
    return pickle.loads(file.read_bytes()) if file.exists() else []


def _plan_variant(
    scale: str, experiment: str, variant: str, seeds: list[int] | None, overrides: dict[str, Any]
) -> list[Run]:
    """List a variant's runs. A reduced scale reduces a user's method as it does the base variant."""
    if scale == "full" or not isinstance(variant, FileReference):
        return plan_at_scale(scale, experiment, variant, seeds, overrides)
    base_runs = plan_at_scale(scale, experiment, get_base_variant_name(experiment), seeds)
    reductions = dict(base_runs[0].overrides) if base_runs else {}
    seeds = [run.seed for run in base_runs]
    return plan_runs(experiment, [variant], seeds, reductions | overrides, stand_in=True)


def _parse_seed_argument(seeds: str | int | Iterable[int] | None) -> list[int] | None:
    if seeds is None:
        return None
    if isinstance(seeds, Iterable) and not isinstance(seeds, str):
        seeds = ", ".join(map(str, seeds))
    return parse_seeds(str(seeds))


def _split_settings(
    experiment: str, variants: list[str], settings: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the overrides of each variant."""
    overrides: dict[str, dict[str, Any]] = {variant: {} for variant in variants}
    known_variants = [*variants, *get_variants(experiment)]
    for name, value in settings.items():
        if value is None:
            continue
        prefixes = [prefix for prefix in known_variants if name.startswith(f"{prefix}.")]
        value = tuple(value) if isinstance(value, list) else value
        if prefix := max(prefixes, key=len, default=None):
            variant = prefix if prefix in variants else resolve_name("requested variant", prefix, variants)
            overrides[variant][name.removeprefix(f"{prefix}.")] = value
        else:
            for variant in variants:
                overrides[variant].setdefault(name, value)  # a variant's own entry takes precedence
    return overrides


def _select_changes(experiment: str, variant: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides that differ from the variant's own values."""
    default = override_variant(experiment, variant, {})
    configs = {name: override_variant(experiment, variant, {name: overrides[name]}) for name in overrides}
    return {name: value for name, value in overrides.items() if configs[name] != default}


def _load_shipped(experiment: str, seeds_by_variant: dict[str, list[int] | None]) -> dict[str, list[Record]]:
    """Return the shipped records of each variant that has all its seeds. None accepts whichever exist."""
    groups = comparison.load_shipped_variants(experiment, list(seeds_by_variant))
    loaded = {}
    for variant, seeds in seeds_by_variant.items():
        group = [record for record in groups.get(variant, []) if seeds is None or record["seed"] in seeds]
        if seeds is None or len(group) == len(seeds):
            loaded[variant] = group
    return loaded
