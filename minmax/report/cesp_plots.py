"""The plots and summaries that the notebooks on the networks of Adolphs et al. share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from minmax.claims import cesp
from minmax.claims.evidence import format_count
from minmax.experiments import get_full_seeds
from minmax.experiments.cesp_gan import SNAPSHOT_COUNT
from minmax.report.plot_utils import (
    add_legend,
    add_placeholder,
    format_iteration_axis,
    make_legend_entry,
    plot_images,
)
from minmax.report.style import COLORS, PALE, WIDTH
from minmax.results import Results
from minmax.runs.records import get_curve
from minmax.runs.seeds import format_seeds

SMOOTHING_FRACTION = 0.025  # the standard deviation of the Gaussian filter, as a fraction of a run
TAIL_METRICS = (
    "max_eig_y",
    "max_eig_y_power",
    "residual_y",
    "value",
    "accuracy",
    "diversity",
    "energy_distance",
)


def get_style(variant: str) -> tuple[str, str]:
    """Return the label and the color of the method that `variant` trains with."""
    if "gda" in variant:
        return "GDA", COLORS["gda"]
    if "power" in variant:
        return "CESP, power iteration", COLORS["cesp-power"]
    return "CESP, Lanczos", COLORS["cesp"]


def describe_missing_runs(results: Results, variants: Sequence[str]) -> str:
    """List the seeds of a full run of `variants` that `results` lacks, and the command that trains them."""
    parts = []
    for variant in variants:
        seeds = {record["seed"] for record in results.records.get(variant, [])}
        if missing_seeds := [s for s in get_full_seeds(results.experiment, variant) if s not in seeds]:
            parts.append(f"{variant} {format_seeds(missing_seeds)}")
    if not parts:
        return "No seed is missing."
    command = f"minmax figures --scale full --only {results.experiment}"
    return f"Seeds not run: {'; '.join(parts)}. To train them: {command}"


def add_method_legend(figure: Figure, results: Results, variants: Sequence[str], *entries: Any) -> None:
    """Add a legend with each variant's method and seed count, and then `entries`."""
    handles = []
    for variant in variants:
        (label, color), seed_count = get_style(variant), len(results.records.get(variant, []))
        status = format_count(seed_count, "seed") if seed_count else "not run"
        handles.append(make_legend_entry(f"{label} ({status})", color, linewidth=2))
    add_legend(figure, [], *handles, *entries, column_count=3 if len(handles) + len(entries) < 4 else 2)


def plot_metric(
    axes: Axes, results: Results, variants: Sequence[str], metric: str, smooth: bool = True
) -> None:
    """Draw a thin line for each run, and a thick one for each variant's mean. Only the means set the limits.

    Args:
        axes: where to draw.
        results: the runs.
        variants: those without a curve of `metric` are omitted.
        metric: the name of a curve.
        smooth: whether to apply a Gaussian filter to the mean, as the paper does for its GANs.
    """
    last_step = 0
    for variant in variants:
        runs = [run for run in results.records.get(variant, []) if metric in run["curves"]]
        if not runs:
            continue
        curves, color = [get_curve(run, metric) for run in runs], get_style(variant)[1]
        segments = [np.column_stack(curve) for curve in curves]
        lines = LineCollection(segments, colors=color, linewidths=0.4, alpha=0.3 / len(runs) ** 0.5)
        axes.add_collection(lines, autolim=False)
        mean = pd.concat([pd.Series(values, steps) for steps, values in curves]).groupby(level=0).mean()
        values = gaussian_filter1d(mean.to_numpy(), SMOOTHING_FRACTION * len(mean)) if smooth else mean
        axes.plot(mean.index, values, color=color, linewidth=1.4)
        last_step = max(last_step, runs[0]["settings"]["steps"])
    if last_step:
        axes.grid(axis="y", color=PALE, linewidth=0.5)
        format_iteration_axis(axes, last_step)
    else:
        add_placeholder(axes, "not run")
        axes.set(xticks=[], yticks=[])


