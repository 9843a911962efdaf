"""The claims of Keswani et al. about GANs: the Gaussian mixture, 0-1 MNIST and CIFAR-10."""

from dataclasses import replace
from functools import partial
from statistics import stdev

from minmax.claims import published, rates, stats
from minmax.claims.evidence import ClaimResult, ClaimSpec, Estimate, RecordsByVariant, decide_verdict
from minmax.claims.rates import BASELINE_LABELS, Criterion, evaluate_rate_claim, get_published_proportion
from minmax.claims.stats import ALPHA, Proportion, compute_welch_interval, format_estimate
from minmax.experiments import get_full_seeds
from minmax.experiments.mixture import MIN_MODE_FRACTION, MODE_RADIUS, count_modes
from minmax.experiments.mnist import MIN_DIGIT_FRACTION, has_both_digits
from minmax.runs.records import Record

MIXTURE_BASELINES = ("gda", "gda-k6", "omd", "unrolled")
MODE_THRESHOLDS = [(radius, fraction) for radius in (0.1, 0.25) for fraction in (0.01, 0.02, 0.05)]
DIGIT_THRESHOLDS = (0.01, 0.05, 0.1)
FIRST_NEW_SEED = 60  # the mixture's lower seeds had been analysed when the test of the lead was chosen
CIFAR_LABELS = {"released": "accept/reject", "gda": "GDA", "omd": "OMD"}  # by variant
CIFAR_VARIANTS = tuple(CIFAR_LABELS)
CIFAR_MIN_SEED_COUNT = 5


def count_four_mode_runs(
    runs: list[Record], radius: float = MODE_RADIUS, min_fraction: float = MIN_MODE_FRACTION
) -> Proportion:
    """Count the `runs` with `min_fraction` of their samples within `radius` of each of the four centers.

    A diverged run is a failure.
    """
    fractions = (run["metrics"].get("share_within", {}).get(str(radius), []) for run in runs)
    return Proportion.from_outcomes(count_modes(row, min_fraction) == 4 for row in fractions)


def count_both_digit_runs(runs: list[Record], min_fraction: float = MIN_DIGIT_FRACTION) -> Proportion:
    """Count the `runs` whose rarer digit has `min_fraction` of the samples. A diverged run is a failure."""
    one_fractions = (run["metrics"].get("ones", 0) for run in runs)
    return Proportion.from_outcomes(has_both_digits(fraction, min_fraction) for fraction in one_fractions)


FOUR_MODES = Criterion(
    "four modes",
    count_four_mode_runs,
    {
        f"{100 * fraction:.0f}pct_r{100 * radius:03.0f}": partial(
            count_four_mode_runs, radius=radius, min_fraction=fraction
        )
        for radius, fraction in MODE_THRESHOLDS
    },
    {variant: fractions[-1] for variant, fractions in published.MIXTURE_MODES.items()},
)
BOTH_DIGITS = Criterion(
    "both digits",
    count_both_digit_runs,
    {
        f"{100 * fraction:.0f}pct": partial(count_both_digit_runs, min_fraction=fraction)
        for fraction in DIGIT_THRESHOLDS
    },
    published.MNIST_BOTH_DIGITS,
)


def get_inception_scores(runs: list[Record], step: int, protocol: str = "released") -> list[float]:
    """Return the Inception scores at `step`. A run that had diverged by then gets the minimum score, 1."""
    return [dict(run["curves"].get(f"score_{protocol}", [])).get(step) or 1.0 for run in runs]


def _evaluate_released_mixture(records: RecordsByVariant) -> ClaimResult:
    """Evaluate the claim on the planned seeds of the method and its best baseline, and on the new ones."""
    seeds = get_full_seeds("mixture", "released")
    planned = {variant: records[variant][: len(seeds)] for variant in ("released", "gda-k6")}
    result = evaluate_rate_claim(FOUR_MODES, "released", MIXTURE_BASELINES, records | planned)

    new_rates = {
        variant: count_four_mode_runs([run for run in runs if run["seed"] in seeds[FIRST_NEW_SEED:]])
        for variant, runs in planned.items()
    }
    if all(rate.trial_count for rate in new_rates.values()):
        test = rates.compare_rates("released", new_rates, FOUR_MODES.published_rates)
        note = (
            f"{result.note} The seeds from {FIRST_NEW_SEED} on, run after the rule was fixed, give "
            f"{test.rate} against {test.baseline_rate}, a lead of {format_estimate(test.estimates['lead'])}: "
            f"{test.get_verdict()}."
        )
        new_estimates = {f"new_seeds_{name}": value for name, value in test.estimates.items()}
        result = replace(result, note=note, estimates=result.estimates | new_estimates)

    released_count, gda_count = (sum(run["seed"] in seeds for run in runs) for runs in planned.values())
    if min(released_count, gda_count) == len(seeds):
        return result
    note = (
        f"The rule needs seeds 0 to {seeds[-1]}, and has only {released_count} of released and {gda_count} "
        f"of gda-k6. So far they give: {result.verdict}. {result.note}"
    )
    return replace(result, verdict="inconclusive", note=note)


