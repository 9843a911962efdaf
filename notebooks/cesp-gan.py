# %% [markdown]
# # The curvature of a GAN on MNIST
#
# A **generative adversarial network (GAN)** is a problem $\min_x \max_y f(x, y)$. The weights $x$ belong to a
# generator, which makes images from noise. The weights $y$ belong to a discriminator, which tells those from
# real ones, here the handwritten digits of MNIST.
#
# Let $λ_x$ be the smallest eigenvalue of the **Hessian** (the matrix of second derivatives)
# $\nabla^2_{xx} f$, and $λ_y$ the largest of $\nabla^2_{yy} f$. At a **local saddle**, where neither player
# can improve alone, the gradient is zero and $λ_x \ge 0 \ge λ_y$. **Gradient descent-ascent (GDA)** steps $x$
# down its gradient and $y$ up its own. **Curvature exploitation for the saddle point problem (CESP)** adds a
# step of length $|λ|/(2ρ)$ along the eigenvector wherever $λ_x$ or $λ_y$ has the wrong sign. The `cesp-toy`
# notebook takes that step by hand.
#
# **Claim** (Adolphs et al., 2019, section 7.3 and Fig. 5). The falling gradient indicates that both methods
# converge, and both end with $λ_y < 0$. CESP brings $λ_x$ to zero faster than GDA, with fewer and smaller
# spikes.
#
# **Finding.** CESP brings the gradient and $λ_x$ near zero, as published. But it does so as the discriminator
# wins, and its samples are much worse than GDA's. $λ_y$ ends positive with both methods. It appears negative
# only to the eigen-solver of the authors' released code, which returns the wrong end of the spectrum. No
# other ρ that we tried gives less negative curvature without worse samples. At two other readings of the
# settings, the paper's method stays close to GDA.
#
# **The settings are our reading of the paper.** Its Table 2 gives a learning rate of 0.01 and
# $1/(2ρ) = 0.05$, and its text says **Adagrad** (a learning rate adapted per weight). The released code
# multiplies both values by 10 for the generator, and uses Adagrad only there. We put the table's values into
# the code's scheme, because a trial run of GDA then had the shape of Fig. 5. "Other settings" shows the text
# read literally.
#
# ## Parameters
#
# Edit this cell and run the notebook again. The parameters apply to the three variants of Fig. 5. Runs with
# other settings are trained then, and are marked. At full length that takes hours, so see "Things to try".

# %% tags=["parameters"]
lr = (0.1, 0.01)  # the learning rates of the generator and of the discriminator
rho = (1.0, 10.0)  # ρ of the generator and of the discriminator
shift = 3.0  # of the power iteration that CESP trains with, and of the live comparison
batch = None  # the number of real images per iteration; None uses the default of `scale`
live_steps = 10  # the iterations of the live run
tail_fraction = 0.25  # the end of a run is summarised over this final fraction
steps = None  # the iterations of a run; None uses the default of `scale`
seeds = None  # such as "0-1"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn
from torch.nn.functional import logsigmoid

import minmax
from minmax.claims import published
from minmax.experiments import data
from minmax.experiments.cesp_gan import SCREENING_STEPS
from minmax.report import cesp_plots
from minmax.report.cesp_plots import add_method_legend, describe_missing_runs, get_style, tabulate_means
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder, make_legend_entry, plot_images
from minmax.report.style import GREY, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cesp-gan", globals())

# %% [markdown]
# ## The method, live
#
# ### The networks and the objective
#
# The generator $G$ and the discriminator $D$ each have one hidden layer. With $D$ read as the probability
# that an image is real, and $z$ as Gaussian noise, the objective is
#
# $$f = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log\left(1 - D(G(z))\right).$$
#
# In the code, `D` returns the logit of that probability. The live cells use small minibatches.

