# %% [markdown]
# # A recommended setting for small GANs
#
# A **generative adversarial network (GAN)** trains a generator, with weights $x$, to minimise a value $f$
# that a discriminator, with weights $y$, maximises. It suffers **mode collapse** when the generator covers
# only some of the data's clusters, or **modes**. The usual method is **gradient descent-ascent (GDA)**, in
# which $x$ steps down the gradient of $f$ and $y$ steps up it. The **accept/reject** algorithm of Keswani et
# al. (2022) also undoes the steps that fail a test. The [mixture](mixture.ipynb) notebook introduces both.
#
# **Question.** At the cost of the authors' released accept/reject code, which setting avoids collapse most
# reliably? This question is ours, and decides none of the paper's claims.
#
# **Finding.** `minmax.recommended(steps)`, which is GDA with a fading weight decay on the discriminator, fits
# three Gaussian mixtures better than the baselines do. On MNIST digits it collapses in a few runs, whereas
# the baselines that were tuned for that problem collapse in none.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Another `decay` or `steps` trains new runs, so choose a few
# `seeds` with it. `steps` gives every variant the same number of iterations, whereas by default all variants
# of a problem have the same number of gradient evaluations.

# %% tags=["parameters"]
decay = 0.004  # the fraction by which a step shrinks the discriminator's weights, at the start of a run
steps = None  # iterations per run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
live_steps = 1500  # iterations of the live run
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import nn
from torch.nn.functional import logsigmoid

import minmax
from minmax.claims import ablation, search
from minmax.claims.stats import Proportion, estimate_mean, format_estimate
from minmax.report.comparisons import format_comparisons
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder, make_legend_entry, plot_sample_grids
from minmax.report.style import COLORS, GREY, INK, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("recommended", globals())

# %% [markdown]
# ## The method, live
#
# The recommended setting has no acceptance test. The networks take turns at steps of the Adam optimiser, with
# two additions. At iteration $t$ of $T$, with $s = 2^{-5t/T}$:
#
# - **Weight decay.** After its step, the discriminator's weights are multiplied by $1 - s ·$ `decay`. A
#   discriminator with small weights is smooth, so its gradient reaches samples that are far from the data.
# - **A falling learning rate.** The generator's step is multiplied by $s$. By the time the discriminator can
#   resolve fine detail, the generator moves too slowly to abandon a mode.
#
# Here it trains a GAN on four Gaussians, with smaller networks and fewer iterations than the experiment's.
# The value is $f = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log (1 - D(\text{generated}))$, where $D$ is
# the sigmoid of the discriminator's output.

# %%
angles = np.arange(8) * np.pi / 4
CENTERS = {
    "mixture": np.array([(0, 1), (1, 0), (0, -1), (-1, 0)]),
    "ring": 2 * np.column_stack([np.cos(angles), np.sin(angles)]),
    "grid": np.array([(first, second) for first in range(-4, 5, 2) for second in range(-4, 5, 2)]),
}
weighted_centres = torch.tensor(CENTERS["mixture"][[0, 0, 1, 2, 3]]).float()  # the first has double weight


def build_network(input_size, output_size):
    return nn.Sequential(
        nn.Linear(input_size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, output_size)
    )


def compute_value(generator, discriminator, batch_size):
    real = weighted_centres[torch.randint(5, (batch_size,))] + 0.01 * torch.randn(batch_size, 2)
    generated = generator(torch.randn(batch_size, 16))
    return logsigmoid(discriminator(real)).mean() + logsigmoid(-discriminator(generated)).mean()


def plot_samples(axes, points, centres, color):
    limit = 1.4 * centres.max()
    axes.plot(*centres.T, "+", color=GREY, markeredgewidth=0.5)
    axes.plot(*points.T, "o", color=color, markersize=1.8, markeredgewidth=0)
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), xticks=[], yticks=[], aspect="equal")
    axes.spines[:].set(visible=True, color=GREY)


# %%
method = replace(minmax.recommended(live_steps), decay=decay)

torch.manual_seed(0)
generator, discriminator, noise = build_network(16, 2), build_network(2, 1), torch.randn(512, 16)
trainer = minmax.Trainer(generator, discriminator, compute_value, method, seed=0)

