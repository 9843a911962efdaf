# %% [markdown]
# # Mode collapse on a mixture of four Gaussians
#
# A **generative adversarial network (GAN)** is a game between two networks. The **generator** $G$ turns
# noise into samples, and the **discriminator** $D$ estimates the probability that a sample is real. Training
# often ends in **mode collapse**: the generator covers only some of the data's clusters, or **modes**. The
# data here are four narrow Gaussians in the plane, so a collapse can be seen and counted.
#
# **Claim** (Keswani et al., 2022). A GAN trained by their accept/reject algorithm learns all four modes in
# 70% of runs, and no baseline does in more than 20%.
#
# **Finding.** The lead over the baselines is smaller than published. With the acceptance test that the
# authors describe, no run learns four modes. Their released code uses the opposite test and often learns
# four, but so does the best baseline, which is the same training without the test. When modes are counted
# more strictly, that baseline is ahead.
#
# ## Parameters
#
# Edit this cell and run the notebook again. `radius` and `min_fraction` only recount the stored runs. Another
# `k` or `steps` trains new runs, so choose a few `seeds` with it.

# %% tags=["parameters"]
k = 6  # discriminator steps per iteration, in accept/reject and in its GDA baseline
radius = 0.25  # a sample this close to a centre belongs to that mode; the runs store 0.1 and 0.25
min_fraction = 0.02  # a mode is learnt if it has at least this fraction of the samples
steps = None  # iterations per run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
live_steps = 200  # iterations of each live run
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.patches import Circle, Patch
from matplotlib.ticker import PercentFormatter
from torch import nn
from torch.nn.functional import logsigmoid

import minmax
from minmax.claims import published
from minmax.claims.gans import FOUR_MODES, MODE_THRESHOLDS
from minmax.claims.rates import compare_rates, get_published_proportion
from minmax.claims.stats import Proportion, compute_newcombe_interval
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder, make_legend_entry
from minmax.report.style import COLORS, GREY, INK, LABELS, PALE, WIDTH
from minmax.results import run_experiment

notebook = Notebook("mixture", globals())
labels = LABELS | {"gda-k6": f"GDA, k = {k}"}
STORED_RADII = (0.1, 0.25)
if radius not in STORED_RADII:
    raise ValueError(f"radius must be one of the stored radii {STORED_RADII}, not {radius!r}.")
if not 0 < min_fraction <= 0.25:
    raise ValueError(f"min_fraction must be above 0 and at most 0.25, not {min_fraction!r}.")

# %% [markdown]
# ## The method, live
#
# ### Data and networks
#
# The centres lie on the unit circle. As in the authors' code, the top one has twice the weight of each other
# one. Both networks have two hidden layers. $D$ returns a **logit**, whose sigmoid is the probability.

# %%
CENTERS = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.0, -1.0], [-1.0, 0.0]])
WEIGHTS = torch.tensor([0.4, 0.2, 0.2, 0.2])


def sample_data(count):
    return CENTERS[torch.multinomial(WEIGHTS, count, replacement=True)] + 0.01 * torch.randn(count, 2)


def build_network(input_size, output_size):
    network = nn.Sequential(
        nn.Linear(input_size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, output_size)
    )
    for layer in network[::2]:
        nn.init.orthogonal_(layer.weight, gain=0.8)
        nn.init.zeros_(layer.bias)
    return network


# %% [markdown]
# ### The objective
#
# Write $x$ for the generator's weights and $y$ for the discriminator's. Training solves
#
# $$\min_x \max_y f(x, y), \qquad f = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log (1 - D(G(z))),$$
#
# where $z$ is Gaussian noise. $f$ is near 0 when $D$ separates real from generated samples, and
# $-\log 4 ≈ -1.39$ when it can only guess. Each call estimates $f$ on a new batch, so the value is noisy.


# %%
def compute_value(generator, discriminator, batch_size):
    real, generated = sample_data(batch_size), generator(torch.randn(batch_size, 256))
    return logsigmoid(discriminator(real)).mean() + logsigmoid(-discriminator(generated)).mean()


