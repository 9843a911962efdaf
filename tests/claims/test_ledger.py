import json
import re
from dataclasses import asdict, replace

import pytest
from claim_assertions import assert_min_seed_count_is_required, assert_runs_are_measurable, measure_claim
from record_factories import (
    make_all_records,
    make_cifar_records,
    make_dimension_records,
    make_headline_records,
    make_mixture_records,
    make_mnist_records,
    make_record,
    make_toy_records,
    mark_diverged,
)

from minmax.claims import cesp, ledger
from minmax.experiments import get_full_seeds, get_variants

REPLICATED, PARTLY, NOT_REPLICATED, INCONCLUSIVE = "replicated", "partly", "not replicated", "inconclusive"
SPECS = [spec for spec in ledger.CLAIM_SPECS.values() if spec not in cesp.SPECS]  # test_cesp.py has the rest


def evaluate_claim(records, claim_id):
    return ledger.evaluate_claim(claim_id, records)


TOY_CASES = [
    ({"near_count": 95}, REPLICATED),
    ({"near_count": 94}, PARTLY),
    ({"near_count": 50}, NOT_REPLICATED),
    ({"baseline": 0.4}, NOT_REPLICATED),
    ({"n": 99}, INCONCLUSIVE),
]
CIFAR_CASES = [
    ({}, REPLICATED),
    ({"shift": {"released": 3, "gda": 3, "omd": 3}}, REPLICATED),
    ({"shift": {"omd": -0.4}}, PARTLY),
    ({"shift": {"released": 0.5}}, PARTLY),
    ({"shift": {"omd": 3}}, NOT_REPLICATED),
    ({"spread": {"omd": 5}}, INCONCLUSIVE),
    ({"n": 4}, INCONCLUSIVE),
]
CASES = [
    *((claim_id, make_toy_records, *case) for claim_id in ("toy-f1", "toy-f3") for case in TOY_CASES),
    ("toy-f2", make_toy_records, {}, REPLICATED),
    ("toy-f2", make_toy_records, {"n": 3}, INCONCLUSIVE),
    ("toy-f2", make_toy_records, {"unbounded": 99}, PARTLY),
    ("toy-f2", make_toy_records, {"unbounded": 0}, NOT_REPLICATED),
    ("toy-f2", make_toy_records, {"curvature": -2.0}, NOT_REPLICATED),
    *(
        ("mixture-stated", make_mixture_records, {"stated": count} | other_options, verdict)
        for count, other_options, verdict in [
            (40, {"gda_k6": 12}, REPLICATED),
            (20, {}, PARTLY),
            (40, {"gda_k6": 30}, PARTLY),  # the rate agrees with the paper's, and the lead does not
            (20, {"unrolled": 18}, NOT_REPLICATED),
            (40, {"omd": 38}, NOT_REPLICATED),
            (14, {"n": 20, "omd": 10}, INCONCLUSIVE),
            (0, {"n": 3}, INCONCLUSIVE),
            (40, {"omd": None}, INCONCLUSIVE),
        ]
    ),
    *(
        ("mixture-released", make_headline_records, options, verdict)
        for options, verdict in [
            ({"released": 140, "gda_k6": 40}, REPLICATED),
            ({"released": 140, "gda_k6": 110}, PARTLY),
            ({"released": 140, "gda_k6": 40, "omd": 40}, NOT_REPLICATED),
            ({"released": 140, "gda_k6": 40, "seeds": range(199)}, INCONCLUSIVE),
            ({"released": 140, "gda_k6": 40, "seeds": range(1, 201)}, INCONCLUSIVE),
        ]
    ),
    ("mixture-released", make_mixture_records, {"n": 4, "released": 4}, INCONCLUSIVE),
    ("mnist-released", make_mnist_records, {"n": 4, "released": 4, "gda": 0}, INCONCLUSIVE),
    ("mixture-baselines", make_mixture_records, {"gda_k6": 12}, REPLICATED),
    ("mixture-baselines", make_mixture_records, {"gda_k6": 50}, PARTLY),
    (
        "mixture-baselines",
        make_mixture_records,
        dict.fromkeys(("gda", "gda_k6", "omd", "unrolled"), 50),
        NOT_REPLICATED,
    ),
    ("mixture-baselines", make_mixture_records, {"n": 19, "gda_k6": 4}, INCONCLUSIVE),
    *(
        (f"mnist-{variant}", make_mnist_records, {variant: count, "gda": gda}, verdict)
        for variant in ("released", "stated", "annealed")
        for count, gda, verdict in [
            (16, 4, REPLICATED),
            (15, 4, PARTLY),
            (6, 4, NOT_REPLICATED),
            (20, 14, PARTLY),
            (20, 19, NOT_REPLICATED),
        ]
    ),
    *(
        (f"cifar-{step}", make_cifar_records, *case)
        for step in (5000, 25_000, 50_000)
        for case in CIFAR_CASES
    ),
    ("cifar-spread", make_cifar_records, {"n": 20, "spread": {"released": 0.39, "gda": 0.86}}, REPLICATED),
    ("cifar-spread", make_cifar_records, {"n": 20, "spread": {"released": 0.05, "gda": 0.86}}, PARTLY),
    ("cifar-spread", make_cifar_records, {"n": 20}, NOT_REPLICATED),
    ("cifar-spread", make_cifar_records, {"n": 5, "spread": {"released": 0.6, "gda": 0.86}}, INCONCLUSIVE),
    ("cifar-spread", make_cifar_records, {"n": 4, "spread": {"released": 0.01}}, INCONCLUSIVE),
    ("dimension", make_dimension_records, {"calls": (100, 400, 550, 600, 620, 630)}, REPLICATED),
    ("dimension", make_dimension_records, {"calls": (100, 200, 300, 400, 500, 600)}, PARTLY),
    ("dimension", make_dimension_records, {"calls": (10**6,) * 6, "n": 1}, NOT_REPLICATED),
    ("dimension", make_dimension_records, {"n": 1}, INCONCLUSIVE),
    ("equilibrium", make_toy_records, {"improved": [8] * 20}, REPLICATED),
    ("equilibrium", make_toy_records, {"improved": [30]}, PARTLY),
    ("equilibrium", make_toy_records, {"n": 3}, INCONCLUSIVE),
    ("equilibrium", make_toy_records, {"improved": [30] * 70}, NOT_REPLICATED),
    ("equilibrium", make_toy_records, {"improved": [8] * 70}, INCONCLUSIVE),
]