figure, grid = plt.subplots(1, 5, figsize=(WIDTH, 1.55))
for axes, step in zip(grid, np.linspace(0, live_steps, 5).astype(int), strict=True):
    while trainer.steps < step:
        trainer.step(128)
    plot_samples(axes, generator(noise).detach().numpy(), CENTERS["mixture"], COLORS["recommended"])
    axes.set_title(f"iteration {step:,}")
notebook.show_figure(figure)

# %% [markdown]
# Dots are generated samples, and crosses mark the centres of the Gaussians.
#
# ## How the setting was chosen
#
# We searched on the four Gaussians and on the zeros and ones of MNIST, with other seeds than those below. The
# candidates were GDA, two variants that anticipate the next gradient (optimistic and extragradient steps) and
# two less noisy acceptance tests, each with or without weight decay, falling learning rates and averaged
# weights. The baselines' learning rates were searched too, which gives the variants called **tuned**. The
# setting was then frozen and run once. `search.load_trials()` returns the log, with one entry per run.

# %%
summary = search.build_search_table()
table = pd.DataFrame(summary.rows, columns=summary.header)
notebook.save_table("recommended-search", table, label_count=2, note=summary.note)

# %% [markdown]
# ## The runs
#
# The ring of 8 Gaussians and the grid of 25 took no part in the search, so they test whether the setting
# transfers. **Released** is accept/reject as in the authors' code, and `k` is the number of discriminator
# steps per iteration.

# %%
TITLES = {"mixture": "Four Gaussians", "ring": "Ring of 8", "grid": "Grid of 25", "mnist": "0-1 MNIST"}
variants = {name: ["recommended", "released", "gda-k6", "gda-tuned"] for name in CENTERS}
variants["mnist"] = ["recommended", "released", "released-tuned", "gda", "gda-tuned"]
half_life = minmax.recommended(steps).half_life if steps else None
settings = {"steps": steps, "recommended.decay": decay, "recommended.half_life": half_life}
results = {
    experiment: run_experiment(
        experiment, names, seeds, settings, scale=scale, directory=notebook.runs_directory
    )
    for experiment, names in variants.items()
}

# %%
columns = ["experiment", "variant", "seed", "steps", "calls.gradient", "modes", "on_target", "both_digits"]
columns += ["ones", "ones_in_data", "share_within.0.1", "share_within.0.25"]
runs = pd.concat([result.metrics for result in results.values()], ignore_index=True).reindex(columns=columns)
groups = dict(list(runs.groupby(["experiment", "variant"], sort=False)))
runs[columns[:7]].head()

# %% [markdown]
# ## Three mixtures, one setting
#
# Two measures are needed, because a wide cloud of samples can touch every mode and fit none: the number of
# modes learnt, and the fraction of samples that are **on target**, meaning close to a centre. A run whose
# weights stopped being finite has **diverged**, and scores 0 on both.

# %%
rows = []
for (experiment, variant), group in groups.items():
    if experiment in CENTERS:
        modes, on_target = group["modes"].fillna(0), group["on_target"].fillna(0)
        measures = [
            str(Proportion.from_outcomes(modes == len(CENTERS[experiment]))),
            modes.mean(),
            on_target.median(),
        ]
        rows.append([TITLES[experiment], LABELS[variant], group["calls.gradient"].max(), *measures])
table = pd.DataFrame(rows, columns=["Mixture", "Row", "Gradients", "All modes", "Mean modes", "On target"])
note = (
    "A mode needs 2% of the samples within 0.25 of it on four Gaussians, and elsewhere 10% of its weight in "
    "the data. On target is the median fraction of samples near a centre: within 0.1 on four Gaussians, and "
    "elsewhere within 3 standard deviations. Brackets hold 95% intervals."
)
mixture_results = [results[experiment] for experiment in CENTERS]
notebook.save_table("recommended-mixtures", table, *mixture_results, label_count=2, note=note)

# %% [markdown]
# The curves are means over the seeds, with 95% intervals. The variants differ in cost per iteration, so the
# horizontal axis counts gradient evaluations.

# %%
LINESTYLES = {"released-tuned": "--", "gda-tuned": ":", "gda-k6": "-."}


def compute_interval(values, metric):
    """Return the 95% interval of the mean of `values`: Wilson's for a rate, and otherwise Student's."""
    if metric == "both_digits":
        return Proportion.from_outcomes(values).wilson_interval
    mean = estimate_mean(values)
    return (mean.low, mean.high) if len(values) > 1 else (mean.value, mean.value)