# %%
torch.manual_seed(0)
G = nn.Sequential(nn.Linear(10, 100), nn.LeakyReLU(0.2), nn.Linear(100, 784), nn.Sigmoid())
D = nn.Sequential(nn.Linear(784, 100), nn.LeakyReLU(0.2), nn.Linear(100, 1))
for layer in G[0], G[2], D[0], D[2]:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)


def compute_objective(G, D, minibatch):
    real, noise = minibatch
    return logsigmoid(D(real)).mean() + logsigmoid(-D(G(noise))).mean()


# %%
digits, source = data.load_mnist(stand_in=True)  # a bundled subset, if the full data set is absent
print(f"The live cells use: {source}")


def sample_minibatch(size=200):
    indices = torch.randint(len(digits), (size,))
    return digits[indices, :784] / 255, torch.randn(size, 10)


# %% [markdown]
# ### A few CESP steps
#
# The Hessians are too large to form, but automatic differentiation gives the product of one with a vector for
# about the cost of a gradient. The **Lanczos method** finds an extreme eigenvalue from such products. During
# training it takes only a few per player, and starts from the previous eigenvector. The **residual**
# $\Vert Hv - λv\Vert$ is a bound on the distance from the estimate $λ$ to *some* eigenvalue of $H$.

# %%
rules = (minmax.Adagrad(initial=0.1), minmax.SGD())  # SGD: plain stochastic gradient steps
cesp = minmax.CESP(lr=lr, rule=rules, rho=rho, solver=minmax.Lanczos(tol=0, products=4))
trainer = minmax.Trainer(G, D, compute_objective, cesp, seed=0)
history = pd.DataFrame([trainer.step(sample_minibatch()) for _ in range(live_steps)])

eigenvalue_columns = ["min_eig_x", "residual_x", "max_eig_y", "residual_y"]
history.filter(["value", *eigenvalue_columns, "hessian_calls"]).round(3)

# %% [markdown]
# ### Two eigen-solvers on one Hessian
#
# The released code uses **power iteration** instead. It multiplies a random vector nine times by $sI - H$,
# where $H$ is the Hessian of the player's own loss ($f$ or $-f$), and the shift $s$ is 3. That converges to
# the eigenvalue *farthest from $s$*. This is the smallest one, as intended, only while the largest stays
# under about $2s$.
#
# A step reports the eigenvalues at the point where it began. So one step on copies of the networks, with the
# same minibatch, applies each solver to the same Hessians.

# %%
minibatch = sample_minibatch()
solvers = {
    "converged Lanczos": minmax.Lanczos(tol=1e-3, products=300, basis=40),
    "power iteration": minmax.PowerIteration(shift=shift),
}
estimates = {}
for label, solver in solvers.items():
    probe = minmax.Trainer(deepcopy(G), deepcopy(D), compute_objective, replace(cesp, solver=solver), seed=0)
    estimates[label] = probe.step(minibatch)
pd.DataFrame(estimates).T[[*eigenvalue_columns, "hessian_calls"]].round(3)

# %% [markdown]
# As an independent check, SciPy computes both ends of the spectrum of $\nabla^2_{yy} f$. $λ_y$ is the
# largest eigenvalue. Compare each solver's `max_eig_y` with the two.

# %%
weights = list(D.parameters())
gradients = torch.autograd.grad(compute_objective(G, D, minibatch), weights, create_graph=True)
gradient = nn.utils.parameters_to_vector(gradients)


def multiply_hessian(vector):
    products = torch.autograd.grad(gradient, weights, torch.tensor(vector).float(), retain_graph=True)
    return nn.utils.parameters_to_vector(products).numpy()


operator = LinearOperator((len(gradient), len(gradient)), multiply_hessian, dtype=np.float32)
initial_vector = torch.randn(len(gradient)).numpy()
spectrum_ends = eigsh(operator, k=2, which="BE", v0=initial_vector, tol=1e-3, return_eigenvectors=False)
print(f"smallest eigenvalue: {spectrum_ends.min():.2f}, largest: {spectrum_ends.max():.2f}")

