"""Test the exploratory comparisons and the goals on synthetic records."""

import pytest
import record_factories

from minmax.claims import ablation, ledger
from minmax.claims.ablation import Contrast
from minmax.experiments import get_variants


def make_mode_records(experiment, method, counts, on_target=0.9):
    def make_metrics(seed, count):
        metrics = record_factories.make_mode_metrics(count == 4)
        return metrics | {"modes": count, "on_target": on_target + seed / 1e4}

    return [
        record_factories.make_record(experiment, method, seed, make_metrics(seed, count))
        for seed, count in enumerate(counts)
    ]


def compare_ablations(records):
    return ablation.compare_variants(ablation.ABLATION_CONTRASTS, ablation.select_planned_runs(records))


def evaluate_goals(records):
    goals = ablation.evaluate_goals(ablation.select_planned_runs(records))
    return {name: goal.is_met for name, goal in goals.items()}


@pytest.mark.parametrize(("four_mode_count", "difference"), [(20, 0), (35, 0.375), (5, -0.375)])
def test_comparison_uses_common_planned_seeds(four_mode_count, difference):
    released = make_mode_records("mixture", "released", [4, 1] * 20 + [1] * 20)
    coin = make_mode_records("mixture", "coin", [4] * four_mode_count + [1] * (50 - four_mode_count))
    ((contrast, comparison),) = compare_ablations(released + coin).items()
    assert contrast == Contrast("mixture", "coin", "released")
    assert (comparison.seed_count, comparison.baseline.value) == (40, 0.5)
    assert comparison.difference.value == difference
    assert (comparison.corrected_p_value < 0.05) == (difference != 0)


def test_correction_counts_contrasts_without_runs():
    released = make_mode_records("mixture", "released", [4] * 22 + [1] * 18)
    (comparison,) = compare_ablations(
        released + make_mode_records("mixture", "coin", [4] * 10 + [1] * 30)
    ).values()
    assert comparison.p_value < 0.05 < comparison.corrected_p_value
    assert comparison.corrected_p_value == len(ablation.ABLATION_CONTRASTS) * comparison.p_value


def test_mnist_contrasts_have_equal_tuning():
    tuned = {"recommended", "gda-tuned", "released-tuned"}
    for experiment, variant, baseline, _ in ablation.ABLATION_CONTRASTS + ablation.RECOMMENDED_CONTRASTS:
        assert {variant, baseline} <= get_variants(experiment).keys()
        assert experiment != "mnist" or (variant in tuned) == (baseline in tuned)


def test_loss_at_another_data_scale_is_reported():
    records = make_mode_records("ring", "recommended-large", [1, 2] * 3)
    records += make_mode_records("ring", "gda-tuned-large", [6, 7] * 3)
    runs = ablation.select_planned_runs(records)
    comparisons = ablation.compare_variants(ablation.RECOMMENDED_CONTRASTS, runs)
    comparison = comparisons[Contrast("ring", "recommended-large", "gda-tuned-large", "modes")]
    assert comparison.difference.value == -5
    assert comparison.corrected_p_value < 0.05


@pytest.mark.parametrize(("four_mode_count", "on_target", "is_met"), [(57, 0.8, True), (56, 0.79, False)])
def test_mixture_goals(four_mode_count, on_target, is_met):
    counts = [4] * four_mode_count + [3] * (60 - four_mode_count)
    records = make_mode_records("mixture", "recommended", counts, on_target)
    assert evaluate_goals(records) == {"four_modes": is_met, "on_target": is_met}
    assert evaluate_goals(records[1:]) == {}


@pytest.mark.parametrize(("ones", "diverged_count", "is_met"), [(0.6, 0, True), (0.7, 1, False)])
def test_mnist_goals(ones, diverged_count, is_met):
    metrics = {"ones": ones, "ones_in_data": 0.5, "both_digits": True}
    runs = [record_factories.make_record("mnist", "recommended", seed, metrics) for seed in range(20)]
    runs = [*map(record_factories.mark_diverged, runs[:diverged_count]), *runs[diverged_count:]]
    assert evaluate_goals(runs) == {"both_digits": is_met, "imbalance": is_met}


@pytest.mark.parametrize(
    ("mode_counts", "on_target", "is_met"),
    [
        ([8, 7], 0.9, True),
        ([5, 4], 0.9, False),
        ([8, 7], 0.5, False),
        ([7, 4], 0.9, False),  # significant only before Holm's correction
    ],
)
def test_baseline_goal_requires_gain_without_loss(mode_counts, on_target, is_met):
    records = make_mode_records("ring", "recommended", mode_counts * 10, on_target)
    records += make_mode_records("ring", "released", [4, 5] * 10)
    assert evaluate_goals(records) == {"ring_beats_released": is_met}


def test_extra_variants_change_no_claim():
    records = record_factories.make_mixture_records(released=42, stated=42, gda_k6=12)
    extra_records = make_mode_records("mixture", "recommended", [4] * 60)
    extra_records += make_mode_records("mixture", "gda-tuned", [4] * 60)
    assert ledger.evaluate_claims(records + extra_records) == ledger.evaluate_claims(records)