# %% [markdown]
# ### Accept/reject
#
# The usual method is **gradient descent-ascent (GDA)**: $x$ steps down the gradient of $f$ and $y$ steps up
# it, and every step is kept. One iteration of accept/reject adds a test:
#
# 1. **Propose** new generator weights $x'$, by one step of the Adam optimiser.
# 2. **Respond**: the discriminator takes `k` ascent steps, which gives $y'$.
# 3. **Test** $f(x', y')$ against a reference value. Every fourth iteration skips the test and accepts.
# 4. **Select**: keep the proposal if it passed, and otherwise undo it.
#
# The idea is that a generator step should count as progress only if $f$ is still lower after the
# discriminator has answered it. The authors' description and their code differ, so there are two variants:
#
# | Variant | Accepts when | Reference value | A rejection undoes |
# |:--|:--|:--|:--|
# | **stated**, as described in the authors' talk | $f$ falls | the last accepted value | $x$ and $y$ |
# | **released**, as in their code | $f$ **rises** | the previous proposal's value | $x$ only |
#
# The code tests the discriminator's cross-entropy, which is $-f$: hence the reversed sign.

# %%
stated = minmax.AcceptReject(
    lr=(1e-3, 1e-4),  # the learning rates of x and y
    rule=minmax.Adam(betas=(0.5, 0.999), eps=1e-8),
    k=k,
    skip=4,
    compare="accepted",
    omega=None,  # never halt
    simultaneous=True,  # y's first step uses the batch of x's step
    reuse_value=True,  # test the value that y's last step computed
)
released = replace(stated, reverse=True, compare="previous", undo="x")

# %% [markdown]
# `minmax.Trainer` takes the place of the two optimisers. Its `step` runs one iteration, and returns the
# tested `value`, the `reference` and whether it `accepted`. To finish in seconds, these runs are shorter than
# the experiment's 1,500 iterations and use batches of 128 instead of 512.


# %%
def train_gan(method):
    torch.manual_seed(0)
    generator, discriminator = build_network(256, 2), build_network(2, 1)
    trainer = minmax.Trainer(generator, discriminator, compute_value, method, seed=0)
    history = pd.DataFrame([trainer.step(128) for _ in range(live_steps)])
    with torch.no_grad():
        return history, generator(torch.randn(512, 256)).numpy()


live_runs = {"released": train_gan(released), "stated": train_gan(stated)}
history, _ = live_runs["released"]
history[["value", "reference", "accepted"]].head(9).round(4).rename_axis("iteration")


# %%
def plot_samples(axes, points, color, limit=1.9):
    axes.plot(*points.T, "o", color=color, markersize=1.5, markeredgewidth=0)
    for centre in CENTERS.tolist():
        axes.add_patch(Circle(centre, radius, fill=False, edgecolor=GREY, linewidth=0.4, zorder=3))
    outside_fraction = np.mean(~(np.abs(points) <= limit).all(axis=1))
    if outside_fraction >= 0.05:
        box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5}
        axes.text(0, -0.86 * limit, f"{outside_fraction:.0%} outside", size=7, ha="center", bbox=box)
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), xticks=(-1, 0, 1), yticks=(-1, 0, 1), aspect="equal")
    axes.spines[:].set(visible=True, color=GREY)


# %%
figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 3.8), width_ratios=(3, 1))
for (left, right), (variant, (history, points)) in zip(grid, live_runs.items(), strict=True):
    change = (history["value"] - history["reference"]).iloc[1:]  # iteration 0 has no reference value
    is_tested, is_accepted = change.index % stated.skip != 0, history["accepted"].iloc[1:]
    left.plot(change[is_tested & is_accepted], "o", color=COLORS[variant], markersize=2.5, label="accepted")
    left.plot(change[~is_accepted], "x", color=INK, markersize=3, markeredgewidth=0.6, label="rejected")
    left.plot(change[~is_tested], ".", color=GREY, markersize=2, label="not tested")
    left.axhline(0, color=GREY, linewidth=0.5)
    left.set(title=labels[variant], xlabel="iteration", ylabel="$f$ − reference")
    plot_samples(right, points, COLORS[variant])
    right.set_title("final samples")
figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
notebook.show_figure(figure)