# %% [markdown]
# When power iteration returns the wrong end, it reports a negative $λ_y$ with a small residual. CESP then
# takes no curvature step for the discriminator, and a plot of $λ_y$ suggests a local maximum.
#
# ## The runs
#
# There are three **variants** (methods with their settings): GDA, CESP with the released power
# iteration, which is the one judged, and CESP with Lanczos, which is ours. Every run is measured at intervals
# by power iteration and by converged Lanczos, on the same networks and minibatch.

# %%
variants = ["paper-gda", "paper-power", "paper-lanczos"]
settings = {"lr": lr, "batch": batch, "steps": steps}
settings |= {"paper-power.rho": rho, "paper-lanczos.rho": rho, "paper-power.solver.shift": shift}
results = run_experiment(
    "cesp-gan", variants, seeds, settings, scale=scale, directory=notebook.runs_directory
)
print(describe_missing_runs(results, variants))

summary = cesp_plots.summarize_runs(results, tail_fraction)
results.metrics.filter(["variant", "seed", "run_status", "min_eig_x", "max_eig_y", "max_eig_y_power"])

# %% [markdown]
# ## Analysis
#
# ### Fig. 5, by both solvers
#
# The left column is the paper's Fig. 5, whose smoothed curves are dashed. Thin lines are single runs, and
# thick lines are their smoothed mean. Any difference between the two panels of an eigenvalue is due to the
# solver alone.

# %%
published_style = {"linestyle": "--", "linewidth": 0.9}
figure, axes_by_metric = cesp_plots.plot_curvature(results, variants)
for variant, published_curves in published.CESP_GAN_CURVES.items():
    for metric, values in published_curves.items():
        axes = axes_by_metric[metric]
        axes.plot(published.CESP_GAN_STEPS, values, color=get_style(variant)[1], **published_style)
entry = make_legend_entry("the paper's curves, read from its plots", GREY, **published_style)
add_method_legend(figure, results, variants, entry)
notebook.save_figure("cesp-gan-curvature", figure, results)

# %% [markdown]
# ### Why does the curvature vanish?
#
# There are two ways for $λ_x$ and the gradient to reach zero.
#
# - **A balanced game.** The generator matches the data, so the discriminator can only guess. Its accuracy is
#   0.5, and $f = -\log 4$.
# - **The discriminator wins.** It rejects every generated image with certainty, so its accuracy is 1 and
#   $f = 0$. The generator's term $\log(1 - D(G(z)))$ is then flat, however poor the images are.
#
# Two measures of the images help to tell these apart. **Diversity** is a pixel's standard deviation across
# generated images, averaged over the pixels. The **energy distance** between generated and real images is
# near 0 when they have the same distribution.

# %%
notebook.save_figure("cesp-gan-outcome", cesp_plots.plot_outcome(results, variants), results)

# %%
notebook.save_figure("cesp-gan-samples", cesp_plots.plot_sample_history(results, variants), results)

# %%
titles = {
    "value": "f",
    "accuracy": "Accuracy",
    "diversity": "Diversity",
    "energy_distance": "Energy distance",
}
outcomes = tabulate_means(summary, variants, titles)
note = (
    f"Medians over the last {tail_fraction:.0%} of a run, averaged over the runs that finished. A balanced "
    "game has f = −1.39 and an accuracy of 0.5. A discriminator that has won has f = 0 and an accuracy of 1. "
    f"{describe_missing_runs(results, variants)}"
)
notebook.save_table("cesp-gan-outcome-table", outcomes, results, note=note)

# %% [markdown]
# The next figure has a point for each measurement of each run. If CESP found flatter points of an equally
# balanced game, its points would lie below GDA's at the same $f$ in the left panel. If it only lets the
# discriminator win, they follow GDA's trend towards the lower left.

