"""The rules of the claims of Adolphs et al., on synthetic records."""

import json
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from claim_assertions import assert_min_seed_count_is_required, assert_runs_are_measurable, measure_claim
from record_factories import make_record, mark_diverged
from scipy import stats

from minmax.claims import cesp, ledger

REPLICATED, PARTLY, NOT_REPLICATED, INCONCLUSIVE = "replicated", "partly", "not replicated", "inconclusive"


def make_cesp_toy_records(stable=True, gda=82, cesp=0, cesp_adagrad=0):
    """Make CESP toy records. Each variant's argument is its count of starts that end at the origin."""
    point = {"x": 0, "y": 0, "min_eig_x": 4.0, "max_eig_y": 2.0, "jacobian": [[-1, -2.6], [-1, 2.6]]}
    points = {
        "z0": point | {"gda_stable": stable, "is_local_saddle": False},
        "z1": point | {"gda_stable": True, "is_local_saddle": True, "max_eig_y": -5.7},
        "z2": point | {"gda_stable": False, "is_local_saddle": False},
    }

    def make_metrics(origin_count):
        ends = {"z0": origin_count, "z1": 196 - origin_count, "z2": 0, "none": 0}
        return {"x": -3.4, "y": 3.4, "points": points, "grid_ends": ends, "basins_ends": ends}

    counts = {"gda": gda, "cesp": cesp, "cesp-adagrad": cesp_adagrad}
    return [
        make_record("cesp-toy", variant, 0, make_metrics(origin_count))
        for variant, origin_count in counts.items()
    ]


def make_noise_records(n=100, trapped_counts=(100, 100, 100, 0)):
    """Make records in which `trapped_counts` seeds end near the origin, at σ = 0, 1, 5 and 10."""
    return [
        make_record("cesp-noise", "gda", seed, {"near_origin": [seed < count for count in trapped_counts]})
        for seed in range(n)
    ]


def make_one_step_records(escape_count=1000):
    counts = {"gda": 14, "cesp": escape_count}
    return [make_record("cesp-one-step", name, 0, {"escape_count": count}) for name, count in counts.items()]


