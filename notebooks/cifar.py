# %% [markdown]
# # Inception scores on CIFAR-10
#
# CIFAR-10 has 50,000 colour photographs of 32 by 32 pixels, in ten classes. A **generative adversarial
# network (GAN)** learns to imitate them with two networks: the **generator** turns noise into images, and the
# **discriminator** estimates the probability that an image is real. The **Inception score**, defined below,
# rates the generated images; higher is better. Three training methods are compared:
#
# - **Gradient descent-ascent (GDA)**, the usual one: the two networks take gradient steps in turn.
# - **Accept/reject**, which undoes both steps if they made the game's value worse for the generator.
# - **Optimistic mirror descent (OMD)**, which corrects each step with the previous gradient.
#
# **Claim** (Keswani et al., 2022). Accept/reject scores about as well as GDA and varies less between runs,
# and both score well above OMD.
#
# **Finding.** The published OMD result comes from other networks and another loss, so it does not isolate the
# method. Each column of the paper's table has its own verdict below, which needs five seeds of each method.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Another `k`, `steps` or `images` trains new runs, which needs
# CIFAR-10 and the Inception network's weights, and takes hours for each run on a CPU.

# %% tags=["parameters"]
k = 1  # discriminator steps per iteration, in every method
images = None  # generated images that are scored; None uses the default of `scale`
steps = None  # iterations per run; None uses the default of `scale`
seeds = None  # such as "0-4"; None uses the default of `scale`
split_size = 100  # images per split in the live example of the score
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" train them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import logsigmoid, one_hot

import minmax
from minmax.claims import published
from minmax.claims.stats import compute_welch_interval
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, format_iteration_axis, make_legend_entry, plot_sample_grids
from minmax.report.style import COLORS, GREY, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cifar", globals())
if split_size not in range(1, 5001):
    raise ValueError(f"split_size must be an integer from 1 to 5000, not {split_size!r}.")

# %% [markdown]
# ## The method, live
#
# ### Networks and objective
#
# Accept/reject and GDA train these convolutional networks. The generator doubles the side of a 4 by 4 feature
# map three times, and the discriminator halves it three times. The discriminator returns a **logit**, whose
# sigmoid is the probability. The weights here have PyTorch's default initialisation, unlike the experiment's.

