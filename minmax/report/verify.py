"""Verification of records against the current code: all are audited, and two per variant are replayed."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from minmax import shipped
from minmax.claims import ledger
from minmax.claims.selection import is_eligible_record
from minmax.errors import UserError
from minmax.experiments import get_full_seeds, get_paper_variants
from minmax.experiments.base import Experiment
from minmax.runs import records, replay
from minmax.runs.audit import validate_record
from minmax.runs.provenance import (
    find_variant,
    get_settings,
    is_user_record,
    restore_run,
    select_one_per_seed,
)
from minmax.runs.records import Record, get_run_key


def verify_records(directory: Path = shipped.RECORDS) -> int:
    """Print a line for each variant in `directory`, and every failure. Return the exit status."""
    variants: dict[tuple[str, str], dict[str, Record]] = defaultdict(dict)
    files_by_checksum, failures, skipped_count = {}, [], 0
    for file in sorted(records.find_candidate_files(directory)):
        try:
            if (record := records.read_candidate(file)) is None:
                continue
            failures += [f"{file}: {message}." for message in validate_record(record)]
            if record["status"] != "crashed":
                variants[record["experiment"], record["method"]][record["checksum"]] = record
                files_by_checksum[record["checksum"]] = file
                if not is_user_record(record):
                    restore_run(record)
        except UserError as error:
            failures.append(str(error) if str(file) in str(error) else f"{file}: {error}")
    if not variants and not failures:
        raise UserError(f"There are no records in {directory}. Name a directory that has some, such as runs.")

    print(f"{'experiment':11}{'variant':15}{'records':>7}  replayed")
    for (experiment, variant_name), by_checksum in variants.items():
        by_seed = sorted(by_checksum.values(), key=lambda record: record["seed"])
        outcomes = []
        for record in by_seed[:1] + by_seed[1:][-1:]:  # the first seed and the last
            file = files_by_checksum[record["checksum"]]
            try:
                scope, difference, tolerance = replay.replay_record(record)
            except replay.ReplayUnavailable as reason:
                outcomes, skipped_count = [f"skipped: {reason}"], skipped_count + 1
                break
            except UserError as error:
                failures.append(f"{file}: {error}")
                outcomes.append(f"seed {record['seed']} FAILED")
                continue
            outcome = f"differs by {difference:.0e} (limit {tolerance:.0e})" if difference else "is identical"
            outcomes.append(f"seed {record['seed']} ({scope}) {outcome}")
            if difference > tolerance:
                failures.append(f"{file}: the replay differs by {difference:.1e}, more than {tolerance:.0e}.")
        print(f"{experiment:10} {variant_name:15}{len(by_seed):7}  {'; '.join(outcomes)}", flush=True)

    for failure in dict.fromkeys(failures):
        print(f"FAILED {failure}")
    if not failures:
        print(
            f"All {len(files_by_checksum)} records are intact. {len(variants) - skipped_count} of "
            f"{len(variants)} variants were replayed, each within its tolerance."
        )
    return int(bool(failures))


def compare_with_shipped(new_records: list[Record], shipped_records: list[Record]) -> str:
    """Compare a build's runs with the shipped runs of the same seeds, in one line for each experiment."""
    new_records = [record for record in new_records if record["status"] != "crashed"]
    candidates = defaultdict(list)
    for record in filter(is_eligible_record, shipped_records):
        candidates[get_run_key(record)].append(record)
    baselines = {key: select_one_per_seed(group)[0] for key, group in candidates.items()}
    new_claims, old_claims = ledger.evaluate_claims(new_records), ledger.evaluate_claims(shipped_records)
    lines = ["Against the shipped records:"]
    for experiment in dict.fromkeys(record["experiment"] for record in new_records):
        measured = records.select_records(new_records, experiment)
        shipped_keys = {key for key in baselines if key[0] == experiment}
        shipped_variants = {variant for _, variant, _ in shipped_keys}
        pairs = [(baselines[key], r) for r in measured if (key := get_run_key(r)) in baselines]
        parts = _describe_agreement(pairs)
        if not shipped_keys:
            parts = ["none is shipped"]
        elif _is_reduced(measured, shipped_keys):
            parts.append("a reduced run decides no claim")
        elif {r["method"] for r in measured} >= shipped_variants & get_paper_variants(experiment).keys():
            changes = [
                f"{new.id} is now {new.verdict}, and was {old.verdict}"
                for new, old in zip(new_claims, old_claims, strict=True)
                if new.experiment == experiment and new.verdict != old.verdict
            ]
            parts += changes or ["the verdicts are the same"]
        lines.append(f"  {experiment}: {'; '.join(parts) or 'no shipped run has these seeds'}.")
    return "\n".join(lines)


def _is_reduced(measured: list[Record], shipped_keys: set[tuple[str, str, int]]) -> bool:
    """Return whether a variant in `measured` has other settings, or lacks a shipped seed of its full run."""
    variants = {record["method"] for record in measured}
    required = {key for key in shipped_keys if key[1] in variants and key[2] in get_full_seeds(*key[:2])}
    return not all(map(is_eligible_record, measured)) or not required <= set(map(get_run_key, measured))


def _describe_agreement(pairs: list[tuple[Record, Record]]) -> list[str]:
    def get_initial_conditions(record: Record) -> list[Any]:
        ignored_names = (find_variant(record) or Experiment).observation_settings
        settings = {name: value for name, value in get_settings(record).items() if name not in ignored_names}
        step_count = len(record.get("opening", {}).get("values", []))
        return [settings, record["data"], step_count, record["environment"].get("precision")]

    final_matches, initial_matches = [], []
    for old, new in pairs:
        if (get_settings(old), old["data"]) == (get_settings(new), new["data"]):
            error = replay.compute_relative_error(old["metrics"], new["metrics"])
            final_matches.append(error <= Experiment.replay_tolerance)
        if "opening" in old and get_initial_conditions(old) == get_initial_conditions(new):
            initial_matches.append(replay.compare_initial_steps(old, new) <= replay.get_tolerance(old))
    results = {"match in their initial steps": initial_matches, "match in their final metrics": final_matches}
    return [f"{sum(matches)} of {len(matches)} runs {label}" for label, matches in results.items() if matches]