# %% [markdown]
# The released test keeps the proposals above the zero line, and the stated test those below it. The circles
# on the right are the regions that count for a mode. Early in training the samples are one cloud that moves
# from mode to mode, and any split into several comes later. The rest of this notebook uses many seeds at full
# length.
#
# ## The runs
#
# The paper has four baselines. For a given seed, all methods start from the same weights.
#
# | Variant | Method |
# |:--|:--|
# | `gda` | GDA with one discriminator step per iteration |
# | `gda-k6` | GDA with `k` discriminator steps: accept/reject without its test |
# | `omd` | **optimistic mirror descent (OMD)**, which corrects each step with the previous gradient |
# | `unrolled` | the generator differentiates through six future steps of the discriminator |
#
# As in the authors' code, OMD also has another objective: the **Wasserstein loss**, which is the
# discriminator's mean output on real samples minus that on generated ones, with its weights clipped.

# %%
variants = list(published.MIXTURE_MODES)
settings = {"steps": steps, "released.k": k, "stated.k": k, "gda-k6.k": k}
results = run_experiment("mixture", variants, seeds, settings, scale=scale, directory=notebook.runs_directory)

fraction_columns = [f"share_within.{stored_radius}" for stored_radius in STORED_RADII]
runs = results.metrics.reindex(columns=["variant", "seed", "accepted", "on_target", *fraction_columns])
runs.head()

# %% [markdown]
# Each row is a run. `accepted` is the fraction of its proposals that were kept. At the end the generator drew
# 5,120 samples: `share_within.0.25` lists the fraction within 0.25 of each centre, and `on_target` is the
# fraction within 0.1 of any centre.
#
# ## Modes learnt
#
# The authors counted modes by eye. We count a mode if at least `min_fraction` of the samples lie within
# `radius` of its centre. A run that **diverged**, meaning that its weights stopped being finite, has none.


# %%
def count_modes(variant, radius, min_fraction):
    """Return the number of modes that each run of `variant` learnt."""
    column = runs.loc[runs["variant"] == variant, f"share_within.{radius}"]
    fractions = np.array([row if isinstance(row, list) else [0] * 4 for row in column]).reshape(-1, 4)
    return (fractions >= min_fraction).sum(axis=1)


def compute_success_rate(variant, radius, min_fraction):
    return Proportion.from_outcomes(count_modes(variant, radius, min_fraction) == 4)


def get_published_rate(variant):
    return get_published_proportion(published.MIXTURE_MODES[variant][-1])