@pytest.mark.parametrize(("claim_id", "make_records", "options", "verdict"), CASES)
def test_rule_verdict(claim_id, make_records, options, verdict):
    assert evaluate_claim(make_records(**options), claim_id).verdict == verdict


def test_every_rule_has_cases():
    assert {case[0] for case in CASES} == {spec.id for spec in SPECS}


def test_no_records_gives_not_run_and_command():
    for claim in ledger.evaluate_claims([]):
        assert (claim.verdict, claim.seeds) == ("not run", 0)
        assert ledger.CLAIM_SPECS[claim.id].subjects[0] in claim.ours
        assert claim.cost.endswith(
            "core-minutes, estimated" + " for bfloat16" * (claim.experiment == "cifar")
        )
    assert evaluate_claim([], "equilibrium").command == "minmax figures --scale full --only equilibrium"


def test_missing_baseline_is_named():
    assert (
        evaluate_claim(make_mixture_records(released=40, omd=None), "mixture-released").ours
        == "no record of omd"
    )


def test_divergence_fails_and_crash_is_excluded():
    first, second, *rest = make_mnist_records(released=20, gda=4)
    claim = evaluate_claim([mark_diverged(first), second | {"status": "crashed"}, *rest], "mnist-released")
    assert claim.ours.startswith("both digits in 18/19")


def test_diverged_generator_scores_one():
    first, *rest = make_cifar_records(spread={"released": 0})
    assert evaluate_claim([mark_diverged(first), *rest], "cifar-5000").ours.startswith(
        f"Inception scores: accept/reject {(1 + 4 * 2.71) / 5:.2f}"
    )


def test_duplicate_seed_counts_once():
    records = make_mnist_records(released=20, gda=4) + make_mnist_records(released=10)
    assert evaluate_claim(records, "mnist-released").seeds == 20
    assert ledger.evaluate_claims(records) == ledger.evaluate_claims(records[::-1])


def test_reduced_runs_give_no_verdict():
    records = [record | {"protocol": False} for record in make_mnist_records(released=20, gda=4)]
    assert evaluate_claim(records, "mnist-released").verdict == "not run"


@pytest.mark.parametrize(
    ("overrides", "verdicts"),
    [
        ({"steps": 5000, "images": 5000}, [REPLICATED, "not run", "not run"]),
        ({"steps": 30_000}, [REPLICATED, REPLICATED, "not run"]),
        ({"steps": 5000, "images": 4999}, ["not run"] * 3),
        ({"steps": 5000, "batch": 32}, ["not run"] * 3),
        ({"steps": 5000, "lr": 1e-3}, ["not run"] * 3),
    ],
)
def test_short_cifar_run_decides_reached_iterations(overrides, verdicts):
    results = ledger.evaluate_claims(make_cifar_records(**overrides))
    assert [claim.verdict for claim in results if claim.experiment == "cifar"][:3] == verdicts


