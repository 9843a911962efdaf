# %% [markdown]
# # Does the cost depend on the dimension?
#
# In the problem $\min_x \max_y f(x, y)$, the **accept/reject** algorithm proposes a step of $x$, lets $y$
# respond by gradient ascent until its gradient norm is under $ε$, and accepts the step only if $f$ has then
# fallen by more than $δ$. It halts after $1/ω$ consecutive rejections. The `toys` notebook introduces it.
#
# **Claim** (Keswani et al., 2022). If $|f| \le b$ and $f$ is smooth, the algorithm halts after a number of
# **oracle calls** (evaluations of $f$ or of a gradient) that does not depend on the dimension $d$ of $x$ and
# $y$. This is a theorem of the paper. The experiment that measures it is ours.
#
# The idea is short. Each accepted proposal lowers $f$ by more than $δ$, which can happen at most $2b/δ$
# times, and fewer than $1/ω$ rejections lie between two acceptances. So the number of iterations is at most
# of order $b/(δω)$, in which $d$ does not appear.
#
# **Finding.** The number of calls does level off. But halting is not solving: in high dimension, Gaussian
# proposals halt almost at once, far from the solution, while gradient proposals reach it.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.

# %% tags=["parameters"]
lr = (0.1, 0.4)  # the learning rates of x's gradient proposal and of y's ascent
sigma = 0.3  # the root mean square length of a Gaussian proposal, at every dimension
eps = 0.001  # ε
delta = 0.001  # δ
max_rejections = 20  # 1/ω
dimensions = None  # such as (10, 100, 1000); None uses the default of `scale`
steps = None  # the maximum number of iterations; None uses the default of `scale`
seeds = None  # such as "0-9"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import minmax
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, make_legend_entry
from minmax.report.style import COLORS, GREY, INK, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("dimension", globals())
omega = 1 / max_rejections

# %% [markdown]
# ## The method, live
#
# A fair test needs a family of functions whose bound and smoothness are the same for every $d$. We put the
# paper's $F_1 = 4xy - 3x^2 - y^2$ in every coordinate, with weights $w_i$ from ½ to 1, and divide the sum so
# that it is bounded:
#
# $$f(x, y) = \frac{\sum_i w_i \left(4 x_i y_i - 3 x_i^2 - y_i^2\right)}{1 + \Vert(x, y)\Vert^2 / 10}.$$
#
# It is neither convex in $x$ nor concave in $y$. Its bound is $b = 10\,(2 + \sqrt{5})$, and its min-max value
# is 0, at the origin.


# %%
def f(x, y):
    weights = torch.linspace(0.5, 1, len(x))
    return weights @ (4 * x * y - 3 * x**2 - y**2) / (1 + (x @ x + y @ y) / 10)


# %% [markdown]
# The theorem allows any distribution of proposals, and we try two. A **gradient proposal** is a step down
# $\nabla_x f$, which `AcceptReject` takes when it has no `sigma`. A **Gaussian proposal** has a random
# direction. Its standard deviation per coordinate is divided by $\sqrt{d}$, so that its length stays the
# same. The start also has a random direction and a fixed length.

# %%
gradient_method = minmax.AcceptReject(lr=lr, eps=eps, delta=delta, omega=omega, compare="accepted")
live_dimensions = np.atleast_1d(dimensions or (10, 100, 10_000))[:3].tolist()
live_runs = {}
for d in live_dimensions:
    torch.manual_seed(0)
    x0, y0 = torch.nn.functional.normalize(torch.randn(2, d))
    methods = {"gradient": gradient_method, "gaussian": replace(gradient_method, sigma=sigma / d**0.5)}
    for variant, method in methods.items():
        live_runs[d, variant] = minmax.solve(f, 1.5 * x0, y0, method, steps=steps or 5000, seed=0, path=True)

rows = [(*key, run.status, run.steps, sum(run.calls.values()), run.value) for key, run in live_runs.items()]
pd.DataFrame(rows, columns=["d", "proposal", "status", "iterations", "calls", "value"]).round(4)

# %% [markdown]
# The decisions show what happens to Gaussian proposals. A random step of length $σ$ has a component of only
# about $σ/\sqrt{d}$ along the gradient, so its possible gain shrinks with $d$. The curvature of $f$ costs it
# an amount of order $σ^2$, whatever $d$ is. Once that cost dominates, every proposal is rejected.

# %%
figure, grid = plt.subplots(1, len(live_dimensions), figsize=(WIDTH, 2.2), sharey=True, squeeze=False)
for axes, d in zip(grid.flat, live_dimensions, strict=True):
    decisions = pd.DataFrame(live_runs[d, "gaussian"].history, columns=["value", "reference", "accepted"])
    gain, is_accepted = (decisions.reference - decisions.value)[1:], decisions.accepted[1:].astype(bool)
    axes.plot(gain[is_accepted], "o", color=COLORS["gaussian"], markersize=3, label="accepted")
    axes.plot(gain[~is_accepted], "x", color=GREY, markersize=3, label="rejected")
    axes.axhline(delta, color=INK, linestyle="--", linewidth=0.7, label="$δ$")
    axes.set(title=f"$d$ = {d:,}", xlabel="iteration")
