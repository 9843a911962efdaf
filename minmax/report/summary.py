"""The summary figure: each claim's main value with its interval, beside the published value."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minmax.claims.evidence import ClaimResult, Estimate, format_number
from minmax.claims.stats import format_estimate
from minmax.report import style

# What each claim's "headline" estimate measures, by paper. A label that ends in "(%)" marks a fraction.
HEADLINE_LABELS = {
    "Accept/reject (Keswani et al., 2022)": {
        "toy-f1": "2-D example 1: reaches the solution (%)",
        "toy-f2": "2-D example 2: has no solution; diverges (%)",
        "toy-f3": "2-D example 3: reaches the solution (%)",
        "equilibrium": "End points that satisfy the theorem (%)",
        "dimension": "Evaluations at 10⁶ dimensions / at 10⁴",
        "mixture-released": "Mixture: all four modes, authors' code (%)",
        "mixture-stated": "Mixture: all four modes, stated rule (%)",
        "mixture-baselines": "Mixture: all four modes, best baseline (%)",
        "mnist-released": "MNIST: both digits, authors' code (%)",
        "mnist-annealed": "MNIST: both digits, authors' annealed code (%)",
        "mnist-stated": "MNIST: both digits, stated rule (%)",
        "cifar-5000": "CIFAR-10: lead over a baseline, step 5,000",
        "cifar-25000": "CIFAR-10: the same, step 25,000",
        "cifar-50000": "CIFAR-10: the same, step 50,000",
        "cifar-spread": "CIFAR-10: variation between runs / GDA's",
    },
    "CESP (Adolphs et al., 2019)": {
        "cesp-undesired": "2-D: GDA ends at a non-solution (%)",
        "cesp-noise": "2-D: GDA still does, with strong noise (%)",
        "cesp-escapes": "2-D: CESP ends at the solution (%)",
        "cesp-one-step": "2-D: one step leaves the non-solution (%)",
        "cesp-robust": "Robust classifier: smallest eigenvalue in x",
        "cesp-gan-gradient": "GAN: GDA's squared gradient, final / peak",
        "cesp-gan-x": "GAN: CESP's gain in the smallest eigenvalue",
        "cesp-gan-y": "GAN: largest eigenvalue in y, with GDA",
        "cesp-gan-two-loss": "GAN with two losses: CESP's gain",
    },
}
VERDICT_COLORS = {"replicated": "#00704f", "partly": "#8a6000", "not replicated": "#b43c00"}
# Horizontal positions, as fractions of the figure's width.
SCALE_START, SCALE_END, PUBLISHED_COLUMN, MEASURED_COLUMN, VERDICT_COLUMN = 0.385, 0.545, 0.62, 0.64, 0.885
PUBLISHED_MARKER: dict[str, Any] = {"marker": "D", "ms": 5.5, "mfc": "white", "color": style.INK}
MEASURED_MARKER: dict[str, Any] = {"marker": "o", "ms": 3.5, "color": "#0072B2"}
FOOTER = (
    "Partly: the direction holds, but the value differs. Verdicts allow for the paper's own sampling error.\n"
    "Brackets and bars: 95% intervals, or ranges over seeds for the GAN's gradient and largest eigenvalue.\n"
    "Percentages share a scale; other rows have their own, with a tick at 0. A dash: no number is published."
)


def draw_summary(results: Iterable[ClaimResult]) -> Figure:
    """Draw one row for each claim. Call it with the plot style of `style.RC_PARAMS` in effect."""
    results_by_id = {result.id: result for result in results}
    row_count = sum(len(labels) + 1.5 for labels in HEADLINE_LABELS.values()) + 2.6
    figure = Figure((style.WIDTH, 0.165 * row_count))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.01, 0, 0.98, 1), xlim=(0, 1), ylim=(row_count, 0))
    axes.set_axis_off()
    y = 0.7
    for title, labels in HEADLINE_LABELS.items():
        axes.text(0, y, title, weight="bold", va="center")
        axes.text(PUBLISHED_COLUMN, y, "◇ Paper", ha="right", va="center")
        axes.text(MEASURED_COLUMN, y, "● Here", va="center", color=MEASURED_MARKER["color"])
        axes.text(VERDICT_COLUMN, y, "Verdict", va="center")
        axes.axhline(y + 0.5, color=style.INK, lw=0.6)
        for claim_id, label in labels.items():
            y += 1
            result = results_by_id[claim_id]
            color = VERDICT_COLORS.get(result.verdict, style.GREY)
            axes.text(0, y + 0.1, label, size=7, va="center")
            axes.text(VERDICT_COLUMN, y + 0.1, result.verdict, size=7, va="center", color=color)
            if estimate := result.estimates.get("headline"):
                _draw_estimate(axes, y + 0.1, estimate, is_fraction=label.endswith("(%)"))
        y += 1.5
    axes.text(0, y - 0.4, FOOTER, size=7, va="top", color=style.GREY)
    return figure


def _draw_estimate(axes: Axes, y: float, estimate: Estimate, is_fraction: bool) -> None:
    values = [value for value in (0, *astuple(estimate)) if value is not None]
    low, high = (0, 1) if is_fraction else (min(values), max(values))

    def get_position(value: float) -> float:
        return SCALE_START + (SCALE_END - SCALE_START) * (value - low) / (high - low or 1)

    axes.plot([SCALE_START, SCALE_END], [y, y], color=style.PALE, lw=0.6)
    if not is_fraction:
        axes.plot(get_position(0), y, marker="|", ms=7, color=style.GREY)
    format_spec, factor = (".0f", 100) if is_fraction else (".2g", 1)
    published_text = "–"
    if estimate.published is not None:
        axes.plot(get_position(estimate.published), y, mew=0.8, **PUBLISHED_MARKER)
        published_text = format_number(factor * estimate.published, format_spec)
    if estimate.low is not None and estimate.high is not None:
        ends = [get_position(estimate.low), get_position(estimate.high)]
        axes.plot(ends, [y, y], color=MEASURED_MARKER["color"], lw=1.5)
    axes.plot(get_position(estimate.value), y, **MEASURED_MARKER)
    axes.text(PUBLISHED_COLUMN, y, published_text, size=7, ha="right", va="center")
    axes.text(MEASURED_COLUMN, y, format_estimate(estimate, format_spec, factor), size=7, va="center")
