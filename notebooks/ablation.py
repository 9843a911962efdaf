# %% [markdown]
# # Which part of accept/reject prevents mode collapse?
#
# A **generative adversarial network (GAN)** trains a generator, with weights $x$, to minimise a value $f$
# that a discriminator, with weights $y$, maximises. It suffers **mode collapse** when the generator covers
# only some of the data's clusters, or **modes**. The usual method, **gradient descent-ascent (GDA)**, keeps
# every gradient step. **Accept/reject** treats each step as a proposal, and undoes it unless $f$ passes an
# acceptance test. The [mixture](mixture.ipynb) and [MNIST](mnist.ipynb) notebooks introduce both, and the two
# problems used here: four Gaussians in the plane, and handwritten zeros and ones.
#
# **Question.** Keswani et al. (2022) credit the acceptance test with preventing collapse. Is it the test that
# helps? An **ablation** finds out by changing one part of a method at a time. This one is ours, and decides
# none of the paper's claims.
#
# **Finding.** The test is not needed on either problem. On the mixture, when the learning rates of both
# methods are tuned, GDA collapses less often than the authors' released code. On MNIST the test helps at the
# paper's learning rates, but so does discarding steps at random, and tuned GDA does not collapse at all.
#
# ## Parameters
#
# Edit this cell and run the notebook again. `steps` gives every variant the same number of iterations,
# whereas by default all variants of a problem have the same number of gradient evaluations.

# %% tags=["parameters"]
alpha = 0.05  # the significance level of the corrected comparisons
steps = None  # iterations per run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
live_steps = 100  # iterations of each live run
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import nn
from torch.nn.functional import logsigmoid
from torch.nn.utils import parameters_to_vector

import minmax
from minmax.claims import ablation, published
from minmax.claims.stats import Proportion, format_estimate
from minmax.report.comparisons import format_comparisons
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, make_legend_entry
from minmax.report.style import COLORS, GREY, LABELS, PALE, WIDTH
from minmax.results import run_experiment

notebook = Notebook("ablation", globals())
if not 0 < alpha < 1:
    raise ValueError(f"alpha must be between 0 and 1, not {alpha!r}.")

# %% [markdown]
# ## The method, live
#
# On the mixture, the authors' **released** code differs in three ways from the **stated** rule of their talk.
# It keeps the proposals that *raise* $f$, it compares with the previous proposal's value instead of the last
# accepted one, and a rejection undoes only $x$. Each difference is one argument of `minmax.AcceptReject`, so
# each ablation is one call of `replace`. `k` is the number of discriminator steps per iteration.

# %%
options = {"lr": (1e-3, 1e-4), "rule": minmax.Adam(betas=(0.5, 0.999)), "k": 6, "simultaneous": True}
released = minmax.AcceptReject(
    reverse=True, compare="previous", undo="x", skip=4, reuse_value=True, omega=None, **options
)
methods = {
    "gda-k6": minmax.GDA(**options),
    "released": released,
    "forward": replace(released, reverse=False),
    "undo-players": replace(released, undo="players"),
    "stated": replace(released, reverse=False, compare="accepted", undo="players"),
    "gda-tuned": replace(minmax.GDA(**options), lr=(6e-4, 1e-4)),
}

# %% [markdown]
# Whatever a test selects, it also has a side effect: every rejection is a step that the generator does not
# take. We can measure that on a small GAN for the four Gaussians, as the length of the generator's path.

# %%
# The first centre is listed twice, which doubles its weight.
CENTERS = torch.tensor([[0.0, 1.0], [0.0, 1.0], [1.0, 0.0], [0.0, -1.0], [-1.0, 0.0]])


def compute_value(generator, discriminator, batch_size):
    real = CENTERS[torch.randint(5, (batch_size,))] + 0.01 * torch.randn(batch_size, 2)
    generated = generator(torch.randn(batch_size, 8))
    return logsigmoid(discriminator(real)).mean() + logsigmoid(-discriminator(generated)).mean()