def plot_metric(axes, experiment, metric):
    curves = results[experiment].curves
    for variant in results[experiment].records:
        group = groups[experiment, variant]
        curve = curves[(curves["variant"] == variant) & (curves["metric"] == metric)]
        values = curve.pivot(index="step", columns="seed", values="value")
        values = values.reindex(columns=group["seed"]).fillna(0)
        cost = values.index * group["calls.gradient"].max() / max(group["steps"].max(), 1)
        low, high = np.reshape([compute_interval(row, metric) for row in values.to_numpy()], (-1, 2)).T
        axes.fill_between(cost, low, high, color=COLORS[variant], alpha=0.15, linewidth=0)
        axes.plot(cost, values.mean(axis=1), color=COLORS[variant], linestyle=LINESTYLES.get(variant, "-"))
    axes.xaxis.set(major_locator=MaxNLocator(2, integer=True, steps=[1, 2, 5]), major_formatter="{x:,.0f}")
    if not results[experiment].records:
        add_placeholder(axes, "not run")
        axes.set_xticks([])


# %%
figure, grid = plt.subplots(2, 4, figsize=(WIDTH, 3.5), sharex="col")
for (top, bottom), experiment in zip(grid.T, variants, strict=True):
    is_mixture = experiment in CENTERS
    plot_metric(top, experiment, "modes" if is_mixture else "both_digits")
    plot_metric(bottom, experiment, "on_target" if is_mixture else "ones")
    top.set(title=TITLES[experiment], ylabel="modes learnt" if is_mixture else "runs with both digits")
    top.set_ylim(np.array([-0.02, 1.02]) * (len(CENTERS[experiment]) if is_mixture else 1))
    top.yaxis.set_major_locator(MaxNLocator(5, integer=is_mixture, steps=[1, 2, 5]))
    bottom.set(xlabel="gradients", ylabel="samples on target" if is_mixture else "fraction of ones")
    bottom.set_ylim(-0.02, 1.02)
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
grid[0, -1].yaxis.set_major_formatter(PercentFormatter(1))
grid[1, -1].axhline(runs["ones_in_data"].max(), color=INK, linewidth=0.6)
entries = [
    make_legend_entry(LABELS[variant], COLORS[variant], linestyle=LINESTYLES.get(variant, "-"))
    for variant in runs["variant"].unique()
]
add_legend(figure, [], *entries, make_legend_entry("in the data", linewidth=0.6), column_count=4)
notebook.save_figure("recommended-curves", figure, *results.values())

# %% [markdown]
# These are the final samples of each variant's lowest seed. In the shipped runs no variant resolves the grid
# with so few gradients, so the recommended setting's lead there is a lead among poor fits.

# %%
figure, grid = plt.subplots(3, 4, figsize=(WIDTH, 4.6))
for row, (experiment, centres) in zip(grid, CENTERS.items(), strict=True):
    for axes, variant in zip(row, variants[experiment], strict=True):
        has_runs = (experiment, variant) in groups
        points = results[experiment].get_samples(variant) if has_runs else None
        if points is None:
            add_placeholder(axes, "diverged" if has_runs else "not run")
            axes.set(xticks=[], yticks=[], frame_on=False, aspect="equal")
        else:
            plot_samples(axes, points.astype(float), centres, COLORS[variant])
        axes.set_title(LABELS[variant] if experiment == "mixture" else "")
    row[0].set_ylabel(TITLES[experiment])
notebook.save_figure("recommended-samples", figure, *mixture_results)

# %% [markdown]
# ## The scale of the data
#
# The setting has fixed learning rates and a fixed decay, and the data of the search lie within a distance of
# 1 from the origin. Here the ring is five times smaller and five times larger, with its noise and the
# radii that count samples scaled alike. Both methods keep their settings and their gradient budget.

# %%
SUFFIXES = {0.4: "-small", 2: "", 10: "-large"}  # of the variants' names, by the ring's radius
scaled_variants = [name + suffix for suffix in ("-small", "-large") for name in ("recommended", "gda-tuned")]
scaled_settings = {"steps": steps}
for name in "recommended-small", "recommended-large":
    scaled_settings |= {f"{name}.decay": decay, f"{name}.half_life": half_life}
scaled_results = run_experiment(
    "ring", scaled_variants, seeds, scaled_settings, scale=scale, directory=notebook.runs_directory
)

