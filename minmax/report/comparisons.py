"""The table of exploratory comparisons that two notebooks show."""

from minmax.claims.ablation import Contrast, RecordsByExperiment, compare_variants
from minmax.claims.stats import ALPHA, POINTS_FORMAT, format_estimate


def format_comparisons(contrasts: list[Contrast], runs: RecordsByExperiment, alpha: float = ALPHA) -> str:
    """Format a family of `contrasts` as a Markdown table. `alpha` applies to the corrected p-values."""
    comparisons = compare_variants(contrasts, runs)
    lines = [
        "| Problem | Variant − baseline | Metric | Seeds | Difference | p | Holm p | Result |",
        "|:--|:--|:--|--:|--:|--:|--:|:--|",
    ]
    for contrast in contrasts:
        cells = [contrast.experiment, f"`{contrast.variant}` − `{contrast.baseline}`", f"`{contrast.metric}`"]
        if comparison := comparisons.get(contrast):
            number_format = ("+.1f", 1) if contrast.metric == "modes" else (POINTS_FORMAT, 100)
            cells += [str(comparison.seed_count), format_estimate(comparison.difference, *number_format)]
            cells += [f"{comparison.p_value:.2g}", f"{comparison.corrected_p_value:.2g}"]
            cells.append("**significant**" if comparison.corrected_p_value < alpha else "not significant")
        else:
            cells += ["0", "", "", "", "**not run**"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
