# %% [markdown]
# # Leaving an undesired point in one step
#
# In the problem $\min_x \max_y f(x, y)$, **gradient descent-ascent (GDA)** steps $x$ down its gradient and
# $y$ up its own. It can converge to an **undesired point**, where the gradient is zero but one player's
# curvature has the wrong sign. **Curvature exploitation for the saddle point problem (CESP)** adds a
# **curvature step** of length $|λ|/(2ρ)$, where $λ$ is the eigenvalue with the wrong sign. The `cesp-toy`
# notebook introduces both.
#
# **Claim** (Adolphs et al., 2019, Lemma 9). From any start in the **γ-neighbourhood** of an undesired point,
# one CESP step ends at least γ from that point, for a small enough γ of the order of the curvature step. The
# neighbourhood is the set of points whose $x$ and $y$ are each within γ of the undesired point's.
#
# This is a lemma of the paper. The experiment that measures it is ours.
#
# **Finding.** CESP leaves from every start while γ is small beside the curvature step. GDA almost never does.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.

# %% tags=["parameters"]
rho = 50.0  # ρ
lr = 0.01  # η: the learning rate
gamma = 0.005  # γ: a quarter of the curvature step at the default ρ
start_count = None  # the number of random starts; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

import minmax
from minmax.experiments.cesp_one_step import GAMMA_FACTORS
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, make_legend_entry
from minmax.report.style import COLORS, GREY, INK, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cesp-one-step", globals())

# %% [markdown]
# ## The method, live
#
# The origin is an undesired point of the paper's function (its Eq. 17): $λ_y$, the second derivative in $y$,
# is positive there. This is one step of each method from inside its neighbourhood.


# %%
def f(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


curvature_step = minmax.diagnose(f, 0.0, 0.0).max_eig_y / (2 * rho)
print(f"The curvature step at the origin is {curvature_step:g}, and γ is {gamma / curvature_step:.3g} of it.")

methods = {"gda": minmax.GDA(lr=lr), "cesp": minmax.CESP(lr=lr, rho=rho)}
live_runs = {
    name: minmax.solve(f, gamma / 2, -gamma / 2, method, steps=1) for name, method in methods.items()
}
pd.DataFrame(
    {name: {"x / γ": run.x.item() / gamma, "y / γ": run.y.item() / gamma} for name, run in live_runs.items()}
)

# %% [markdown]
# ## The runs
#
# Both methods take one step from the same uniformly random starts. A start counts as an **escape** if the
# step ends outside the neighbourhood, which is slightly stricter than the lemma's distance of γ.

# %%
settings = {"lr": lr, "cesp.rho": rho, "gamma": gamma, "start_count": start_count}
results = run_experiment(
    "cesp-one-step", list(methods), None, settings, scale=scale, directory=notebook.runs_directory
)
results.metrics.filter(["variant", "escape_count"])

# %% [markdown]
# ## Analysis
#
# CESP moves $y$ by the curvature step, up or down as the sign of its gradient says. That splits the square of
# starts in two. GDA's step is proportional to the gradient, which is nearly zero here.
#
# The lemma leaves the constant in γ open, and its proof gives about an eighth of the curvature step. Our γ is
# a choice, so the right panel repeats the count over a range of them.

# %%
gamma_fractions = gamma * np.array(GAMMA_FACTORS) / curvature_step
escape_fractions = pd.DataFrame(
    {
        variant: np.array(run["metrics"]["escape_counts_by_factor"]) / run["settings"]["start_count"]
        for variant, (run,) in results.records.items()
    },
    index=gamma_fractions,
)

figure, (left, right) = plt.subplots(1, 2, figsize=(WIDTH, 3.0), width_ratios=(1, 1.4))
for variant in results.records:
    final_points = results.get_samples(variant, name="final_points")
    left.plot(*final_points.T, ".", color=COLORS[variant], markersize=1.5, markeredgewidth=0)
    right.plot(escape_fractions[variant], "o-", color=COLORS[variant])
left.add_patch(Rectangle((-1, -1), 2, 2, fill=False, edgecolor=INK, linewidth=0.7, zorder=3))
left.set(xlabel="$x$ / γ", ylabel="$y$ / γ", title="After one step from inside the square")
left.axis("equal")
right.axvline(gamma / curvature_step, color=GREY, linewidth=0.7, linestyle="--")
right.set(
    xscale="log", xlabel="γ as a multiple of the curvature step", ylabel="fraction of starts that escape"
)
right.set_xticks(gamma_fractions, [f"{fraction:.3g}" for fraction in gamma_fractions])
right.minorticks_off()
add_legend(figure, methods, make_legend_entry("γ of the left panel", GREY, linewidth=0.7, linestyle="--"))
notebook.save_figure("cesp-one-step", figure, results)

# %% [markdown]
# ## Verdict
#
# The rule needs every start to escape at the chosen γ. These are the fractions at each γ.

# %%
table = escape_fractions.rename(columns=LABELS).reset_index(names="Half-width over the curvature step")
note = "The fraction of starts in a square around the origin that are outside it after one step."
notebook.save_table("cesp-one-step-table", table, results, note=note)

# %%
notebook.show_verdicts(results, "cesp-one-step")

# %% [markdown]
# ## Things to try
#
# Each takes seconds.
#
# - Set `gamma = 0.02`, the length of the curvature step. Which starts stay inside?
# - Set `rho = 1000.0` and `gamma = 0.00025`. Every start still escapes, but the `cesp-toy` notebook shows
#   that CESP then stays close to the origin: leaving a small neighbourhood is not reaching a saddle.
