"""The selection of the records that decide claims and appear in figures."""

from collections import Counter
from collections.abc import Iterable, Sequence

from minmax.claims.evidence import RecordsByVariant
from minmax.experiments import get_paper_variants
from minmax.experiments.suites import list_suite_variants
from minmax.runs import provenance
from minmax.runs.records import Record, get_run_key, select_records
from minmax.runs.settings import find_overrides, serialize_settings


def is_eligible_record(record: Record) -> bool:
    """Return whether `record` may decide a claim: it has its variant's settings, or is a prefix of them."""
    variant = provenance.find_variant(record)
    if variant is None or record["status"] == "crashed" or not provenance.has_protocol_data(record):
        return False
    if record["protocol"]:
        return True
    overrides = find_overrides(provenance.get_settings(record), serialize_settings(variant))
    return variant.is_protocol_prefix(dict(overrides))


def select_eligible_records(
    records: Iterable[Record], experiment: str, steps: int = 0, variant_names: Sequence[str] = ()
) -> RecordsByVariant:
    """Select one eligible record of at least `steps` steps for each variant and seed, in order of seed.

    `variant_names` defaults to the paper's variants. Those without such a record are omitted.
    """
    eligible: RecordsByVariant = {variant: [] for variant in variant_names or get_paper_variants(experiment)}
    for record in records:
        is_requested = record["experiment"] == experiment and record["method"] in eligible
        if is_requested and record["settings"]["steps"] >= steps and is_eligible_record(record):
            eligible[record["method"]].append(record)
    return {variant: provenance.select_one_per_seed(runs) for variant, runs in eligible.items() if runs}


def select_suite_records(records: Iterable[Record], name: str) -> list[Record]:
    """Return the records of the suite `name`, sorted by experiment, variant and seed."""
    variant_keys = set(list_suite_variants(name))
    selected = (record for record in records if (record["experiment"], record["method"]) in variant_keys)
    return sorted(selected, key=get_run_key)


def group_by_variant(
    records: list[Record], experiment: str, variant_names: Sequence[str] = ()
) -> RecordsByVariant:
    """Select a figure's records: each variant's eligible ones, or else its longest with equal settings.

    All are from one data source. Crashes, and variants without results, are omitted.
    """
    eligible = select_eligible_records(records, experiment, variant_names=variant_names)
    names = variant_names or list(get_paper_variants(experiment))
    candidates = select_records(records, experiment)
    results = _select_one_source([r for r in candidates if r["method"] in names and r["status"] != "crashed"])
    groups = {
        name: eligible.get(name) or _select_longest(select_records(results, experiment, name))
        for name in names
    }
    return {name: group for name, group in groups.items() if group}


def _select_one_source(records: list[Record]) -> list[Record]:
    """Keep the records on the protocol's data, or else those on the most frequent other data."""
    if len({record["data"] for record in records}) <= 1:
        return records
    source = Counter(record["data"] for record in records).most_common(1)[0][0]
    return list(filter(provenance.has_protocol_data, records)) or [r for r in records if r["data"] == source]


def _select_longest(records: list[Record]) -> list[Record]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(provenance.hash_configuration(record), []).append(record)
    candidates = map(provenance.select_one_per_seed, groups.values())
    return max(candidates, key=lambda runs: (runs[0]["settings"]["steps"], len(runs)), default=[])
