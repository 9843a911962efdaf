# %% [markdown]
# # Three functions on which gradient methods miss the min-max
#
# A **min-max problem** asks for $\min_x \max_y f(x, y)$. The player $x$ minimises $f$, knowing that the
# player $y$ then responds by maximising it. The usual method is **gradient descent-ascent (GDA)**, in which
# $x$ steps down its gradient while $y$ steps up its own. **Optimistic mirror descent (OMD)** is GDA along
# twice the current gradient minus the previous one. **Accept/reject** proposes a step of $x$, lets $y$
# respond, and keeps the step only if $f$ is then lower than before.
#
# **Claim** (Keswani et al., 2022). Accept/reject reaches the global min-max point of $F_1$ and $F_3$ below,
# where GDA and OMD diverge or cycle. $F_2$ has no min-max point, since $y$ can ascend without bound.
# Accept/reject detects that, while GDA and OMD converge to a point that solves nothing.
#
# **Finding.** All three parts replicate. But GDA also solves $F_1$ and $F_3$ when $y$ takes several steps per
# iteration, so these functions do not show that the acceptance test is what helps.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.

# %% tags=["parameters"]
lr = 0.05  # the learning rate of every gradient step
sigma = 0.5  # σ: the standard deviation of a proposal
eps = 0.001  # ε: y ascends until its gradient norm is under this
delta = 0.03  # δ: a proposal is accepted if it lowers f by more than this
max_rejections = 21  # 1/ω: accept/reject halts after this many consecutive rejections
k = 6  # the ascent steps per iteration of our control
start = (5.5, 5.5)  # (x, y)
deltas = (0.3, 0.03, 0.003, 0.0003)  # the values of δ in the sweep
radius = 0.5  # a run has reached the origin if it ends within this distance
steps = None  # the maximum number of iterations; None uses the default of `scale`
seeds = None  # of accept/reject, such as "0-9"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
from dataclasses import asdict, replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import minmax
from minmax.claims.theory import ORIGIN_RADII
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder, make_legend_entry, plot_contours
from minmax.report.style import COLORS, GREY, INK, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("toys", globals())
omega = 1 / max_rejections
max_steps = steps or 400

# %% [markdown]
# ## The method, live
#
# $$F_1 = -3x^2 - y^2 + 4xy, \qquad F_2 = 3x^2 + y^2 + 4xy,$$
#
# $$F_3 = \left(4x^2 - (y - 3x + 0.05x^3)^2 - 0.1y^4\right) e^{-(x^2 + y^2)/100}.$$
#
# An objective is ordinary PyTorch: it takes two tensors and returns a scalar.


# %%
def f1(x, y):
    return -3 * x**2 - y**2 + 4 * x * y


def f2(x, y):
    return 3 * x**2 + y**2 + 4 * x * y


def f3(x, y):
    return (4 * x**2 - (y - 3 * x + 0.05 * x**3) ** 2 - 0.1 * y**4) * torch.exp(-(x**2 + y**2) / 100)


functions = {"F1": f1, "F2": f2, "F3": f3}

# %% [markdown]
# $F_1$ can be solved by hand. The best response of $y$ is $y = 2x$, where $F_1 = x^2$, so the min-max point
# is the origin. With $y$ held fixed, however, $F_1$ is *concave* in $x$, so a gradient step can lead $x$ away
# from it. What $x$ should minimise is the value *after* the response of $y$.
#
# ### Accept/reject, written out
#
# 1. **Propose** $x' = x + Δ$, where $Δ$ is Gaussian with standard deviation $σ$.
# 2. **Respond**: $y$ takes gradient steps up $f(x', ·)$ until its gradient norm is under $ε$.
# 3. **Accept** the new pair if $f$ is more than $δ$ below the last accepted value. Otherwise **reject** it
#    and keep the old pair. The first proposal is always accepted.
# 4. **Halt** after $1/ω$ consecutive rejections.
#
# The accepted values only decrease, so the algorithm cannot cycle, and on a bounded $f$ it must halt.


# %%
def compute_response(f, x, y):
    """Return the point that gradient ascent on f(x, ·) reaches from y, in at most 1,000 steps."""
    for _ in range(1000):
        gradient = torch.autograd.functional.jacobian(lambda y: f(x, y), y)
        if not gradient.norm() >= eps:
            break
        y = y + lr * gradient
    return y


