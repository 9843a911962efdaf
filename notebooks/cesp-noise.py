# %% [markdown]
# # Does noise free GDA from an undesired point?
#
# In the problem $\min_x \max_y f(x, y)$, **gradient descent-ascent (GDA)** steps $x$ down its gradient and
# $y$ up its own. A solution is a **local saddle**: $x$ is at a local minimum and $y$ at a local maximum. The
# `cesp-toy` notebook shows that GDA can also converge to an **undesired point**, where the gradient is zero
# but $y$ is at a minimum. In plain minimisation, a little noise is enough to leave such a point.
#
# **Claim** (Adolphs et al., 2019, Fig. 1b). Small perturbations of the gradients do not keep GDA from
# converging to the undesired point. The figure shows one path for each of three noise levels: σ = 0, 1 and 5.
#
# **Finding.** That holds for nearly all seeds at σ = 1. At the paper's largest noise level most seeds escape
# to the local saddle, so a path like the figure's occurs but is not typical.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.

# %% tags=["parameters"]
lr = 0.001  # η: the learning rate
sigmas = (0.0, 1.0, 5.0, 10.0)  # σ: the noise's standard deviations; the last is not in the paper
start = (-3.0, -1.0)  # (x, y)
live_steps = 3000  # the iterations of each live run
steps = None  # the iterations of a run; None uses the default of `scale`
seeds = None  # such as "0-9"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import minmax
from minmax.claims.stats import Proportion
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, make_legend_entry, plot_contours
from minmax.report.style import COLORS, INK, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cesp-noise", globals())
sigmas = tuple(np.atleast_1d(sigmas).tolist())

# %% [markdown]
# ## The method, live
#
# On the paper's function (its Eq. 17), $z_0$ is the undesired point and $z_1$ is the local saddle. A random
# linear term adds independent Gaussian noise to both gradients, and `solve` seeds it.
#
# The paper writes the noise as $\mathcal{N}(0, σ)$. We take σ as the standard deviation, as the authors'
# released code does.


# %%
def f(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


def run_noisy_gda(sigma):
    def compute_noisy_value(x, y):
        noise = sigma * torch.randn(2, dtype=x.dtype)
        return f(x, y) + noise[0] * x + noise[1] * y

    return minmax.solve(compute_noisy_value, *start, minmax.GDA(lr=lr), steps=live_steps, seed=0, path=True)


points = {"z0": (0.0, 0.0), "z1": (-2 - 2**0.5, 2 + 2**0.5)}
live_runs = {sigma: run_noisy_gda(sigma) for sigma in sigmas}
pd.DataFrame(
    [(sigma, float(run.x), float(run.y)) for sigma, run in live_runs.items()], columns=["σ", "x", "y"]
)

# %% [markdown]
# ## The runs
#
# The paper gives no length, so we chose one. Each seed is run at every σ, with the same noise scaled by σ.

# %%
settings = {"lr": lr, "sigmas": sigmas, "start": start, "steps": steps}
results = run_experiment("cesp-noise", None, seeds, settings, scale=scale, directory=notebook.runs_directory)

rows = [
    (run["seed"], sigma, *point)
    for run in results.list_records()
    for sigma, point in zip(
        run["settings"]["sigmas"], results.get_samples("gda", run["seed"], "final_points"), strict=True
    )
]
ends = pd.DataFrame(rows, columns=["seed", "sigma", "x", "y"]).astype(float)
for name, (x, y) in points.items():
    ends[f"distance_{name}"] = np.hypot(ends.x - x, ends.y - y)
ends.head(len(sigmas)).round(3)

# %% [markdown]
# ## Analysis
#
# Each panel has the path of one live run, as in the paper's figure, and the final point of every seed.

# %%
end_style = {"marker": ".", "linestyle": "", "markersize": 3, "markeredgewidth": 0}
start_style = {"marker": "s", "linestyle": "", "markersize": 3.5}
figure, grid = plt.subplots(1, len(sigmas), figsize=(WIDTH, 2.45), sharey=True, squeeze=False)
for axes, (sigma, run) in zip(grid[0], live_runs.items(), strict=True):
    plot_contours(axes, f, (-5.0, 1.5), (-2.0, 4.5))
    axes.plot(run.path_x, run.path_y, color=COLORS["gda"], linewidth=0.7)
    group = ends[ends.sigma == sigma]
    axes.plot(group.x, group.y, color=INK, **end_style)
    axes.plot(*start, color=INK, **start_style)
    for name, point in points.items():
        arrow = {"arrowstyle": "-", "linewidth": 0.5, "shrinkA": 0}
        axes.annotate(f"$z_{name[1]}$", point, (-20, -16), textcoords="offset points", arrowprops=arrow)
    near_count = (group.distance_z0 < group.distance_z1).sum()
    axes.set_title(f"σ = {sigma:g}\n{near_count} of {len(group)} nearer $z_0$")
entries = [make_legend_entry("one path of GDA", COLORS["gda"]), make_legend_entry("start", **start_style)]
add_legend(figure, [], *entries, make_legend_entry("final point of a seed", **end_style | {"markersize": 5}))
notebook.save_figure("cesp-noise", figure, results)

# %% [markdown]
# ## Verdict
#
# The rule counts the runs that end nearer $z_0$ than $z_1$. That criterion is ours, so the table also counts
# those that end within two fixed distances of $z_0$.

# %%
rows = [
    [
        f"{sigma:g}",
        str(Proportion.from_outcomes(group.distance_z0 < group.distance_z1)),
        *(int((group.distance_z0 < radius).sum()) for radius in (1, 0.5)),
        group.distance_z0.median(),
    ]
    for sigma, group in ends.groupby("sigma")
]
columns = ["Noise", "Nearer the origin than the saddle", "Within 1", "Within 0.5", "Median distance"]
note = "Noise is the standard deviation. Distances are from the origin. Brackets give Wilson's 95% interval."
notebook.save_table("cesp-noise-table", pd.DataFrame(rows, columns=columns), results, note=note)

# %%
notebook.show_verdicts(results, "cesp-noise")

# %% [markdown]
# ## Things to try
#
# - Set `steps = 100000`. Escapes accumulate, since $z_1$ holds a run far more firmly than $z_0$ does. This
#   takes a few minutes of one core.
# - Set `sigmas = (1.0, 2.24)`, the standard deviations if the paper's 1 and 5 are variances. This takes under
#   a minute.
# - Set `start = (0.0, 0.0)`. How many escapes were due to the approach, and not to the noise at $z_0$? This
#   also takes under a minute.