def measure_training(method):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    discriminator = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
    trainer = minmax.Trainer(generator, discriminator, compute_value, method, seed=0)
    path, decisions = [parameters_to_vector(generator.parameters()).detach()], []
    for _ in range(live_steps):
        decisions.append(trainer.step(128).get("accepted", True))
        path.append(parameters_to_vector(generator.parameters()).detach())
    path_length = torch.stack(path).diff(dim=0).norm(dim=1).sum().item()
    return {"proposals kept": np.mean(decisions), "path length of x": path_length}


pd.DataFrame({name: measure_training(method) for name, method in methods.items()}).T.rename(LABELS).round(2)

# %% [markdown]
# A lower learning rate shortens the path too. So a fair ablation needs controls that slow the generator
# without looking at $f$: a coin flip in place of the test, and GDA with tuned learning rates.
#
# ## The runs
#
# | Variant | Label | Difference from the released variant |
# |:--|:--|:--|
# | `coin` | Coin | a coin flip decides, and keeps tested proposals as often as the test does |
# | `forward` | Stated sign | proposals that lower $f$ are kept |
# | `fresh` | Two batches | the reference value is $f$ just before the step, on another batch |
# | `paired` | One batch | the same, but on the same batch, so that the sampling noise cancels |
# | `undo-players`, `undo-all` | Undo … | a rejection also undoes $y$, or $y$ and Adam's running moments |
# | `released-k1`, `released-k3` | Released, k = … | fewer discriminator steps, and more iterations |
# | `gda-k6` | GDA, k = 6 | no test, on the mixture |
# | `gda` | GDA | no test, on MNIST, where both methods have k = 1 |
# | `gda-tuned` | GDA, tuned | no test, and the best learning rates of a [search](recommended.ipynb) |
#
# A tuned method is compared only with a tuned one. On the mixture the same search kept the paper's learning
# rates for the released variant, so that variant is also its tuned version. On MNIST it did not, and the
# tuned pair is in the [notebook of the search](recommended.ipynb).
#
# `paired` changes both the reference value and the noise. `fresh` was added after its result was known, to
# separate the two. A run is a **success** if it ends with all four modes, or with both digits.

# %%
variants = {
    "mixture": [
        *("released", "forward", "coin", "fresh", "paired", "undo-players", "undo-all"),
        *("released-k1", "released-k3", "stated", "gda-k6", "gda-tuned"),
    ],
    "mnist": ["released", "coin", "gda"],
}
results = {
    experiment: run_experiment(
        experiment, names, seeds, {"steps": steps}, scale=scale, directory=notebook.runs_directory
    )
    for experiment, names in variants.items()
}

# %%
columns = ["experiment", "variant", "seed", "steps", "calls.gradient", "accepted", "modes", "on_target"]
columns += ["both_digits", "ones", "share_within.0.1", "share_within.0.25"]
runs = pd.concat([result.metrics for result in results.values()], ignore_index=True).reindex(columns=columns)
runs["success"] = runs["modes"].eq(4) | runs["both_digits"].eq(True)  # a run that diverged has neither
groups = dict(list(runs.groupby(["experiment", "variant"], sort=False)))
runs[["experiment", "variant", "seed", "calls.gradient", "accepted", "success"]].head()

# %% [markdown]
# ## Outcomes
#
# Each variant is compared with the released one on the seeds that both have. The p-value is from **Fisher's
# exact test**: the probability of so large a difference between two counts if their true rates were equal.
# Among many comparisons, some p-values are small by chance. **Holm's correction** allows for that: of $m$
# p-values, it multiplies the smallest by $m$, the next by $m - 1$, and so on.

