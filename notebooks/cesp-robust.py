# %% [markdown]
# # The curvature of a robust classifier
#
# A **robust classifier** is trained against an adversary that reweights the $n$ training examples. With the
# network's weights $x$ and the examples' weights $p$, the problem is $\min_x \max_p f(x, p)$, where
#
# $$f(x, p) = \sum_i p_i \, \mathrm{loss}_i(x) - \mathrm{penalty} \cdot \sum_i (p_i - 1/n)^2.$$
#
# $f$ is concave in $p$. So a point with zero gradient is a solution if $λ_x$, the smallest eigenvalue of the
# **Hessian** (the matrix of second derivatives) $\nabla^2_{xx} f$, is positive. **Gradient descent-ascent
# (GDA)** uses only gradients. **Curvature exploitation for the saddle point problem (CESP)** adds a step of
# length $|λ_x|/(2ρ)$ along the eigenvector while $λ_x < 0$. The `cesp-toy` notebook takes that step by hand.
#
# **Claim** (Adolphs et al., 2019, section 7.2 and Fig. 4). CESP converges to a point with $λ_x > 0$ more
# reliably than GDA does. The figure ends with $λ_x$ near 10 for CESP, and near 0 for GDA.
#
# **Finding.** The exact $λ_x$ stays slightly negative in every run of every method. CESP with an accurate
# eigen-solver raises it a little, at the limit of what these seeds can detect. The released code's
# eigen-solver reports a positive $λ_x$ for all methods, GDA included.
#
# **The settings are ours.** The paper gives the data, the sigmoid activation and the objective, and its
# figure gives the length. It gives no width, penalty, learning rates, $ρ$, feature scaling or eigen-solver,
# and the released code lacks this experiment. We fixed ours before running the reported seeds. So a
# difference from Fig. 4 may be due to the settings.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are trained then, and are marked.

# %% tags=["parameters"]
width = 8  # the number of hidden units
penalty = 569.0  # the paper's λ in its Eq. 31; we take n
lr = (0.5, 0.0004)  # the learning rates of the network and of the adversary
rho = 10.0  # ρ
live_steps = 50  # the iterations of the live run
tail_fraction = 0.1  # a run is summarised over this final fraction
steps = None  # the iterations of a run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer
from torch.nn.functional import binary_cross_entropy_with_logits

import minmax
from minmax.claims.cesp import compute_tail_median
from minmax.report.cesp_plots import add_method_legend, get_style, plot_metric, tabulate_means
from minmax.report.notebook import Notebook
from minmax.report.style import INK, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cesp-robust", globals())

# %% [markdown]
# ## The method, live
#
# The data is the Breast Cancer Wisconsin (Diagnostic) set of W. H. Wolberg, W. N. Street and O. L.
# Mangasarian (1995), from the UCI Machine Learning Repository as scikit-learn bundles it. We standardise its
# features. Every step uses all the examples. As in the paper's Eq. 31, only the penalty constrains $p$.

# %%
features, labels = (torch.tensor(array, dtype=torch.float64) for array in load_breast_cancer(return_X_y=True))
features = (features - features.mean(0)) / features.std(0, correction=0)
example_count, feature_count = features.shape
sizes = [feature_count * width, width, width, 1]


def f(x, p):
    hidden_weights, hidden_biases, output_weights, output_bias = x.split(sizes)
    hidden = torch.sigmoid(features @ hidden_weights.view(feature_count, width) + hidden_biases)
    losses = binary_cross_entropy_with_logits(hidden @ output_weights + output_bias, labels, reduction="none")
    return p @ losses - penalty * (p - 1 / example_count).square().sum()