# %%
observations = results.curves.pivot_table("value", ["variant", "seed", "step"], "metric")
observations = observations.reindex(columns=["value", "min_eig_x", "energy_distance"]).dropna().reset_index()
observations = observations[(observations.step > 0) & (observations.value < 0) & (observations.min_eig_x < 0)]

figure, (left, right) = plt.subplots(1, 2, figsize=(WIDTH, 2.9), sharey=True)
for variant, group in observations.groupby("variant"):
    style = {"color": get_style(variant)[1], "markersize": 4, "markeredgewidth": 0, "alpha": 0.7}
    left.loglog(-group.value, -group.min_eig_x, ".", **style)
    right.semilogy(group.energy_distance, -group.min_eig_x, ".", **style)
if observations.empty:
    add_placeholder(left, "not run")
left.set(xlabel="$-f$ (0: the discriminator has won)", ylabel="$-λ_x$ by the converged solver")
right.set(xlabel="energy distance to real images (lower is better)")
add_method_legend(figure, results, variants)
notebook.save_figure("cesp-gan-saturation", figure, results)

# %% [markdown]
# The table makes the left panel's comparison in numbers: it groups the same points into ranges of $-f$.

# %%
rows = []
for low, high in pairwise([0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]):
    in_range = observations[(-observations.value).between(low, high, inclusive="right")]
    groups = [-in_range.min_eig_x[in_range.variant == variant] for variant in variants]
    rows.append([f"{low:g} to {high:g}", *(group.median() for group in groups), *map(len, groups)])
labels = ["GDA", "power", "Lanczos"]
columns = ["Range of −f", *(f"{name}, {label}" for name in ("−λx", "Points") for label in labels)]
note = "The median of −λx by the converged solver, for GDA and for CESP with each solver in training."
notebook.save_table("cesp-gan-saturation-table", pd.DataFrame(rows, columns=columns), results, note=note)

# %% [markdown]
# ### Does another ρ help?
#
# A larger $ρ$ shortens the curvature step, and so moves CESP towards GDA. Is there a value with less negative
# curvature than GDA and no worse samples? This is a screening: one shorter run for each multiple of the
# paper's $ρ$, beside the runs above at the same iteration. Single measurements are noisy, so each run is
# averaged over the quarter of its iterations that ends there. The table compares runs of the same seed, which
# share their initial weights and their minibatches.

# %%
rho_factors = {"paper-gda": None, "paper-power": 1, "power-rho-x3": 3, "paper-lanczos": 1}
rho_factors |= {f"lanczos-rho-x{factor}": factor for factor in (10, 30, 100)}
screening_variants = [variant for variant in rho_factors if variant not in variants]
screening = run_experiment("cesp-gan", screening_variants, scale=scale, directory=notebook.runs_directory)
print(describe_missing_runs(screening, screening_variants))

curves = pd.concat([results.curves, screening.curves], ignore_index=True)
curves = curves[curves.groupby(["variant", "seed"]).step.transform("max") >= SCREENING_STEPS]
window = curves[curves.step.between(0.75 * SCREENING_STEPS, SCREENING_STEPS, inclusive="right")]
window = window.assign(value=window.value.mask(window.metric == "min_eig_x", (-window.value).clip(lower=0)))
titles = {
    "min_eig_x": "−λx",
    "energy_distance": "Energy distance",
    "diversity": "Diversity",
    "accuracy": "Accuracy",
}
screened = window.pivot_table("value", ["variant", "seed"], "metric").reindex(columns=list(titles))