# %%
torch.manual_seed(0)
x, y = torch.tensor(start, dtype=torch.float64)
accepted_value, rejection_count = torch.inf, 0
for _ in range(max_steps):
    proposed_x = x + sigma * torch.randn_like(x)
    proposed_y = compute_response(f1, proposed_x, y)
    value = f1(proposed_x, proposed_y)
    if value < accepted_value - delta:
        x, y, accepted_value, rejection_count = proposed_x, proposed_y, value, 0
    else:
        rejection_count += 1
    if rejection_count == max_rejections:
        break
print(f"x = {x:.3g}, y = {y:.3g}, f = {accepted_value:.3g}")

# %% [markdown]
# ### The same algorithm, from the library
#
# `minmax.AcceptReject` holds the settings and `minmax.solve` runs it. It draws other random numbers than the
# loop above, and it also detects an unbounded ascent. `compare="accepted"` selects the test of step 3. The
# default test repeats the ascent from the unmoved $x$, which matters only if $f$ is noisy or $y$ stops early.
# `path=True` keeps every iterate and every decision.

# %%
accept_reject = minmax.AcceptReject(lr=lr, sigma=sigma, eps=eps, delta=delta, omega=omega, compare="accepted")
result = minmax.solve(f1, *start, accept_reject, steps=max_steps, seed=0, path=True)
print(f"{result.status} after {result.steps} iterations at x = {result.x:.3f}, y = {result.y:.3f}")

decisions = pd.DataFrame(result.history, columns=["value", "reference", "accepted"]).astype(float)
decisions = decisions.assign(accepted=decisions.accepted == 1, x=result.path_x[1:], y=result.path_y[1:])
decisions.head(8)

# %% [markdown]
# `value` is $f$ after the response to a proposal, `reference` is the last accepted value, and `x` and `y` are
# the pair that was kept. The run ends with the $1/ω$ rejections that halt it.

# %%
figure, axes = plt.subplots(figsize=(WIDTH, 2.3))
accepted, rejected = decisions[decisions.accepted], decisions[~decisions.accepted]
axes.plot(decisions.reference, color=GREY, drawstyle="steps-pre", label="last accepted value")
axes.plot(accepted.value, "o", color=COLORS["stated"], label="accepted proposal")
axes.plot(rejected.value, "x", color=INK, label="rejected proposal")
axes.set(xlabel="iteration", ylabel="$F_1$ after the response of $y$")
axes.set_yscale("symlog", linthresh=0.01)
add_legend(figure, [], *axes.lines)
notebook.show_figure(figure)

# %% [markdown]
# ### Every method on every function, and our control
#
# Accept/reject differs from GDA in two ways: it tests each step, and it lets $y$ ascend much further. To
# separate them we add a **control**, which is not in the paper's figure: GDA with $k$ ascent steps per
# iteration and no test. Keswani et al. use it, with $k = 6$, as a baseline in their Gaussian mixture
# experiment. `stated` is accept/reject as its authors state it, which is the algorithm above. An **oracle
# call** is one evaluation of $f$ or of one player's gradient.

# %%
methods = {
    "stated": accept_reject,
    "gda": minmax.GDA(lr=lr),
    "omd": minmax.OMD(lr=lr),
    "gda-k6": minmax.GDA(lr=lr, k=k),
}
labels = LABELS | {"gda-k6": f"Our control: GDA, k = {k}"}
live_runs = {
    (name, variant): minmax.solve(f, *start, method, steps=max_steps, seed=0, path=True)
    for name, f in functions.items()
    for variant, method in methods.items()
}
rows = [
    (name, labels[variant], run.status, f"{torch.hypot(run.x, run.y):.2g}", sum(run.calls.values()))
    for (name, variant), run in live_runs.items()
]
pd.DataFrame(rows, columns=["function", "method", "status", "distance from the origin", "oracle calls"])

# %% [markdown]
# At the default settings the control ends closer to the origin of $F_1$ and $F_3$ than accept/reject does.
# The claim stands as made, since it is about GDA with one ascent step. But the comparison shows the benefit
# of more ascent, and it is no evidence that the acceptance test is needed. What the test adds is a halting
# rule, and a guarantee that holds without a suitable $k$ being known.
#
# On $F_2$ the control is not trapped at the origin either, but only accept/reject reports why it has no
# result.
#
# `minmax.diagnose` explains the failures from the second derivatives at the origin. A **local minimax point**
# has $y$ at a local maximum, and $x$ at a local minimum of the value after the response of $y$. A **local
# saddle** is stricter: each player is at a local optimum with the other held fixed. `gda_stable` says whether
# the point attracts GDA. On these functions GDA is repelled by the solutions and attracted by a non-solution.
# `min_eig_x` is the smallest second derivative in $x$ and `max_eig_y` the largest in $y$, each with the other
# player held fixed. A local minimax point may have a negative `min_eig_x`.

