"""The claims of Adolphs et al. about networks: the robust classifier and the two MNIST GANs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import stats

from minmax.claims import cesp_toy, published
from minmax.claims.evidence import (
    ClaimResult,
    ClaimSpec,
    Estimate,
    RecordsByVariant,
    decide_verdict,
    format_number,
    format_range,
)
from minmax.claims.stats import ALPHA, estimate_mean, format_estimate
from minmax.runs.records import Record, get_curve

Metric = Callable[[Record], float]  # summarises a run, and is NaN if the run diverged
Estimates = dict[str, Estimate]

GAN_MIN_SEED_COUNT = 5
MEDIAN_WINDOW_SIZE = 5  # observations in the running median, so that one noisy batch cannot set the peak


def _select_tail(record: Record, name: str, fraction: float) -> np.ndarray:
    """Return the curve `name` over the last `fraction` of a run, or one NaN if the run diverged."""
    steps, values = get_curve(record, name)
    values = values[steps > (1 - fraction) * record["settings"]["steps"]]
    return values if record["status"] == "finished" and len(values) else np.array([math.nan])


def compute_tail_median(record: Record, name: str, fraction: float = 0.25) -> float:
    """Return the median of the curve `name` over the last `fraction` of a run, or NaN if the run diverged."""
    return float(np.median(_select_tail(record, name, fraction)))


def compute_negative_curvature(record: Record, name: str = "min_eig_x", fraction: float = 1.0) -> float:
    """Return the mean of max(−λ, 0) on the curve `name` over the last `fraction` of a run, or NaN."""
    return float(np.maximum(-_select_tail(record, name, fraction), 0).mean())


def compute_gradient_ratio(record: Record) -> float:
    """Return the tail median of the squared gradient norm over its smoothed peak, or NaN if it diverged."""
    if record["status"] != "finished":
        return math.nan
    _, values = get_curve(record, "grad_norm_squared")
    windows = np.lib.stride_tricks.sliding_window_view(values, min(MEDIAN_WINDOW_SIZE, len(values)))
    peak = float(np.median(windows, 1).max())
    return compute_tail_median(record, "grad_norm_squared", 0.1) / (peak or math.nan)


def _estimate_range(name: str, values: Iterable[float], published_value: float | None = None) -> Estimates:
    """Return the mean and the range of the finite `values` under `name`, or nothing if none is finite."""
    finite_values = [float(value) for value in values if math.isfinite(value)]
    if not finite_values:
        return {}
    low, high = (min(finite_values), max(finite_values)) if len(finite_values) > 1 else (None, None)
    return {name: Estimate(float(np.mean(finite_values)), low, high, published_value)}


def _estimate_mean(name: str, values: Iterable[float], published_value: float | None = None) -> Estimates:
    """Return what `_estimate_range` does, with Student's 95% interval of the mean in place of the range."""
    finite_values = [value for value in values if math.isfinite(value)]
    return {name: estimate_mean(finite_values, published_value)} if finite_values else {}


def _compute_paired_p_value(differences: np.ndarray) -> float:
    """Test one-sidedly that the mean of `differences` is positive. A NaN, from a divergence, gives p = 1."""
    if len(differences) < 2 or not np.isfinite(differences).all():
        return 1.0
    if not (error := differences.std(ddof=1) / len(differences) ** 0.5):
        return float(differences[0] <= 0)
    return float(stats.t.sf(differences.mean() / error, len(differences) - 1))


def _format_mean(estimate: Estimate | None) -> str:
    return format_estimate(estimate, ".3g", factor=1) if estimate else "no value"


def _format_runs(runs: list[Record], metric: Metric, format_spec: str = ".2g") -> str:
    values = [value for value in map(metric, runs) if math.isfinite(value)]
    return format_range(values, format_spec) if values else "no value"


def _format_divergences(runs: Iterable[Record]) -> str:
    diverged_count = sum(run["status"] == "diverged" for run in runs)
    return f"; {diverged_count} diverged" if diverged_count else ""


