"""The paths of several methods over the contours of a function of two numbers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minmax.adapters.players import as_tensor
from minmax.adapters.problem import Function, Problem
from minmax.keys import Key
from minmax.methods.base import Method
from minmax.solver import solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GRID_SIZE = 60  # points along each axis at which f is evaluated for the contours
FOREGROUND_COLOR, CONTOUR_COLOR = "#222222", "#dddddd"
METHOD_COLORS = {  # by class name, from colorblind-safe palettes
    "GDA": "#D55E00",
    "OMD": "#CC79A7",
    "Extragradient": "#E69F00",
    "Unrolled": "#999933",
    "AcceptReject": "#0072B2",
    "CESP": "#009E73",
}


def plot(
    f: Function,
    x0: Any,
    y0: Any,
    methods: Method | Sequence[Method] | Mapping[str, Method],
    steps: int = 400,
    *,
    seed: int = 0,
    limits: Sequence[Sequence[float]] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Solve from (x0, y0) with each method, and draw the paths. The legend says how each run ended.

    Args:
        f, x0, y0, steps, seed: as for `solve`. `x0` and `y0` are each one number.
        methods: a list, or a dict from labels to methods.
        limits: ((left, right), (bottom, top)). By default they contain the paths that do not diverge.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    from matplotlib import pyplot

    methods = [methods] if isinstance(methods, Method) else methods
    labels = list(methods) if isinstance(methods, Mapping) else [type(method).__name__ for method in methods]
    methods = list(methods.values() if isinstance(methods, Mapping) else methods)
    x0, y0 = as_tensor("x0", x0), as_tensor("y0", y0)
    if x0.numel() != 1 or y0.numel() != 1:
        raise ValueError(f"x0 and y0 must each be one number, not {x0.numel()} and {y0.numel()}")
    if not methods:
        raise ValueError("methods must hold at least one method")
    if limits is not None and not (np.shape(limits) == (2, 2) and (np.diff(limits) > 0).all()):
        raise ValueError(f"limits must be ((left, right), (bottom, top)), not {limits!r}")

    results = [solve(f, x0, y0, method, steps, seed=seed, path=True) for method in methods]
    coordinates: list[Any] = [(result.path_x, result.path_y) for result in results]
    paths = [np.array([xs.ravel().tolist(), ys.ravel().tolist()]).T for xs, ys in coordinates]
    if limits is None:
        limits = _compute_limits(paths, [result.status in ("diverged", "unbounded") for result in results])
    xs, ys = (np.linspace(low, high, GRID_SIZE) for low, high in limits)
    with Problem(f, x0, y0) as problem:
        game, key = problem.create_game(), Key(seed)
        columns, rows = x0.new_tensor(xs).view(-1, 1), y0.new_tensor(ys).view(-1, 1)
        # Point by point, because f need not broadcast.
        values = np.ma.masked_invalid([[float(game.value(x, y, key)) for x in columns] for y in rows])

    ax = ax or pyplot.subplots(layout="constrained")[1]
    if values.count() and np.ptp(values.compressed()):
        # Quantiles spread the lines evenly, however steep f becomes.
        levels = np.unique(np.quantile(values.compressed(), np.linspace(0.03, 0.97, 18)))
        ax.contour(xs, ys, values, levels, colors=CONTOUR_COLOR, linewidths=0.8, linestyles="solid")
    colors = [METHOD_COLORS.get(type(method).__name__, FOREGROUND_COLOR) for method in methods]
    for i, (label, result, path) in enumerate(zip(labels, results, paths, strict=True)):
        linestyle = ("-", "--", ":", "-.")[colors[:i].count(colors[i]) % 4]
        style: dict[str, Any] = {"color": colors[i], "linestyle": linestyle, "marker": "o", "markevery": [-1]}
        ax.plot(*path.T, label=f"{label}: {result.status.replace('_', ' ')}", **style)
    ax.plot(*paths[0][0], "s", color=FOREGROUND_COLOR, label="start")
    ax.set(xlim=limits[0], ylim=limits[1], xlabel="x (minimises)", ylabel="y (maximises)")
    ax.legend()
    return ax


def _compute_limits(paths: list[np.ndarray], diverged: list[bool]) -> list[list[float]]:
    """Return a bounding box of `paths`, which excludes the distant points of those that diverged."""
    bounded = [path[:1] if has_diverged else path for path, has_diverged in zip(paths, diverged, strict=True)]
    radius, points = 2 * max(1, abs(np.concatenate(bounded)).max()), np.concatenate(paths)
    visible = points[abs(points).max(1) <= radius]
    low, high = visible.min(0), visible.max(0)
    margin = 0.15 * (high - low).max() or 1.0
    return np.stack([low - margin, high + margin], 1).tolist()
