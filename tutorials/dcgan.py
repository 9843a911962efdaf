# %% [markdown]
# # From a DCGAN script to any method
#
# A convolutional pair with BatchNorm learns scikit-learn's 8×8 digits. It is trained by a standard DCGAN
# loop, then by `minmax.Trainer` with the same result at every step, and then by accept/reject.

# %%
import copy
from collections.abc import Iterator

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import minmax

# %% tags=["parameters"]
epochs = 20  # more epochs give sharper digits

# %%
torch.manual_seed(0)
digits = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
loader = DataLoader(digits, batch_size=64, shuffle=True)

initial_G = nn.Sequential(
    nn.ConvTranspose2d(16, 64, 2, bias=False),
    nn.BatchNorm2d(64),
    nn.ReLU(),
    nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.ConvTranspose2d(32, 1, 4, 2, 1),
    nn.Tanh(),
)
initial_D = nn.Sequential(
    nn.Conv2d(1, 16, 4, 2, 1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(16, 32, 4, 2, 1, bias=False),
    nn.BatchNorm2d(32),
    nn.LeakyReLU(0.2),
    nn.Conv2d(32, 1, 2),
)


def create_models() -> tuple[nn.Module, nn.Module, torch.optim.Adam, torch.optim.Adam]:
    G, D = copy.deepcopy((initial_G, initial_D))
    return G, D, *(torch.optim.Adam(network.parameters(), 1e-3, (0.5, 0.999)) for network in (G, D))


def iterate_batches(epoch_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(epoch_count):
        for real in loader:
            yield real, torch.randn(len(real), 16, 1, 1)


def compute_loss(logits: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


# %% [markdown]
# ## The script
#
# D takes a step on real and generated images. G then takes one on the non-saturating loss.

# %%
script_G, script_D, script_optimizer_g, script_optimizer_d = create_models()


def run_script_step(real: Tensor, noise: Tensor) -> tuple[float, float]:
    script_optimizer_d.zero_grad()
    fake = script_G(noise)
    loss_d = compute_loss(script_D(real), 1) + compute_loss(script_D(fake.detach()), 0)
    loss_d.backward()
    script_optimizer_d.step()

    script_optimizer_g.zero_grad()
    loss_g = compute_loss(script_D(fake), 1)
    loss_g.backward()
    script_optimizer_g.step()
    return loss_d.item(), loss_g.item()


# %% [markdown]
# ## The same training with `Trainer`
#
# D maximises the value, which is minus its loss. G descends `loss_x`, which here also returns a metric. The
# networks and the optimizers are unchanged.


# %%
def compute_value(G: nn.Module, D: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    real, noise = batch
    return -(compute_loss(D(real), 1) + compute_loss(D(G(noise)), 0))


def compute_generator_loss(G: nn.Module, D: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict]:
    loss = compute_loss(D(G(batch[1])), 1)
    return loss, {"loss_g": loss}


def create_trainer(method: minmax.Method) -> minmax.Trainer:
    G, D, optimizer_g, optimizer_d = create_models()
    optimizers = optimizer_g, optimizer_d
    return minmax.Trainer(G, D, compute_value, method, optimizers=optimizers, loss_x=compute_generator_loss)


# %%
trainer = create_trainer(minmax.GDA(simultaneous=False, first_player="y"))
differences = []
for batch in iterate_batches(3):
    expected_losses, info = run_script_step(*batch), trainer.step(batch)
    torch.testing.assert_close((-info["value"], info["loss_g"]), expected_losses)
    weights = parameters_to_vector([*trainer.x.parameters(), *trainer.y.parameters()])
    expected_weights = parameters_to_vector([*script_G.parameters(), *script_D.parameters()])
    torch.testing.assert_close(weights, expected_weights)
    differences.append((weights - expected_weights).abs().max().item())
print(f"The largest difference in any weight over {len(differences)} steps is {max(differences):g}.")

# %% [markdown]
# Both losses and all weights agree after every step. G's running BatchNorm statistics, which training does
# not read, advance twice as often: both objectives call G, where the script reuses `fake`.
#
# ## Another method, in one line
#
# Accept/reject proposes a move for G, lets D respond, and keeps the move only if the value is lower than it
# would have been without moving. G's BatchNorm statistics advance once for each accepted step.

# %%
trainer = create_trainer(minmax.AcceptReject())

# %%
G, log = trainer.x, [trainer.step(batch) for batch in iterate_batches(epochs)]
print(f"{sum(info['accepted'] for info in log)} of {len(log)} proposals were accepted.")

# %%
G.eval()
with torch.no_grad():
    images_by_title = {"real": digits[:32], "generated": G(torch.randn(32, 16, 1, 1))}
figure, axes = plt.subplots(1, 2, figsize=(8, 2.4), layout="constrained")
for ax, (title, images) in zip(axes, images_by_title.items(), strict=True):
    tiles = F.pad(images, (1, 1, 1, 1), value=-1).view(4, 8, 10, 10)
    ax.imshow(tiles.transpose(1, 2).reshape(40, 80).numpy(), cmap="gray_r")
    ax.set_title(title)
    ax.set_axis_off()

# %% [markdown]
# `minmax.OMD()`, `minmax.Extragradient()` and `minmax.CESP()` fit in the same line. `minmax.Unrolled`
# differentiates through D's updates, so it takes `lr` and `rule` in place of `optimizers`.