def plot_curvature(results: Results, variants: Sequence[str]) -> tuple[Figure, dict[str, Axes]]:
    """Draw the paper's three plots, with the converged solver and a logarithmic scale beside them.

    Returns:
        The figure, and the axes of the paper's plots by metric.
    """
    panels = [
        ("min_eig_x_power", "$λ_x$ by the released power iteration"),
        ("min_eig_x", "$λ_x$ by the converged solver"),
        ("max_eig_y_power", "$λ_y$ by the released power iteration"),
        ("max_eig_y", "$λ_y$ by the converged solver"),
        ("grad_norm_squared", "Squared gradient norm"),
        ("grad_norm_squared", "Squared gradient norm, logarithmic scale"),
    ]
    figure, grid = plt.subplots(3, 2, figsize=(WIDTH, 5.8))
    for axes, (metric, title) in zip(grid.flat, panels, strict=True):
        plot_metric(axes, results, variants, metric)
        axes.set_title(title)
    if grid[2, 1].lines:
        grid[2, 1].set_yscale("log")
    return figure, {metric: axes for axes, (metric, _) in zip(grid[:, 0], panels[::2], strict=True)}


def plot_outcome(results: Results, variants: Sequence[str]) -> Figure:
    """Draw f, the discriminator's accuracy, and the samples' diversity and energy distance over time."""
    titles = {
        "value": "Objective $f$ (−1.39: a balanced game)",
        "accuracy": "Discriminator's accuracy (0.5: chance)",
        "diversity": "Sample diversity (0: one image)",
        "energy_distance": "Energy distance to real images (lower is better)",
    }
    figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 4.2))
    for axes, (metric, title) in zip(grid.flat, titles.items(), strict=True):
        plot_metric(axes, results, variants, metric)
        axes.set_title(title)
    grid[0, 0].set_ylim(-1.5, 0.03)  # both ranges include the values of a balanced game
    grid[0, 1].set_ylim(0.45, 1.01)
    add_method_legend(figure, results, variants)
    return figure


def plot_sample_history(results: Results, variants: Sequence[str]) -> Figure:
    """Draw a row of generated images for each variant's lowest seed, with a column for each snapshot."""
    height = len(variants) * (WIDTH / SNAPSHOT_COUNT + 0.1)
    figure, grid = plt.subplots(len(variants), SNAPSHOT_COUNT, figsize=(WIDTH, height), squeeze=False)
    for row, variant in zip(grid, variants, strict=True):
        record = next(iter(results.records.get(variant, [])), None)
        row[0].set_ylabel(get_style(variant)[0] + (f"\nseed {record['seed']}" if record else ""))
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        if not record or not record["samples"]:
            add_placeholder(row[0], record["status"] if record else "not run")
            continue
        for axes, step in zip(row, record["samples"], strict=False):
            images = results.get_samples(variant, name=step)
            assert images is not None
            plot_images(axes, images)
            axes.set_title(f"iteration {int(step):,}", size=7, pad=2)
    return figure


def summarize_runs(results: Results, tail_fraction: float, curvature_fraction: float = 1.0) -> pd.DataFrame:
    """Summarise each run of a GAN as the claims' rules do. A run that diverged, or lacks a curve, has NaN.

    Args:
        results: the runs.
        tail_fraction: the final fraction of a run over which each of `TAIL_METRICS` gets its median.
        curvature_fraction: the final fraction of a run over which max(−λx, 0) is averaged.

    Returns:
        A row for each run, indexed by variant and seed.
    """
    rows = [
        [
            run["method"],
            run["seed"],
            cesp.compute_gradient_ratio(run),
            cesp.compute_negative_curvature(run, "min_eig_x", curvature_fraction),
            cesp.compute_negative_curvature(run, "min_eig_x_power", curvature_fraction),
            *(cesp.compute_tail_median(run, name, tail_fraction) for name in TAIL_METRICS),
        ]
        for run in results.list_records()
    ]
    columns = ["variant", "seed", "gradient_ratio", "curvature", "curvature_power", *TAIL_METRICS]
    return pd.DataFrame(rows, columns=columns).set_index(["variant", "seed"]).astype(float)


def tabulate_means(summary: pd.DataFrame, variants: Sequence[str], titles: dict[str, str]) -> pd.DataFrame:
    """Average the rows of `summary` over each variant's seeds.

    Args:
        summary: a row for each run, indexed by variant and seed.
        variants: the rows of the result, including those without runs.
        titles: the columns of `summary` to keep, with their titles.

    Returns:
        A table with each variant's method, its number of finished runs, and the means.
    """
    groups = summary[list(titles)].dropna(how="all").groupby("variant")
    table = groups.mean().reindex(variants).rename(columns=titles)
    table.insert(0, "Runs", groups.size().reindex(variants, fill_value=0))
    table.insert(0, "Method", [get_style(variant)[0] for variant in variants])
    return table
