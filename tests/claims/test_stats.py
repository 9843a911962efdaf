import numpy as np
import pytest
from scipy import stats

from minmax.claims.evidence import Estimate
from minmax.claims.stats import (
    Proportion,
    apply_holm_correction,
    compare_leads,
    compare_means,
    compute_fisher_p_value,
    compute_newcombe_interval,
    compute_std_ratio_interval,
    compute_welch_interval,
    estimate_mean,
    format_estimate,
)

pytestmark = pytest.mark.filterwarnings("error")


def test_fisher_p_value_matches_tea_tasting_example():
    a, b = Proportion(3, 4), Proportion(1, 4)
    assert compute_fisher_p_value(a, b, "greater") == pytest.approx(17 / 70)
    assert compute_fisher_p_value(a, b) == pytest.approx(34 / 70)


def test_newcombe_interval_matches_published_example():
    interval = compute_newcombe_interval(Proportion(56, 70), Proportion(48, 80))
    assert interval == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_lead_test_matches_closed_form():
    gap, p_value = compare_leads((Proportion(50, 100), Proportion(40, 100)), (0.7, 0.2), 20)
    standard_error = np.sqrt(0.0025 + 0.0024 + 0.0105 + 0.008)
    assert (gap.value, gap.high) == pytest.approx((-0.4, -0.4 + 1.959964 * standard_error))
    assert p_value == pytest.approx(0.008926, abs=1e-5)  # z = −2.615


def test_holm_correction_is_monotone_and_counts_missing_tests():
    p_values = {"a": 0.04, "b": 0.01, "c": 0.011, "d": 0.6}
    assert apply_holm_correction(p_values, 4) == pytest.approx({"a": 0.08, "b": 0.04, "c": 0.04, "d": 0.6})
    assert apply_holm_correction(p_values, 5) == pytest.approx({"a": 0.12, "b": 0.05, "c": 0.05, "d": 1})


def test_mean_interval_matches_t_table():
    assert estimate_mean([1.0, 3.0]).high == pytest.approx(2 + 12.7062, abs=1e-4)
    assert estimate_mean([1.0]).low is None
    assert estimate_mean([1.0, 3.0], bounds=(0, 8)) == Estimate(2, 0, 8)


def test_equal_constant_samples_have_p_value_one():
    assert compare_means([8, 8], [8, 8])[1] == 1


def test_welch_interval_matches_closed_form():
    a, b = [1.0, 2, 4, 8], [0.0, 1, 1, 2, 3]
    variance_a, variance_b = 115 / 12 / 4, 1.3 / 5  # of the means
    degrees_of_freedom = (variance_a + variance_b) ** 2 / (variance_a**2 / 3 + variance_b**2 / 4)
    margin = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variance_a + variance_b)
    assert compute_welch_interval(a, b) == pytest.approx((2.35 - margin, 2.35 + margin))


def test_welch_interval_accepts_constant_samples():
    assert compute_welch_interval([1.0, 1], [1.0, 1]) == (0, 0)
    assert compute_welch_interval([4, 4, 4], [1, 1]) == (3, 3)
    assert compute_welch_interval([1.0, 3], [1.0, 1]) == pytest.approx((1 - 12.7062, 1 + 12.7062), abs=1e-4)


def test_std_ratio_interval_matches_f_distribution():
    normal = stats.norm.ppf(np.linspace(0.002, 0.998, 250))
    expected = 2 * np.sqrt(stats.f.ppf([0.025, 0.975], 249, 249))
    assert compute_std_ratio_interval(2 * normal, normal) == pytest.approx(expected, rel=0.02)


def test_std_ratio_interval_is_deterministic():
    a, b = np.arange(20.0) ** 2, np.arange(15.0)
    assert compute_std_ratio_interval(a, b) == compute_std_ratio_interval(a, b)


def test_std_ratio_interval_accepts_constant_samples():
    assert compute_std_ratio_interval([1.0] * 5, [1.0] * 5) == (1, 1)


@pytest.mark.parametrize(
    ("low", "expected"), [(-0.003, "−0.3"), (0.003, "+0.3"), (-0.006, "−1"), (1e-17, "+0")]
)
def test_interval_bound_near_zero_keeps_its_sign(low, expected):
    assert format_estimate(Estimate(0.09, low, 0.19)) == f"+9 [{expected}, +19]"
