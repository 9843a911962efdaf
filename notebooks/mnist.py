# %% [markdown]
# # Mode collapse on the zeros and ones of MNIST
#
# MNIST is a data set of handwritten digits, 28 by 28 pixels each. A **generative adversarial network (GAN)**
# learns to draw them with two networks: the **generator** $G$ turns noise into images, and the
# **discriminator** $D$ estimates the probability that an image is real. Trained on only the zeros and ones, a
# generator should draw both. If it draws just one, it has suffered **mode collapse**.
#
# **Claim** (Keswani et al., 2022). After 1,000 iterations of their accept/reject algorithm, the generator
# draws both digits in 100% of runs. With **gradient descent-ascent (GDA)**, the usual method, it does in 22%.
#
# **Finding.** The direction replicates: at the paper's learning rates, accept/reject draws both digits far
# more often than GDA. By our count none of its three variants does so in every run. Our rates come closest to
# the published ones when a few images of the rarer digit are enough.
#
# ## Parameters
#
# Edit this cell and run the notebook again. `min_fraction` only recounts the stored runs. Another `k` or
# `steps` trains new runs on MNIST, so choose a few `seeds` with it.

# %% tags=["parameters"]
k = 1  # discriminator steps per iteration, in every method
min_fraction = 0.05  # a run draws both digits if the rarer one has at least this fraction of its samples
steps = None  # iterations per run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
live_steps = 300  # iterations of the live run
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from torch import nn
from torch.nn.functional import logsigmoid

import minmax
from minmax.claims import published
from minmax.claims.gans import DIGIT_THRESHOLDS
from minmax.claims.rates import compare_rates
from minmax.claims.stats import Proportion
from minmax.experiments import data
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import (
    add_legend,
    add_placeholder,
    format_iteration_axis,
    make_legend_entry,
    plot_images,
    plot_sample_grids,
)
from minmax.report.style import COLORS, GREY, INK, LABELS, PALE, WIDTH
from minmax.results import run_experiment

notebook = Notebook("mnist", globals())
if not 0 < min_fraction <= 0.5:
    raise ValueError(f"min_fraction must be above 0 and at most 0.5, not {min_fraction!r}.")

# %% [markdown]
# ## The method, live
#
# ### Data and networks
#
# If MNIST is not on disk and cannot be downloaded, a bundled subset takes its place in this section.

# %%
digits, source = data.load_mnist(stand_in=True)  # each row has 784 pixels and then the label
real_images = digits[digits[:, -1] <= 1, :-1] / 127.5 - 1
print(f"{len(real_images):,} zeros and ones. Source: {source}.")

# %% [markdown]
# Both networks are fully connected, and the experiment has `width = 256`. $D$ returns a **logit**, whose
# sigmoid is the probability. Its **dropout** layers zero a random 30% of their inputs.


# %%
def build_layer(input_size, output_size):
    layer = nn.Linear(input_size, output_size)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_generator(width):
    return nn.Sequential(
        *(build_layer(100, width), nn.LeakyReLU(0.2)),
        *(build_layer(width, 2 * width), nn.LeakyReLU(0.2)),
        *(build_layer(2 * width, 4 * width), nn.LeakyReLU(0.2)),
        *(build_layer(4 * width, 784), nn.Tanh()),
    )


def build_discriminator(width):
    return nn.Sequential(
        *(build_layer(784, 4 * width), nn.LeakyReLU(0.2), nn.Dropout(0.3)),
        *(build_layer(4 * width, 2 * width), nn.LeakyReLU(0.2), nn.Dropout(0.3)),
        *(build_layer(2 * width, width), nn.LeakyReLU(0.2)),
        build_layer(width, 1),
    )


# %% [markdown]
# ### The objective
#
# Write $x$ for the generator's weights, $y$ for the discriminator's and $z$ for Gaussian noise. $y$ maximises
#
# $$f(x, y) = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log (1 - D(G(z))),$$
#
# and $x$ wants it low. But the gradient of $f$ in $x$ vanishes when $D$ is confident, so $x$ descends the
# **non-saturating loss** $-\mathbb{E} \log D(G(z))$ instead. Each call below draws a new batch.


# %%
def compute_value(generator, discriminator, batch_size):
    real = real_images[torch.randint(len(real_images), (batch_size,))]
    generated = generator(torch.randn(batch_size, 100))
    return logsigmoid(discriminator(real)).mean() + logsigmoid(-discriminator(generated)).mean()


def compute_generator_loss(generator, discriminator, batch_size):
    return -logsigmoid(discriminator(generator(torch.randn(batch_size, 100)))).mean()


