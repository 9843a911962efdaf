"""How a stored record relates to the current code, settings and data."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from minmax.errors import UserError
from minmax.experiments import EXPERIMENTS, get_variants
from minmax.experiments.base import Experiment
from minmax.experiments.data import STAND_IN, hash_tensor
from minmax.experiments.user_files import STORED_PREFIX
from minmax.runs.checksums import hash_json
from minmax.runs.records import Record
from minmax.runs.settings import fill_defaults, find_overrides, serialize_settings
from minmax.runs.spec import Run, load_data


def is_user_record(record: Record) -> bool:
    """Return whether a user's file defined the record's experiment or method."""
    return any(record[field].startswith(STORED_PREFIX) for field in ("experiment", "method"))


def find_variant(record: Record) -> Experiment | None:
    """Return the record's variant with its default settings, or None if the package lacks it."""
    is_known = record["experiment"] in EXPERIMENTS and not is_user_record(record)
    return get_variants(record["experiment"]).get(record["method"]) if is_known else None


def get_settings(record: Record) -> dict[str, Any]:
    """Return the record's settings, with the defaults of those that were introduced after it was written."""
    return fill_defaults(record["settings"], find_variant(record))


def has_protocol_data(record: Record) -> bool:
    """Return whether the record names the data, and the scoring weights, that its variant prescribes."""
    variant = find_variant(record)
    return variant is not None and variant.is_protocol_source(record["data"])


def hash_configuration(record: Record) -> str:
    """Return a hash that is equal for records that differ at most in seed, code and data content."""
    return hash_json([record["experiment"], record["method"], get_settings(record), record["data"]])


def restore_run(record: Record) -> Run:
    """Return the run with the record's settings, or raise a `UserError` if its variant has changed."""
    experiment, variant_name, variant = record["experiment"], record["method"], find_variant(record)
    if variant is None:
        raise UserError(f"{experiment} has no variant {variant_name}.")
    settings = get_settings(record)
    overrides = dict(find_overrides(settings, serialize_settings(variant)))
    applied_overrides = {} if record["protocol"] else overrides
    run = Run(experiment, variant_name, record["seed"], applied_overrides, record["data"])
    try:
        is_protocol = record["protocol"] and has_protocol_data(record)
        is_consistent = run.stored_settings == settings and run.is_protocol == is_protocol
    except (ValueError, TypeError) as error:
        raise UserError(f"its settings are no longer valid: {error}.") from error
    if not is_consistent:
        raise UserError(f"its settings are no longer the variant's ({', '.join(overrides) or 'data'}).")
    return run


def find_current_checksums(records: Iterable[Record]) -> set[str]:
    """Return the checksums of those `records` that the current code wrote."""
    groups = defaultdict(list)
    for record in records:
        groups[hash_configuration(record), record["protocol"], record.get("code")].append(record)
    checksums = set()
    for (_, _, code), group in groups.items():
        try:
            run = restore_run(group[0])
            if run.code_hash != code:
                continue
            if len({record.get("data_hash") for record in group}) > 1:  # only the data can tell them apart
                data_hash = hash_tensor(load_data(run.variant_config, run.source == STAND_IN).rows)
                group = [record for record in group if record.get("data_hash") == data_hash]
        except UserError:  # other settings, or data that this machine lacks
            continue
        checksums |= {record["checksum"] for record in group}
    return checksums


def select_one_per_seed(records: Iterable[Record]) -> list[Record]:
    """Select one of a variant's `records` for each seed, in order of seed and without regard to results.

    The current code's record is preferred, then the longer run, then the more recent one.
    """
    ranked = sorted(records, key=lambda record: record["checksum"])
    ranked.sort(key=lambda r: (r["settings"]["steps"], r["protocol"], r.get("created", "")), reverse=True)
    if len({record["seed"] for record in ranked}) < len(ranked):
        current_checksums = find_current_checksums(ranked)
        ranked.sort(key=lambda record: record["checksum"] not in current_checksums)
    by_seed = {record["seed"]: record for record in reversed(ranked)}
    return [by_seed[seed] for seed in sorted(by_seed)]
