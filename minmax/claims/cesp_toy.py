"""The claims of Adolphs et al. that are tested on their bivariate function."""

from minmax.claims.evidence import (
    ClaimResult,
    ClaimSpec,
    Estimate,
    RecordsByVariant,
    decide_verdict,
    format_number,
)
from minmax.claims.stats import Proportion
from minmax.experiments.cesp_noise import PAPER_SIGMAS
from minmax.runs.records import Record

MIN_TRAPPED_FRACTION = 0.95


def _evaluate_undesired_point(records: RecordsByVariant) -> ClaimResult:
    metrics = records["gda"][0]["metrics"]
    origin, end_counts = metrics["points"]["z0"], metrics["grid_ends"]
    origin_count, start_count = end_counts["z0"], sum(end_counts.values())
    holds = origin["gda_stable"] and not origin["is_local_saddle"] and origin_count > 0
    return ClaimResult(
        "replicated" if holds else "not replicated",
        f"the origin is {'stable' if origin['gda_stable'] else 'unstable'} with ∇²yy f = "
        f"{format_number(origin['max_eig_y'])}, and GDA ends there from {origin_count} of "
        f"{start_count} starts",
        estimates={
            "headline": Estimate(origin_count / start_count),
            "origin_count": Estimate(origin_count),
            "start_count": Estimate(start_count),
            "origin_max_eig_y": Estimate(origin["max_eig_y"], published=2.0),  # the paper's Eq. 19
        },
    )


def _count_saddle_ends(record: Record, grid_name: str) -> Proportion:
    """Count the starts of a grid ("grid" or "basins") that end at a local saddle."""
    points, end_counts = record["metrics"]["points"], record["metrics"][f"{grid_name}_ends"]
    saddle_count = sum(end_counts[name] for name, point in points.items() if point["is_local_saddle"])
    return Proportion(saddle_count, sum(end_counts.values()))


def _evaluate_escape(records: RecordsByVariant) -> ClaimResult:
    grid, grid_adagrad, fine, fine_adagrad = (
        _count_saddle_ends(records[variant][0], grid_name)
        for grid_name in ("grid", "basins")
        for variant in ("cesp", "cesp-adagrad")
    )

    def format_counts(sgd: Proportion, adagrad: Proportion) -> str:
        sgd_count, adagrad_count = (total - saddle_count for saddle_count, total in (sgd, adagrad))
        return f"{sgd_count:,} of {sgd.trial_count:,} starts end elsewhere; with Adagrad, {adagrad_count:,}"

    verdict = decide_verdict(True, grid_adagrad.fraction == 1) if grid.fraction == 1 else "not replicated"
    counts = {"headline": grid, "adagrad": grid_adagrad, "fine_map": fine, "fine_map_adagrad": fine_adagrad}
    estimates = {name: Estimate(count.fraction, published=1.0) for name, count in counts.items()}
    estimates["start_count"] = Estimate(grid.trial_count)
    estimates["fine_map_start_count"] = Estimate(fine.trial_count)
    note = f"On the fine map of the basins, {format_counts(fine, fine_adagrad)}."
    return ClaimResult(verdict, format_counts(grid, grid_adagrad), note, estimates=estimates)


def _evaluate_noise(records: RecordsByVariant) -> ClaimResult:
    runs = records["gda"]
    trapped = {
        sigma: Proportion.from_outcomes(run["metrics"]["near_origin"][index] for run in runs)
        for index, sigma in enumerate(runs[0]["settings"]["sigmas"])
    }
    judged_sigmas = [sigma for sigma in trapped if sigma in PAPER_SIGMAS] or list(trapped)
    lowest = min((trapped[sigma] for sigma in judged_sigmas), key=lambda count: count.fraction)

    def format_counts(sigmas: list[float]) -> str:
        return ", ".join(f"{trapped[sigma]} at σ = {sigma:g}" for sigma in sigmas)

    other_counts = format_counts([sigma for sigma in trapped if sigma not in judged_sigmas])
    note = "The paper shows one path for each σ, and gives no length."
    if other_counts:
        note += f" With noise that it does not use: {other_counts}."
    return ClaimResult(
        decide_verdict(lowest.fraction > 0.5, lowest.fraction >= MIN_TRAPPED_FRACTION),
        f"runs that end nearer the origin than the local saddle: {format_counts(judged_sigmas)}",
        note,
        estimates={"headline": lowest.to_estimate()}
        | {f"sigma_{sigma:g}": count.to_estimate() for sigma, count in trapped.items()},
    )


def _evaluate_one_step(records: RecordsByVariant) -> ClaimResult:
    cesp, gda = (
        Proportion(run["metrics"]["escape_count"], run["settings"]["start_count"])
        for run in (records["cesp"][0], records["gda"][0])
    )
    gamma = records["cesp"][0]["settings"]["gamma"]
    return ClaimResult(
        "replicated" if cesp.fraction == 1 else "not replicated",
        f"CESP leaves from {cesp.success_count:,} of {cesp.trial_count:,} starts within {gamma:g} of the "
        f"origin, and GDA from {gda.success_count:,}",
        estimates={
            "headline": cesp.to_estimate(published=1.0),
            "gda": gda.to_estimate(),
            "start_count": Estimate(cesp.trial_count),
            "gamma": Estimate(gamma),
        },
    )


SPECS = [
    ClaimSpec(
        id="cesp-undesired",
        experiment="cesp-toy",
        statement="GDA has a stable point that is no local saddle (Fig. 1a)",
        rule_description="The origin is stable by GDA's Jacobian, no local saddle by the Hessian, and "
        "reached from the grid.",
        rule=_evaluate_undesired_point,
        subjects=("gda",),
        min_seed_count=1,
    ),
    ClaimSpec(
        id="cesp-escapes",
        experiment="cesp-toy",
        statement="CESP converges only to local saddles, with Adagrad too (Lemmas 7 and 10, Fig. 6)",
        rule_description="No start on the released 14 × 14 grid ends elsewhere. Partly: none does without "
        "Adagrad.",
        rule=_evaluate_escape,
        subjects=("cesp", "cesp-adagrad"),
        min_seed_count=1,
    ),
    ClaimSpec(
        id="cesp-noise",
        experiment="cesp-noise",
        statement="Small noise on the gradients does not keep GDA from the undesired point (Fig. 1b)",
        rule_description="For each of σ = 0, 1 and 5, at least 95% of 100 seeds end nearer the origin than "
        "the local saddle. Partly: more than half do.",
        rule=_evaluate_noise,
        subjects=("gda",),
        min_seed_count=100,
    ),
    ClaimSpec(
        id="cesp-one-step",
        experiment="cesp-one-step",
        statement="One CESP step leaves a small enough neighbourhood of an undesired point (Lemma 9)",
        rule_description="Each of 1,000 starts with |x|, |y| ≤ γ is outside that square after one step. γ is "
        "a quarter of the curvature step at the origin.",
        rule=_evaluate_one_step,
        subjects=("cesp",),
        baselines=("gda",),
        min_seed_count=1,
    ),
]
