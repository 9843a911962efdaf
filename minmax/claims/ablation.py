"""The exploratory comparisons: the ablation, and the recommended setting. They decide no claim of a paper."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from statistics import median
from typing import NamedTuple

from minmax.claims import stats
from minmax.claims.evidence import Estimate, RecordsByVariant
from minmax.claims.gans import count_both_digit_runs, count_four_mode_runs
from minmax.claims.selection import select_eligible_records
from minmax.claims.stats import ALPHA
from minmax.experiments import get_full_seeds, get_variants
from minmax.experiments.mixture import ABLATION_METHODS
from minmax.experiments.ring import DATA_SCALES
from minmax.runs.records import Record

RecordsByExperiment = Mapping[str, RecordsByVariant]
EXPERIMENTS = ("mixture", "mnist", "ring", "grid")
# The goals of the recommended setting were set before its search.
MIN_FOUR_MODE_FRACTION, MIN_ON_TARGET_FRACTION, MAX_IMBALANCE = 0.95, 0.8, 0.15
TRANSFER_BASELINES = ("released", "gda-k6", "gda-tuned")  # on the ring and the grid, where nothing was tuned
TRANSFER_METRICS = ("modes", "on_target")


class Contrast(NamedTuple):
    """Two variants of an experiment, and the metric on which they are compared."""

    experiment: str
    variant: str
    baseline: str
    metric: str = "success"  # four modes or both digits; any other is a final metric, compared by its mean


@dataclass(frozen=True)
class Comparison:
    """The result of a contrast, on the seeds that both variants have."""

    seed_count: int
    variant: Estimate
    baseline: Estimate
    difference: Estimate  # the variant's value minus the baseline's; its interval is not corrected
    p_value: float  # two-sided: Fisher's test for "success", and otherwise Welch's
    corrected_p_value: float  # by Holm's method, over the whole family of contrasts


class Goal(NamedTuple):
    """A goal of the recommended setting, with its measured value."""

    estimate: Estimate
    is_met: bool


# Both sides of a contrast have the paper's learning rates, or both have the best of their search. On the
# mixture the search for the released variant kept the paper's, so it is also the tuned one.
ABLATION_CONTRASTS = [
    *(Contrast("mixture", name, "released") for name in (*ABLATION_METHODS, "stated", "gda-k6", "gda-tuned")),
    Contrast("mixture", "paired", "fresh"),
    Contrast("mnist", "coin", "released"),
    Contrast("mnist", "gda", "released"),
    Contrast("mnist", "coin", "gda"),
]
RECOMMENDED_CONTRASTS = [
    Contrast("mixture", "recommended", "gda-tuned"),
    Contrast("mixture", "recommended", "released"),
    Contrast("mnist", "recommended", "gda-tuned"),
    Contrast("mnist", "recommended", "released-tuned"),
    Contrast("mnist", "gda-tuned", "released-tuned"),
    *(
        Contrast(experiment, "recommended", baseline, metric)
        for experiment in ("ring", "grid")
        for baseline in TRANSFER_BASELINES
        for metric in TRANSFER_METRICS
    ),
    *(
        Contrast("ring", f"recommended-{suffix}", f"gda-tuned-{suffix}", metric)
        for suffix in DATA_SCALES
        for metric in TRANSFER_METRICS
    ),
]


def select_planned_runs(records: list[Record]) -> RecordsByExperiment:
    """Select the eligible `records` of the planned seeds. The search may have used other seeds."""
    selected = {}
    for experiment in EXPERIMENTS:
        groups = select_eligible_records(records, experiment, 0, list(get_variants(experiment)))
        selected[experiment] = {
            variant: [run for run in runs if run["seed"] in get_full_seeds(experiment, variant)]
            for variant, runs in groups.items()
        }
    return selected


def get_metric_values(runs: list[Record], metric: str) -> list[float]:
    """Return the final `metric` of each run, or 0 for a run that diverged."""
    return [run["metrics"].get(metric, 0) for run in runs]


def compute_imbalance(run: Record) -> float:
    """Return the absolute error of the generated fraction of ones, or 1 for a run that diverged."""
    metrics = run["metrics"]
    return abs(metrics["ones"] - metrics["ones_in_data"]) if "ones" in metrics else 1.0


def _compare_pair(contrast: Contrast, records: RecordsByVariant) -> Comparison | None:
    """Return the uncorrected comparison, or None if the variants have too few seeds in common for a test."""
    groups = [records.get(variant, []) for variant in (contrast.variant, contrast.baseline)]
    seeds = {run["seed"] for run in groups[0]} & {run["seed"] for run in groups[1]}
    groups = [[run for run in group if run["seed"] in seeds] for group in groups]
    if len(seeds) < (1 if contrast.metric == "success" else 2):
        return None
    if contrast.metric == "success":
        count_successes = count_both_digit_runs if contrast.experiment == "mnist" else count_four_mode_runs
        rate, baseline_rate = (count_successes(group) for group in groups)
        variant, baseline = rate.to_estimate(), baseline_rate.to_estimate()
        difference = stats.estimate_lead(rate, baseline_rate)
        p_value = stats.compute_fisher_p_value(rate, baseline_rate)
    else:
        values, baseline_values = (get_metric_values(group, contrast.metric) for group in groups)
        variant, baseline = stats.estimate_mean(values), stats.estimate_mean(baseline_values)
        difference, p_value = stats.compare_means(values, baseline_values)
    return Comparison(len(seeds), variant, baseline, difference, p_value, p_value)


def compare_variants(contrasts: list[Contrast], runs: RecordsByExperiment) -> dict[Contrast, Comparison]:
    """Test a family of contrasts, with Holm's correction.

    Args:
        contrasts: the family, such as `ABLATION_CONTRASTS` or `RECOMMENDED_CONTRASTS`.
        runs: records by experiment and variant, such as those of `select_planned_runs`.

    Returns:
        The comparison of each contrast that has runs. One without runs still counts in the correction.
    """
    comparisons = {}
    for contrast in contrasts:
        if comparison := _compare_pair(contrast, runs.get(contrast.experiment, {})):
            comparisons[contrast] = comparison
    p_values = {contrast: comparison.p_value for contrast, comparison in comparisons.items()}
    corrected = stats.apply_holm_correction(p_values, len(contrasts))
    return {key: replace(value, corrected_p_value=corrected[key]) for key, value in comparisons.items()}


def evaluate_goals(runs: RecordsByExperiment) -> dict[str, Goal]:
    """Evaluate those goals of the recommended setting whose variants have all their planned seeds.

    Args:
        runs: the result of `select_planned_runs`.

    Returns:
        The goals by name. `ring_beats_gda_k6` and the like need a significant gain in modes or in samples on
        target and a significant loss in neither, after Holm's correction. Their estimate is of the modes.
    """
    complete: dict[str, RecordsByVariant] = {experiment: {} for experiment in EXPERIMENTS}
    for experiment, groups in runs.items():
        for variant, group in groups.items():
            if len(group) == len(get_full_seeds(experiment, variant)):
                complete[experiment][variant] = group
    goals = {}
    if mixture_runs := complete["mixture"].get("recommended"):
        rate = count_four_mode_runs(mixture_runs)
        on_target = median(get_metric_values(mixture_runs, "on_target"))
        goals["four_modes"] = Goal(rate.to_estimate(), rate.fraction >= MIN_FOUR_MODE_FRACTION)
        goals["on_target"] = Goal(Estimate(on_target), on_target >= MIN_ON_TARGET_FRACTION)
    if mnist_runs := complete["mnist"].get("recommended"):
        rate = count_both_digit_runs(mnist_runs)
        imbalance = median(map(compute_imbalance, mnist_runs))
        goals["both_digits"] = Goal(rate.to_estimate(), rate.fraction == 1)
        goals["imbalance"] = Goal(Estimate(imbalance), imbalance <= MAX_IMBALANCE)
    comparisons = compare_variants(RECOMMENDED_CONTRASTS, runs)
    for experiment, baseline in product(("ring", "grid"), TRANSFER_BASELINES):
        if {"recommended", baseline} <= complete[experiment].keys():
            tests = [comparisons[Contrast(experiment, "recommended", baseline, m)] for m in TRANSFER_METRICS]
            changes = [test.difference.value for test in tests if test.corrected_p_value < ALPHA]
            name = f"{experiment}_beats_{baseline.replace('-', '_')}"
            goals[name] = Goal(tests[0].difference, min(changes, default=0) > 0)
    return goals
