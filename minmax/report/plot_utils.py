"""Plotting helpers that several notebooks share."""

from collections.abc import Callable, Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from torch import Tensor

from minmax.report.style import COLORS, GREY, INK, LABELS, PALE, WIDTH
from minmax.results import Results

Range = tuple[float, float]


def make_legend_entry(label: str, color: str = INK, **line_options: Any) -> Line2D:
    """Return a line that exists only in a legend."""
    return Line2D([], [], label=label, color=color, **line_options)


def add_legend(figure: Figure, variants: Iterable[str], *entries: Any, column_count: int = 6) -> None:
    """Add a legend above the axes, with each variant's label and color and then `entries`."""
    handles = [make_legend_entry(LABELS[variant], COLORS[variant], linewidth=2) for variant in variants]
    figure.legend(handles=[*handles, *entries], loc="outside upper center", ncols=column_count)


def add_placeholder(axes: Axes, text: str) -> None:
    """Write in the middle of `axes` why it has no data."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GREY)


def format_iteration_axis(axes: Axes, last_step: float) -> None:
    """Label the horizontal axis with iterations from 0 to `last_step`."""
    axes.set(xlabel="iteration", xlim=(0, last_step))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def plot_contours(axes: Axes, f: Callable[[Tensor, Tensor], Tensor], x_range: Range, y_range: Range) -> None:
    """Draw contours of f at its quantiles, which show its flat regions as well as its steep ones."""
    x, y = torch.meshgrid(torch.linspace(*x_range, 90), torch.linspace(*y_range, 90), indexing="xy")
    values = f(x.double(), y.double()).numpy()
    levels = np.unique(np.quantile(values, np.linspace(0.03, 0.97, 16)))
    axes.contour(x.numpy(), y.numpy(), values, levels, colors=PALE, linewidths=0.6, zorder=0)
    axes.set(xlim=x_range, ylim=y_range, aspect="equal", xlabel="$x$ (minimises)")
    axes.spines[:].set_visible(True)
    if axes is axes.figure.axes[0]:
        axes.set_ylabel("$y$ (maximises)")


def plot_images(axes: Axes, images: np.ndarray) -> None:
    """Draw a square grid of uint8 images, given as (n, height, width) or (n, height, width, 3)."""
    side = int(np.sqrt(len(images)))
    padding = [(0, 0), (0, 1), (0, 1), (0, 0)][: images.ndim]
    padded = np.pad(images[: side * side], padding, constant_values=255)
    grid = np.vstack([np.hstack(list(row)) for row in np.split(padded, side)])[:-1, :-1]
    # Without interpolation a PDF stores each pixel once.
    axes.imshow(grid, cmap="gray", vmin=0, vmax=255, interpolation="none")
    axes.set(xticks=[], yticks=[], frame_on=False)


def plot_sample_grids(results: Results, seed_count: int) -> Figure:
    """Draw the final images of the lowest `seed_count` seeds, with a column for each variant."""
    row_count = min(seed_count, max(map(len, results.records.values()), default=1))
    column_count = max(1, len(results.records))
    height = row_count * (WIDTH / max(column_count, 3) + 0.1) + 0.2
    figure, grid = plt.subplots(row_count, column_count, figsize=(WIDTH, height), squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    if not results.records:
        add_placeholder(grid[0, 0], "no results")
    for column, (variant, group) in zip(grid.T, results.records.items(), strict=False):
        column[0].set_title(LABELS[variant])
        for axes, record in zip(column, group, strict=False):
            axes.set_xlabel(f"seed {record['seed']}", size=7, labelpad=2)
            images = results.get_samples(variant, record["seed"])
            if images is None:
                add_placeholder(axes, record["status"])
            else:
                plot_images(axes, images)
    return figure