def make_constant_curves(step_count, **values):
    steps = range(0, step_count + 1, step_count // 20)
    return {name: [[t, value] for t in steps] for name, value in values.items()}


def make_robust_records(n=20, gda=-1.0, cesp=1.0):
    """Make records where λx is `gda` or `cesp`, plus a term that both variants share on a seed."""

    def make_curves(min_eig_x):
        return make_constant_curves(1500, min_eig_x=min_eig_x, min_eig_x_power=5.0)

    return [
        make_record("cesp-robust", variant, seed, {}, make_curves(min_eig_x + 0.5 * (-1) ** seed))
        for variant, min_eig_x in {"gda": gda, "cesp": cesp}.items()
        for seed in range(n)
    ]


def make_cesp_gan_records(
    n=5, gradient_ratio=0.01, x=-0.1, x_power=None, y=0.0, power=-70.0, experiment="cesp-gan"
):
    """Make records where GDA's λx is −1, and the gradient falls to `gradient_ratio`.

    `x` and `x_power` are CESP's λx by each solver: one value, or a list by seed.
    """
    names = ("paper-gda", "paper-power") if experiment == "cesp-gan" else ("gda", "cesp-power")
    step_count = 10_000 if experiment == "cesp-gan" else 40_000
    x, x_power = (np.broadcast_to(value, n).tolist() for value in (x, x if x_power is None else x_power))

    def make_curves(min_eig_x, min_eig_x_power, accuracy, diversity):
        values = {"min_eig_x": min_eig_x, "min_eig_x_power": min_eig_x_power, "max_eig_y": y}
        values |= {"max_eig_y_power": power, "residual_y": 0.01, "accuracy": accuracy, "diversity": diversity}
        curves = make_constant_curves(step_count, **values)
        gradient = [[t, 1.0 if t < step_count / 2 else gradient_ratio] for t, _ in curves["accuracy"]]
        return curves | {"grad_norm_squared": gradient}

    baselines = [make_record(experiment, names[0], i, {}, make_curves(-1, -1, 0.8, 0.15)) for i in range(n)]
    return baselines + [
        make_record(experiment, names[1], i, {}, make_curves(x[i], x_power[i], 0.99, 0.05)) for i in range(n)
    ]


make_two_loss_records = partial(make_cesp_gan_records, n=3, experiment="cesp-two-loss")


def make_all_cesp_records():
    """Make records on which every claim of Adolphs et al. replicates."""
    toy_records = make_cesp_toy_records() + make_noise_records() + make_one_step_records()
    return toy_records + make_robust_records() + make_cesp_gan_records() + make_two_loss_records()


def evaluate_claim(records, claim_id):
    return ledger.evaluate_claim(claim_id, records)


CASES = [
    ("cesp-undesired", make_cesp_toy_records, {}, REPLICATED),
    ("cesp-undesired", make_cesp_toy_records, {"stable": False}, NOT_REPLICATED),
    ("cesp-undesired", make_cesp_toy_records, {"gda": 0}, NOT_REPLICATED),
    ("cesp-escapes", make_cesp_toy_records, {}, REPLICATED),
    ("cesp-escapes", make_cesp_toy_records, {"cesp_adagrad": 1}, PARTLY),
    ("cesp-escapes", make_cesp_toy_records, {"cesp": 1}, NOT_REPLICATED),
    ("cesp-gan-gradient", make_cesp_gan_records, {"gradient_ratio": 0.09}, REPLICATED),
    ("cesp-gan-gradient", make_cesp_gan_records, {"gradient_ratio": 0.11}, PARTLY),
    ("cesp-gan-gradient", make_cesp_gan_records, {"gradient_ratio": 0.9, "n": 1}, NOT_REPLICATED),
    ("cesp-gan-gradient", make_cesp_gan_records, {"n": 2}, INCONCLUSIVE),
    ("cesp-gan-x", make_cesp_gan_records, {"x": -0.99}, REPLICATED),
    ("cesp-gan-x", make_cesp_gan_records, {"x": [-0.1, -0.1, -0.1, -0.1, -1.1]}, REPLICATED),
    ("cesp-gan-x", make_cesp_gan_records, {"x_power": -1.1}, PARTLY),
    ("cesp-gan-x", make_cesp_gan_records, {"x": -1.1, "x_power": -0.1}, PARTLY),
    ("cesp-gan-x", make_cesp_gan_records, {"x": -1.0}, NOT_REPLICATED),
    ("cesp-gan-x", make_cesp_gan_records, {"x": [-0.1, -1.9, -0.1, -1.9, -1.0]}, INCONCLUSIVE),
    ("cesp-gan-x", make_cesp_gan_records, {"n": 1}, INCONCLUSIVE),
    ("cesp-gan-x", make_cesp_gan_records, {"n": 4, "x": -1.1}, INCONCLUSIVE),
    ("cesp-gan-two-loss", make_two_loss_records, {}, REPLICATED),
    ("cesp-gan-two-loss", make_two_loss_records, {"x_power": [-0.1, -0.1, -1.1]}, PARTLY),
    ("cesp-gan-two-loss", make_two_loss_records, {"n": 1, "x": -1.1}, NOT_REPLICATED),
    ("cesp-gan-two-loss", make_two_loss_records, {"n": 1, "x_power": -1.1}, INCONCLUSIVE),
    ("cesp-gan-two-loss", make_two_loss_records, {"n": 2}, INCONCLUSIVE),
    ("cesp-noise", make_noise_records, {"trapped_counts": (100, 100, 95, 0)}, REPLICATED),
    ("cesp-noise", make_noise_records, {"trapped_counts": (100, 94, 100, 100)}, PARTLY),
    ("cesp-noise", make_noise_records, {"trapped_counts": (100, 100, 50, 100)}, NOT_REPLICATED),
    ("cesp-noise", make_noise_records, {"n": 99}, INCONCLUSIVE),
    ("cesp-one-step", make_one_step_records, {}, REPLICATED),
    ("cesp-one-step", make_one_step_records, {"escape_count": 999}, NOT_REPLICATED),
    ("cesp-robust", make_robust_records, {}, REPLICATED),
    ("cesp-robust", make_robust_records, {"cesp": -0.99}, PARTLY),  # significant only as pairs
    ("cesp-robust", make_robust_records, {"cesp": 0.1}, PARTLY),  # its interval includes 0
    ("cesp-robust", make_robust_records, {"cesp": -1.0}, NOT_REPLICATED),
    ("cesp-robust", make_robust_records, {"gda": 1.0}, INCONCLUSIVE),
    ("cesp-robust", make_robust_records, {"n": 19}, INCONCLUSIVE),
    ("cesp-gan-y", make_cesp_gan_records, {"y": 0.009}, REPLICATED),
    ("cesp-gan-y", make_cesp_gan_records, {"y": 0.011}, NOT_REPLICATED),
    ("cesp-gan-y", make_cesp_gan_records, {"n": 2}, INCONCLUSIVE),
]


@pytest.mark.parametrize(("claim_id", "make_records", "options", "verdict"), CASES)
def test_rule_verdict(claim_id, make_records, options, verdict):
    assert evaluate_claim(make_records(**options), claim_id).verdict == verdict


def test_every_rule_has_cases():
    assert {case[0] for case in CASES} == {spec.id for spec in cesp.SPECS}


@pytest.mark.parametrize("spec", cesp.SPECS, ids=lambda spec: spec.id)
def test_verdict_requires_min_seed_count_of_each_variant(spec):
    assert_min_seed_count_is_required(spec, make_all_cesp_records())


@pytest.mark.parametrize("spec", cesp.SPECS, ids=lambda spec: spec.id)
def test_measurement_accepts_complete_and_reduced_runs(spec):
    assert_runs_are_measurable(spec, make_all_cesp_records())


@pytest.mark.parametrize(("claim_id", "make_records", "options", "verdict"), CASES)
def test_result_has_finite_estimates(claim_id, make_records, options, verdict):
    estimates = asdict(evaluate_claim(make_records(**options), claim_id))["estimates"]
    assert "headline" in json.loads(json.dumps(estimates, allow_nan=False))


@pytest.mark.parametrize(
    ("claim_id", "make_records"),
    [
        *((f"cesp-gan-{name}", make_cesp_gan_records) for name in ("gradient", "x", "y")),
        ("cesp-gan-two-loss", make_two_loss_records),
        ("cesp-robust", make_robust_records),
    ],
)
def test_divergence_of_cesp_refutes_claim(claim_id, make_records):
    *rest, last = records = make_records()
    claim = evaluate_claim([*rest, mark_diverged(last)], claim_id)
    assert claim.verdict == NOT_REPLICATED
    assert "1 diverged" in claim.ours
    claim = evaluate_claim(list(map(mark_diverged, records)), claim_id)
    assert claim.verdict in (NOT_REPLICATED, INCONCLUSIVE)
    assert "nan" not in json.dumps(asdict(claim), allow_nan=False)


def test_divergence_of_baseline_refutes_only_claims_about_it():
    first, *rest = make_cesp_gan_records()
    records = [mark_diverged(first), *rest]
    verdicts = [evaluate_claim(records, f"cesp-gan-{name}").verdict for name in ("gradient", "y", "x")]
    assert verdicts == [NOT_REPLICATED, NOT_REPLICATED, INCONCLUSIVE]


def test_robust_note_gives_verdict_of_power_variant():
    records = make_robust_records()
    records += [make_record("cesp-robust", "cesp-power", r["seed"], {}, r["curves"]) for r in records[:20]]
    claim = evaluate_claim(records, "cesp-robust")
    assert claim.verdict == REPLICATED and claim.note.endswith(f": {NOT_REPLICATED}.")


def test_paired_test_matches_scipy():
    values = np.array([-0.1, -0.9, -1.2, -0.4, -0.6])
    estimates = evaluate_claim(make_cesp_gan_records(x=values), "cesp-gan-x").estimates
    expected_interval = stats.ttest_rel(np.ones(5), -values).confidence_interval()
    assert (estimates["headline"].low, estimates["headline"].high) == pytest.approx(expected_interval)
    expected_p_value = stats.ttest_rel(np.ones(5), -values, alternative="greater").pvalue
    assert estimates["p_value_converged"].value == pytest.approx(expected_p_value)


def test_negative_curvature_ignores_positive_values_and_earlier_steps():
    curve = [[0, -100.0], [10_000, -9.0], [30_000, -3.0], [40_000, 50.0]]
    record = make_record("cesp-two-loss", "gda", 0, {}, {"min_eig_x": curve})
    assert cesp.compute_negative_curvature(record) == 4
    assert cesp.compute_negative_curvature(record, fraction=0.5) == 1.5


def test_gradient_peak_ignores_outlier():
    records = make_cesp_gan_records(gradient_ratio=0.9)
    for record in records:
        record["curves"]["grad_norm_squared"][3][1] = 1000
    assert evaluate_claim(records, "cesp-gan-gradient").verdict == NOT_REPLICATED


@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("claim_id", ["cesp-gan-gradient", "cesp-gan-x", "cesp-gan-y"])
def test_gan_result_shows_accuracy_diversity_and_unjudged_variant(claim_id, n):
    records = make_cesp_gan_records(n)
    verdict = evaluate_claim(records, claim_id).verdict
    curves = make_cesp_gan_records(1, gradient_ratio=1.0, x=-9.0, y=9.0)[1]["curves"]
    claim = evaluate_claim([*records, make_record("cesp-gan", "paper-lanczos", 0, {}, curves)], claim_id)
    assert claim.verdict == verdict
    assert "accuracy: GDA 80.0%, CESP 99.0%; sample diversity: GDA 0.15, CESP 0.05" in claim.ours
    assert "our Lanczos solver" in claim.note
    assert claim.estimates["lanczos_diversity"].value == 0.05


def test_note_gives_former_verdicts():
    assert "0.2.0" not in evaluate_claim(make_cesp_gan_records(), "cesp-gan-x").note
    assert "size, gives: partly." in evaluate_claim(make_cesp_gan_records(x=-0.51), "cesp-gan-x").note
    note = evaluate_claim(make_cesp_gan_records(n=1), "cesp-gan-x").note
    assert note.startswith("The rule needs 5 seeds") and note.endswith("defaults: replicated.")


def test_per_seed_claim_requires_common_seeds():
    records = [r for r in make_cesp_gan_records(n=10) if (r["method"] == "paper-gda") == (r["seed"] < 5)]
    assert evaluate_claim(records, "cesp-gan-x").verdict == INCONCLUSIVE


def test_measurement_accepts_curve_shorter_than_median_window():
    records = make_cesp_gan_records()
    for record in records:
        record["curves"]["grad_norm_squared"] = [[0, 3.0], [10_000, 1.0]]
    assert "peak: GDA 0.5, CESP 0.5;" in measure_claim(records, "cesp-gan-gradient")