def _compare_baselines(
    records: RecordsByVariant, count_successes: rates.SuccessCounter
) -> tuple[str, dict[str, Estimate]]:
    """Return the verdict on the mixture's baselines at one threshold, and its estimates."""
    estimates, compatible_count = {}, 0
    for variant in MIXTURE_BASELINES:
        name, published_rate = variant.replace("-", "_"), FOUR_MODES.published_rates[variant]
        rate, paper_rate = count_successes(records[variant]), get_published_proportion(published_rate)
        p_value = stats.compute_fisher_p_value(rate, paper_rate)
        compatible_count += p_value >= ALPHA
        estimates[f"{name}_rate"] = rate.to_estimate(published_rate)
        estimates[f"{name}_gap"] = stats.estimate_lead(rate, paper_rate)
        estimates[f"{name}_p"] = Estimate(p_value)
    if compatible_count == len(MIXTURE_BASELINES):
        return "replicated", estimates
    return "partly" if compatible_count else "not replicated", estimates


def _evaluate_mixture_baselines(records: RecordsByVariant) -> ClaimResult:
    verdict, estimates = _compare_baselines(records, count_four_mode_runs)
    verdicts = [_compare_baselines(records, counter)[0] for counter in FOUR_MODES.thresholds.values()]
    estimates |= {
        "headline": estimates["gda_k6_rate"],
        "threshold_count": Estimate(len(verdicts)),
        "same_verdict_count": Estimate(verdicts.count(verdict)),
    }
    measurements, gaps = [], []
    for variant in MIXTURE_BASELINES:
        name, label = variant.replace("-", "_"), BASELINE_LABELS[variant]
        gap, p_value = format_estimate(estimates[f"{name}_gap"]), estimates[f"{name}_p"].value
        measurements.append(f"{count_four_mode_runs(records[variant])} for {label}")
        gaps.append(f"{gap} for {label} (p = {p_value:.2g})")
    note = (
        f"The paper's {published.RUN_COUNT} runs can reveal only a large difference. Our rates differ "
        f"from its rates, in points, by {', '.join(gaps)}. Of {len(verdicts)} counting thresholds, "
        f"{verdicts.count(verdict)} give this verdict."
    )
    return ClaimResult(verdict, f"four modes in {', '.join(measurements)}", note, estimates=estimates)


def _compare_scores(records: RecordsByVariant, step: int, protocol: str) -> ClaimResult:
    """Compare the variants' Inception scores at `step` with each other and with the published differences."""
    scores = {variant: get_inception_scores(records[variant], step, protocol) for variant in CIFAR_VARIANTS}
    published_means = {variant: published.CIFAR_SCORES[variant][step][0] for variant in CIFAR_VARIANTS}
    estimates = {f"{name}_score": stats.estimate_mean(scores[name], published_means[name]) for name in scores}
    has_variance = all(len(values) > 1 for values in scores.values())
    is_compatible, direction_holds = True, True
    pairs = {"headline": ("released", "omd"), "lead_over_gda": ("released", "gda")}
    for name, (first, second) in (pairs | {"gda_lead_over_omd": ("gda", "omd")}).items():
        lead = estimates[f"{first}_score"].value - estimates[f"{second}_score"].value
        published_lead = published_means[first] - published_means[second]
        estimates[name] = Estimate(lead, published=published_lead)
        if min(len(scores[first]), len(scores[second])) > 1:
            low, high = compute_welch_interval(scores[first], scores[second])
            estimates[name] = Estimate(lead, low, high, published_lead)
            is_compatible &= first != "released" or low <= published_lead <= high
            direction_holds &= second != "omd" or low > 0
    omd_lead, gda_lead = (format_estimate(estimates[name], "+.2f", 1) for name in pairs)
    verdict = decide_verdict(direction_holds, is_compatible) if has_variance else "inconclusive"
    measurement = f"accept/reject leads GDA by {gda_lead} and OMD by {omd_lead}"
    return ClaimResult(verdict, measurement, estimates=estimates)


def _evaluate_cifar_means(step: int, records: RecordsByVariant) -> ClaimResult:
    released, standard = (_compare_scores(records, step, protocol) for protocol in ("released", "standard"))
    means = ", ".join(
        f"{label} {released.estimates[f'{variant}_score'].value:.2f} (n = {len(records[variant])})"
        for variant, label in CIFAR_LABELS.items()
    )
    standard_estimates = {f"standard_{name}": value for name, value in standard.estimates.items()}
    return ClaimResult(
        released.verdict,
        f"Inception scores: {means}; {released.ours}",
        f"With the standard Inception score, {standard.ours}: {standard.verdict}.",
        estimates=released.estimates | standard_estimates,
    )