grid[0, 0].set_ylabel("gain of a Gaussian proposal")
add_legend(figure, [], *grid[0, 0].lines)
notebook.show_figure(figure)

# %% [markdown]
# ## The runs
#
# Each run of the experiment solves the problem once at every dimension. A **variant** is the algorithm with
# one kind of proposal. `first_value` is $f$ after the first iteration, and `bound` is $b/(δω)$.

# %%
settings = {"lr": lr, "eps": eps, "delta": delta, "omega": omega, "gaussian.sigma": sigma}
settings |= {"dimensions": dimensions, "steps": steps}
results = run_experiment(
    "dimension", ["gradient", "gaussian"], seeds, settings, scale=scale, directory=notebook.runs_directory
)

numeric_columns = ["iterations", "calls", "first_value", "value", "bound"]
solves = results.metrics.explode(["d", "status", *numeric_columns], ignore_index=True)
solves = solves.astype({"d": int} | dict.fromkeys(numeric_columns, float))
means = solves.groupby(["variant", "d"], sort=False)[numeric_columns].mean()
means.round(3)

# %% [markdown]
# ## Analysis
#
# The bound says nothing about the quality of the end point: an algorithm whose proposals never help halts
# soonest of all. So the final value is drawn beside the cost. Lines are means over the seeds, and bands run
# from the lowest seed to the highest.

# %%
markers = {"gradient": "o", "gaussian": "s"}


def plot_metric(axes, metric, secondary_metric):
    for variant, group in solves.groupby("variant", sort=False):
        by_dimension, color = group.groupby("d"), COLORS[variant]
        summary = by_dimension[metric].agg(["min", "mean", "max"])
        axes.fill_between(summary.index, summary["min"], summary["max"], color=color, alpha=0.2, linewidth=0)
        axes.plot(summary["mean"], color=color, marker=markers[variant], markersize=3.5)
        axes.plot(by_dimension[secondary_metric].mean(), ":", color=color)
    axes.set(xlabel="dimension $d$", xscale="log")
    axes.set_xticks([], minor=True)


def add_line_legend(axes, labels, height):
    styles = zip(labels, ["-", ":", "--"], strict=True)
    entries = [make_legend_entry(label, GREY, linestyle=style) for label, style in styles]
    axes.legend(handles=entries, loc="center right", bbox_to_anchor=(1, height))


# %%
figure, (cost_axes, value_axes) = plt.subplots(1, 2, figsize=(WIDTH, 2.9))
plot_metric(cost_axes, "calls", "iterations")
cost_axes.axhline(solves.bound.max(), color=INK, linestyle="--", linewidth=0.7)
cost_axes.set(title="Cost until it halts", ylabel="count", yscale="log")
add_line_legend(cost_axes, ["oracle calls", "iterations", "bound on iterations, $b/(δω)$"], 0.72)

plot_metric(value_axes, "value", "first_value")
value_axes.axhline(0, color=INK, linestyle="--", linewidth=0.7)
value_axes.set(title="Value where it halts", ylabel="$f(x, y)$")
add_line_legend(value_axes, ["final", "after one iteration", "min-max value"], 0.35)

entries = [make_legend_entry(LABELS[name], COLORS[name], marker=markers[name]) for name in results.records]
add_legend(figure, [], *entries)
notebook.save_figure("dimension", figure, results)

# %% [markdown]
# ## Verdict
#
# The rule has two inputs. First, every run must halt within the bound. The bound is loose, so this is a weak
# test.

# %%
checks = solves.assign(has_halted=solves.status == "converged", bound_fraction=solves.calls / solves.bound)
checks.groupby("variant", sort=False).agg(
    solve_count=("has_halted", "size"),
    halted_count=("has_halted", "sum"),
    max_calls_over_bound=("bound_fraction", "max"),
)

# %% [markdown]
# Second, the calls must level off. Each entry below divides the mean calls at the largest dimension by those
# at dimension $d$. The rule reads one row, and allows a ratio of 1.1. Both choices are ours, and the table
# shows the outcome for any others: the test passes for every limit at or above the entries of a row.

# %%
mean_calls = means.calls.unstack("variant").sort_index()
(mean_calls.iloc[-1] / mean_calls).round(3)

# %%
notebook.show_verdicts(results, "dimension")

# %% [markdown]
# ## Things to try
#
# With `dimensions = (10, 100, 1000, 10000)`, each of these takes under a minute of one core.
#
# - Set `sigma = 0.03`. Shorter Gaussian proposals do better in low dimension. Do they in high dimension?
# - Set `delta = 0.00001`. The bound grows a hundredfold. Do the calls?
# - Set `max_rejections = 200`. More attempts barely help Gaussian proposals in high dimension.