# %%
fields = ["is_local_minimax", "is_local_saddle", "gda_stable", "min_eig_x", "max_eig_y"]
diagnoses = {name: asdict(minmax.diagnose(f, 0.0, 0.0)) for name, f in functions.items()}
pd.DataFrame(diagnoses).filter(fields, axis="index")

# %% [markdown]
# ## Your own function
#
# `x` and `y` may have any shapes. Here $x$ is a position in the plane, and $y$ puts a weight on its distance
# to each of three sites. The best weights equal the distances. $f$ is then half the sum of their squares,
# which is smallest at the mean of the sites, (2, 1).
#
# Replace this function and its start with your own. If your first player maximises, negate $f$. `solve` has
# no constraints: add a penalty to $f$, or change variables, as in `y.softmax(0)` for weights that sum to 1.

# %%
sites = torch.tensor([[0.0, 0.0], [4.0, 0.0], [2.0, 3.0]], dtype=torch.float64)


def compute_objective(x, y):
    distances = (x - sites).norm(dim=1)
    return y @ distances - y @ y / 2


x0, y0 = [5.0, 5.0], [0.0, 0.0, 0.0]  # lists become float64 tensors, so constants must be float64 too

# %% [markdown]
# ### Choose the settings
#
# - **`lr`** is the step size of $y$. Start with $0.5/c$, where $c$ is the largest curvature (the magnitude of
#   the second derivative) of $f$ in $y$, anywhere that the ascent goes. Above $2/c$ the ascent oscillates
#   and fails. Here $c = 1$.
# - **`sigma`** is in the units of $x$, per coordinate. Start with a tenth of the distance that $x$ may have
#   to travel. If $x$ has more than a few dozen coordinates, omit `sigma`: proposals are then gradient steps,
#   and `lr` may be a pair (for $x$, for $y$), with the smaller one for $x$. The `dimension` notebook
#   shows why.
# - **`delta`** is in the units of $f$: the smallest improvement that matters to you. It limits the accuracy
#   of $x$ to about $\sqrt{2δ/h}$, where $h$ is the curvature in $x$ of the value after the response.
# - **`eps`** limits the error of the response, which is about $ε^2/(2c)$ in $f$, with $c$ now the smallest
#   curvature. Keep that well under `delta`, or an unfinished ascent counts as an improvement.
# - **`omega`** sets when to halt: once about that fraction of proposals, or fewer, would improve $f$. Start
#   with 0.02. A smaller one halts later, at a better point.
#
# Near the solution most long proposals overshoot. For more accuracy, continue from the end point with smaller
# `sigma` and `delta`.

# %%
coarse_method = minmax.AcceptReject(lr=0.5, sigma=0.5, eps=1e-3, delta=1e-2, omega=0.02, compare="accepted")
coarse = minmax.solve(compute_objective, x0, y0, coarse_method, steps=2000, seed=0)

fine_method = replace(coarse_method, sigma=0.03, delta=1e-4)
fine = minmax.solve(compute_objective, coarse.x, coarse.y, fine_method, steps=2000, seed=1)

for run in coarse, fine:
    print(f"{run.status} after {run.steps} iterations: x = {run.x.numpy().round(3)}, f = {run.value:.4f}")

# %% [markdown]
# ### Read the status
#
# | `status` | Meaning | What to do |
# |:--|:--|:--|
# | `converged` | It halted after $1/ω$ consecutive rejections. | Check the end point. |
# | `max_steps` | It used all its iterations, and is still moving. | Raise `steps`. |
# | `max_steps`, earlier | An ascent did not reach $ε$. | Raise `lr` or `eps`. |
# | `stalled` | Overshoot or rounding halted it, away from a solution. | Lower `lr`, or use float64. |
# | `diverged` | The ascent failed, or $f$ was not finite. The result is no solution. | Lower `lr`. |
# | `unbounded` | $y$ can raise $f$ without limit, as on $F_2$. | Add a penalty on $y$ to $f$. |
#
# ### Check the end point
#
# `converged` says only that the last proposals failed. Two functions check further.
#
# - `minmax.certify` draws new proposals, and tests whether $y$ has stopped and the probability of an
#   improvement is under $ω$. At 95% confidence `True` needs at least $3.84/ω$ proposals, and `None` means
#   that it cannot tell. After `False`, continue from the end point with a new seed. It uses the same `sigma`
#   and `delta` as the run, so it also passes a run that halted only because `sigma` was too small.
# - `minmax.diagnose` detects that case. It looks for a **stationary point**, where both gradients are zero,
#   within the distance `tol` of $(x, y)$, and classifies it. Accept/reject stops near a solution and not on
#   it, so give a generous `tol`. If `is_stationary` is `False`, refine the run or raise `tol`.

