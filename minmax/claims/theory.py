"""The claims of Keswani et al. about closed-form functions: the toy trajectories, and the theorem."""

import math
from functools import partial
from statistics import fmean, median

from minmax.claims.evidence import ClaimResult, ClaimSpec, Estimate, RecordsByVariant, format_range
from minmax.claims.stats import Proportion, estimate_mean
from minmax.equilibrium import decide_equilibrium
from minmax.runs.records import Record

ORIGIN_RADIUS = 0.5
ORIGIN_RADII = (0.1, 0.25, ORIGIN_RADIUS, 1.0, 2.0)  # the grid over which the verdict is repeated
TOY_BASELINES = ("gda", "omd")
TOY_CONTROL = "gda-k6"  # it is not in the paper's figure, so it enters the notes and no verdict
PROPOSAL_LABELS = {"gradient": "gradient", "gaussian": "Gaussian"}  # by variant
MAX_CALL_GROWTH = 1.1  # calls count as constant up to this ratio across the three highest dimensions


def replace_null_with_inf(value: float | None) -> float:
    """Return `value`, or infinity for the null that a record stores in place of a non-finite number."""
    return math.inf if value is None else value


def get_toy_metrics(runs: list[Record], function_name: str, metric: str) -> list[float]:
    """Return each run's `metric` on the function "F1", "F2" or "F3"."""
    return [replace_null_with_inf(run["metrics"][function_name][metric]) for run in runs]


def _build_estimates(values: dict[str, float]) -> dict[str, Estimate]:
    """Wrap those of `values` that are finite, since JSON has no other numbers."""
    return {name: Estimate(value) for name, value in values.items() if math.isfinite(value)}


def _decide_origin_verdict(distances: list[float], baseline_distances: list[float], radius: float) -> str:
    fraction = fmean(distance <= radius for distance in distances)
    if min(baseline_distances) <= radius or fraction <= 0.5:
        return "not replicated"
    return "replicated" if fraction >= 0.95 else "partly"


def _evaluate_origin_convergence(function_name: str, records: RecordsByVariant) -> ClaimResult:
    distances = get_toy_metrics(records["stated"], function_name, "distance")
    converged = Proportion.from_outcomes(distance <= ORIGIN_RADIUS for distance in distances)
    baseline_runs = [records[variant][0] for variant in TOY_BASELINES]
    gda, omd = get_toy_metrics(baseline_runs, function_name, "farthest_in_last_quarter")
    verdict = _decide_origin_verdict(distances, [gda, omd], ORIGIN_RADIUS)
    verdicts = [_decide_origin_verdict(distances, [gda, omd], radius) for radius in ORIGIN_RADII]
    values = {"median_distance": median(distances), "gda_distance": gda, "omd_distance": omd}
    values |= {"threshold_count": len(verdicts), "same_verdict_count": verdicts.count(verdict)}
    note = (
        f"Of {len(verdicts)} radii from {format_range(ORIGIN_RADII)}, {verdicts.count(verdict)} give this "
        f"verdict. The median run ends {median(distances):.2g} from the solution."
    )
    if control_runs := records.get(TOY_CONTROL):
        values["control_distance"] = get_toy_metrics(control_runs, function_name, "distance")[0]
        note += (
            " Our control, GDA with k = 6 ascent steps and no acceptance test, ends "
            f"{_format_distance(values['control_distance'])} from it."
        )
    gda_outcome, omd_outcome = ("does too" if end <= ORIGIN_RADIUS else "does not" for end in (gda, omd))
    measurement = (
        f"accept/reject ends within {ORIGIN_RADIUS} of the solution in {converged} of runs; "
        f"GDA {gda_outcome}, and OMD {omd_outcome}"
    )
    estimates = {"headline": converged.to_estimate()} | _build_estimates(values)
    return ClaimResult(verdict, measurement, note, estimates=estimates)


def _format_distance(distance: float) -> str:
    return "less than 0.001" if distance < 0.001 else f"{distance:.2g}"


