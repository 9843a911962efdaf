# %% [markdown]
# # Escaping a stable point that is not a saddle
#
# In the problem $\min_x \max_y f(x, y)$, a **stationary point** is one where the gradient is zero. It is a
# **local saddle** if $x$ is at a local minimum and $y$ at a local maximum, each with the other held fixed.
# **Gradient descent-ascent (GDA)** steps $x$ down its gradient and $y$ up its own. **Curvature exploitation
# for the saddle point problem (CESP)** adds a step that uses the second derivatives.
#
# **Claim** (Adolphs et al., 2019, Figs. 3 and 6). GDA can converge to a stationary point that is not a local
# saddle. CESP converges only to local saddles. That also holds with **Adagrad**, which divides each
# coordinate's gradient by the root of the sum of its past squares.
#
# **Finding.** Both parts replicate. Whether CESP goes on to reach a saddle depends on its setting $ρ$.
#
# ## Parameters
#
# Edit this cell and run the notebook again. Runs with other settings are computed then, and are marked.
# The methods are deterministic on this function, so there are no seeds.

# %% tags=["parameters"]
rho = 50.0  # ρ: the curvature step has length |λ|/(2ρ)
lr = 0.01  # η: the learning rate without Adagrad
adagrad_lr = 0.5  # the learning rate with Adagrad; our choice, since the paper gives none
start = (-3.0, -1.0)  # (x, y) of the paths
side = None  # the basin map has side × side starts; None uses the default of `scale`
steps = None  # the iterations from each start; None uses the default of `scale`
scale = "shipped"  # "shipped" loads the stored runs; "quick" and "full" compute them
dpi = 200

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch.autograd.functional import hessian, jacobian

import minmax
from minmax.report.notebook import Notebook
from minmax.report.plot_utils import add_legend, add_placeholder, make_legend_entry, plot_contours
from minmax.report.style import COLORS, INK, LABELS, WIDTH
from minmax.results import run_experiment

notebook = Notebook("cesp-toy", globals())

# %% [markdown]
# ## The method, live
#
# The paper's function (its Eq. 17) has three stationary points.


