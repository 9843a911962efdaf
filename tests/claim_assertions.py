"""Assertions that hold for every claim's rule. `records` are those on which the claim replicates."""

import re

from minmax.claims import ledger
from minmax.experiments import get_full_seeds


def measure_claim(records, claim_id):
    groups = {}
    for record in records:
        groups.setdefault(record["method"], []).append(record)
    return ledger.measure_claim(claim_id, groups)


def assert_min_seed_count_is_required(spec, records):
    records = [record for record in records if record["experiment"] == spec.experiment]
    assert ledger.evaluate_claim(spec.id, records).verdict == "replicated"
    for variant in spec.required_variants:
        is_stochastic = len(get_full_seeds(spec.experiment, variant)) > 1
        assert spec.min_seed_count >= 3 or not is_stochastic
        max_seed = spec.min_seed_count - 1 if is_stochastic else 0
        subset = [record for record in records if record["method"] != variant or record["seed"] < max_seed]
        result = ledger.evaluate_claim(spec.id, subset)
        assert result.verdict in ("inconclusive", "not run")
        assert variant in (result.note if is_stochastic else result.ours)


def assert_runs_are_measurable(spec, records):
    assert measure_claim(records, spec.id) == ledger.evaluate_claim(spec.id, records).ours
    for seed_count in (1, 2):
        reduced = [record | {"protocol": False} for record in records if record["seed"] < seed_count]
        assert not re.search("no record|nan|replicated|inconclusive", measure_claim(reduced, spec.id))