# %%
certificate = minmax.certify(compute_objective, fine.x, fine.y, method=fine_method, proposals=300)
print(f"{certificate.improved} of {certificate.proposals} proposals improve by more than delta")
print(f"is_equilibrium: {certificate.is_equilibrium}")

diagnosis = minmax.diagnose(compute_objective, fine.x, fine.y, tol=0.1)
pd.Series(asdict(diagnosis)).filter(["is_stationary", *fields])

# %% [markdown]
# Both checks are local, so also try several starts and seeds. For two scalar players,
# `minmax.plot(f, x0, y0, [method])` draws the path. For neural networks, use `minmax.Trainer`, as the
# `mixture` notebook does.
#
# ## The runs
#
# One seed is little evidence, so the experiment repeats accept/reject over many. GDA, OMD and the
# control are deterministic, and have one run each. A **variant** is a method with its settings.

# %%
proposal_settings = {"sigma": sigma, "eps": eps, "omega": omega}
settings = {"lr": lr, "steps": steps, "start": start, "stated.delta": delta, "gda-k6.k": k}
settings |= {f"stated.{name}": value for name, value in proposal_settings.items()}
results = run_experiment(
    "toys", list(methods), seeds, settings, scale=scale, directory=notebook.runs_directory
)

# %%
metrics = results.metrics.set_index(["variant", "seed"])
by_function = {name: metrics.filter(like=f"{name}.").rename(columns=lambda c: c[3:]) for name in functions}
end_points = pd.concat(by_function, names=["function"]).reset_index()
end_points["calls"] = end_points.filter(like="calls.").sum(axis="columns")
end_points[["function", "variant", "seed", "status", "x", "y", "distance", "calls"]]

# %% [markdown]
# ## Analysis
#
# ### Paths
#
# Each row is a function, drawn as grey contours, and each column is a method. Accept/reject shows its lowest
# seed.

# %%
paths = {}
for name in functions:
    for variant, group in results.records.items():
        path = results.get_samples(variant, name=f"{name}_path").astype(float)
        paths[name, variant] = path, group[0]["metrics"][name]["status"]

status_labels = {"max_steps": "still moving"}
start_style = {"marker": "s", "linestyle": "", "markersize": 3.5}
end_style = {"marker": "o", "linestyle": "", "markersize": 5, "markeredgecolor": "white"}
origin_style = {"marker": "+", "linestyle": "", "markersize": 10, "markeredgewidth": 0.6}


def plot_path(axes, path, status, color):
    # Matplotlib drops a segment that ends at 1e18, so distant points are scaled towards the origin.
    path = path / np.maximum(1, np.abs(path).max(axis=1, keepdims=True) / 1e4)
    axes.plot(*path.T, color=color, linewidth=1.1)
    axes.plot(*path[0], color=INK, **start_style)
    axes.plot(*path[-1], color=color, **end_style)
    axes.plot(0, 0, color=INK, **origin_style)
    text, background = status_labels.get(status, status), {"color": "white", "pad": 1}
    axes.text(0.96, 0.04, text, transform=axes.transAxes, ha="right", size=7, bbox=background)


# %%
views = {"F1": ((-5, 11), (-3, 13)), "F2": ((-9, 7), (-3, 13)), "F3": ((-5, 7), (-5, 7))}
figure, grid = plt.subplots(3, 4, figsize=(WIDTH, 5.5), sharey="row")
for row, (name, f) in zip(grid, functions.items(), strict=True):
    for axes, variant in zip(row, methods, strict=True):
        plot_contours(axes, f, *views[name])
        axes.locator_params(nbins=4, steps=[1, 4, 10])
        axes.set_title(labels[variant] if name == "F1" else "")
        axes.set_xlabel("$x$ (minimises)" if name == "F3" else "")
        if (name, variant) in paths:
            plot_path(axes, *paths[name, variant], COLORS[variant])
        else:
            add_placeholder(axes, "no result")
    row[0].set_ylabel(f"$F_{name[1]}$\n$y$ (maximises)")