# %% [markdown]
# ### Accept/reject
#
# In one iteration of GDA, the generator takes a step of the Adam optimiser and the discriminator answers with
# `k` steps. Accept/reject treats those steps as a **proposal**. It measures $f$ after them, and undoes both
# networks' steps unless $f$ is below a **reference** value. Some iterations skip the test and accept, which
# keeps training from stalling. There are three variants:
#
# | Variant | Reference value | Skips the test |
# |:--|:--|:--|
# | **released**, as in the authors' code | $f$ before the step, on another batch | every fifth iteration |
# | **stated**, as described in their talk | the last accepted value | every fifth iteration |
# | **annealed**, also in their code | as released | at random, less and less often |
#
# `minmax.Trainer` takes the place of the two optimisers, and its `step` runs one iteration. To finish in
# seconds, this run of the released variant has a quarter of the experiment's width, half of its batch size
# and five times its learning rate. It also leaves dropout on during the test, which the experiment turns off.

# %%
adam = minmax.Adam(betas=(0.5, 0.999), eps=1e-7)
released = minmax.AcceptReject(lr=1e-3, rule=adam, k=k, compare="fresh", skip=5, omega=None)

torch.manual_seed(0)
generator, discriminator = build_generator(64), build_discriminator(64)
trainer = minmax.Trainer(
    generator, discriminator, compute_value, released, loss_x=compute_generator_loss, seed=0
)
history = pd.DataFrame([trainer.step(64) for _ in range(live_steps)])
history[["value", "reference", "accepted"]].head(11).round(4).rename_axis("iteration")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(WIDTH, 2.5), width_ratios=(2, 1))
change = history["value"] - history["reference"]
is_tested, is_accepted = history.index % released.skip != 0, history["accepted"]
left.plot(change[is_tested & is_accepted], "o", color=COLORS["released"], markersize=2.5, label="accepted")
left.plot(change[~is_accepted], "x", color=INK, markersize=3, markeredgewidth=0.6, label="rejected")
left.plot(change[~is_tested], ".", color=GREY, markersize=2, label="not tested")
left.axhline(0, color=GREY, linewidth=0.5)
left.set(title=f"{is_accepted.mean():.0%} of proposals kept", xlabel="iteration", ylabel="$f$ − reference")
figure.legend(loc="outside upper center", ncols=3)

with torch.no_grad():
    pixels = 127.5 * (generator(torch.randn(25, 100)) + 1)
plot_images(right, pixels.view(25, 28, 28).byte().numpy())
right.set_title("final samples")
notebook.show_figure(figure)

# %% [markdown]
# The two values in a test come from different batches, so sampling noise contributes to every decision. The
# [ablation](ablation.ipynb) asks whether a coin flip would do as well.
#
# ## The runs
#
# The authors judged collapse by eye. We fit a logistic regression (a linear classifier) to the real digits,
# and let it label 1,000 generated images. `ones` is the fraction that it labels as a one. A run that
# **diverged**, meaning that its weights stopped being finite, counts as drawing neither digit.

# %%
variants = list(published.MNIST_BOTH_DIGITS)
settings = {"steps": steps, "k": k}
results = run_experiment("mnist", variants, seeds, settings, scale=scale, directory=notebook.runs_directory)

runs = results.metrics.reindex(columns=["variant", "seed", "accepted", "ones", "ones_in_data"])
runs["rarer_digit"] = np.minimum(runs["ones"], 1 - runs["ones"]).fillna(0).round(9)
runs.head()

# %% [markdown]
# ## Runs that end with both digits


# %%
def compute_success_rate(variant, min_fraction):
    return Proportion.from_outcomes(runs.loc[runs["variant"] == variant, "rarer_digit"] >= min_fraction)


thresholds = sorted({*DIGIT_THRESHOLDS, min_fraction})
table = pd.DataFrame({"Method": [LABELS[variant] for variant in variants]})
for threshold in thresholds:
    rates = [compute_success_rate(variant, threshold) for variant in variants]
    table[f"Rarer digit ≥ {100 * threshold:g}%"] = [
        str(rate) if rate.trial_count else "not run" for rate in rates
    ]
table["Paper"] = [f"{fraction:.0%}" for fraction in published.MNIST_BOTH_DIGITS.values()]
note = "Runs that end with both digits. Brackets hold 95% intervals. The verdicts use 5%."
notebook.save_table("mnist-collapse", table, results, note=note)

# %% [markdown]
# ## The fraction of ones over time
#
# The claim is about one iteration, and a collapse may be a phase that a run passes through: in the
# 10,000-iteration logs that come with the authors' code, GDA recovers. Each seed has its own line, because
# the mean of runs that collapse onto opposite digits would look balanced.