is_gda = screened.index.get_level_values("variant") == "paper-gda"
has_screening_seed = screened.index.get_level_values("seed") == 0
table = tabulate_means(screened[has_screening_seed], list(rho_factors), titles)
table.insert(1, "Step divided by", [str(factor or "") for factor in rho_factors.values()])
table["GDA seeds above"] = (
    table["−λx"].dropna().map(lambda value: str(sum(screened.min_eig_x[is_gda] > value)))
)
note = (
    f"Means over iterations {0.75 * SCREENING_STEPS:,.0f} to {SCREENING_STEPS:,} of seed 0. −λx is "
    "max(−λx, 0) by the converged solver. The last column counts the seeds of GDA with a larger −λx. "
    f"{describe_missing_runs(screening, screening_variants)}"
)
notebook.save_table("cesp-gan-rho-table", table, results, screening, note=note)

# %% [markdown]
# The figure has a point for each run, above the images of its variant's lowest seed. The band is the range of
# GDA's seeds. A useful $ρ$ would lie below the band in the first panel, and not above it in the second.

# %%
titles = {
    "min_eig_x": "negative curvature\nmax($-λ_x$, 0)",
    "energy_distance": "energy distance\n(lower is better)",
}
figure = plt.figure(figsize=(WIDTH, 4.0))
grid = figure.add_gridspec(3, len(rho_factors), height_ratios=(1.5, 1.5, 1))
for row, (metric, title) in enumerate(titles.items()):
    axes = figure.add_subplot(grid[row, :])
    for (variant, _), value in screened[metric].items():
        axes.plot(list(rho_factors).index(variant), value, "o", color=get_style(variant)[1], clip_on=False)
    if is_gda.any():
        baseline_values = screened[metric][is_gda]
        axes.axhspan(baseline_values.min(), baseline_values.max(), color=get_style("gda")[1], alpha=0.2)
    if screened.empty:
        add_placeholder(axes, "not run")
    axes.set(xlim=(-0.5, len(rho_factors) - 0.5), xticks=[], ylabel=title, ylim=(0, None))
for index, (variant, factor) in enumerate(rho_factors.items()):
    axes, source = figure.add_subplot(grid[2, index]), results if variant in variants else screening
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_title(f"{factor} × ρ" if factor else "GDA", color=get_style(variant)[1])
    images = source.get_samples(variant, name=SCREENING_STEPS) if variant in source.records else None
    if images is None:
        add_placeholder(axes, "no samples")
    else:
        plot_images(axes, images[:9])
method_entries = [make_legend_entry(*get_style(variant), linewidth=2) for variant in variants]
add_legend(figure, [], *method_entries)
notebook.save_figure("cesp-gan-rho", figure, results, screening)

# %%
baseline, candidates = screened[is_gda], screened[~is_gda].groupby("variant").mean()
if baseline.empty or candidates.empty:
    print("The screening needs a run of GDA and one of CESP.")
else:
    is_flatter = candidates.min_eig_x < baseline.min_eig_x.min()
    is_no_worse = candidates.energy_distance <= baseline.energy_distance.max()
    flatter, useful = candidates.index[is_flatter], candidates.index[is_flatter & is_no_worse]
    print(f"Less negative curvature than every run of GDA: {', '.join(flatter) or 'none'}")
    print(f"Of those, with samples no worse than GDA's worst: {', '.join(useful) or 'none'}")

# %% [markdown]
# ### Other settings
#
# These check whether the results depend on our reading of the paper.
#
# - **Literal text**: Adagrad with a learning rate of 0.01 and $1/(2ρ) = 0.05$, for both players.
# - **The code's defaults**: half the learning rates and a fifth of the curvature step, for twice as many
#   iterations as Fig. 5.

# %%
other_variants = {
    "Literal text": ["text-gda", "text-power"],
    "Code's defaults": ["gda", "cesp-power", "cesp"],
}
other_results = {
    label: run_experiment("cesp-gan", names, scale=scale, directory=notebook.runs_directory)
    for label, names in other_variants.items()
}

