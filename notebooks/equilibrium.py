# %% [markdown]
# # Is the end point an equilibrium?
#
# In the problem $\min_x \max_y f(x, y)$, the **accept/reject** algorithm proposes a random step of $x$, lets
# $y$ respond by gradient ascent, and accepts the step only if $f$ has then fallen by more than $δ$. It halts
# after $1/ω$ consecutive rejections. The `toys` notebook introduces it.
#
# **Claim** (Keswani et al., 2022). The algorithm returns an **$(ε, δ, ω, Q)$-equilibrium**, where $Q$ is the
# distribution of the proposals. That is a point with two properties:
#
# 1. $y$ has stopped ascending: $\Vert\nabla_y f\Vert \le ε$.
# 2. A proposal from $Q$, after the response of $y$, lowers $f$ by more than $δ$ with probability at most $ω$.
#
# This is a theorem of the paper. The experiment that measures it is ours.
#
# **Finding.** Most end points are equilibria and a few are not, which is what halting after exactly $1/ω$
# rejections can be expected to give.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.

# %% tags=["parameters"]
sigma = 0.5  # σ: Q is Gaussian with this standard deviation
eps = 0.001  # ε
delta = 0.03  # δ
max_rejections = 21  # 1/ω
start = (5.5, 5.5)  # (x, y)
proposals = None  # the number of new proposals that test each end point; None uses the default of `scale`
steps = None  # the maximum number of iterations; None uses the default of `scale`
seeds = None  # such as "0-9"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm

import minmax
from minmax.claims.stats import Proportion
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder
from minmax.report.style import COLORS, GREY, INK, WIDTH
from minmax.results import run_experiment

notebook = Notebook("equilibrium", globals())
omega = 1 / max_rejections

# %% [markdown]
# ## The method, live
#
# We run the algorithm on the paper's function $F_1$, whose min-max point is the origin.


# %%
def f1(x, y):
    return -3 * x**2 - y**2 + 4 * x * y


method = minmax.AcceptReject(lr=0.05, sigma=sigma, eps=eps, delta=delta, omega=omega, compare="accepted")
result = minmax.solve(f1, *start, method, steps=steps or 400, seed=0, path=True)
print(f"{result.status} after {result.steps} iterations at x = {result.x:.3f}, y = {result.y:.3f}")

# %% [markdown]
# `minmax.certify` tests both properties at any point. It draws new proposals, independent of those of the
# run, and counts the improvements. From the count it computes a 95% confidence interval (Wilson's) for their
# probability. The point is **certified** (`True`) if the interval lies under $ω$. It is **refuted** (`False`)
# if the interval lies above $ω$ or the gradient exceeds $ε$. Otherwise it is **undecided** (`None`).
#
# On $F_1$ the count can be checked. The best response is $y = 2x$, where $F_1 = x^2$. So a proposal $x'$
# improves exactly if $|x'| < \sqrt{x^2 - δ}$, and the probability of that is a Gaussian integral.


# %%
def compute_exact_probability(x):
    """Return the probability that a proposal from x lowers max_y F1 by more than delta."""
    limit = np.sqrt(np.maximum(x**2 - delta, 0))
    return norm.cdf(limit, x, sigma) - norm.cdf(-limit, x, sigma)


# %%
certificates = {}
for label, index in {"after one iteration": min(1, result.steps), "end point": result.steps}.items():
    x, y = result.path_x[index], result.path_y[index]
    certificate = minmax.certify(f1, x, y, method=method, proposals=proposals or 100, seed=0)
    certificates[label] = {
        "x": f"{x:.3f}",
        "‖∇y f‖": f"{certificate.grad_norm_y:.2g}",
        "improvements": f"{certificate.improved} of {certificate.proposals}",
        "95% interval": "{:.3f} to {:.3f}".format(*certificate.interval),
        "exact probability": f"{compute_exact_probability(float(x)):.3f}",
        "is_equilibrium": certificate.is_equilibrium,
    }
pd.DataFrame(certificates)

# %% [markdown]
# Halting is itself a statistical test, and a weak one. At a point where a proposal improves with probability
# $p$, the next $1/ω$ proposals all fail with probability $(1 - p)^{1/ω}$. For $p = ω$ that is about $1/e$. So
# some runs must halt at points that are not equilibria, though seldom with $p$ far above $ω$.

# %%
multiples = pd.Index([0.5, 1, 2, 3, 5], name="p / ω")
halting_probability = (1 - np.minimum(multiples * omega, 1)) ** max_rejections
pd.DataFrame({"probability of halting there": halting_probability}, index=multiples).round(3)

# %% [markdown]
# ## The runs
#
# These are the accept/reject runs of the `toys` notebook, on $F_1$ and on
# $F_3 = \left(4x^2 - (y - 3x + 0.05x^3)^2 - 0.1y^4\right) e^{-(x^2 + y^2)/100}$. Each run that halted called
# `certify` at its end point. The paper's $F_2$ is omitted, because $y$ ascends without bound on it.

# %%
settings = {"sigma": sigma, "eps": eps, "delta": delta, "omega": omega, "start": start}
settings |= {"proposals": proposals, "steps": steps}
results = run_experiment("toys", "stated", seeds, settings, scale=scale, directory=notebook.runs_directory)