def test_cifar_means_include_run_counts():
    records = [r for r in make_cifar_records(n=3) if r["method"] != "omd" or r["seed"] == 0]
    claim = evaluate_claim(records, "cifar-5000")
    assert claim.verdict == INCONCLUSIVE
    assert re.findall(r"n = (\d+)", claim.ours) == ["3", "3", "1"]
    assert (claim.estimates["headline"].low, claim.estimates["omd_score"].published) == (None, 1.6)


def test_complete_cifar_run_takes_precedence():
    records = make_cifar_records(steps=5000, shift={"omd": 3}) + make_cifar_records()
    assert (evaluate_claim(records, "cifar-5000").verdict, evaluate_claim(records, "cifar-5000").seeds) == (
        REPLICATED,
        5,
    )


def test_poor_final_value_adds_note():
    assert "poor point" in evaluate_claim(make_dimension_records(value=0.9), "dimension").note
    assert "poor point" not in evaluate_claim(make_dimension_records(), "dimension").note


def test_cost_covers_full_experiment():
    assert (
        evaluate_claim(make_mixture_records(n=2), "mixture-stated").cost == "640 core-minutes"
    )  # 2 × 200 + 4 × 60 runs of one minute
    assert evaluate_claim(make_mixture_records(n=2, omd=None), "mixture-stated").cost.endswith(
        "partly estimated"
    )


def test_ledger_formats_as_text_and_json():
    records = make_all_records()
    results = [evaluate_claim(records, spec.id) for spec in SPECS]
    assert ledger.format_claims(results).endswith(f"In all: {len(SPECS)} replicated.")
    assert "42/60 = 70% [57, 80]" in ledger.format_claims(results)
    entry = json.loads(json.dumps([asdict(claim) for claim in results], allow_nan=False))[0]
    assert entry["seeds"] == 100
    assert entry.keys() == {
        "id",
        "experiment",
        "paper",
        "ours",
        "seeds",
        "verdict",
        "command",
        "cost",
        "note",
        "estimates",
    }


def test_cost_includes_measured_gpu_time():
    gpu = {"environment": {"device": "cuda", "hardware": "NVIDIA H100"}, "seconds": 30}
    records = [record | gpu for record in make_cifar_records(images=5000)]
    result = evaluate_claim(records, "cifar-50000")
    assert result.verdict == REPLICATED
    cpu_cost = evaluate_claim([], "cifar-50000").cost
    assert result.cost == f"{cpu_cost}; 15 recorded runs took 7.5 GPU-minutes on NVIDIA H100"


def test_cost_covers_every_variant_that_the_command_trains():
    variants = get_variants("cesp-gan")
    seconds = sum(
        config.seconds() * len(get_full_seeds("cesp-gan", name)) for name, config in variants.items()
    )
    assert evaluate_claim([], "cesp-gan-x").cost == f"{seconds / 60:,.0f} core-minutes, estimated"


def test_claim_fields_omit_empty_note():
    fields = ledger.list_claim_fields(replace(evaluate_claim(make_toy_records(), "toy-f1"), note=""))
    assert list(fields) == ["Paper", "Rule", "Measured", "Seeds", "Command", "Cost"]
    assert (fields["Rule"], fields["Seeds"]) == (ledger.CLAIM_SPECS["toy-f1"].rule_description, "100")
    fields = ledger.list_claim_fields(evaluate_claim(make_toy_records(n=3), "toy-f1"))
    assert fields["Note"] == "The rule needs 100 seeds of stated."


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.id)
def test_verdict_requires_min_seed_count_of_each_variant(spec):
    assert_min_seed_count_is_required(spec, make_all_records())


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.id)
def test_measurement_accepts_complete_and_reduced_runs(spec):
    assert_runs_are_measurable(spec, make_all_records())


def test_measurement_counts_reduced_runs():
    records = [record | {"protocol": False} for record in make_toy_records(n=2)]
    assert measure_claim(records, "toy-f2").count("2/2 = 100%") == 1


def test_measurement_names_missing_variants():
    records = [
        r | {"status": "crashed"} if r["method"] == "gda" else r
        for r in make_mnist_records(released=20, gda=4)
    ]
    assert measure_claim(records, "mnist-released") == "no record of gda"
    assert ledger.measure_claim("mnist-stated", {}) == "no record of stated, gda"


def test_measurement_skips_unobserved_iteration():
    expected = "no record of released, gda, omd to iteration 25,000"
    short_records = make_cifar_records(steps=5000)
    assert measure_claim(short_records, "cifar-25000") == expected
    assert measure_claim(list(map(mark_diverged, short_records)), "cifar-25000") == expected
    records = make_cifar_records(every=7000)
    for record in records:
        record["curves"] = {"score_released": [[21_000, 4.0], [28_000, 4.0]]}
    assert measure_claim(records, "cifar-25000") == expected
    measurement = measure_claim(make_cifar_records(n=1, spread={"gda": 0}) + short_records, "cifar-25000")
    assert "GDA 4.28 (n = 1)" in measurement