@dataclass(frozen=True)
class Comparison:
    """The names of the two variants that a figure compares, and the seed count that a verdict needs."""

    gda: str
    cesp: str
    min_seed_count: int

    def pair_values(self, records: RecordsByVariant, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
        """Return `metric` of GDA and of CESP, on the seeds that both have and on which GDA finished."""
        baselines = {run["seed"]: run for run in records[self.gda] if run["status"] == "finished"}
        runs = [run for run in records[self.cesp] if run["seed"] in baselines]
        return np.array([metric(baselines[run["seed"]]) for run in runs]), np.array(list(map(metric, runs)))

    def has_enough_pairs(self, records: RecordsByVariant) -> bool:
        return len(self.pair_values(records, lambda run: 0.0)[0]) >= self.min_seed_count


FIGURE_4 = Comparison("gda", "cesp", 20)
FIGURE_5 = Comparison("paper-gda", "paper-power", GAN_MIN_SEED_COUNT)
FIGURE_7 = Comparison("gda", "cesp-power", 3)


_compute_final_min_eig_x = partial(compute_tail_median, name="min_eig_x", fraction=0.1)


def _judge_robust_classifier(records: RecordsByVariant, comparison: Comparison) -> str:
    if not comparison.has_enough_pairs(records):
        return "inconclusive"
    gda, cesp = comparison.pair_values(records, _compute_final_min_eig_x)
    lower_bound = estimate_mean(cesp.tolist()).low  # NaN if a run diverged
    assert lower_bound is not None
    return decide_verdict(_compute_paired_p_value(cesp - gda) < ALPHA, lower_bound > 0)


def _evaluate_robust_classifier(records: RecordsByVariant) -> ClaimResult:
    exact, by_power = _compute_final_min_eig_x, partial(_compute_final_min_eig_x, name="min_eig_x_power")
    plotted = published.CESP_ROBUST_MIN_EIG_X
    gda, cesp = FIGURE_4.pair_values(records, exact)
    p_value = _compute_paired_p_value(cesp - gda)
    estimates = _estimate_mean("headline", map(exact, records["cesp"]), plotted["cesp"])
    estimates |= _estimate_mean("gda", map(exact, records["gda"]), plotted["gda"])
    estimates |= _estimate_mean("difference", cesp - gda)
    estimates |= _estimate_mean("power_variant", map(exact, records.get("cesp-power", [])))
    for variant in "gda", "cesp":
        estimates |= _estimate_mean(f"{variant}_by_power", map(by_power, records[variant]))
        estimates[f"{variant}_positive_count"] = Estimate(sum(exact(run) > 0 for run in records[variant]))
    estimates["p_value"] = Estimate(p_value)

    def format_mean(name: str) -> str:
        return _format_mean(estimates.get(name))

    ours = (
        f"final λx: CESP {format_mean('headline')}, GDA {format_mean('gda')}; it is positive in "
        f"{estimates['cesp_positive_count'].value} of {len(records['cesp'])} runs of CESP"
        + _format_divergences(records["gda"] + records["cesp"])
    )
    note = (
        f"On the same seed, CESP's λx minus GDA's is {format_mean('difference')} (one-sided p = "
        f"{p_value:.2g}). The released power iteration measures GDA's as {format_mean('gda_by_power')}. "
        "The paper gives no settings or solver, so they are ours."
    )
    if "power_variant" in estimates:
        verdict = _judge_robust_classifier(records, replace(FIGURE_4, cesp="cesp-power"))
        note += f" Trained with that power iteration, CESP ends at {format_mean('power_variant')}: {verdict}."
    return ClaimResult(_judge_robust_classifier(records, FIGURE_4), ours, note, estimates=estimates)


def _build_gan_result(
    records: RecordsByVariant,
    comparison: Comparison,
    verdict: str,
    label: str,
    metrics: Mapping[str, Metric],
    published_values: Mapping[str, float],
) -> ClaimResult:
    """Describe each variant by `metrics`, the discriminator's accuracy and the samples' diversity.

    Args:
        records: the runs.
        comparison: the variants that are judged.
        verdict: it is withheld if there are too few seeds, unless it is "not replicated".
        label: what the first of `metrics` measures.
        metrics: by the suffix of their estimates' names. The last is the one that the paper plots.
        published_values: of the last metric, by variant.

    Returns:
        A result whose estimates are named by `gda`, `cesp` or `lanczos`, followed by a suffix.
    """
    final_metrics: dict[str, Metric] = {
        f"_{name}": partial(compute_tail_median, name=name) for name in ("accuracy", "diversity", "value")
    }
    variants = {"gda": comparison.gda, "cesp": comparison.cesp, "lanczos": "paper-lanczos"}
    estimates: Estimates = {}
    for prefix, variant in variants.items():
        for suffix, metric in {**metrics, **final_metrics}.items():
            published_value = published_values.get(variant) if suffix == [*metrics][-1] else None
            estimates |= _estimate_range(
                prefix + suffix, map(metric, records.get(variant, [])), published_value
            )

    def describe_groups(groups: dict[str, list[Record]]) -> str:
        columns = [
            (label, metrics[""], ".2g"),
            ("discriminator's accuracy", final_metrics["_accuracy"], ".1%"),
            ("sample diversity", final_metrics["_diversity"], ".2g"),
        ]
        parts = [
            f"{title}: "
            + ", ".join(f"{name}{_format_runs(runs, metric, spec)}" for name, runs in groups.items())
            for title, metric, spec in columns
        ]
        return "; ".join(parts) + _format_divergences(run for runs in groups.values() for run in runs)

    ours = describe_groups({"GDA ": records[comparison.gda], "CESP ": records[comparison.cesp]})
    lanczos_runs = records.get("paper-lanczos")
    note = (
        f"Not judged, CESP with our Lanczos solver has {describe_groups({'': lanczos_runs})}."
        if lanczos_runs
        else ""
    )
    if verdict != "not replicated" and not comparison.has_enough_pairs(records):
        verdict = "inconclusive"
    return ClaimResult(verdict, ours, note, estimates=estimates)


def _extend_result(result: ClaimResult, estimates: Estimates, prefix: str, *suffixes: str) -> ClaimResult:
    """Add `estimates` to `result`, with the sentence `prefix` before its note and `suffixes` after it."""
    note = " ".join(filter(None, (prefix, result.note, *suffixes)))
    return replace(result, note=note, estimates=estimates | result.estimates)


def _select_larger_mean(estimates: Estimates) -> Estimates:
    """Return as the headline the estimate of GDA or that of CESP, whichever is larger."""
    candidates = [estimates[name] for name in ("gda", "cesp") if name in estimates]
    return {"headline": max(candidates, key=lambda estimate: estimate.value)} if candidates else {}


def _describe_change(result: ClaimResult, former_verdict: str) -> str:
    """Give the verdict of version 0.2.0, if that of `result` differs."""
    if result.verdict == former_verdict:
        return ""
    return f"Version 0.2.0 judged the Lanczos variant at the released code's defaults: {former_verdict}."


def _evaluate_gan_convergence(records: RecordsByVariant) -> ClaimResult:
    ratios = np.array(list(map(compute_gradient_ratio, records[FIGURE_5.gda] + records[FIGURE_5.cesp])))
    verdict = decide_verdict(all(ratios < 0.5), all(ratios < 0.1))
    label, metrics = "final squared gradient norm over its peak", {"": compute_gradient_ratio}
    result = _build_gan_result(records, FIGURE_5, verdict, label, metrics, published.CESP_GAN_GRADIENT_RATIO)
    plotted = " and ".join(map(format_number, published.CESP_GAN_GRADIENT_RATIO.values()))
    sentences = f"The paper's own curves give about {plotted}.", _describe_change(result, "partly")
    return _extend_result(result, _select_larger_mean(result.estimates), *sentences)


def _evaluate_y_curvature(records: RecordsByVariant) -> ClaimResult:
    converged, by_power = (
        partial(compute_tail_median, name=f"max_eig_y{suffix}") for suffix in ("", "_power")
    )
    runs = records[FIGURE_5.gda] + records[FIGURE_5.cesp]
    holds = all(converged(run) <= compute_tail_median(run, "residual_y") for run in runs)
    verdict, metrics = "replicated" if holds else "not replicated", {"": converged, "_by_power": by_power}
    result = _build_gan_result(records, FIGURE_5, verdict, "final λy", metrics, published.CESP_GAN_MAX_EIG_Y)
    headline = _estimate_range(
        "headline", map(converged, records[FIGURE_5.gda]), published.CESP_GAN_MAX_EIG_Y[FIGURE_5.gda]
    )
    gda, cesp = (_format_runs(records[variant], by_power, ".3g") for variant in (FIGURE_5.gda, FIGURE_5.cesp))
    sentence = f"The released power iteration measures the same networks as: GDA {gda}, CESP {cesp}."
    return _extend_result(result, headline, sentence, _describe_change(result, "not replicated"))


def _compare_x_curvature(
    records: RecordsByVariant,
    comparison: Comparison,
    fraction: float,
    published_values: Mapping[str, float],
    is_reduced: Callable[[np.ndarray], bool],
) -> ClaimResult:
    """Judge whether CESP has less negative curvature than GDA over the last `fraction` of a run.

    `is_reduced` decides that for one solver, from GDA's value minus CESP's on each seed.
    """
    metrics = {
        suffix: partial(compute_negative_curvature, name=name, fraction=fraction)
        for suffix, name in (("", "min_eig_x"), ("_by_power", "min_eig_x_power"))
    }
    converged, by_power = (np.subtract(*comparison.pair_values(records, m)) for m in metrics.values())
    published_reduction = published_values[comparison.gda] - published_values[comparison.cesp]
    estimates = _estimate_mean("headline", by_power, published_reduction)
    estimates |= _estimate_mean("reduction_converged", converged)
    estimates["p_value_by_power"] = Estimate(_compute_paired_p_value(by_power))
    estimates["p_value_converged"] = Estimate(_compute_paired_p_value(converged))
    verdict = ("not replicated", "partly", "replicated")[is_reduced(converged) + is_reduced(by_power)]
    label = "mean negative curvature"
    result = _build_gan_result(records, comparison, verdict, label, metrics, published_values)
    sentence = (
        f"On the same seed, CESP lowers it by {_format_mean(estimates.get('reduction_converged'))} as the "
        f"converged solver measures it, and by {_format_mean(estimates.get('headline'))} as the released "
        f"power iteration does; the paper plots about {published_reduction:.2g}."
    )
    return _extend_result(result, estimates, sentence)


def _evaluate_x_curvature(records: RecordsByVariant) -> ClaimResult:
    result = _compare_x_curvature(
        records,
        FIGURE_5,
        fraction=1.0,
        published_values=published.CESP_GAN_NEGATIVE_CURVATURE,
        is_reduced=lambda differences: _compute_paired_p_value(differences) < ALPHA,
    )
    if not FIGURE_5.has_enough_pairs(records):
        result = replace(result, verdict="inconclusive")
        return _extend_result(result, {}, "", _describe_change(result, "replicated"))
    # A test that fails to reject contradicts the paper only if its interval excludes the paper's value.
    if result.verdict == "not replicated" and all(
        run["status"] == "finished" for run in records[FIGURE_5.cesp]
    ):
        reduction = result.estimates["headline"]
        assert reduction.high is not None and reduction.published is not None
        result = replace(result, verdict=decide_verdict(False, reduction.published <= reduction.high))
    gda, cesp = FIGURE_5.pair_values(records, partial(compute_tail_median, name="min_eig_x"))
    former_verdict = decide_verdict(all(abs(cesp) < -gda), all(abs(cesp) < -gda / 2))
    sentence = (
        f"The former rule, that CESP's final λx is under half of GDA's in size, gives: {former_verdict}."
    )
    return _extend_result(result, {}, "", sentence, _describe_change(result, "replicated"))


def _evaluate_two_losses(records: RecordsByVariant) -> ClaimResult:
    return _compare_x_curvature(
        records,
        FIGURE_7,
        fraction=0.5,
        published_values=published.CESP_TWO_LOSS_NEGATIVE_CURVATURE,
        is_reduced=lambda differences: all(differences > 0),
    )


_build_gan_spec = partial(
    ClaimSpec,
    experiment="cesp-gan",
    subjects=(FIGURE_5.gda, FIGURE_5.cesp),
    min_seed_count=FIGURE_5.min_seed_count,
    applies_to_each_seed=True,
    dataset="MNIST",
)
SPECS = [
    *cesp_toy.SPECS,
    ClaimSpec(
        id="cesp-robust",
        experiment="cesp-robust",
        statement="On a robust classifier, CESP reaches a point with λx > 0 more reliably than GDA (Fig. 4)",
        rule_description="Over 20 seeds, the median exact λx of the last tenth is higher for CESP by a "
        "paired one-sided t-test, and CESP's 95% interval lies above 0. Partly: it is only higher.",
        rule=_evaluate_robust_classifier,
        subjects=(FIGURE_4.cesp,),
        baselines=(FIGURE_4.gda,),
        min_seed_count=FIGURE_4.min_seed_count,
    ),
    _build_gan_spec(
        id="cesp-gan-gradient",
        statement="On the MNIST GAN, the gradient's decrease indicates that both methods converge (Fig. 5)",
        rule_description="In each of 5 seeds, the median squared gradient norm of the last tenth is under a "
        "tenth of the peak of a running median over 5 observations. Partly: under half.",
        rule=_evaluate_gan_convergence,
    ),
    _build_gan_spec(
        id="cesp-gan-x",
        statement="CESP brings λx to 0 faster than GDA, with fewer and smaller spikes (Fig. 5)",
        rule_description="Over 5 seeds, a run's mean of max(−λx, 0) is lower for CESP by a paired one-sided "
        "t-test, both by the converged solver and by power iteration. Partly: by one of them.",
        rule=_evaluate_x_curvature,
    ),
    _build_gan_spec(
        id="cesp-gan-y",
        statement="Both methods end with λy < 0 on the MNIST GAN (Fig. 5)",
        rule_description="In each of 5 seeds, the converged solver's median λy over the last quarter is at "
        "most its median residual.",
        rule=_evaluate_y_curvature,
    ),
    _build_gan_spec(
        id="cesp-gan-two-loss",
        experiment="cesp-two-loss",
        statement="With a separate generator loss, CESP decreases the negative curvature, while GDA's λx "
        "oscillates below 0 (Fig. 7)",
        rule_description="In each of 3 seeds, the mean of max(−λx, 0) over the second half is lower for "
        "CESP, both by the converged solver and by power iteration. Partly: by one of them.",
        rule=_evaluate_two_losses,
        subjects=(FIGURE_7.gda, FIGURE_7.cesp),
        min_seed_count=FIGURE_7.min_seed_count,
    ),
]
