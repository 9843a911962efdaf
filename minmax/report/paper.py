"""Build the replication report. paper/ has its text and layout, and Typst receives the results as JSON."""

import json
import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minmax import __version__, shipped
from minmax.claims import ablation, cesp, ledger, search
from minmax.claims.cost import format_cpu_cost, is_cpu_record, select_notebook_runs
from minmax.claims.evidence import ClaimResult
from minmax.claims.selection import is_eligible_record
from minmax.errors import UserError
from minmax.experiments import EXPERIMENTS, get_full_seeds
from minmax.experiments.suites import list_variant_names
from minmax.report.tables import Table, load_table
from minmax.runs.records import Record

SOURCE_DIRECTORY = shipped.ROOT / "paper"
REPORT_PATH = SOURCE_DIRECTORY / "minmax-replication.pdf"
CLAIMED_EXPERIMENTS = {spec.experiment for spec in ledger.CLAIM_SPECS.values()}
PAPER_EXPERIMENTS = [name for name in EXPERIMENTS if name in CLAIMED_EXPERIMENTS]


def compile_report(data: dict[str, Any], figures_directory: Path) -> bytes:
    """Return the PDF for `data`, which is from `collect_report_data`. Equal inputs give identical bytes.

    Raises a `UserError` if a figure or table is missing, or if `data` contradicts a statement of the text.
    """
    try:
        import typst
    except ImportError as error:
        raise UserError("The report needs Typst. Install it with: pip install 'minmax[paper]'") from error

    figure_paths = sorted(figures_directory.glob("*.pdf"))
    tables = {path.stem: _serialize_table(path) for path in figures_directory.glob("*.csv")}
    inputs = {"data": json.dumps(data | {"figures": [path.stem for path in figure_paths], "tables": tables})}
    with tempfile.TemporaryDirectory() as root:  # Typst reads files under one root directory
        for path in (*SOURCE_DIRECTORY.glob("*.typ"), *figure_paths):
            shutil.copy(path, root)
        try:
            return typst.compile(f"{root}/main.typ", ignore_system_fonts=True, sys_inputs=inputs, timestamp=0)
        except typst.TypstError as error:
            raise UserError(f"Cannot build the report from {figures_directory}: {error}") from error


def collect_report_data(records: list[Record], results: list[ClaimResult]) -> dict[str, Any]:
    """Return the report's JSON-serializable values, from `records` and the claims' `results` on them."""
    planned_runs, comparisons = ablation.select_planned_runs(records), {}
    for contrasts in ablation.ABLATION_CONTRASTS, ablation.RECOMMENDED_CONTRASTS:
        for contrast, comparison in ablation.compare_variants(contrasts, planned_runs).items():
            comparisons[" ".join(contrast)] = asdict(comparison)
    environments = [record["environment"] for record in filter(is_eligible_record, records)]
    return {
        "version": __version__,
        "claims": {result.id: asdict(result) for result in results},
        "verdict_counts": ledger.format_verdict_counts(results),
        "rules": ledger.get_rule_descriptions(),
        "comparisons": comparisons,
        "goals": {name: goal.is_met for name, goal in ablation.evaluate_goals(planned_runs).items()},
        "search": search.count_settings_by_family(),
        "gan": summarize_gan_runs(records),
        "missing_runs": _describe_missing_runs(records),
        "cost": asdict(_build_cost_table(records)),
        "machines": sorted({f"{env['hardware']} with PyTorch {env['torch']}" for env in environments}),
    }


def summarize_gan_runs(records: list[Record]) -> dict[str, dict[str, float]]:
    """Return each `cesp-gan` variant's seed count, and the mean of each curve's last-quarter median."""
    groups = select_notebook_runs(records, "cesp-gan")
    summaries = {}
    for variant, runs in groups.items():
        names = set.intersection(*(set(run["curves"]) for run in runs))
        totals = {name: sum(cesp.compute_tail_median(run, name) for run in runs) for name in sorted(names)}
        summaries[variant] = {name: total / len(runs) for name, total in totals.items()}
        summaries[variant]["seed_count"] = len(runs)
    return summaries


def _serialize_table(csv_path: Path) -> dict[str, Any]:
    """Read a table for Typst, with typographic minus signs and without the provenance footer."""
    table = load_table(csv_path)
    rows = [[re.sub(r"^-(?=\d)", "−", str(cell)) for cell in row] for row in table.rows]
    return asdict(table) | {"rows": rows, "note": table.note.partition("Source: ")[0].strip()}


def _describe_missing_runs(records: list[Record]) -> dict[str, str]:
    """Return the run counts of each experiment that has fewer complete runs than its full scale."""
    descriptions = {}
    for name in PAPER_EXPERIMENTS:
        records_by_variant, phrases = select_notebook_runs(records, name), []
        for variant in list_variant_names(name):
            runs, expected_count = records_by_variant.get(variant, []), len(get_full_seeds(name, variant))
            if (complete_count := sum(run["protocol"] for run in runs)) < expected_count:
                reduced = f" (and {len(runs) - complete_count} reduced)" * (len(runs) > complete_count)
                phrases.append(f"{variant} has {complete_count} of {expected_count}{reduced}")
        if phrases:
            descriptions[name] = ", ".join(phrases) if records_by_variant else "not run"
    return descriptions


def _build_cost_table(records: list[Record]) -> Table:
    rows = []
    for name in PAPER_EXPERIMENTS:
        runs = [run for group in select_notebook_runs(records, name).values() for run in group]
        cpu_seconds = sum(run["seconds"] for run in runs if is_cpu_record(run))
        gpu_seconds = sum(run["seconds"] for run in runs if not is_cpu_record(run))
        minutes_by_unit = {"core": cpu_seconds / 60, "GPU": gpu_seconds / 60}
        times = [f"{minutes:,.1f} {unit}-minutes" for unit, minutes in minutes_by_unit.items() if minutes]
        rows.append([name, str(len(runs)), " and ".join(times) or "–", format_cpu_cost(records, name)])
    return Table(["Experiment", "Runs here", "They took", "The full experiment on a CPU"], rows)
