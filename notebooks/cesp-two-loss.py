# %% [markdown]
# # The curvature of a GAN with two losses
#
# A **generative adversarial network (GAN)** trains a generator $G$, with weights $x$, against a discriminator
# $D$, with weights $y$. The discriminator ascends
#
# $$f = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log\left(1 - D(G(z))\right),$$
#
# where $z$ is Gaussian noise. In the `cesp-gan` notebook the generator descends the same $f$. Here it
# descends the **non-saturating loss** $-\mathbb{E} \log D(G(z))$, as is usual in practice. Unlike $f$, that
# loss does not become flat when the discriminator rejects every generated image.
#
# Let $λ_x$ be the smallest eigenvalue of that loss's **Hessian** (its matrix of second derivatives) in $x$,
# and $λ_y$ the largest of $\nabla^2_{yy} f$. **Gradient descent-ascent (GDA)** uses only gradients.
# **Curvature exploitation for the saddle point problem (CESP)** adds a step of length $|λ|/(2ρ)$ along the
# eigenvector wherever $λ_x < 0$ or $λ_y > 0$.
#
# **Claim** (Adolphs et al., 2019, Fig. 7 in the supplement). CESP decreases the generator's negative
# curvature, while with GDA $λ_x$ keeps oscillating below zero.
#
# **Finding.** At the settings that reproduce Fig. 5, our baseline differs from that of Fig. 7. By the
# paper's solver, GDA's $λ_x$ stays near zero in the second half of the run, where the paper's oscillates. The
# converged solver does find negative curvature there. CESP has no complete run, so the claim is undecided.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are trained then, and are marked. At
# full length that takes hours, so see "Things to try" first. The `cesp-gan` notebook explains the defaults.

# %% tags=["parameters"]
lr = (0.1, 0.01)  # the learning rates of the generator and of the discriminator
rho = (1.0, 10.0)  # ρ of the generator and of the discriminator
batch = None  # the number of real images per iteration; None uses the default of `scale`
live_steps = 10  # the iterations of the live run
tail_fraction = 0.5  # a run is summarised over this final fraction
steps = None  # the iterations of a run; None uses the default of `scale`
seeds = None  # such as "0-1"; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import logsigmoid

import minmax
from minmax.claims.published import CESP_TWO_LOSS_NEGATIVE_CURVATURE
from minmax.experiments import data
from minmax.report import cesp_plots
from minmax.report.notebook import Notebook
from minmax.results import run_experiment

notebook = Notebook("cesp-two-loss", globals())

# %% [markdown]
# ## The method, live
#
# Each network has one hidden layer, and `D` returns the logit of the probability that an image is real.
# `loss_x` gives the generator its own loss, and CESP then takes $λ_x$ from that loss. The live run uses small
# minibatches.

# %%
torch.manual_seed(0)
G = nn.Sequential(nn.Linear(10, 100), nn.LeakyReLU(0.2), nn.Linear(100, 784), nn.Sigmoid())
D = nn.Sequential(nn.Linear(784, 100), nn.LeakyReLU(0.2), nn.Linear(100, 1))
digits, source = data.load_mnist(stand_in=True)  # a bundled subset, if the full data set is absent
print(f"The live cells use: {source}")


def sample_minibatch(size=200):
    return digits[torch.randint(len(digits), (size,)), :784] / 255, torch.randn(size, 10)


def compute_objective(G, D, minibatch):
    real, noise = minibatch
    return logsigmoid(D(real)).mean() + logsigmoid(-D(G(noise))).mean()


def compute_generator_loss(G, D, minibatch):
    _, noise = minibatch
    return -logsigmoid(D(G(noise))).mean()


# %%
rules = (minmax.Adagrad(initial=0.1), minmax.SGD())  # SGD: plain stochastic gradient steps
cesp = minmax.CESP(lr=lr, rule=rules, rho=rho, solver=minmax.PowerIteration())
trainer = minmax.Trainer(G, D, compute_objective, cesp, loss_x=compute_generator_loss, seed=0)
history = pd.DataFrame([trainer.step(sample_minibatch()) for _ in range(live_steps)])
history.filter(["value", "min_eig_x", "residual_x", "max_eig_y", "residual_y"]).round(3)

# %% [markdown]
# ## The runs
#
# CESP finds its eigenvectors by **power iteration**, as in the paper. Every run is measured at intervals both
# by that solver and by a converged one, on the same networks and minibatch. The `cesp-gan` notebook shows why
# the two can differ.

# %%
variants = ["gda", "cesp-power"]
settings = {"lr": lr, "batch": batch, "steps": steps, "cesp-power.rho": rho}
results = run_experiment(
    "cesp-two-loss", variants, seeds, settings, scale=scale, directory=notebook.runs_directory
)
print(cesp_plots.describe_missing_runs(results, variants))

# %% [markdown]
# ## Analysis
#
# The left column corresponds to the paper's Fig. 7. Thin lines are single runs, and thick lines are their
# smoothed mean.

# %%
figure, _ = cesp_plots.plot_curvature(results, variants)
cesp_plots.add_method_legend(figure, results, variants)
notebook.save_figure("cesp-two-loss-curvature", figure, results)

# %% [markdown]
# Less curvature is useful only if the generator still learns. **Diversity** is a pixel's standard deviation
# across generated images, averaged over the pixels. The **energy distance** between generated and real images
# is near 0 when they have the same distribution.

# %%
notebook.save_figure("cesp-two-loss-outcome", cesp_plots.plot_outcome(results, variants), results)

# %%
notebook.save_figure("cesp-two-loss-samples", cesp_plots.plot_sample_history(results, variants), results)

# %%
summary = cesp_plots.summarize_runs(results, tail_fraction, curvature_fraction=tail_fraction)
titles = {
    "curvature": "−λx, converged",
    "curvature_power": "−λx, power",
    "accuracy": "Accuracy",
    "diversity": "Diversity",
    "energy_distance": "Energy distance",
}
table = cesp_plots.tabulate_means(summary, variants, titles)
table.insert(4, "−λx, paper", pd.Series(CESP_TWO_LOSS_NEGATIVE_CURVATURE))
note = (
    f"Over the last {tail_fraction:.0%} of a run: the mean of max(−λx, 0) and the medians of the others, "
    "averaged over the runs that finished. The paper's value is read from the second half of its plot. "
    f"{cesp_plots.describe_missing_runs(results, variants)}"
)
notebook.save_table("cesp-two-loss-table", table, results, note=note)

# %% [markdown]
# ## Verdict
#
# The rule needs CESP's mean negative curvature to be under GDA's in each seed. The final fraction of a run is
# our choice, so this is GDA's value minus CESP's for several fractions, by each solver.

# %%
reductions = {}
for fraction in 0.1, 0.25, 0.5, 1.0:
    runs = cesp_plots.summarize_runs(results, fraction, curvature_fraction=fraction)
    for column, solver in ("curvature", "converged"), ("curvature_power", "power iteration"):
        by_variant = runs[column].unstack("variant").reindex(columns=variants)
        reductions[solver, fraction] = by_variant["gda"] - by_variant["cesp-power"]
pd.DataFrame(reductions).sort_index(axis="columns").round(3)

# %%
notebook.show_verdicts(results, "cesp-gan-two-loss")

# %% [markdown]
# ## Things to try
#
# - Set `live_steps = 300`, and watch $λ_x$ as the discriminator learns. This takes under a minute.
# - Set `steps = 4000`, `batch = 100` and `seeds = 0` for a small version of the experiment. This takes about
#   ten minutes of one core, and needs the full MNIST.