# %%
torch.manual_seed(0)
generator = nn.Sequential(
    *(nn.Linear(100, 256 * 4 * 4), nn.LeakyReLU(0.2), nn.Unflatten(1, (256, 4, 4))),
    *(nn.ConvTranspose2d(256, 128, 4, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.ConvTranspose2d(128, 128, 4, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.ConvTranspose2d(128, 128, 4, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(128, 3, 3, padding=1), nn.Tanh()),
)
discriminator = nn.Sequential(
    *(nn.Conv2d(3, 64, 3, padding=1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(64, 128, 3, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(128, 128, 3, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(128, 256, 3, stride=2, padding=1), nn.LeakyReLU(0.2)),
    *(nn.Flatten(), nn.Dropout(0.4), nn.Linear(256 * 4 * 4, 1)),
)
for name, network in {"generator": generator, "discriminator": discriminator}.items():
    print(f"The {name} has {sum(parameter.numel() for parameter in network.parameters()):,} parameters.")

# %% [markdown]
# With $G$ the generator, $D$ the discriminator's probability and $z$ Gaussian noise, the discriminator
# maximises the value
#
# $$f = \mathbb{E} \log D(\text{real}) + \mathbb{E} \log (1 - D(G(z))).$$
#
# The generator wants $f$ low. It descends the **non-saturating loss** $-\mathbb{E} \log D(G(z))$, whose
# gradient does not vanish when $D$ is confident.


# %%
def compute_value(generator, discriminator, real):
    generated = generator(torch.randn(len(real), 100))
    return logsigmoid(discriminator(real)).mean() + logsigmoid(-discriminator(generated)).mean()


def compute_generator_loss(generator, discriminator, real):
    return -logsigmoid(discriminator(generator(torch.randn(len(real), 100)))).mean()


# %% [markdown]
# Accept/reject measures $f$ before the two networks' steps (`reference`) and after them (`value`), and keeps
# the steps if $f$ fell. Every second iteration skips the test and accepts. This is the rule in the authors'
# released code, so the variant is called **released**.
#
# Real training takes hours, so this cell only shows the call and its decisions. It uses no CIFAR-10: each
# "real" image is a square of one random colour. The [MNIST notebook](mnist.ipynb) has a live run that learns.

# %%
adam = minmax.Adam(betas=(0.5, 0.999), eps=1e-7)
released = minmax.AcceptReject(lr=2e-4, rule=adam, k=k, compare="fresh", skip=2, omega=None)
trainer = minmax.Trainer(
    generator, discriminator, compute_value, released, loss_x=compute_generator_loss, seed=0
)
batches = (2 * torch.rand(10, 8, 3, 1, 1) - 1).expand(-1, -1, -1, 32, 32)  # 10 batches of 8 images
history = pd.DataFrame([trainer.step(batch) for batch in batches])
history[["value", "reference", "accepted"]].round(3).rename_axis("iteration")

# %% [markdown]
# ### The Inception score
#
# Inception v3 is an image classifier with 1,000 labels. It gives each generated image a distribution
# $p(\text{label} \mid \text{image})$, whose mean over the images is $p(\text{label})$. The score is
#
# $$\exp \mathbb{E}_\text{image} \,
# \mathrm{KL}\big(p(\text{label} \mid \text{image}) \,\|\, p(\text{label})\big),$$
#
# where the Kullback-Leibler divergence $\mathrm{KL}(p \| q) = \sum p \log (p / q)$ measures how much two
# distributions differ. It is high when each image has a clear label and the labels vary between images. The
# images are divided into **splits**, and the splits' scores are averaged.


# %%
def compute_inception_score(probabilities, split_size):
    scores = []
    for split in probabilities.split(split_size):
        divergences = (torch.xlogy(split, split) - torch.xlogy(split, split.mean(dim=0))).sum(dim=1)
        scores.append(divergences.mean().exp())
    return torch.stack(scores).mean().item()


# %% [markdown]
# The formula needs only the classifier's output, so we can try it on synthetic outputs for 5,000 images.


# %%
def sample_probabilities(label_count, confidence):
    """Give each image one of `label_count` labels with weight `confidence`, and spread the rest evenly."""
    labels = torch.randint(label_count, (5000,))
    return confidence * one_hot(labels, 1000) + (1 - confidence) / 1000


torch.manual_seed(0)
examples = {
    "one label, certain": sample_probabilities(1, 1.0),
    "10 labels, certain": sample_probabilities(10, 1.0),
    "10 labels, 50% certain": sample_probabilities(10, 0.5),
    "1,000 labels, certain": sample_probabilities(1000, 1.0),
}
example_scores = {
    f"splits of {size:,}": {name: compute_inception_score(output, size) for name, output in examples.items()}
    for size in (split_size, 5000)
}
pd.DataFrame(example_scores).round(2)

# %% [markdown]
# The score behaves like a count of the clearly recognised labels. Its minimum is 1, and it cannot exceed the
# size of a split, so small splits lower it. That is one reason why every run is scored by two **protocols**:
#
# | Protocol | Images per split | Resizing to 299 pixels | Input range |
# |:--|:--|:--|:--|
# | **released**, as in the authors' code | 100 | nearest neighbour | $[0, 1]$ |
# | **standard** | 5,000, or all if fewer | bilinear | $[-1, 1]$, as the network expects |
#
# The authors used other Inception weights than ours, so absolute scores are not comparable. The score of real
# images gives the scale, and the verdicts judge only differences between methods.
#
# ## The runs
#
# The published OMD result comes from the code of Daskalakis et al. (2018), which `omd` follows. It has other
# networks, and a Wasserstein loss: the difference between the discriminator's mean outputs on real and on
# generated images, with a penalty on its gradient. `omd-control` is our addition, and runs OMD on GDA's
# networks and loss.

# %%
variants = ["released", "gda", "omd", "omd-control"]
settings = {"steps": steps, "images": images, "k": k}
results = run_experiment("cifar", variants, seeds, settings, scale=scale, directory=notebook.runs_directory)

columns = ["variant", "seed", "run_status", "steps", "score_released", "score_standard", "fid"]
results.metrics.reindex(columns=columns).round(2)

# %% [markdown]
# `fid` is the **Fréchet Inception distance (FID)** between the classifier's features of real and of generated
# images; lower is better. A run that **diverged**, meaning that its weights stopped being finite, gets the
# minimum score of 1 from then on, so that failures are not dropped from a mean.

# %%
PROTOCOLS = ("released", "standard")
curves = results.curves
last_step = max((run["settings"]["steps"] for run in results.list_records()), default=1)
table_steps = sorted({*published.CIFAR_SCORES["released"], last_step})


def get_values(variant, metric, step):
    """Return `metric` at iteration `step`, for each run of `variant` that has it."""
    values = []
    for run in results.records.get(variant, []):
        has_diverged = run["status"] == "diverged" and run["metrics"]["steps"] <= step
        value = dict(run["curves"].get(metric, [])).get(step)
        if has_diverged and metric.startswith("score") and step <= run["settings"]["steps"]:
            values.append(1.0)
        elif value is not None:
            values.append(value)
    return pd.Series(values, dtype=float)


def format_real_score(protocol, variants):
    """Return the score of real images, which has one value for each number of images scored."""
    is_selected = (curves["metric"] == f"real_score_{protocol}") & curves["variant"].isin(variants)
    return ", ".join(curves.loc[is_selected, "value"].sort_values().map("{:.2f}".format).unique())


# %% [markdown]
# ## Scores
#
# A column that no run reached says so. Nothing is extrapolated.


# %%
def format_cells(variant, metric, decimals=2):
    cells = []
    for step in table_steps:
        values = get_values(variant, metric, step)
        cell = f"{values.mean():.{decimals}f}" if len(values) else "not run"
        if len(values) > 1:
            cell += f" ± {values.std():.{decimals}f}"
        if 0 < len(values) < seed_counts[variant]:
            cell += f" (n = {len(values)})"
        cells.append(cell)
    return cells


seed_counts = {variant: len(results.records.get(variant, [])) for variant in variants}
rows = []
for variant, scores in published.CIFAR_SCORES.items():
    cells = ["{:.2f} ± {:.2f}".format(*scores[step]) if step in scores else None for step in table_steps]
    rows.append(["Paper", LABELS[variant].partition(",")[0], None, *cells, None])
for protocol in PROTOCOLS:
    for variant in variants:
        cells = [*format_cells(variant, f"score_{protocol}"), format_real_score(protocol, [variant])]
        rows.append([protocol.capitalize(), LABELS[variant], seed_counts[variant], *cells])
fid_variants = curves.loc[curves["metric"] == "fid", "variant"].unique()
for variant in fid_variants:
    rows.append(["FID", LABELS[variant], seed_counts[variant], *format_cells(variant, "fid", 0), None])

# %%
headers = ["Score", "Method", "Seeds", *(f"{step:,}" for step in table_steps), "Real images"]
image_counts = sorted({run["settings"]["images"] for run in results.list_records()})
note = "Inception scores by iteration, as mean ± standard deviation. A run that diverged scores 1."
if image_counts:
    note += f" Images scored: {', '.join(f'{count:,}' for count in image_counts)}"
    note += " (at most 1,000 by the released protocol)."
if len(fid_variants):
    note += " FID is from the same features, and is not comparable with published FID."
notebook.save_table("cifar-scores", pd.DataFrame(rows, columns=headers), results, label_count=2, note=note)

# %% [markdown]
# In the figure, the points of one iteration are shifted sideways so that their bars do not overlap. The
# standard score is expensive, so it is computed only at the table's iterations.


# %%
def plot_scores(axes, variant, protocol, offset):
    metric, color = f"score_{protocol}", COLORS[variant]
    scored_steps = np.unique(
        curves.loc[(curves["variant"] == variant) & (curves["metric"] == metric), "step"]
    )
    scores = [get_values(variant, metric, step) for step in scored_steps]
    means, deviations = [values.mean() for values in scores], [values.std() for values in scores]
    axes.errorbar(scored_steps + offset, means, deviations, fmt="o-", color=color, ms=3, elinewidth=0.7)


def plot_published_scores(axes, variant, offset):
    style = {"color": COLORS[variant], "markerfacecolor": "white", "elinewidth": 0.4, "zorder": 3}
    for step, (mean, deviation) in published.CIFAR_SCORES.get(variant, {}).items():
        if step <= last_step:
            axes.errorbar(step + offset, mean, deviation, fmt="D", ms=3.5, **style)


# %%
figure, grid = plt.subplots(1, 2, figsize=(WIDTH, 3.1), sharey=True)
spacing = last_step / 75
for axes, protocol in zip(grid, PROTOCOLS, strict=True):
    for index, variant in enumerate(results.records):
        offset = (2 * index + 0.5 - len(results.records)) * spacing
        plot_scores(axes, variant, protocol, offset)
        if protocol == "released":
            plot_published_scores(axes, variant, offset + spacing)
    format_iteration_axis(axes, last_step + 5 * spacing)
    if set(curves.loc[curves["metric"] == f"score_{protocol}", "step"]) == {last_step}:
        axes.set(xlim=(last_step - 5 * spacing, last_step + 5 * spacing), xticks=[last_step])
    real_score = format_real_score(protocol, variants) or "not scored"
    axes.set_title(f"{protocol.capitalize()} protocol (real images: {real_score})")
grid[0].set_ylabel("Inception score (mean ± s.d.)")
entry = make_legend_entry("published", GREY, marker="D", markerfacecolor="white", linestyle="")
add_legend(figure, results.records, *([entry] if last_step >= min(published.CIFAR_SCORES["gda"]) else []))
notebook.save_figure("cifar-curves", figure, results)

# %% [markdown]
# ## Samples
#
# These are from the lowest seeds, at the last iteration of each run.

# %%
notebook.save_figure("cifar-samples", plot_sample_grids(results, seed_count=2), results)

# %% [markdown]
# ## Verdict
#
# The claim is about differences between methods. Each row below has a difference of mean scores with
# **Welch's 95% interval**, which allows the two methods to have unequal variances, and needs two seeds of
# each. The claimed direction holds if both intervals against OMD lie above 0. The paper's values are
# compatible with ours if its differences of accept/reject from GDA and from OMD lie in our intervals. That
# confirms little while the intervals are wide, since every other difference inside them is possible too.


# %%
def format_difference(first, second, protocol, step):
    first_scores, second_scores = (get_values(name, f"score_{protocol}", step) for name in (first, second))
    if first_scores.empty or second_scores.empty:
        return "not run"
    text = f"{first_scores.mean() - second_scores.mean():+.2f}"
    if min(len(first_scores), len(second_scores)) < 2:
        return f"{text} (one seed)"
    return text + " [{:+.2f}, {:+.2f}]".format(
        *compute_welch_interval(first_scores.tolist(), second_scores.tolist())
    )


rows = []
for step in published.CIFAR_SCORES["released"]:
    for first, second in ("released", "gda"), ("released", "omd"), ("gda", "omd"):
        difference = published.CIFAR_SCORES[first][step][0] - published.CIFAR_SCORES[second][step][0]
        row = {"iteration": step, "difference": f"{first} − {second}", "paper": f"{difference:+.2f}"}
        rows.append(
            row | {f"{name} protocol": format_difference(first, second, name, step) for name in PROTOCOLS}
        )
pd.DataFrame(rows).set_index(["iteration", "difference"])

# %%
notebook.show_verdicts(results, "cifar-5000", "cifar-25000", "cifar-50000", "cifar-spread")

# %% [markdown]
# ### How the result moves with the protocol
#
# The verdicts use the released protocol, as the paper does. This is the order of the mean scores under each,
# whether or not the differences are significant:

# %%
for step in table_steps:
    for protocol in PROTOCOLS:
        means = pd.Series({name: get_values(name, f"score_{protocol}", step).mean() for name in variants})
        ranking = [f"{name} {mean:.2f}" for name, mean in means.dropna().sort_values(ascending=False).items()]
        print(f"Iteration {step:,}, {protocol} protocol: {' > '.join(ranking) or 'not run'}")

# %% [markdown]
# ## Things to try
#
# - `split_size = 10` shows how small splits cap the score. It needs no training.
# - `scale = "quick"` trains and scores a few iterations of each method: some minutes on one core.
# - `steps = 5000`, `images = 5000` and `seeds = "0"` rerun the paper's first column for one seed: two to four
#   hours of one core for each method, so use a GPU.