# %%
curves = results.curves[results.curves["metric"] == "ones"]
figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 3.9), sharex=True, sharey=True)
for axes, variant in zip(grid.flat, variants, strict=True):
    ones = curves[curves["variant"] == variant].pivot(index="step", columns="seed", values="value")
    if ones.empty:
        add_placeholder(axes, "not run")
    else:
        axes.plot(ones, color=COLORS[variant], linewidth=0.5, alpha=0.45)
        axes.plot(ones.iloc[:, 0], color=COLORS[variant], linewidth=1.5)
        axes.axhline(runs["ones_in_data"].max(), color=INK, linestyle="--", linewidth=0.7)
    axes.axhspan(0, min_fraction, color=PALE, linewidth=0)
    axes.axhspan(1 - min_fraction, 1, color=PALE, linewidth=0)
    format_iteration_axis(axes, max([1, *curves["step"]]))
    axes.set(title=LABELS[variant], ylabel="fraction of ones", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.label_outer()
add_legend(
    figure,
    [],
    make_legend_entry("lowest seed", GREY, linewidth=1.5),
    make_legend_entry("other seeds", GREY, linewidth=0.5),
    make_legend_entry("in the data", linestyle="--", linewidth=0.7),
    Patch(color=PALE, label="collapsed"),
)
notebook.save_figure("mnist-ones", figure, results)

# %% [markdown]
# ## Samples
#
# These are from the lowest seeds, at the last iteration. The classifier labels any image as a zero or a one,
# so only the images show whether they are digits at all.

# %%
notebook.save_figure("mnist-samples", plot_sample_grids(results, seed_count=3), results)

# %% [markdown]
# ## Verdict
#
# A verdict asks two questions. **Direction**: is the rate above GDA's? **Compatibility**: do the rate, and
# its **lead** over GDA, agree with the paper's, which we take to be from 20 runs? Each answer is a p-value:
# the probability of so large a difference if the true values were equal. Rates are compared by **Fisher's
# exact test**, and the two leads by a **z-test**, which uses the normal approximation.
#
# A p-value under 0.05 supports the direction, or contradicts the compatibility. A larger one confirms
# nothing, since any value inside the 95% interval remains possible. These are the tests at each threshold.
# Leads are in percentage points, and the last two columns compare with the paper.


# %%
def compare_with_gda(variant, min_fraction):
    rates = {name: compute_success_rate(name, min_fraction) for name in (variant, "gda")}
    test = compare_rates(variant, rates, published.MNIST_BOTH_DIGITS)
    return {"variant": variant, "min_fraction": min_fraction} | test.format_fields()


tested_variants = [variant for variant in results.records if variant != "gda" and "gda" in results.records]
pd.DataFrame([compare_with_gda(name, threshold) for name in tested_variants for threshold in thresholds])

# %% [markdown]
# The verdicts themselves always use the default threshold, which was fixed before these runs. The claim about
# the annealed variant and the test of the lead were added after the runs had been analysed.

# %%
notebook.show_verdicts(results, "mnist-released", "mnist-stated", "mnist-annealed")

# %% [markdown]
# ### How the result moves with the threshold
#
# The threshold is ours and not the paper's. The curves show the rate at every possible one, from a single
# image in 1,000 to an even split.

# %%
fractions = np.arange(1, 501) / 1000
figure, grid = plt.subplots(1, 3, figsize=(WIDTH, 2.6), sharex=True, sharey=True)
for axes, tested_variant in zip(grid, ("released", "stated", "annealed"), strict=True):
    for variant, linestyle in (tested_variant, "-"), ("gda", "-."):
        color = COLORS[variant]
        axes.axhline(published.MNIST_BOTH_DIGITS[variant], color=color, linestyle=":")
        if variant in results.records:
            rates = [compute_success_rate(variant, fraction) for fraction in fractions]
            low, high = np.transpose([rate.wilson_interval for rate in rates])
            axes.fill_between(fractions, low, high, color=color, alpha=0.15, linewidth=0)
            axes.plot(fractions, [rate.fraction for rate in rates], color=color, linestyle=linestyle)
    axes.axvline(min_fraction, color=INK, linewidth=0.6)
    axes.set(title=LABELS[tested_variant], xscale="log", xlim=fractions[[0, -1]], ylim=(-0.02, 1.04))
    axes.set_xticks([0.001, 0.01, 0.05, 0.5], ["0.1%", "1%", "5%", "50%"])
grid[1].set_xlabel("fraction of the samples that the rarer digit needs")
grid[0].set_ylabel("runs with both digits")
grid[0].yaxis.set_major_formatter(PercentFormatter(1))
add_legend(
    figure,
    [],
    make_legend_entry("accept/reject", COLORS["stated"]),
    make_legend_entry(LABELS["gda"], COLORS["gda"], linestyle="-."),
    make_legend_entry("published", GREY, linestyle=":"),
    Patch(color=PALE, label="95% interval"),
    make_legend_entry("our threshold", linewidth=0.6),
)
notebook.save_figure("mnist-profile", figure, results)

# %% [markdown]
# In the shipped runs, the lead over GDA holds at all three thresholds of the table. Agreement with the
# published rates does not: it is closest at the most lenient of the three, at which a few images of the rarer
# digit are enough. So the gap from the paper may partly be a difference in what counts as a collapse. The
# annealed variant's verdict says only that these few runs cannot tell its rate from the published one: it too
# collapses in some runs.
#
# The lead depends on the learning rates. With [tuned ones](recommended.ipynb), GDA and accept/reject both
# draw both digits in every run.
#
# ## Things to try
#
# - `min_fraction = 0.01` applies the lenient threshold. It needs no training.
# - `steps = 5000` with `seeds = "0"` shows whether GDA's collapse lasts: about 20 minutes on one core.
# - `k = 3` with `seeds = "0-1"` strengthens the discriminator's response: about 15 minutes on one core.