titles = {"min_eig_x": "$λ_x$, converged", "max_eig_y": "$λ_y$, converged"}
titles |= {"grad_norm_squared": "Squared gradient norm"}
figure, grid = plt.subplots(2, 3, figsize=(WIDTH, 4.0))
for row, (label, names) in zip(grid, other_variants.items(), strict=True):
    print(describe_missing_runs(other_results[label], names))
    row[0].set_ylabel(label)
    for axes, (metric, title) in zip(row, titles.items(), strict=True):
        cesp_plots.plot_metric(axes, other_results[label], names, metric)
        axes.set_title(title)
        if axes.lines:
            axes.locator_params(axis="x", nbins=2)
add_legend(figure, [], *method_entries)
notebook.save_figure("cesp-gan-sensitivity", figure, *other_results.values())

# %%
titles = {
    "gradient_ratio": "‖∇f‖² / peak",
    "curvature": "−λx",
    "curvature_power": "−λx, power",
    "max_eig_y": "λy",
    "max_eig_y_power": "λy, power",
}
tables = {"Fig. 5": tabulate_means(summary, variants, titles)}
for label, names in other_variants.items():
    tables[label] = tabulate_means(
        cesp_plots.summarize_runs(other_results[label], tail_fraction), names, titles
    )
table = pd.concat(tables, names=["Settings"]).reset_index("Settings")
note = (
    "Means over the runs that finished. The gradient is its median over the last 10% of a run, divided by "
    "its peak. −λx is the mean of max(−λx, 0) over a run, and λy is its median over the last "
    f"{tail_fraction:.0%}. Eigenvalues are by the converged solver, or by power iteration where marked."
)
notebook.save_table("cesp-gan-table", table, results, *other_results.values(), label_count=2, note=note)

# %% [markdown]
# ## Verdict
#
# These are the rules' inputs for each run of Fig. 5. `gradient_ratio` is the final squared gradient norm
# divided by its peak. The peak is that of a running median, so that one noisy minibatch cannot set it.
# `curvature` is the mean of $\max(-λ_x, 0)$ over the run.

# %%
summary.drop(columns=["value", "energy_distance"]).round(4)

# %% [markdown]
# The limit on `gradient_ratio` is our choice. This is the fraction of seeds under each of several limits.

# %%
is_under = pd.DataFrame({f"under {limit}": summary.gradient_ratio < limit for limit in (0.01, 0.1, 0.2, 0.5)})
is_under.groupby("variant", sort=False).mean().round(2)

# %% [markdown]
# The part of a run that is summarised is our choice too. For several final fractions, the table gives GDA's
# negative curvature minus CESP's, averaged over their common seeds, which the claim needs to be positive. It
# also gives the highest $λ_y$ of their runs, which the claim needs to be negative.

# %%
rows = {}
for fraction in 0.1, 0.25, 0.5, 1.0:
    runs = cesp_plots.summarize_runs(results, fraction, curvature_fraction=fraction)
    runs = runs.drop("paper-lanczos", level="variant", errors="ignore")
    rows[fraction] = {"highest λy": runs.max_eig_y.max()}
    for column, solver in ("curvature", "converged"), ("curvature_power", "power iteration"):
        by_variant = runs[column].unstack("variant").reindex(columns=variants)
        rows[fraction][f"GDA − CESP, {solver}"] = (by_variant["paper-gda"] - by_variant["paper-power"]).mean()
pd.DataFrame(rows).T.rename_axis("final fraction").round(3)

# %%
notebook.show_verdicts(results, "cesp-gan-gradient", "cesp-gan-x", "cesp-gan-y")

# %% [markdown]
# ## Things to try
#
# - Set `live_steps = 200`, and see how the two solvers compare later in training. This takes under a minute.
# - Set `shift = 100.0` and `scale = "quick"`. Power iteration now aims at the correct end, but nine steps are
#   too few to converge: see its residual. This takes about a minute of one core.
# - Set `batch = 100` and `seeds = 0` for a noisier version of Fig. 5. This takes about half an hour of one
#   core, and needs the full MNIST.