def test_measurement_accepts_changed_dimensions():
    records = make_dimension_records(n=1)
    records[0]["metrics"] = {name: values[:1] for name, values in records[0]["metrics"].items()}
    assert measure_claim(records, "dimension") == "no common set of dimensions in the runs"
    records[1]["metrics"] = records[0]["metrics"]
    assert measure_claim(records, "dimension").startswith("between 10 and 10 dimensions")


def test_measurement_accepts_null_values():
    records = make_toy_records(n=1, baseline=None, curvature=None)
    records[0]["settings"]["method"]["eps"] = None
    assert measure_claim(records, "toy-f1").endswith("GDA does not, and OMD does not")
    assert measure_claim(records, "toy-f2").endswith("both stop where y is at a minimum")
    assert measure_claim(records, "equilibrium").endswith("2 are undecided")
    assert "gda_distance" not in evaluate_claim(records, "toy-f1").estimates


@pytest.mark.parametrize("seed_count", [2, 200])
def test_every_rule_estimates_headline(seed_count):
    records = [record for record in make_all_records() if record["seed"] < seed_count]
    for spec in SPECS:
        estimates = evaluate_claim(records, spec.id).estimates
        assert estimates["headline"].low <= estimates["headline"].value <= estimates["headline"].high
        assert all(name.isidentifier() for name in estimates)


def test_note_gives_verdict_without_lead_test():
    result = evaluate_claim(make_headline_records(released=130, gda_k6=126), "mixture-released")
    assert result.verdict == NOT_REPLICATED
    assert "did not test the lead, gives: inconclusive." in result.note
    assert (result.estimates["lead"].value, result.estimates["lead"].published) == pytest.approx((0.02, 0.5))
    assert "original rule" not in evaluate_claim(make_all_records(), "mixture-released").note


def test_headline_uses_planned_seeds_and_reports_new_seeds():
    records = make_headline_records(released=130, gda_k6=74, seeds=range(210))
    estimates = evaluate_claim(records, "mixture-released").estimates
    names = ["headline", "seed_count", "new_seeds_rate", "new_seeds_baseline", "new_seeds_seed_count"]
    assert [estimates[name].value for name in names] == [0.65, 200, 0.5, 0.1, 140]


def test_headline_reports_missing_seeds():
    result = evaluate_claim(make_mixture_records(released=42, gda_k6=12), "mixture-released")
    assert (result.verdict, result.estimates["headline"].value) == (INCONCLUSIVE, 0.7)
    assert "has only 60 of released and 60 of gda-k6. So far they give: replicated." in result.note


def test_mixture_verdict_is_repeated_at_each_threshold():
    records = make_mixture_records(stated=42, gda_k6=12)
    for record in records:
        if record["method"] == "stated" and record["metrics"]["modes"] == 4:
            record["metrics"]["share_within"] = {"0.25": [0.3, 0.3, 0.3, 0.03], "0.1": [0.3, 0.3, 0.3, 0.015]}
    estimates = evaluate_claim(records, "mixture-stated").estimates
    names = ["threshold_count", "same_verdict_count", "win_count", "loss_count"]
    assert [estimates[name].value for name in names] == [6, 3, 3, 3]
    assert (estimates["rate_1pct_r010"].value, estimates["rate_2pct_r010"].value) == (0.7, 0)


def test_mnist_verdict_is_repeated_at_each_threshold():
    records = make_mnist_records(gda=4) + [
        make_record("mnist", "annealed", seed, {"ones": 0.95}) for seed in range(20)
    ]
    estimates = evaluate_claim(records, "mnist-annealed").estimates
    assert [estimates[f"rate_{suffix}"].value for suffix in ("1pct", "5pct", "10pct")] == [1, 1, 0]
    assert estimates["same_verdict_count"].value == 2


def test_toy_control_enters_note_but_not_verdict():
    metrics = {"F1": {"distance": 1e-20}, "F2": {"distance": 1e9, "status": "diverged"}}
    records = [*make_toy_records(), make_record("toys", "gda-k6", 0, metrics)]
    result = evaluate_claim(records, "toy-f1")
    assert (result.verdict, result.estimates["control_distance"].value) == (REPLICATED, 1e-20)
    assert "no acceptance test, ends less than 0.001 from it" in result.note
    assert evaluate_claim(records, "toy-f2").note.endswith("has the status diverged.")