markers = {"start": start_style, "end": end_style, "origin: the min-max of $F_1$ and $F_3$": origin_style}
add_legend(figure, [], *(make_legend_entry(label, **style) for label, style in markers.items()))
notebook.save_figure("toys", figure, results)

# %% [markdown]
# ### Outcomes over all seeds

# %%
rows = []
for (name, variant), group in end_points.groupby(["function", "variant"], sort=False):
    status_counts = group.status.replace(status_labels).value_counts()
    outcome = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    within_radius = f"{(group.distance <= radius).sum()}/{len(group)}"
    rows.append([name, labels[variant], outcome, within_radius, *group[["distance", "calls"]].median()])
columns = ["Function", "Method", "Outcome", f"Within {radius}", "Distance", "Oracle calls"]
note = "Distances are from the origin at the end. They and the calls are medians."
notebook.save_table("toys-table", pd.DataFrame(rows, columns=columns), results, label_count=3, note=note)

# %% [markdown]
# ### How close it gets
#
# After the response of $y$, $F_1$ equals $x^2$, so no proposal can gain $δ$ once $x^2 < δ$. That is within
# $\sqrt{5δ}$ of the origin, and for $F_3$ it is within about $\sqrt{2.5δ}$ (the dashed lines). A smaller $δ$
# therefore gives a closer end point, but only until proposals of size $σ$ become unlikely to land any closer.
# This sweep varies $δ$ alone, always from the paper's start.

# %%
settings = {"lr": lr, "steps": steps, "deltas": deltas} | proposal_settings
sweep = run_experiment("toys", "deltas", seeds, settings, scale=scale, directory=notebook.runs_directory)

figure, grid = plt.subplots(1, 2, figsize=(WIDTH, 2.5), sharey=True)
delta_values, color = np.atleast_1d(deltas), COLORS["deltas"]
for axes, (name, factor) in zip(grid, {"F1": 5, "F3": 2.5}.items(), strict=True):
    distances = pd.DataFrame(list(sweep.metrics.get(f"{name}.distances", [])), columns=delta_values)
    points = distances.melt()
    axes.loglog(points.variable, points.value, "o", color=color, alpha=0.3, markersize=3, label="one seed")
    axes.loglog(distances.median(), color=color, label="median")
    axes.loglog(
        delta_values, np.sqrt(factor * delta_values), "--", color=INK, label="limit of possible gains"
    )
    axes.set(title=f"$F_{name[1]}$", xlabel="required improvement $δ$")
    axes.set_xticks(delta_values, [f"{value:g}" for value in delta_values])
    axes.set_xticks([], minor=True)
grid[0].set_ylabel("final distance from the origin")
add_legend(figure, [], *grid[0].lines)
notebook.save_figure("toys-delta", figure, sweep)

# %% [markdown]
# ## Verdict
#
# The radius that counts as reaching the origin is our choice, so this table varies it. For accept/reject it
# gives the fraction of seeds that end within each radius. A cycle can pass the origin by chance, so the other
# methods count only if they stay within the radius for the last quarter of the run.

# %%
tested_distance = end_points.distance.where(
    end_points.variant == "stated", end_points.farthest_in_last_quarter
)
radii = sorted({*ORIGIN_RADII, radius})
is_within = pd.DataFrame({f"within {value:g}": tested_distance <= value for value in radii})
is_within.groupby([end_points.function, end_points.variant], sort=False).mean().drop("F2")

# %% [markdown]
# The verdict on $F_2$ has no threshold. It needs the status `unbounded` from accept/reject, and a positive
# second derivative in $y$ (`max_eig_y`) where GDA and OMD stop, which shows that $y$ is at a *minimum* there.

# %%
f2_end_points = end_points[end_points.function == "F2"]
f2_end_points.groupby(["variant", "status"], sort=False).max_eig_y.agg(run_count="size", max_eig_y="median")

# %%
notebook.show_verdicts(results, "toy-f1", "toy-f2", "toy-f3")

# %% [markdown]
# ## Things to try
#
# - Set `k` to 2, 3 and 4. How many ascent steps does the control need on each function? This takes seconds.
# - Set `delta = 0.003` and `seeds = "0-9"`, and see the end points move closer to the origin. This takes
#   under a minute of one core. From a shell: `minmax figures --only toys --param delta=0.003`.
# - Set `sigma = 0.001` and `seeds = "0-2"`. On $F_1$ the status is `converged` far from the origin, because
#   such short proposals rarely gain $δ$. This takes under a minute.
