"""The types that describe a claim and its result, and the number formats that measurements use."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field

from minmax.runs.records import Record

VERDICTS = {
    "replicated": "The claimed direction holds, and the paper's value is compatible with ours.",
    "partly": "The direction holds, but the value differs.",
    "not replicated": "The direction does not hold, and the data contradict the paper's value.",
    "inconclusive": "There are too few runs to tell.",
    "not run": "There is no record at the paper's settings.",
}

RecordsByVariant = dict[str, list[Record]]


@dataclass(frozen=True)
class Estimate:
    """A measured value, with an interval and the published value where they exist."""

    value: float
    low: float | None = None
    high: float | None = None
    published: float | None = None


@dataclass(frozen=True)
class ClaimResult:
    """The result of a claim or hypothesis. The field names are the keys of `minmax claims --json`.

    A rule sets `verdict`, `ours`, `note` and `estimates`. `evaluate_claim` sets the other fields.
    """

    id: str = field(default="", kw_only=True)
    verdict: str  # for a paper's claim, a key of VERDICTS
    ours: str  # the measurement, with 95% intervals in brackets
    note: str = ""  # p-values, caveats and missing seeds
    _: KW_ONLY
    estimates: dict[str, Estimate] = field(default_factory=dict)  # the numbers in `ours` and `note`, by name
    experiment: str = ""
    paper: str = ""  # the claim's statement
    seeds: int = 0  # the minimum seed count over the claim's subject variants
    command: str = ""
    cost: str = ""  # of `command`


@dataclass(frozen=True, kw_only=True)
class ClaimSpec:
    """A claim of a paper, and the rule that evaluates it."""

    id: str
    experiment: str
    statement: str
    rule_description: str
    rule: Callable[[RecordsByVariant], ClaimResult]
    subjects: tuple[str, ...]  # the variants that the claim is about
    baselines: tuple[str, ...] = ()  # the variants that the subjects are compared with
    min_seed_count: int  # per variant, except one that is deterministic and has a single run
    # If true, a seed counts only when every variant has it, and a single seed can refute the claim.
    applies_to_each_seed: bool = False
    steps: int = 0  # the iteration that the claim is about; 0 means the end of the run
    notebook: str = ""  # by default, the experiment's name
    dataset: str = ""  # the download that the experiment needs

    @property
    def required_variants(self) -> tuple[str, ...]:
        """The subjects and the baselines."""
        return self.subjects + self.baselines


def decide_verdict(direction_holds: bool, is_compatible: bool) -> str:
    """Return the verdict, given whether the claimed direction holds and the published value is compatible."""
    if direction_holds:
        return "replicated" if is_compatible else "partly"
    return "inconclusive" if is_compatible else "not replicated"


def format_count(count: int | str, noun: str) -> str:
    """Format a count, or a range of counts, with `noun` in the singular or the plural."""
    return f"{count} {noun}{'s' * (str(count) != '1')}"


def format_number(value: float, format_spec: str = ".3g") -> str:
    """Format `value` with a typographic minus sign."""
    return format(value, format_spec).replace("-", "−")


def format_range(values: Iterable[float], format_spec: str = ".3g") -> str:
    """Format the minimum and maximum of `values`, or one number if both format identically."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format_number(end, format_spec) for end in (ordered[0], ordered[-1])))
