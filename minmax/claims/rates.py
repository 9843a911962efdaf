"""The rule for a claim that a method succeeds at a published rate, and more often than its baselines."""

from collections.abc import Callable
from dataclasses import dataclass

from minmax.claims import published, stats
from minmax.claims.evidence import ClaimResult, Estimate, RecordsByVariant, decide_verdict
from minmax.claims.stats import ALPHA, Proportion, compute_fisher_p_value, format_estimate
from minmax.runs.records import Record

SuccessCounter = Callable[[list[Record]], Proportion]
BASELINE_LABELS = {"gda": "GDA", "gda-k6": "GDA with k = 6", "omd": "OMD", "unrolled": "unrolled GDA"}


@dataclass(frozen=True)
class Criterion:
    """What makes a run a success. The paper judged by eye, so the thresholds are ours."""

    label: str
    count_successes: SuccessCounter  # at the default threshold, which decides the verdict
    thresholds: dict[str, SuccessCounter]  # the whole grid, by the suffix of its estimates' names
    published_rates: dict[str, float]  # by variant


@dataclass(frozen=True)
class RateTest:
    """The tests of one variant at one threshold."""

    rate: Proportion
    baseline_name: str  # of the baseline with the highest rate
    baseline_rate: Proportion
    estimates: dict[str, Estimate]

    def is_significant(self, p_value_name: str) -> bool:
        """Return whether the estimate named `p_value_name` is under ALPHA."""
        return self.estimates[p_value_name].value < ALPHA

    def get_verdict(self, tests_lead: bool = True) -> str:
        """Return the verdict. Without `tests_lead`, compatibility depends on the rate alone."""
        is_contradicted = self.is_significant("rate_p") or (tests_lead and self.is_significant("lead_p"))
        return decide_verdict(self.is_significant("win_p"), not is_contradicted)

    def format_fields(self) -> dict[str, str]:
        """Return the cells of a table row, by header."""
        headers = {"win_p": "p, ahead", "loss_p": "p, behind", "rate_p": "p, rate", "lead_p": "p, lead"}
        return {
            "rate": str(self.rate),
            "best baseline": f"{self.baseline_name} {self.baseline_rate}",
            "lead": format_estimate(self.estimates["lead"]),
        } | {header: f"{self.estimates[name].value:.2g}" for name, header in headers.items()}


def get_published_proportion(fraction: float) -> Proportion:
    """Convert a published success fraction to a count of the paper's runs."""
    return Proportion(round(fraction * published.RUN_COUNT), published.RUN_COUNT)


def compare_rates(variant: str, rates: dict[str, Proportion], published_rates: dict[str, float]) -> RateTest:
    """Test the rate of `variant` against its baselines and against the paper.

    Args:
        variant: the method that the claim is about.
        rates: its measured rate and those of its baselines, by variant.
        published_rates: the paper's fractions, by variant.

    Returns:
        The rates and the tests. The paper's lead is over the paper's best baseline, and ours over our best.
    """
    rate, baselines = rates[variant], [name for name in rates if name != variant]
    best = max(baselines, key=lambda name: (rates[name].fraction, published_rates[name]))
    paper_pair = published_rates[variant], max(published_rates[name] for name in baselines)
    paper_rate = get_published_proportion(paper_pair[0])
    lead_gap, lead_p = stats.compare_leads((rate, rates[best]), paper_pair, published.RUN_COUNT)
    estimates = {
        "rate": rate.to_estimate(paper_pair[0]),
        "baseline": rates[best].to_estimate(published_rates[best]),
        "lead": stats.estimate_lead(rate, rates[best], paper_pair[0] - paper_pair[1]),
        "rate_gap": stats.estimate_lead(rate, paper_rate),
        "lead_gap": lead_gap,
        "win_p": Estimate(max(compute_fisher_p_value(rate, rates[name], "greater") for name in baselines)),
        "loss_p": Estimate(compute_fisher_p_value(rate, rates[best], "less")),
        "rate_p": Estimate(compute_fisher_p_value(rate, paper_rate)),
        "lead_p": Estimate(lead_p),
        "seed_count": Estimate(rate.trial_count),
        "baseline_seed_count": Estimate(rates[best].trial_count),
    }
    return RateTest(rate, best, rates[best], estimates)


def evaluate_rate_claim(
    criterion: Criterion, variant: str, baselines: tuple[str, ...], records: RecordsByVariant
) -> ClaimResult:
    """Decide the claim at the default threshold, and repeat its tests at every threshold of `criterion`."""

    def run_tests(count_successes: SuccessCounter) -> RateTest:
        rates = {name: count_successes(records[name]) for name in (variant, *baselines)}
        return compare_rates(variant, rates, criterion.published_rates)

    test = run_tests(criterion.count_successes)
    grid = {suffix: run_tests(counter) for suffix, counter in criterion.thresholds.items()}
    verdict = test.get_verdict()
    counts = {
        "threshold_count": len(grid),
        "same_verdict_count": sum(other.get_verdict() == verdict for other in grid.values()),
        "win_count": sum(other.is_significant("win_p") for other in grid.values()),
        "loss_count": sum(other.is_significant("loss_p") for other in grid.values()),
    }
    estimates = {"headline" if name == "rate" else name: value for name, value in test.estimates.items()}
    estimates |= {name: Estimate(count) for name, count in counts.items()}
    for suffix, other in grid.items():
        estimates |= {f"{name}_{suffix}": other.estimates[name] for name in ("rate", "baseline", "lead")}

    sentences = [
        f"Its lead is {format_estimate(estimates['lead'])} points (p = {estimates['win_p'].value:.2g}).",
        f"Our rate differs from the paper's by {format_estimate(estimates['rate_gap'])} points "
        f"(p = {estimates['rate_p'].value:.2g}), and our lead by {format_estimate(estimates['lead_gap'])} "
        f"(p = {estimates['lead_p'].value:.2g}).",
    ]
    if verdict == "replicated":
        sentences.append("Neither is significant, but no difference inside those intervals is excluded.")
    sentences.append(
        f"Of {len(grid)} counting thresholds, {counts['same_verdict_count']} give this verdict; the method "
        f"is significantly ahead at {counts['win_count']} and behind at {counts['loss_count']}."
    )
    if (original_verdict := test.get_verdict(tests_lead=False)) != verdict:
        sentences.append(f"Our original rule, which did not test the lead, gives: {original_verdict}.")
    measurement = (
        f"{criterion.label} in {test.rate} of runs, against {test.baseline_rate} for "
        f"{BASELINE_LABELS[test.baseline_name]}"
    )
    return ClaimResult(verdict, measurement, " ".join(sentences), estimates=estimates)