# %%
names, columns = ["F1", "F3"], ["x", "grad_norm_y", "improved"]
metrics = results.metrics.set_index("seed")
by_function = {
    name: metrics.reindex(columns=[f"{name}.{column}" for column in columns]).set_axis(columns, axis=1)
    for name in names
}
end_points = pd.concat(by_function, names=["function"]).dropna(subset="improved").reset_index()

proposal_count = results.settings.get("stated", {}).get("proposals", 1)
intervals = [Proportion(int(count), proposal_count).wilson_interval for count in end_points.improved]
end_points["probability"] = end_points.improved / proposal_count
end_points[["lower", "upper"]] = np.reshape(intervals, (-1, 2))
end_points

# %% [markdown]
# ## Analysis
#
# ### Both properties, at each end point
#
# The dashed lines are the limits that the theorem states. The gradient is just under $ε$ by construction,
# because the ascent stops as soon as it gets there.

# %%
color = COLORS["stated"]
figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 3.7), sharex="col", sharey="row", height_ratios=(2, 1))
for (top, bottom), name in zip(grid.T, names, strict=True):
    points = end_points[end_points.function == name].sort_values("probability", kind="stable")
    ranks = np.arange(1, len(points) + 1)
    top.plot(ranks, points.probability, "o", color=color, markersize=2, label="measured")
    top.vlines(ranks, points.lower, points.upper, color=color, alpha=0.35, label="95% interval")
    bottom.plot(ranks, points.grad_norm_y, "o", color=color, markersize=2)
    for axes, limit, symbol in (top, omega, "$ω$"), (bottom, eps, "$ε$"):
        axes.axhline(limit, color=INK, linestyle="--", linewidth=0.7, label="the theorem's limit")
        axes.text(1.01, limit, symbol, transform=axes.get_yaxis_transform(), va="center")
    top.set_title(f"$F_{name[1]}$")
    bottom.set(xlabel="end points, in order of that probability", xlim=(0, len(points) + 1))
    bottom.locator_params(axis="x", nbins=5, integer=True, steps=[1, 2, 5, 10])
    if points.empty:
        add_placeholder(top, "no run halted")
grid[0, 0].set_ylabel("probability that a new\nproposal improves by $δ$")
grid[1, 0].set(ylabel=r"$\Vert\nabla_y f\,\Vert$", ylim=(0, 1.2 * grid[1, 0].get_ylim()[1]))
figure.align_ylabels()
add_legend(figure, [], *grid[0, 0].get_legend_handles_labels()[0])
notebook.save_figure("equilibrium", figure, results)


# %%
def count_outcomes(points, limit):
    """Return how many end points are certified, undecided and refuted against the probability `limit`."""
    is_refuted = (points.grad_norm_y > eps) | (points.lower > limit)
    is_certified = ~is_refuted & (points.upper <= limit)
    is_undecided = ~is_refuted & ~is_certified
    return {"Certified": is_certified.sum(), "Undecided": is_undecided.sum(), "Refuted": is_refuted.sum()}


rows = []
for name in names:
    points = end_points[end_points.function == name]
    row = {"Function": name, "Halted": f"{len(points)}/{len(metrics)}"}
    row |= {
        "‖∇y f‖ ≤ ε": (points.grad_norm_y <= eps).sum(),
        "Median probability": points.probability.median(),
    }
    rows.append(row | count_outcomes(points, omega))
note = (
    "The probability is that of a fresh proposal improving by δ. An end point is certified if its 95% "
    "interval lies under ω, and refuted if it lies above or if ‖∇y f‖ exceeds ε."
)
notebook.save_table("equilibrium-table", pd.DataFrame(rows), results, note=note)

# %% [markdown]
# ### Against the exact probability
#
# On $F_1$ every measurement can be compared with the formula. The probability is exactly zero for
# $|x| \le \sqrt{δ}$. The end points above the dashed line are the runs that halted early.

# %%
points = end_points[end_points.function == "F1"]
x_grid = np.linspace(0, 1.1 * max([2 * delta**0.5, *points.x.abs()]), 400)
figure, axes = plt.subplots(figsize=(WIDTH, 2.3))
axes.plot(x_grid, compute_exact_probability(x_grid), color=GREY, label="exact")
axes.plot(points.x.abs(), points.probability, "o", color=color, markersize=3, label="measured")
axes.axhline(omega, color=INK, linestyle="--", linewidth=0.7, label="$ω$")
axes.set(xlabel="$|x|$ at the end point", ylabel="probability of an improvement")
add_legend(figure, [], *axes.lines)
notebook.show_figure(figure)

# %% [markdown]
# ## Verdict
#
# The verdict pools both functions and tests against $ω$, which is the row 1 below. The other rows show how
# the counts move with a stricter or a looser limit on the probability.

# %%
counts = [count_outcomes(end_points, multiple * omega) for multiple in multiples]
pd.DataFrame(counts, index=multiples.rename("limit / ω"))

# %%
notebook.show_verdicts(results, "equilibrium")

# %% [markdown]
# ## Things to try
#
# Each of these takes about a minute of one core with `seeds = "0-9"`.
#
# - Set `max_rejections = 5`. The runs halt sooner and further out, and the guarantee is weaker to match.
# - Set `sigma = 0.001`. End points far from the origin are certified: an equilibrium is relative to $Q$, and
#   need not be near a min-max point.
# - Set `proposals = 50`. No point can be certified, since even without any improvement the interval lies
#   under $ω$ only with at least $3.84/ω$ proposals.