rows, ring_records = [], results["ring"].records | scaled_results.records
for ring_radius, suffix in SUFFIXES.items():
    for variant in "recommended", "gda-tuned":
        group = ring_records.get(variant + suffix, [])
        cells = ["not run"] * 2
        if group:
            modes = estimate_mean(ablation.get_metric_values(group, "modes"), bounds=(0, 8))
            on_target = estimate_mean(ablation.get_metric_values(group, "on_target"), bounds=(0, 1))
            cells = [format_estimate(mean, ".2f", 1) for mean in (modes, on_target)]
        rows.append([ring_radius, LABELS[variant], len(group), *cells])
table = pd.DataFrame(rows, columns=["Radius", "Row", "Runs", "Modes of 8", "On target"])
note = "Means over the runs on the ring, at three scales. Brackets hold 95% intervals."
notebook.save_table("recommended-scales", table, results["ring"], scaled_results, label_count=2, note=note)

# %% [markdown]
# In the shipped runs on the large ring, the recommended setting still finds every mode, while GDA at these
# learning rates does not. That says little about GDA with learning rates tuned for that scale, and nothing
# about a ring that grows while its Gaussians stay narrow.
#
# ## Zeros and ones of MNIST
#
# A linear classifier labels the generated images, and a run draws both digits if the rarer one has at least
# 5% of them. Neither measure in the table judges how well a digit is drawn, so look at the images too.

# %%
rows = []
for variant in results["mnist"].records:
    group = groups["mnist", variant]
    imbalance = (group["ones"] - group["ones_in_data"]).abs().fillna(1)  # the maximum if the run diverged
    rate = Proportion.from_outcomes(group["both_digits"].eq(True))
    rows.append([LABELS[variant], group["calls.gradient"].max(), str(rate), imbalance.median()])
table = pd.DataFrame(rows, columns=["Row", "Gradients", "Both digits", "Imbalance"])
note = (
    "Imbalance is the median distance of the fraction of ones from the data's. Brackets hold 95% intervals."
)
notebook.save_table("recommended-mnist", table, results["mnist"], note=note)

# %%
figure = plot_sample_grids(results["mnist"], seed_count=2)
notebook.save_figure("recommended-digits", figure, results["mnist"])

# %% [markdown]
# ## Verdict
#
# These comparisons are exploratory, so their p-values have **Holm's correction** for their number. On the
# four Gaussians and on MNIST they set tuned against tuned: on the four Gaussians the search kept the paper's
# learning rates for the released variant. On the ring and the grid nothing was tuned. Successes and samples
# on target are in percentage points. "Not significant" does not mean equal: the interval shows how large a
# difference remains possible. Only runs with the planned seeds and the default settings count here, so after
# any other runs this table and the goals use the shipped ones.

# %%
full_results = [*results.values(), scaled_results]
if any(result.is_reduced for result in full_results):
    print("The conclusions below are from the shipped runs.")
    full_results = [run_experiment(name, variants[name], scale="shipped") for name in variants]
    full_results.append(run_experiment("ring", scaled_variants, scale="shipped"))
planned_runs = ablation.select_planned_runs([run for result in full_results for run in result.list_records()])
Markdown(format_comparisons(ablation.RECOMMENDED_CONTRASTS, planned_runs))

# %% [markdown]
# The goals were set before the search. On the four Gaussians they are four modes in 95% of runs, and 80% of
# the median run's samples on target. On MNIST they are both digits in every run, and a median imbalance of at
# most 0.15. To **beat** a variant on the ring or the grid is to have significantly more modes or more samples
# on target, and significantly less of neither; the value shown is the gain in modes.

# %%
goals = ablation.evaluate_goals(planned_runs)
rows = [(name, format_estimate(goal.estimate, ".2f", 1), goal.is_met) for name, goal in goals.items()]
pd.DataFrame(rows, columns=["goal", "measured", "is met"])

# %% [markdown]
# ### How the result moves with the thresholds
#
# The counts rest on thresholds of ours. Here are the numbers of runs with four modes, if a mode needs another
# fraction of the samples within another radius, and then the numbers with both digits.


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
# ## Things to try
#
# - `live_steps = 5250` gives the live run the experiment's length: about half a minute.
# - `decay = 0` with `seeds = "0-4"` removes the weight decay, and leaves only the falling learning rate:
#   about ten minutes on one core.
# - In your own training loop, pass `minmax.recommended(steps)` to `minmax.Trainer`, with `steps` the planned
#   length of the run. The generator has almost stopped by then, so a longer run needs a larger `steps`.