# %%
def f(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


stationary_points = {"z0": (0.0, 0.0), "z1": (-2 - 2**0.5, 2 + 2**0.5), "z2": (-2 + 2**0.5, 2 - 2**0.5)}
diagnoses = {name: minmax.diagnose(f, *point) for name, point in stationary_points.items()}
fields = ["min_eig_x", "max_eig_y", "is_local_saddle", "gda_stable"]
pd.DataFrame({name: vars(diagnosis) for name, diagnosis in diagnoses.items()}).loc[fields]

# %% [markdown]
# The **Hessians** $\nabla^2_{xx} f$ and $\nabla^2_{yy} f$ are each player's matrix of second derivatives.
# Let $λ_x$ (`min_eig_x`) be the smallest eigenvalue of the first, and $λ_y$ (`max_eig_y`) the largest of the
# second. A stationary point is a local saddle if $λ_x > 0 > λ_y$.
#
# GDA obeys another condition. With a small learning rate it is attracted (`gda_stable`) if all eigenvalues of
# the **Jacobian**, the derivative of its update $(-\nabla_x f, \nabla_y f)$, have negative real parts. At
# $z_0$ the coupling $4xy$ makes that true, although $y$ is at a *minimum* there.
#
# ### One CESP step, by hand
#
# An **extreme eigenpair** is $λ_x$ or $λ_y$ with its unit eigenvector, $v_x$ or $v_y$. Where the eigenvalue
# has the wrong sign for a saddle, CESP adds a step along the eigenvector, in the direction that helps that
# player:
#
# $$x ← x - η \nabla_x f + \frac{\min(λ_x, 0)}{2ρ} \, \mathrm{sgn}(v_x^\top \nabla_x f) \, v_x, \qquad
#   y ← y + η \nabla_y f + \frac{\max(λ_y, 0)}{2ρ} \, \mathrm{sgn}(v_y^\top \nabla_y f) \, v_y.$$
#
# In the theory, $ρ$ bounds how fast the Hessians change. We take $\mathrm{sgn}(0) = 1$, or the method could
# not leave an exact stationary point.


# %%
def compute_curvature_step(f, x, y):
    """Return (λx, λy), (vx, vy), and the two steps that CESP adds to GDA's, for vectors x and y."""
    gradient_x, gradient_y = jacobian(lambda x, y: f(x, y).sum(), (x, y))
    (hessian_xx, _), (_, hessian_yy) = hessian(f, (x, y))
    values_x, vectors_x = torch.linalg.eigh(hessian_xx)  # in ascending order
    values_y, vectors_y = torch.linalg.eigh(hessian_yy)
    lambda_x, v_x = values_x[0], vectors_x[:, 0]
    lambda_y, v_y = values_y[-1], vectors_y[:, -1]
    step_x = lambda_x.clamp(max=0) / (2 * rho) * (v_x if v_x @ gradient_x >= 0 else -v_x)
    step_y = lambda_y.clamp(min=0) / (2 * rho) * (v_y if v_y @ gradient_y >= 0 else -v_y)
    return (lambda_x, lambda_y), (v_x, v_y), (step_x, step_y)


def compare_steps(f, x, y):
    """Return one step from (x, y): GDA's, CESP's by hand, and CESP's from the library."""
    x, y = torch.tensor(x, dtype=torch.float64), torch.tensor(y, dtype=torch.float64)
    gradient_x, gradient_y = jacobian(lambda x, y: f(x, y).sum(), (x, y))
    gda_x, gda_y = x - lr * gradient_x, y + lr * gradient_y
    eigenvalues, eigenvectors, (step_x, step_y) = compute_curvature_step(f, x, y)
    library = minmax.solve(f, x, y, minmax.CESP(lr=lr, rho=rho), steps=1, path=True)
    columns = {
        "GDA": [None, None, None, None, gda_x, gda_y],
        "CESP by hand": [*eigenvalues, *eigenvectors, gda_x + step_x, gda_y + step_y],
        "minmax.CESP": [library.history["min_eig_x"], library.history["max_eig_y"], None, None],
    }
    columns["minmax.CESP"] += [library.x, library.y]
    table = pd.DataFrame(columns, index=["λx", "λy", "vx", "vy", "next x", "next y"])
    return table.map(lambda cell: "" if cell is None else str(np.squeeze(np.asarray(cell)).round(6)))


# %% [markdown]
# At $z_0$ the gradient is zero, so GDA stays. CESP finds $λ_y > 0$ and moves $y$.

# %%
compare_steps(f, [0.0], [0.0])

# %% [markdown]
# With one coordinate per player the eigenvectors are trivial. In this second example each player has two, and
# each has a direction with the wrong curvature. The library never forms a Hessian: it finds the eigenpairs
# from Hessian-vector products, so the same code runs on neural networks (see the `cesp-gan` notebook).

# %%
compare_steps(lambda x, y: x @ x + 5 * x[0] * x[1] + x @ y + 3 * y[0] * y[1] - y[1] ** 2, [1, 0], [0, 1])

# %% [markdown]
# ### Whole runs
#
# `tol` ends a run once it has converged to that accuracy.

# %%
methods = {
    "gda": minmax.GDA(lr=lr),
    "cesp": minmax.CESP(lr=lr, rho=rho),
    "gda-adagrad": minmax.GDA(lr=adagrad_lr, rule=minmax.Adagrad()),
    "cesp-adagrad": minmax.CESP(lr=adagrad_lr, rho=rho, rule=minmax.Adagrad()),
}
live_runs = {
    variant: minmax.solve(f, *start, method, steps=steps or 5000, tol=1e-4, path=True)
    for variant, method in methods.items()
}


def summarize_run(run):
    distances = {
        name: np.hypot(float(run.x) - x, float(run.y) - y) for name, (x, y) in stationary_points.items()
    }
    nearest = min(distances, key=distances.get)
    distance = f"{distances[nearest]:.2g}"
    return {"status": run.status, "iterations": run.steps, "nearest point": nearest, "distance": distance}


pd.DataFrame({LABELS[variant]: summarize_run(run) for variant, run in live_runs.items()}).T

# %% [markdown]
# ## The runs
#
# The experiment runs each **variant** (a method with its settings) from two sets of starts: the 14 × 14 grid
# of the authors' released code, and our finer map of the same region. The grid has fixed learning rates of
# its own, which without Adagrad is the released code's 0.001. The counts say where the starts end.

# %%
settings = {"steps": steps, "side": side, "cesp.rho": rho, "cesp-adagrad.rho": rho}
settings |= {"gda.lr": lr, "cesp.lr": lr, "gda-adagrad.lr": adagrad_lr, "cesp-adagrad.lr": adagrad_lr}
results = run_experiment(
    "cesp-toy", list(methods), None, settings, scale=scale, directory=notebook.runs_directory
)

end_counts = results.metrics.set_index("variant").filter(like="_ends.")
end_counts

# %% [markdown]
# ## Analysis
#
# ### The stationary points


# %%
def describe_point(name):
    diagnosis, (x, y) = diagnoses[name], stationary_points[name]
    first, second = diagnosis.jacobian_eigenvalues
    complex_pair, real_pair = (
        f"{first.real:.2f} ± {abs(first.imag):.2f}i",
        f"{first.real:.2f}, {second.real:.2f}",
    )
    return {
        "x": x,
        "y": y,
        "∇²xx f": diagnosis.min_eig_x,
        "∇²yy f": diagnosis.max_eig_y,
        "Eigenvalues of GDA's Jacobian": (complex_pair if first.imag else real_pair).replace("-", "−"),
        "Stable for GDA": "yes" if diagnosis.gda_stable else "no",
        "Local saddle": "yes" if diagnosis.is_local_saddle else "no",
    }


properties = pd.DataFrame({name: describe_point(name) for name in stationary_points})
grid_counts = end_counts[[f"grid_ends.{name}" for name in [*stationary_points, "none"]]].astype(object)
grid_counts.columns = [*stationary_points, "None"]
grid_counts.index = [f"Starts that end there: {LABELS[variant]}" for variant in grid_counts.index]
table = pd.concat([properties, grid_counts]).reset_index(names="Stationary point")
note = "Starts are on the released code's grid, and end at a point if they come within 0.05 of it."
notebook.save_table("cesp-toy-points", table, results, note=note)

# %% [markdown]
# ### Paths, and the step that separates them
#
# This is the paper's Fig. 3, drawn from the live runs. There GDA ends at $z_0$ and CESP at $z_1$. Since $f$
# is convex in $x$, the curvature step moves only $y$. It is zero wherever $f$ is concave in $y$, so CESP (the
# thin line) follows GDA exactly until it enters the band of arrows. With Adagrad, GDA also reaches $z_1$ from
# the default start, but the basins below show that it does not from every start.

# %%
x_range, y_range = (-5.0, 1.5), (-2.0, 4.5)
start_style = {"marker": "s", "linestyle": "", "markersize": 3.5}


def plot_stationary_points(axes):
    for name, point in stationary_points.items():
        axes.plot(*point, "o", color="white", markeredgecolor=INK, markeredgewidth=0.7, markersize=3.5)
        axes.annotate(f"$z_{name[1]}$", point, (-4, -3), textcoords="offset points", ha="right", va="top")


def plot_curvature_steps(axes):
    xs, ys = (torch.linspace(low + 0.3, high - 0.3, 11) for low, high in (x_range, y_range))
    points = torch.cartesian_prod(xs, ys)
    arrows = torch.stack([torch.cat(compute_curvature_step(f, *point.split(1))[2]) for point in points])
    lengths = arrows.norm(dim=1)
    points, arrows, longest = points[lengths > 0].numpy(), arrows[lengths > 0].numpy(), float(lengths.max())
    options = {
        "color": COLORS["cesp"],
        "pivot": "middle",
        "width": 0.008,
        "angles": "xy",
        "scale_units": "xy",
    }
    axes.quiver(*points.T, *arrows.T, scale=longest / 0.5, **options)
    axes.set_title(f"Curvature step (longest: {longest:.2g})")


# %%
panels = {"Plain steps": ["gda", "cesp"], "Adagrad": ["gda-adagrad", "cesp-adagrad"]}
figure, grid = plt.subplots(1, 3, figsize=(WIDTH, 2.7), sharey=True)
for axes, (title, variants) in zip(grid, panels.items(), strict=False):
    for variant, width, alpha in zip(variants, (2.6, 0.9), (0.6, 1.0), strict=True):
        run = live_runs[variant]
        axes.plot(run.path_x, run.path_y, color=COLORS[variant], linewidth=width, alpha=alpha)
    axes.plot(*start, color=INK, **start_style)
    axes.set_title(title)
plot_curvature_steps(grid[2])
for axes in grid:
    plot_contours(axes, f, x_range, y_range)
    plot_stationary_points(axes)
add_legend(figure, methods, make_legend_entry("start", **start_style))
notebook.save_figure("cesp-toy", figure)

# %% [markdown]
# ### Basins of attraction
#
# The **basin of attraction** of a point is the set of starts that end there. Each pixel below is one start,
# as in Fig. 6 of the paper's supplement.

# %%
basin_colors = {"$z_0$": "#EEDD88", "$z_1$": "#77AADD", "$z_2$": "#BB5566", "no stationary point": "#E8E8E8"}
colormap = ListedColormap(list(basin_colors.values()))
figure, grid = plt.subplots(1, 4, figsize=(WIDTH, 2.25), sharey=True)
for axes, variant in zip(grid, methods, strict=True):
    axes.set(title=LABELS[variant], xlabel="$x$ (minimises)", xlim=x_range, ylim=y_range, aspect="equal")
    if variant not in results.records:
        add_placeholder(axes, "no result")
        continue
    basins = results.get_samples(variant, name="basins")
    margin = np.array([-0.5, 0.5]) * np.ptp(x_range) / (len(basins) - 1)  # each start is a pixel's centre
    extent = [*(x_range + margin), *(y_range + margin)]
    axes.imshow(basins, colormap, vmin=0, vmax=3, origin="lower", extent=extent, interpolation="none")
    plot_stationary_points(axes)
grid[0].set_ylabel("$y$ (maximises)")
add_legend(figure, [], *(Patch(color=color, label=f"ends at {name}") for name, color in basin_colors.items()))
notebook.save_figure("cesp-toy-basins", figure, results)

# %% [markdown]
# ## Verdict
#
# The verdicts use the grid's counts in the table above. Here they are as fractions, beside those of the finer
# map. The distance within which a start has ended at a point is our threshold. If the fractions under `none`
# are zero, a larger one would change no count.

# %%
counts = end_counts.set_axis(end_counts.columns.str.split("_ends.", expand=True), axis=1).stack(0)
counts.div(counts.sum(axis="columns"), axis="index").round(3)

# %% [markdown]
# The default $ρ$ is ours too: we chose it to match the path on the authors' poster. These live runs vary it,
# from a start exactly on $z_0$. With a large $ρ$ the curvature step is too short to leave the region that GDA
# pulls towards $z_0$. CESP then circles that point. It does not converge there, so the claim is not
# contradicted, but it does not reach the saddle either.

# %%
sweep = {}
for value in 0.5, 50, 200, 1000:
    run = minmax.solve(f, 0.0, 0.0, minmax.CESP(lr=lr, rho=value), steps=steps or 1000, tol=1e-4)
    sweep[value] = summarize_run(run)
pd.DataFrame(sweep).T.rename_axis("ρ")

# %%
notebook.show_verdicts(results, "cesp-undesired", "cesp-escapes")

# %% [markdown]
# ## Things to try
#
# - Set `start = (0.0, 0.0)`, exactly on $z_0$, and then `start = (-3.0, 3.0)`. Each takes seconds.
# - Set `rho = 1000.0`. From which starts does CESP fail to arrive? This takes under a minute of one core.
# - Set `rho = 0.5`, the value in the released code, which makes the curvature step a hundred times as long.
#   This also takes under a minute.
