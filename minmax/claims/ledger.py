"""The ledger: every claim of the two papers, evaluated on records by its rule."""

import textwrap
from collections import Counter
from dataclasses import replace

from minmax.claims import cesp, gans, theory
from minmax.claims.cost import format_cost
from minmax.claims.evidence import VERDICTS, ClaimResult, ClaimSpec, RecordsByVariant
from minmax.claims.selection import select_eligible_records
from minmax.experiments import get_full_seeds
from minmax.runs.provenance import find_current_checksums
from minmax.runs.records import Record

CLAIM_SPECS = {spec.id: spec for spec in (*theory.TOY_SPECS, *gans.SPECS, *theory.THEOREM_SPECS, *cesp.SPECS)}


def evaluate_claims(records: list[Record]) -> list[ClaimResult]:
    """Evaluate every claim, in the order of `CLAIM_SPECS`."""
    return [evaluate_claim(claim_id, records) for claim_id in CLAIM_SPECS]


def evaluate_claim(claim_id: str, records: list[Record]) -> ClaimResult:
    """Evaluate one claim on those `records` that have the papers' settings."""
    spec = CLAIM_SPECS[claim_id]
    records_by_variant = select_eligible_records(records, spec.experiment, spec.steps)
    result = _apply_rule(spec, records_by_variant)
    return replace(
        result,
        id=spec.id,
        experiment=spec.experiment,
        paper=spec.statement,
        seeds=min(len(records_by_variant.get(variant, [])) for variant in spec.subjects),
        command=f"minmax figures --scale full --only {spec.notebook or spec.experiment}",
        cost=format_cost(records, spec.experiment),
    )


def _apply_rule(spec: ClaimSpec, records_by_variant: RecordsByVariant) -> ClaimResult:
    """Apply `spec.rule` if every variant has records, and withhold its verdict if seeds are missing."""
    variants = spec.required_variants
    if missing := [variant for variant in variants if not records_by_variant.get(variant)]:
        verdict = "not run" if set(spec.subjects) <= set(missing) else "inconclusive"
        iteration = f" to iteration {spec.steps:,}" if spec.steps else ""
        return ClaimResult(verdict, f"no record of {', '.join(missing)}{iteration}")
    result = spec.rule(records_by_variant)
    seeds = {variant: {run["seed"] for run in records_by_variant[variant]} for variant in variants}
    if spec.applies_to_each_seed:
        if result.verdict == "not replicated":
            return result
        seeds = dict.fromkeys(seeds, set.intersection(*seeds.values()))
    incomplete = [
        variant
        for variant in variants
        if len(seeds[variant]) < spec.min_seed_count and len(get_full_seeds(spec.experiment, variant)) > 1
    ]
    if incomplete:
        note = f"The rule needs {spec.min_seed_count} seeds of {', '.join(incomplete)}."
        if result.verdict == "inconclusive":  # any other result's note supports a verdict that is withheld
            note = f"{note} {result.note}".strip()
        return replace(result, verdict="inconclusive", note=note)
    return result


def measure_claim(claim_id: str, records_by_variant: RecordsByVariant) -> str:
    """Return a claim's measurement on runs that may be reduced or have changed settings, with no verdict."""
    spec = CLAIM_SPECS[claim_id]
    usable_records = {
        variant: [run for run in records_by_variant.get(variant, []) if _is_measurable(run, spec)]
        for variant in spec.required_variants
    }
    return _apply_rule(spec, usable_records).ours


def _is_measurable(record: Record, spec: ClaimSpec) -> bool:
    """Return whether `record` has a result at the claim's iteration."""
    if record["experiment"] != spec.experiment or record["status"] == "crashed":
        return False
    if record["status"] == "diverged":  # a failure at every iteration that it was configured to reach
        return record["settings"]["steps"] >= spec.steps
    return not spec.steps or any(spec.steps in dict(curve) for curve in record["curves"].values())


def count_outdated_records(records: list[Record]) -> dict[str, tuple[int, int]]:
    """Return, by claim id, how many of its records the current code did not write, and how many it has."""
    current_checksums, counts = find_current_checksums(records), {}
    for spec in CLAIM_SPECS.values():
        groups = select_eligible_records(records, spec.experiment, spec.steps, spec.required_variants)
        checksums = {record["checksum"] for runs in groups.values() for record in runs}
        counts[spec.id] = len(checksums - current_checksums), len(checksums)
    return counts


def get_rule_descriptions() -> dict[str, str]:
    """Return each distinct rule description, keyed by the comma-separated ids of the claims that use it."""
    claim_ids: dict[str, list[str]] = {}
    for spec in CLAIM_SPECS.values():
        claim_ids.setdefault(spec.rule_description, []).append(spec.id)
    return {", ".join(ids): description for description, ids in claim_ids.items()}


def list_claim_fields(result: ClaimResult) -> dict[str, str]:
    """Return the non-empty fields that are displayed under a claim's id and verdict, by label."""
    fields = {
        "Paper": result.paper,
        "Rule": CLAIM_SPECS[result.id].rule_description,
        "Measured": result.ours,
        "Note": result.note,
        "Seeds": str(result.seeds),
        "Command": result.command,
        "Cost": result.cost,
    }
    return {label: text for label, text in fields.items() if text}


def format_verdict_counts(results: list[ClaimResult]) -> str:
    """Format the number of results with each verdict, as in "8 replicated, 4 partly"."""
    counts = Counter(result.verdict for result in results)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def format_claims(
    results: list[ClaimResult],
    outdated_counts: dict[str, tuple[int, int]] | None = None,
    verify_command: str = "minmax verify",
) -> str:
    """Format the ledger for a terminal. `outdated_counts` is from `count_outdated_records`."""
    outdated_counts = outdated_counts or {}
    is_all_outdated = all(count == total for count, total in outdated_counts.values())
    lines = []
    for result in results:
        fields = list_claim_fields(result)
        count, total = outdated_counts.get(result.id, (0, 0))
        if count and not is_all_outdated:
            fields["code"] = f"{count} of its {total} records are of other code or data"
        lines.append(f"{result.id}: {result.verdict}")
        for label, text in fields.items():
            prefix = f"  {label.lower():9}"
            lines += textwrap.wrap(text, 100, initial_indent=prefix, subsequent_indent=" " * len(prefix))
        lines.append("")
    if any(count for count, _ in outdated_counts.values()):
        subject = "All verdicts" if is_all_outdated else "The verdicts with a `code` line"
        lines.append(
            f"{subject} rest on records of other code than the installed version; "
            f"`{verify_command}` replays them with it."
        )
    return "\n".join([*lines, f"In all: {format_verdict_counts(results)}."])