# %%
records = {experiment: result.records for experiment, result in results.items()}
comparisons = ablation.compare_variants(ablation.ABLATION_CONTRASTS, records)
rows = []
for (experiment, variant), group in groups.items():
    rate = Proportion.from_outcomes(group["success"])
    row = {"Problem": experiment, "Row": LABELS[variant], "Gradients": group["calls.gradient"].max()}
    row |= {"Kept": group["accepted"].dropna().median(), "Success": str(rate)}
    if experiment == "mixture":
        row["On target"] = group["on_target"].fillna(0).median()
    if comparison := comparisons.get(ablation.Contrast(experiment, variant, "released")):
        row["Released"] = f"{comparison.baseline.value * comparison.seed_count:.0f}/{comparison.seed_count}"
        row["Difference"] = format_estimate(comparison.difference)
        row["Holm p"] = f"{comparison.corrected_p_value:.2g}"
    rows.append(row)

# %%
headers = ["Problem", "Row", "Gradients", "Kept", "Success", "Released", "Difference", "Holm p", "On target"]
note = (
    "Success is four modes, or both digits. Released is that variant's count on the same seeds. The "
    "difference is in percentage points, with Fisher's p after Holm's correction for "
    f"{len(ablation.ABLATION_CONTRASTS)} comparisons. Brackets hold uncorrected 95% intervals. Kept is the "
    "median fraction of proposals accepted, and on target the median fraction of samples within 0.1 of a "
    "centre."
)
table = pd.DataFrame(rows, columns=headers)
notebook.save_table("ablation-table", table, *results.values(), label_count=2, note=note)

# %% [markdown]
# ## Success against cost
#
# The variants differ in cost per iteration, so the horizontal axis counts gradient evaluations. The released
# variant is in every panel.

# %%
SUCCESS_VALUES = {"mixture": ("modes", 4), "mnist": ("both_digits", 1)}
published_rates = {("mixture", name): row[-1] for name, row in published.MIXTURE_MODES.items()}
published_rates |= {("mnist", name): rate for name, rate in published.MNIST_BOTH_DIGITS.items()}


def plot_success_rate(axes, experiment, variant, **line_options):
    metric, success_value = SUCCESS_VALUES[experiment]
    group, curves, color = groups[experiment, variant], results[experiment].curves, COLORS[variant]
    curves = curves[(curves["variant"] == variant) & (curves["metric"] == metric)]
    values = curves.pivot(index="step", columns="seed", values="value").reindex(columns=group["seed"])
    rates = [Proportion.from_outcomes(row == success_value) for row in values.to_numpy()]
    cost = values.index * group["calls.gradient"].max() / max(group["steps"].max(), 1)
    low, high = np.reshape([rate.wilson_interval for rate in rates], (-1, 2)).T
    axes.fill_between(cost, low, high, color=color, alpha=0.15, linewidth=0)
    axes.plot(cost, [rate.fraction for rate in rates], color=color, **line_options)
    if (experiment, variant) in published_rates and variant != "stated":  # stated shares released's value
        end_cost = group["calls.gradient"].max()
        axes.plot(end_cost, published_rates[experiment, variant], "D", color=color, mfc="white", zorder=3)


