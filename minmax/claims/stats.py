"""The hypothesis tests and confidence intervals behind the verdicts, all at the significance level ALPHA."""

import math
import warnings
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

from minmax.claims.evidence import Estimate, format_number
from minmax.equilibrium import Z, compute_wilson_interval

ALPHA = 0.05
POINTS_FORMAT = "+.0f"  # of a difference in percentage points
STD_EPSILON = 1e-12  # added to both terms of a ratio of standard deviations, since a sample can be constant
Interval = tuple[float, float]


class Proportion(NamedTuple):
    """`success_count` successes in `trial_count` trials, with their `fraction` and its `wilson_interval`."""

    success_count: int
    trial_count: int

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[object]) -> "Proportion":
        """Count the truthy values in `outcomes`."""
        successes = [bool(outcome) for outcome in outcomes]
        return cls(sum(successes), len(successes))

    @property
    def fraction(self) -> float:
        return self.success_count / self.trial_count

    @property
    def wilson_interval(self) -> Interval:
        return compute_wilson_interval(self.success_count, self.trial_count)

    def to_estimate(self, published: float | None = None) -> Estimate:
        """Return the fraction with Wilson's interval."""
        return Estimate(self.fraction, *self.wilson_interval, published)

    def __str__(self) -> str:
        low, high = self.wilson_interval
        counts = f"{self.success_count}/{self.trial_count}"
        return f"{counts} = {self.fraction:.0%} [{100 * low:.0f}, {100 * high:.0f}]"


def compute_fisher_p_value(a: Proportion, b: Proportion, alternative: str = "two-sided") -> float:
    """Return the p-value of Fisher's exact test. The `alternative` "greater" is that `a` exceeds `b`."""
    table = [[sample.success_count, sample.trial_count - sample.success_count] for sample in (a, b)]
    return float(stats.fisher_exact(table, alternative).pvalue)


def compute_newcombe_interval(a: Proportion, b: Proportion) -> Interval:
    """Return Newcombe's interval for `a.fraction - b.fraction`, from the two Wilson intervals."""
    (low_a, high_a), (low_b, high_b) = a.wilson_interval, b.wilson_interval
    difference = a.fraction - b.fraction
    low = difference - math.hypot(a.fraction - low_a, high_b - b.fraction)
    high = difference + math.hypot(high_a - a.fraction, b.fraction - low_b)
    return low, high


def estimate_lead(a: Proportion, b: Proportion, published: float | None = None) -> Estimate:
    """Return `a.fraction - b.fraction` with Newcombe's interval."""
    return Estimate(a.fraction - b.fraction, *compute_newcombe_interval(a, b), published)


def compare_leads(
    measured: tuple[Proportion, Proportion], published: tuple[float, float], published_count: int
) -> tuple[Estimate, float]:
    """Test whether two leads are equal, by a two-sided z-test on the difference of differences.

    Args:
        measured: the results of a method and of its baseline.
        published: their published fractions, of which at least one must be strictly between 0 and 1.
        published_count: the number of trials behind each published fraction.

    Returns:
        The measured lead minus the published one with its interval, and the p-value.
    """
    samples = [(sample.fraction, sample.trial_count) for sample in measured]
    samples += [(fraction, published_count) for fraction in published]
    standard_error = math.sqrt(sum(fraction * (1 - fraction) / count for fraction, count in samples))
    gap = measured[0].fraction - measured[1].fraction - (published[0] - published[1])
    p_value = float(2 * stats.norm.sf(abs(gap) / standard_error))
    return Estimate(gap, gap - Z * standard_error, gap + Z * standard_error), p_value


def estimate_mean(
    values: Sequence[float], published: float | None = None, bounds: Interval = (-math.inf, math.inf)
) -> Estimate:
    """Return the mean of `values` with Student's interval, clipped to `bounds`. A single value has none."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, published=published)
    margin = float(stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return Estimate(mean, max(mean - margin, bounds[0]), min(mean + margin, bounds[1]), published)


def compare_means(a: Sequence[float], b: Sequence[float]) -> tuple[Estimate, float]:
    """Return `mean(a) - mean(b)` with Welch's interval, and the two-sided p-value of Welch's test."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # SciPy reports this for any constant sample
        result = stats.ttest_ind(a, b, equal_var=False)
        low, high = result.confidence_interval(1 - ALPHA)
    p_value = 1.0 if math.isnan(result.pvalue) else float(result.pvalue)  # NaN for equal constant samples
    return Estimate(fmean(a) - fmean(b), float(low), float(high)), p_value


def compute_welch_interval(a: Sequence[float], b: Sequence[float]) -> Interval:
    """Return Welch's interval for `mean(a) - mean(b)`. It has zero width if both samples are constant."""
    difference, _ = compare_means(a, b)
    assert difference.low is not None and difference.high is not None
    return difference.low, difference.high


def apply_holm_correction[Name](p_values: dict[Name, float], family_size: int) -> dict[Name, float]:
    """Return Holm's corrected `p_values`, which may be only some of the family's `family_size` tests."""
    corrected, running_max = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        running_max = max(running_max, (family_size - rank) * p_values[name])
        corrected[name] = min(running_max, 1.0)
    return corrected


def format_estimate(estimate: Estimate, format_spec: str = POINTS_FORMAT, factor: float = 100) -> str:
    """Format `factor` times an estimate and its interval: by default, a difference in percentage points."""
    value, *ends = (
        _format_value(factor * number, format_spec)
        for number in (estimate.value, estimate.low, estimate.high)
        if number is not None
    )
    return f"{value} [{', '.join(ends)}]" if ends else value


def _format_value(value: float, format_spec: str) -> str:
    """Format `value`. Points that would round to 0 get a decimal, which shows their side of zero."""
    needs_decimal = format_spec == POINTS_FORMAT and 0.05 <= abs(value) <= 0.5
    return format_number(value, "+.1f" if needs_decimal else format_spec)


def compute_std_ratio_interval(a: Sequence[float], b: Sequence[float]) -> Interval:
    """Return a deterministic percentile bootstrap interval for `std(a) / std(b)`."""

    def compute_ratio(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
        return (a.std(axis, ddof=1) + STD_EPSILON) / (b.std(axis, ddof=1) + STD_EPSILON)

    generator = np.random.RandomState(0)  # unlike a Generator, its stream is frozen across NumPy versions
    low, high = stats.bootstrap(
        (a, b), compute_ratio, confidence_level=1 - ALPHA, method="percentile", random_state=generator
    ).confidence_interval
    return float(low), float(high)
