# %% [markdown]
# # Robust learning by adversarial reweighting
#
# A game that is not a GAN. A classifier θ minimises a weighted loss on scikit-learn's breast-cancer data,
# while an adversary raises the weights $w$ of the patients that it gets wrong, with a penalty λ:
#
# $$\min_\theta \max_w \; \frac1n \sum_i \Big[ w_i \ell_i(\theta) - \frac\lambda2 (w_i - 1)^2 \Big]
# + \frac\mu2 \|\theta\|^2$$

# %%
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn

import minmax

# %% tags=["parameters"]
steps = 1500

# %%
PENALTY, RIDGE = 0.5, 0.05
Batch = tuple[Tensor, Tensor]

torch.manual_seed(0)
X, benign = (torch.tensor(array, dtype=torch.float64) for array in load_breast_cancer(return_X_y=True))
train_indices, test_indices = torch.randperm(len(X)).split(400)
X = (X - X[train_indices].mean(0)) / X[train_indices].std(0)
train, test = (X[train_indices], benign[train_indices]), (X[test_indices], benign[test_indices])


def compute_losses(model: nn.Module, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1], reduction="none")


def compute_value(model: nn.Module, w: Tensor, batch: Batch) -> Tensor:
    ridge = sum(weight.square().sum() for weight in model.parameters())
    return (w * compute_losses(model, batch) - PENALTY / 2 * (w - 1) ** 2).mean() + RIDGE / 2 * ridge


# %% [markdown]
# ## Training
#
# One player is a module and the other a plain tensor, and each has its own learning rate. A weight's gradient
# carries a factor 1/n, so the adversary's is large. Holding the weights at 1 gives ordinary training.


# %%
def train_classifier(max_weight: float) -> tuple[nn.Module, Tensor]:
    model, w = nn.Linear(30, 1).double(), torch.ones(len(train_indices), dtype=torch.float64)
    method = minmax.Extragradient(lr=(0.1, 100.0))
    projections = None, lambda w: w.clamp(1, max_weight)
    trainer = minmax.Trainer(model, w, compute_value, method=method, project=projections)
    for _ in range(steps):
        trainer.step(train)
    return model, w


(plain, _), (robust, w) = train_classifier(max_weight=1), train_classifier(max_weight=torch.inf)

print(f"{'':15}{'accuracy':>10}{'mean loss':>11}{'worst loss':>12}")
for split, batch in {"train": train, "test": test}.items():
    for name, model in {"plain": plain, "robust": robust}.items():
        loss = compute_losses(model, batch).detach()
        accuracy = (torch.exp(-loss) > 0.5).double().mean()
        print(f"{split:7}{name:8}{accuracy:10.1%}{loss.mean():11.3f}{loss.max():12.3f}")

# %% [markdown]
# The game lowers the worst losses on the training set. It guarantees nothing on the test set.
#
# ## Is it solved?
#
# The adversary's best response is known, $w_i = 1 + \ell_i / \lambda$, and `diagnose` checks the second-order
# conditions without knowing it.

# %%
gap = (w - 1 - compute_losses(robust, train).detach() / PENALTY).abs().max()
report = minmax.diagnose(compute_value, robust, w, train)
print(f"The weights reach {w.max():.1f}, and lie within {gap:.0e} of the best response.")
print(f"Local saddle: {report.is_local_saddle} ({report.reason}).")
print(f"Minimum curvature of θ: {report.min_eig_x:.4f}. Maximum of w: {report.max_eig_y:.5f}.")