def _evaluate_cifar_spread(records: RecordsByVariant) -> ClaimResult:
    released, gda = (get_inception_scores(records[variant], 50_000) for variant in ("released", "gda"))
    if min(len(released), len(gda)) < 2:
        return ClaimResult("inconclusive", "a standard deviation needs at least 2 seeds")
    low, high = stats.compute_std_ratio_interval(released, gda)
    published_stds = [published.CIFAR_SCORES[variant][50_000][1] for variant in ("released", "gda")]
    published_ratio = published_stds[0] / published_stds[1]
    ratio = (stdev(released) + stats.STD_EPSILON) / (stdev(gda) + stats.STD_EPSILON)
    estimates = {
        "headline": Estimate(ratio, low, high, published_ratio),
        "released_std": Estimate(stdev(released), published=published_stds[0]),
        "gda_std": Estimate(stdev(gda), published=published_stds[1]),
    }
    return ClaimResult(
        decide_verdict(high < 1, low <= published_ratio <= high),
        f"the score's standard deviation is {stdev(released):.2f} for accept/reject and {stdev(gda):.2f} for "
        f"GDA, a ratio of {format_estimate(estimates['headline'], '.3g', 1)}",
        estimates=estimates,
    )


def _build_cifar_spec(step: int) -> ClaimSpec:
    released, gda, omd = (published.CIFAR_SCORES[variant][step][0] for variant in CIFAR_VARIANTS)
    return ClaimSpec(
        id=f"cifar-{step}",
        experiment="cifar",
        statement=f"At {step:,} accept/reject ({released:.2f}) scores about as GDA ({gda:.2f}); "
        f"both beat OMD ({omd:.2f})",
        rule_description="Direction: accept/reject and GDA each score above OMD, by Welch's interval. "
        "Value: the paper's differences of accept/reject from GDA and from OMD lie in our intervals. Scores "
        "follow the released protocol, and each variant needs 5 seeds.",
        rule=partial(_evaluate_cifar_means, step),
        subjects=CIFAR_VARIANTS,
        min_seed_count=CIFAR_MIN_SEED_COUNT,
        steps=step,
        dataset="CIFAR-10",
    )


# A small sample is compatible with any published proportion, so these rules need the paper's run count.
_RATE_RULE = (
    "Direction: above {} by a one-sided Fisher test. Value: the rate agrees with {} runs of 20 by a "
    "two-sided Fisher test, and the lead agrees with the paper's by a z-test. Each variant needs 20 seeds."
)
_TEST_LABELS = {
    "released": "the acceptance test in the authors' code",
    "stated": "the acceptance test as described",
    "annealed": "the authors' code, skipping the test at random",
}
_build_mixture_spec = partial(
    ClaimSpec, experiment="mixture", baselines=MIXTURE_BASELINES, min_seed_count=published.RUN_COUNT
)
SPECS = [
    _build_mixture_spec(
        id="mixture-released",
        statement=f"Four modes in 70% of runs, more than any baseline ({_TEST_LABELS['released']})",
        rule_description=_RATE_RULE.format("every baseline", 14)
        + " Accept/reject and GDA with k = 6 need seeds 0 to 199.",
        rule=_evaluate_released_mixture,
        subjects=("released",),
    ),
    _build_mixture_spec(
        id="mixture-stated",
        statement=f"Four modes in 70% of runs, more than any baseline ({_TEST_LABELS['stated']})",
        rule_description=_RATE_RULE.format("every baseline", 14),
        rule=partial(evaluate_rate_claim, FOUR_MODES, "stated", MIXTURE_BASELINES),
        subjects=("stated",),
    ),
    ClaimSpec(
        id="mixture-baselines",
        experiment="mixture",
        statement="Four modes in 20% of runs of GDA with k = 6, and never for the other baselines",
        rule_description="Each variant's success fraction, from at least 20 seeds, is compatible with the "
        "paper's count by a two-sided Fisher test. Partly: that holds for some variants.",
        rule=_evaluate_mixture_baselines,
        subjects=MIXTURE_BASELINES,
        min_seed_count=published.RUN_COUNT,
    ),
    *(
        ClaimSpec(
            id=f"mnist-{variant}",
            experiment="mnist",
            statement=f"Both digits in 100% of runs, against GDA's 22% ({label})",
            rule_description=_RATE_RULE.format("GDA", 20),
            rule=partial(evaluate_rate_claim, BOTH_DIGITS, variant, ("gda",)),
            subjects=(variant,),
            baselines=("gda",),
            min_seed_count=published.RUN_COUNT,
            dataset="MNIST",
        )
        for variant, label in _TEST_LABELS.items()
    ),
    *map(_build_cifar_spec, published.CIFAR_SCORES["released"]),
    ClaimSpec(
        id="cifar-spread",
        experiment="cifar",
        statement="At 50,000 accept/reject (0.39) varies less between runs than GDA (0.86)",
        rule_description="Direction: the bootstrap interval of the ratio of standard deviations lies under "
        "1. Value: it contains the paper's ratio. Each variant needs 5 seeds.",
        rule=_evaluate_cifar_spread,
        subjects=("released", "gda"),
        min_seed_count=CIFAR_MIN_SEED_COUNT,
        steps=50_000,
        dataset="CIFAR-10",
    ),
]