def _evaluate_unbounded_ascent(records: RecordsByVariant) -> ClaimResult:
    unbounded = Proportion.from_outcomes(
        run["metrics"]["F2"]["status"] == "unbounded" for run in records["stated"]
    )
    baseline_runs = [records[variant][0] for variant in TOY_BASELINES]
    gda, omd = get_toy_metrics(baseline_runs, "F2", "max_eig_y")
    baselines_stop = all(run["metrics"]["F2"]["status"] == "converged" for run in baseline_runs)
    baselines_fail = baselines_stop and min(gda, omd) > 0
    if not baselines_fail or unbounded.fraction <= 0.5:
        verdict = "not replicated"
    else:
        verdict = "replicated" if unbounded.fraction == 1 else "partly"
    measurement = (
        f"accept/reject reports that y can raise f without limit in {unbounded} of runs; GDA and OMD "
        f"{'both' if baselines_fail else 'do not both'} stop where y is at a minimum"
    )
    values = {"gda_curvature": gda, "omd_curvature": omd}
    note = f"Where they end, the second derivative in y is {format_range([gda, omd])}."
    if control_runs := records.get(TOY_CONTROL):
        values["control_distance"] = get_toy_metrics(control_runs, "F2", "distance")[0]
        status = control_runs[0]["metrics"]["F2"]["status"]
        note += f" Our control, GDA with k = 6 ascent steps and no acceptance test, has the status {status}."
    estimates = {"headline": unbounded.to_estimate()} | _build_estimates(values)
    return ClaimResult(verdict, measurement, note, estimates=estimates)


def compute_mean_by_dimension(runs: list[Record], metric: str) -> list[float]:
    """Return the mean of `metric` over `runs`, at each dimension."""
    columns = zip(*(run["metrics"][metric] for run in runs), strict=True)
    return [fmean(map(replace_null_with_inf, column)) for column in columns]


def _evaluate_dimension_independence(records: RecordsByVariant) -> ClaimResult:
    run_metrics = [run["metrics"] for variant in PROPOSAL_LABELS for run in records[variant]]
    if len({tuple(metrics["d"]) for metrics in run_metrics}) > 1:
        return ClaimResult("inconclusive", "no common set of dimensions in the runs")
    is_bounded = all(
        status == "converged" and calls <= bound
        for metrics in run_metrics
        for status, calls, bound in zip(metrics["status"], metrics["calls"], metrics["bound"], strict=True)
    )
    dimensions, bound = run_metrics[0]["d"], replace_null_with_inf(run_metrics[0]["bound"][0])
    plateau_index = max(0, len(dimensions) - 3)
    is_constant, phrases, notes = True, [], [f"The bound b/(δω) is {bound:,.0f}."]
    estimates = _build_estimates({"bound": bound})
    for variant, label in PROPOSAL_LABELS.items():
        runs = records[variant]
        calls, initial, final = (
            compute_mean_by_dimension(runs, metric) for metric in ("calls", "first_value", "value")
        )
        is_constant &= calls[-1] <= MAX_CALL_GROWTH * calls[plateau_index]
        phrases.append(f"from {calls[0]:,.0f} to {calls[-1]:,.0f} with {label} proposals")
        if final[-1] > initial[-1] / 2:
            notes.append(
                f"At the largest dimension, {label} proposals halt at a poor point: f starts at "
                f"{initial[-1]:.2g} and ends at {final[-1]:.2g}, and its min-max value is 0."
            )
        growth = [run["metrics"]["calls"][-1] / run["metrics"]["calls"][plateau_index] for run in runs]
        estimates[f"{variant}_growth"] = estimate_mean(growth)
        values = {"calls_min_d": calls[0], "calls_max_d": calls[-1], "initial_value_max_d": initial[-1]}
        values |= {"value_min_d": final[0], "value_max_d": final[-1]}
        estimates |= _build_estimates({f"{variant}_{name}": value for name, value in values.items()})
    return ClaimResult(
        "not replicated" if not is_bounded else "replicated" if is_constant else "partly",
        f"between {dimensions[0]:,} and {dimensions[-1]:,} dimensions, the evaluations of f and its gradient "
        f"go {' and '.join(phrases)}",
        " ".join(notes),
        estimates={"headline": estimates["gradient_growth"]} | estimates,
    )