torch.manual_seed(0)
x0 = 0.2 * torch.randn(sum(sizes), dtype=torch.float64)
p0 = torch.full((example_count,), 1 / example_count, dtype=torch.float64)
cesp = minmax.CESP(lr=lr, rho=rho, solver=minmax.Lanczos(tol=0, products=8))
run = minmax.solve(f, x0, p0, cesp, steps=live_steps, path=True)
history = pd.DataFrame(run.history).filter(["value", "min_eig_x", "residual_x"])
history.iloc[:: max(1, live_steps // 5)].round(4)

# %% [markdown]
# CESP estimated those eigenvalues by the **Lanczos method**, from a few products of the Hessian with a
# vector. This network is small enough to form its Hessian, which gives the exact spectrum at the final point.

# %%
hessian = torch.autograd.functional.hessian(lambda x: f(x, run.y), run.x, vectorize=True)
spectrum = torch.linalg.eigvalsh(hessian)
print(f"{len(spectrum)} eigenvalues, from {spectrum[0]:.4f} to {spectrum[-1]:.4f}")
print(f"{(spectrum < 0).sum()} are negative, and {(spectrum.abs() < 1e-3).sum()} are within 0.001 of 0")

# %% [markdown]
# ## The runs
#
# There are three **variants** (methods with their settings). CESP with Lanczos follows the paper's
# definition, which uses the exact eigenvector, and is the one judged. The other CESP uses the **power
# iteration** that the authors' released code has for their GAN: nine multiplications of a random vector by
# $3I - \nabla^2_{xx} f$. Each run is measured at intervals both exactly and by that power iteration.

# %%
variants = ["gda", "cesp-power", "cesp"]
settings = {"width": width, "penalty": penalty, "lr": lr, "steps": steps}
settings |= {"cesp.rho": rho, "cesp-power.rho": rho}
results = run_experiment(
    "cesp-robust", variants, seeds, settings, scale=scale, directory=notebook.runs_directory
)
final_metrics = results.metrics.filter(["variant", "seed", "min_eig_x", "min_eig_x_training", "accuracy"])
final_metrics.groupby("variant").head(2)

# %% [markdown]
# `min_eig_x_training` is the final estimate of the solver that the run trained with.
#
# ## Analysis
#
# The left panels correspond to the paper's Fig. 4. Thick lines are means over the seeds, and thin lines are
# single runs. The eigenvalue axes are logarithmic on both sides of a narrow linear band around zero.


# %%
def summarize_runs(fraction):
    """Return each metric's median over the last `fraction` of each run. It is NaN if the run diverged."""
    names = ["min_eig_x", "min_eig_x_power", "max_eig_x", "grad_norm_squared", "accuracy"]
    rows = [
        [run["method"], run["seed"], *(compute_tail_median(run, name, fraction) for name in names)]
        for run in results.list_records()
    ]
    return (
        pd.DataFrame(rows, columns=["variant", "seed", *names]).set_index(["variant", "seed"]).astype(float)
    )


summary = summarize_runs(tail_fraction)
final_eigenvalues = summary.min_eig_x.unstack("variant").reindex(columns=variants)

figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 4.6))
titles = {
    "min_eig_x": "Exact $λ_x$",
    "min_eig_x_power": "$λ_x$ of the same networks by power iteration",
    "grad_norm_squared": "Squared gradient norm",
}
for axes, (metric, title) in zip(grid.flat, titles.items(), strict=False):
    plot_metric(axes, results, variants, metric, smooth=False)
    axes.set_title(title)
    plt.setp(axes.lines[:1], linewidth=3.5)  # GDA's mean, which the others would otherwise hide
for axes in grid[0]:
    axes.axhline(0, color=INK, linewidth=0.6)
    axes.set_yscale("symlog", linthresh=1e-3)
    axes.set_ylim(-0.5, 0.5)
if grid[1, 0].lines:
    grid[1, 0].set_yscale("log")

axes = grid[1, 1]
for variant, marker in ("cesp-power", "x"), ("cesp", "o"):
    axes.plot(
        final_eigenvalues.gda, final_eigenvalues[variant], marker, color=get_style(variant)[1], markersize=3.5
    )
axes.axline((0, 0), slope=1, color=INK, linewidth=0.6, linestyle="--")
axes.set(title="Final exact $λ_x$ of each seed", xlabel="GDA", ylabel="CESP")
axes.locator_params(nbins=4)
add_method_legend(figure, results, variants)
notebook.save_figure("cesp-robust", figure, results)

# %% [markdown]
# In the last panel, CESP has the higher $λ_x$ for the seeds above the dashed line.

# %%
titles = {
    "min_eig_x": "λx, exact",
    "min_eig_x_power": "λx, power",
    "max_eig_x": "Largest eigenvalue",
    "grad_norm_squared": "‖∇f‖²",
    "accuracy": "Accuracy",
}
table = tabulate_means(summary, variants, titles)
table.insert(2, "Runs with λx > 0", (final_eigenvalues > 0).sum())
note = (
    f"Medians over the last {tail_fraction:.0%} of a run, averaged over the runs that finished. Power is the "
    "released code's power iteration. Accuracy is on the training examples."
)
notebook.save_table("cesp-robust-table", table, results, note=note)

# %% [markdown]
# ## Verdict
#
# The rule compares CESP with GDA seed by seed, since both start from the same weights. The final fraction of
# a run is our choice, so these are its inputs for several fractions.

# %%
rows = {}
for fraction in 0.05, 0.1, 0.25, 0.5:
    eigenvalues = summarize_runs(fraction).min_eig_x.unstack("variant").reindex(columns=variants)
    differences = eigenvalues.cesp - eigenvalues.gda
    rows[fraction] = {
        "mean of CESP − GDA": differences.mean(),
        "its standard error": differences.sem(),
        "seeds with CESP above GDA": np.sum(differences > 0),
        "highest λx of CESP": eigenvalues.cesp.max(),
    }
pd.DataFrame(rows).T.rename_axis("final fraction").round(5)

# %%
notebook.show_verdicts(results, "cesp-robust")

# %% [markdown]
# ## Things to try
#
# Set `seeds = "0-2"` first. Each then takes a few minutes of one core, most of it to compile the step.
#
# - Set `rho = 0.1`, which makes the curvature step a hundred times as long. Does $λ_x$ cross zero?
# - Set `width = 1`. A smaller network has fewer directions in which the loss is flat.