# %%
panels = {
    "The test: four modes": ("mixture", ["coin", "forward", "stated"]),
    "What is compared: four modes": ("mixture", ["fresh", "paired"]),
    "What is undone: four modes": ("mixture", ["undo-players", "undo-all"]),
    "Steps of y: four modes": ("mixture", ["released-k1", "released-k3"]),
    "No test: four modes": ("mixture", ["gda-k6", "gda-tuned"]),
    "0-1 MNIST: both digits": ("mnist", ["coin", "gda"]),
}
figure, grid = plt.subplots(2, 3, figsize=(WIDTH, 4.4), sharey=True)
for axes, (title, (experiment, names)) in zip(grid.flat, panels.items(), strict=True):
    if (experiment, "released") in groups:
        plot_success_rate(axes, experiment, "released", linewidth=2)
    names = [name for name in names if (experiment, name) in groups]
    for name, linestyle in zip(names, ("-", "--", ":"), strict=False):
        plot_success_rate(axes, experiment, name, linestyle=linestyle, label=LABELS[name])
    if names:
        axes.legend(loc="upper left", fontsize=7, borderaxespad=0, labelspacing=0.3)
    else:
        axes.text(0.03, 0.95, "not run", color=GREY, va="top", transform=axes.transAxes)
    axes.set(title=title, xlabel="gradient evaluations", ylim=(-0.03, 1.5), yticks=(0, 0.5, 1))
    axes.spines["left"].set_bounds(0, 1)  # the space above 100% holds the legend
    axes.xaxis.set(major_locator=MaxNLocator(3, integer=True, steps=[1, 2, 5]), major_formatter="{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
plt.setp(grid[:, 0], ylabel="fraction of runs")
published_entry = make_legend_entry("published", GREY, marker="D", markerfacecolor="white", linestyle="")
add_legend(figure, ["released"], published_entry, Patch(color=PALE, label="95% interval"))
notebook.save_figure("ablation", figure, *results.values())

# %% [markdown]
# ## Verdict
#
# If the test is what helps, the released variant must beat every control that has no test. Below are all the
# comparisons, in percentage points of success. "Not significant" does not mean that there is no difference:
# the interval shows how large a one these runs could have missed. Only runs with the planned seeds and the
# default settings count here, so after any other runs the table uses the shipped ones.

# %%
full_results = list(results.values())
if any(result.is_reduced for result in full_results):
    print("The conclusions below are from the shipped runs.")
    full_results = [run_experiment(name, variants[name], scale="shipped") for name in variants]
planned_runs = ablation.select_planned_runs([run for result in full_results for run in result.list_records()])
Markdown(format_comparisons(ablation.ABLATION_CONTRASTS, planned_runs, alpha))

# %% [markdown]
# ### How the result moves with the thresholds
#
# Success rests on thresholds of ours. On the mixture, a mode needs 2% of the samples within 0.25 of its
# centre. On MNIST, the rarer digit needs 5% of the samples. Here are the numbers of successes under others.


# %%
def get_weakest_mode(fractions):
    return min(fractions) if isinstance(fractions, list) else 0  # NaN if the run diverged


mixture_runs = runs[runs["experiment"] == "mixture"]
successes = {
    f"{fraction:.0%} in {radius}": mixture_runs[f"share_within.{radius}"].map(get_weakest_mode) >= fraction
    for radius in (0.1, 0.25)
    for fraction in (0.01, 0.02, 0.05)
}
pd.DataFrame({"runs": 1} | successes).groupby(mixture_runs["variant"], sort=False).sum()

# %%
mnist_runs = runs[runs["experiment"] == "mnist"]
rarer_digit = np.minimum(mnist_runs["ones"], 1 - mnist_runs["ones"]).round(9)
successes = {f"rarer digit ≥ {fraction:.0%}": rarer_digit >= fraction for fraction in (0.01, 0.05, 0.1)}
pd.DataFrame({"runs": 1} | successes).groupby(mnist_runs["variant"], sort=False).sum()

# %% [markdown]
# ### What the shipped runs show
#
# - **On the mixture, tuned GDA beats the released variant.** The tuning only slowed the generator. The search
#   found no better learning rates for the released variant than the paper's, on few seeds per setting.
# - **The test may select better than a coin.** On the mixture the coin has fewer successes, but that
#   difference does not survive Holm's correction.
# - **On the mixture, the released variant needs its six discriminator steps.** With three or one, the test
#   does not prevent collapse.
# - **It also needs its unusual test.** With the stated sign, or with $f$ just before the step as the
#   reference value, few runs or none learn four modes.
# - **What a rejection undoes makes no significant difference** at the default thresholds, although the
#   intervals leave room for a large loss from undoing $y$ too.
# - **On MNIST, discarding steps helps even when a coin chooses them.** The coin is not significantly worse
#   than the test, although the interval leaves room for a sizeable gap.
#
# ## Things to try
#
# - Add `replace(released, skip=None)` to `methods`, to see how much the untested iterations move the
#   generator: one more second.
# - `alpha = 0.01` shows which differences survive a stricter level. It needs no training.
# - `seeds = "100-104"` repeats every variant on new seeds: about an hour on one core.