# %%
figure, grid = plt.subplots(2, 3, figsize=(WIDTH, 3.7), sharex=True, sharey=True)
published_style = {"facecolor": PALE, "edgecolor": GREY, "linewidth": 0.5}
for axes, variant in zip(grid.flat, variants, strict=True):
    axes.bar(np.arange(1, 5) - 0.2, published.MIXTURE_MODES[variant], 0.38, **published_style)
    mode_counts = count_modes(variant, radius, min_fraction)
    for mode_count in range(5) if len(mode_counts) else ():
        rate = Proportion.from_outcomes(mode_counts == mode_count)
        axes.bar(mode_count + 0.2, rate.fraction, 0.38, color=COLORS[variant])
        axes.vlines(mode_count + 0.2, *rate.wilson_interval, color=INK, linewidth=0.6)
    axes.set_title(f"{labels[variant]} (n = {len(mode_counts)})")
    axes.set(xlabel="modes learnt", ylabel="fraction of runs", xticks=range(5), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.label_outer()
add_legend(
    figure,
    [],
    Patch(label=f"left: published (n = {published.RUN_COUNT})", **published_style),
    Patch(label="right, in colour: measured", facecolor=COLORS["stated"]),
    make_legend_entry("95% interval", marker="|", linestyle="", markersize=8, markeredgewidth=0.6),
)
notebook.save_figure("mixture-histogram", figure, results)

# %% [markdown]
# The paper has one accept/reject result, which is drawn beside both variants. The table has the same counts.
# Its last column matters because a wide cloud of samples can touch all four modes and fit none of them.

# %%
on_target = runs["on_target"].fillna(0).groupby(runs["variant"]).median()
rows = []
for variant in variants:
    mode_counts, paper = count_modes(variant, radius, min_fraction), get_published_rate(variant)
    row = {"Method": labels[variant], "Runs": len(mode_counts), "Four modes": "not run"}
    if len(mode_counts):
        row |= dict(enumerate(np.bincount(mode_counts, minlength=5)))
        row |= {
            "Four modes": str(Proportion.from_outcomes(mode_counts == 4)),
            "On target": on_target[variant],
        }
    rows.append(row | {"Paper": f"{paper.success_count}/{paper.trial_count} = {paper.fraction:.0%}"})
table = pd.DataFrame(rows, columns=["Method", "Runs", *range(5), "Four modes", "Paper", "On target"])
note = (
    f"Runs by modes learnt: a mode needs {100 * min_fraction:g}% of the samples within {radius} of it. "
    "Brackets hold 95% intervals. On target is the median fraction of samples within 0.1 of any centre."
)
notebook.save_table("mixture-modes", table, results, note=note)

# %% [markdown]
# ## Samples over time
#
# Each row follows the lowest seed of one method, and each dot is a generated sample $(s_1, s_2)$.

# %%
first_runs = {variant: group[0] for variant, group in results.records.items()}
stored_steps = sorted({int(step) for run in first_runs.values() for step in run["samples"]}) or [0]
indices = np.linspace(0, len(stored_steps) - 1, min(6, len(stored_steps))).round().astype(int)
shape, size = (len(first_runs), len(indices)), (WIDTH, 0.88 * len(first_runs) + 0.45)
figure, grid = plt.subplots(*shape, figsize=size, squeeze=False)
for row, (variant, run) in zip(grid, first_runs.items(), strict=True):
    for axes, step in zip(row, np.take(stored_steps, indices), strict=True):
        points = results.get_samples(variant, name=step)
        if points is None:
            add_placeholder(axes, "diverged" if run["status"] == "diverged" else "no samples")
            axes.set(xticks=[], yticks=[], aspect="equal", frame_on=False)
        else:
            plot_samples(axes, points.astype(float), COLORS[variant])
        axes.set(xlabel="$s_1$", ylabel="$s_2$")
        axes.set_title(f"iteration {step:,}" if axes in grid[0] else "", size=7)
        axes.label_outer()
    row_label = labels[variant].replace("reject, ", "reject,\n") + f"\nseed {run['seed']}"
    row[-1].text(1.08, 0.5, row_label, transform=row[-1].transAxes, size=7, va="center")
notebook.save_figure("mixture-samples", figure, results)

# %% [markdown]
# ## Verdict
#
# A verdict asks two questions. **Direction**: is the four-mode rate above that of every baseline?
# **Compatibility**: do the rate, and its **lead** over the best baseline, agree with the paper's? Each answer
# is a p-value: the probability of so large a difference if the true values were equal. Rates are compared by
# **Fisher's exact test**, and the two leads by a **z-test**, which uses the normal approximation.
#
# A p-value under 0.05 supports the direction, or contradicts the compatibility. A larger one confirms
# nothing, since any value inside the 95% interval remains possible. These are the tests at your thresholds.
# Leads are in percentage points, and the last two columns compare with the paper.

# %%
baselines = [variant for variant in results.records if variant not in ("released", "stated")]
tested_variants = [variant for variant in ("released", "stated") if variant in results.records and baselines]


def compare_with_baselines(variant, radius, min_fraction):
    rates = {name: compute_success_rate(name, radius, min_fraction) for name in (variant, *baselines)}
    test = compare_rates(variant, rates, FOUR_MODES.published_rates)
    return {"variant": variant, "radius": radius, "min_fraction": min_fraction} | test.format_fields()


pd.DataFrame([compare_with_baselines(variant, radius, min_fraction) for variant in tested_variants])

# %% [markdown]
# The verdicts themselves always use the default thresholds, which were fixed before these runs. The test of
# the lead was added after the first 60 seeds had been analysed. So the released variant and its best baseline
# have further seeds, which are also reported alone.

# %%
notebook.show_verdicts(results, "mixture-released", "mixture-stated", "mixture-baselines")

# %% [markdown]
# ### How the result moves with the thresholds
#
# The thresholds are ours and not the paper's, so here are the four-mode counts and the tests under six
# choices. The figure then shows every `min_fraction` up to 20%, which is the weight of the smaller modes.

# %%
rows = [
    [
        labels[variant],
        len(group),
        *(compute_success_rate(variant, *pair).success_count for pair in MODE_THRESHOLDS),
    ]
    for variant, group in results.records.items()
]
headers = [f"{fraction:.0%} in {stored_radius}" for stored_radius, fraction in MODE_THRESHOLDS]
table = pd.DataFrame(rows, columns=["Method", "Runs", *headers])
note = "Runs with four modes, if a mode needs this fraction of the samples within this radius."
notebook.save_table("mixture-thresholds", table, results, note=note)

# %%
pd.DataFrame([compare_with_baselines(name, *pair) for name in tested_variants for pair in MODE_THRESHOLDS])

# %%
fractions = np.arange(2, 201) / 1000
linestyles = {"released": "-", "gda-k6": "-.", "stated": "--"}
linestyles = {variant: linestyle for variant, linestyle in linestyles.items() if variant in results.records}
published_rates = FOUR_MODES.published_rates


def plot_profile(axes, values, intervals, published_value, color, linestyle="-"):
    axes.fill_between(fractions, *np.transpose(intervals), color=color, alpha=0.15, linewidth=0)
    axes.plot(fractions, values, color=color, linestyle=linestyle)
    if published_value is not None:
        axes.axhline(published_value, color=color, linestyle=":")


figure, grid = plt.subplots(2, 2, figsize=(WIDTH, 4.2), sharex=True, sharey="row")
for (top, bottom), stored_radius in zip(grid.T, STORED_RADII, strict=True):
    profiles = {
        variant: [compute_success_rate(variant, stored_radius, fraction) for fraction in fractions]
        for variant in linestyles
    }
    for variant, rates in profiles.items():
        values, intervals = [rate.fraction for rate in rates], [rate.wilson_interval for rate in rates]
        published_rate = None if variant == "stated" else published_rates[variant]  # it equals released's
        plot_profile(top, values, intervals, published_rate, COLORS[variant], linestyles[variant])
    if {"released", "gda-k6"} <= profiles.keys():
        pairs = list(zip(profiles["released"], profiles["gda-k6"], strict=True))
        leads = [rate.fraction - baseline.fraction for rate, baseline in pairs]
        intervals = [compute_newcombe_interval(*pair) for pair in pairs]
        published_lead = published_rates["released"] - published_rates["gda-k6"]
        plot_profile(bottom, leads, intervals, published_lead, COLORS["released"])
    if stored_radius == radius:
        top.axvline(min_fraction, color=INK, linewidth=0.6)
        bottom.axvline(min_fraction, color=INK, linewidth=0.6)
    top.set(title=f"Counting samples within {stored_radius} of a centre", ylim=(-0.02, 1))
    bottom.axhline(0, color=GREY, linewidth=0.6)
    bottom.set(xlabel="fraction of the samples that a mode needs", xscale="log", xlim=fractions[[0, -1]])
    bottom.set_xticks([0.002, 0.01, 0.02, 0.05, 0.2], ["0.2%", "1%", "2%", "5%", "20%"])
grid[0, 0].set_ylabel("runs with four modes")
grid[0, 0].yaxis.set_major_formatter(PercentFormatter(1))
grid[1, 0].set_ylabel(f"lead of released over\n{labels['gda-k6']} (points)")
grid[1, 0].yaxis.set_major_formatter(lambda lead, _: f"{100 * lead:+.0f}".replace("-", "−") if lead else "0")
entries = [make_legend_entry(labels[name], COLORS[name], linestyle=linestyles[name]) for name in linestyles]
entries += [make_legend_entry("published", GREY, linestyle=":"), Patch(color=PALE, label="95% interval")]
add_legend(figure, [], *entries, make_legend_entry("our threshold", linewidth=0.6), column_count=3)
notebook.save_figure("mixture-profile", figure, results)

# %% [markdown]
# In the shipped runs the two leading methods succeed in different ways. When GDA with six discriminator steps
# finds four modes, it usually fits each one tightly and gives it a substantial weight, so its rate changes
# slowly with the thresholds. The released variant often reaches its weakest mode with a few scattered
# samples, so its rate drops quickly as the count gets stricter, and the order of the two reverses. It comes
# closest to the published result under a count so lenient that a handful of samples make a mode, which may be
# how modes look by eye. The stated variant is far below the published rate at every threshold.
#
# ## Things to try
#
# - `radius = 0.1` counts only samples that are close to a centre. It needs no training.
# - `k = 3` with `seeds = "0-4"` halves the discriminator's response: a few minutes on one core.
# - `live_steps = 1500` runs the two live GANs to the experiment's length: about a minute.
#
# The [ablation](ablation.ipynb) changes the released variant one part at a time.