def is_equilibrium(record: Record, function_name: str) -> bool | None:
    """Decide whether a toy run of accept/reject ended at an equilibrium of "F1", "F2" or "F3".

    The result is None if the run did not halt, if it has no ε or ω, or if the interval of the probability
    that a proposal improves contains ω.
    """
    metrics, settings = record["metrics"][function_name], record["settings"]
    method, undecided = settings["method"], metrics.get("undecided", 0)
    if "improved" not in metrics or not (method["eps"] and method["omega"]):
        return None
    proposals = metrics.get("proposals", settings["proposals"])
    y_is_stationary = replace_null_with_inf(metrics["grad_norm_y"]) <= method["eps"]
    return decide_equilibrium(y_is_stationary, metrics["improved"], undecided, proposals, method["omega"])


def _evaluate_equilibrium(records: RecordsByVariant) -> ClaimResult:
    decisions = [is_equilibrium(run, name) for run in records["stated"] for name in ("F1", "F3")]
    certified, refuted = (Proportion(decisions.count(value), len(decisions)) for value in (True, False))
    if certified.wilson_interval[0] > 0.5:
        verdict = "partly" if refuted.success_count else "replicated"
    else:
        verdict = "not replicated" if refuted.wilson_interval[0] > 0.5 else "inconclusive"
    undecided = Proportion(decisions.count(None), len(decisions))
    return ClaimResult(
        verdict,
        f"{certified} of end points pass the test of an equilibrium, {refuted.success_count} fail it, and "
        f"{undecided.success_count} are undecided",
        "A seed draws the same proposals on F1 and F3, so the interval is somewhat too narrow.",
        estimates={
            "headline": certified.to_estimate(),
            "refuted": refuted.to_estimate(),
            "undecided": undecided.to_estimate(),
        },
    )


_build_toy_spec = partial(ClaimSpec, experiment="toys", subjects=("stated",), min_seed_count=100)


def _build_origin_spec(function_name: str) -> ClaimSpec:
    return _build_toy_spec(
        id=f"toy-{function_name.lower()}",
        statement=f"On {function_name} accept/reject reaches the global min-max; GDA and OMD do not",
        rule_description="At least 95% of 100 seeds end within 0.5 of the origin, and neither baseline stays "
        "that close in its last quarter. Partly: more than half of the seeds do.",
        rule=partial(_evaluate_origin_convergence, function_name),
        baselines=TOY_BASELINES,
    )


TOY_SPECS = [
    _build_origin_spec("F1"),
    _build_toy_spec(
        id="toy-f2",
        statement="On F2 accept/reject goes to +∞; GDA and OMD stop at no min-max",
        rule_description="Each of 100 seeds ends as unbounded, and both baselines stop where f curves "
        "upwards in y. Partly: more than half of the seeds do.",
        rule=_evaluate_unbounded_ascent,
        baselines=TOY_BASELINES,
    ),
    _build_origin_spec("F3"),
]
THEOREM_SPECS = [
    ClaimSpec(
        id="dimension",
        experiment="dimension",
        statement="The oracle calls do not depend on the dimension",
        rule_description="In each of 3 seeds every run halts with fewer calls than b/(δω), and the mean "
        "calls rise by at most 10% from d = 10⁴ to 10⁶. Partly: only the first holds. The final value is "
        "shown, not judged.",
        rule=_evaluate_dimension_independence,
        subjects=tuple(PROPOSAL_LABELS),
        min_seed_count=3,
        applies_to_each_seed=True,
    ),
    _build_toy_spec(
        id="equilibrium",
        statement="The result is an (ε, δ, ω, Q)-equilibrium",
        rule_description="An end point on F1 or F3 is certified if ‖∇y f‖ ≤ ε and the interval of the "
        "probability that a fresh proposal improves lies under ω, and refuted if either is exceeded. Over "
        "100 seeds, significantly more than half are certified, and none is refuted. Partly: some are "
        "refuted, as the halting rule allows.",
        rule=_evaluate_equilibrium,
        notebook="equilibrium",
    ),
]
