"""The baselines in plain PyTorch: nn.Module, torch.optim, one seed after another, all cores.

Each function in BUILDERS initializes one seed and returns its step function. None computes unused gradients.
"""

from collections.abc import Callable
from itertools import count, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], None]


def build_mlp(widths: list[int], activation: nn.Module, dropout_count: int = 0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for i, (n_in, n_out) in enumerate(pairwise(widths[:-1])):
        layers += [nn.Linear(n_in, n_out), activation, *[nn.Dropout(0.3)] * (i < dropout_count)]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def compute_gan_value(D: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    real_logits, fake_logits = D(torch.cat([real, fake])).chunk(2)
    return -F.softplus(-real_logits).mean() - F.softplus(fake_logits).mean()


def sample_batch(data: Tensor, n: int) -> Tensor:
    return data[torch.randint(len(data), (n,), device=data.device)]


@torch.no_grad()
def restore_weights(weights: list[Tensor], saved_weights: list[Tensor]) -> None:
    for weight, saved_weight in zip(weights, saved_weights, strict=True):
        weight.copy_(saved_weight)


def build_mixture_step(centers: Tensor) -> Step:
    """Build the accept/reject step of the authors' code, with k = 6."""
    device = centers.device
    G, D = (
        build_mlp([256, 128, 128, 2], nn.ReLU()).to(device),
        build_mlp([2, 128, 128, 1], nn.ReLU()).to(device),
    )
    optimizer_g = torch.optim.Adam(G.parameters(), 1e-3, betas=(0.5, 0.999))
    optimizer_d = torch.optim.Adam(D.parameters(), 1e-4, betas=(0.5, 0.999), maximize=True)
    step_counter, previous_value, weights = count(), 0.0, list(G.parameters())

    def step() -> None:
        nonlocal previous_value
        saved_weights = [weight.detach().clone() for weight in weights]
        for i in range(6):
            with torch.set_grad_enabled(i == 0):
                fake = G(torch.randn(512, 256, device=device))
            f = compute_gan_value(
                D, sample_batch(centers, 512) + 0.01 * torch.randn(512, 2, device=device), fake
            )
            f.backward()
            for optimizer in (optimizer_g, optimizer_d) if i == 0 else (optimizer_d,):
                optimizer.step()
                optimizer.zero_grad()
        if next(step_counter) % 4 and f.item() < previous_value:
            restore_weights(weights, saved_weights)
        previous_value = f.item()

    return step


def _build_image_gan_step(G: nn.Module, D: nn.Module, images: Tensor, batch: int, skip: int) -> Step:
    G, D = G.to(images.device), D.to(images.device)
    optimizer_g = torch.optim.Adam(G.parameters(), 2e-4, betas=(0.5, 0.999), eps=1e-7)
    optimizer_d = torch.optim.Adam(D.parameters(), 2e-4, betas=(0.5, 0.999), eps=1e-7, maximize=True)
    step_counter, weights = count(), [*G.parameters(), *D.parameters()]

    def sample_fake() -> Tensor:
        return G(torch.randn(batch, 100, device=images.device))

    def sample_real() -> Tensor:
        return sample_batch(images, batch) / 127.5 - 1

    @torch.no_grad()
    def evaluate_value() -> float:
        f = compute_gan_value(D.eval(), sample_real(), sample_fake()).item()
        D.train()
        return f

    def step() -> None:
        if is_tested := next(step_counter) % skip:
            initial_value, saved_weights = evaluate_value(), [weight.detach().clone() for weight in weights]
        F.softplus(-D(sample_fake())).mean().backward(inputs=list(G.parameters()))
        optimizer_g.step()
        optimizer_g.zero_grad()
        with torch.no_grad():
            fake_images = sample_fake()
        compute_gan_value(D, sample_real(), fake_images).backward()
        optimizer_d.step()
        optimizer_d.zero_grad()
        if is_tested and evaluate_value() > initial_value:
            restore_weights(weights, saved_weights)

    return step


def build_mnist_step(digits: Tensor) -> Step:
    """Build the accept/reject step of the authors' code."""
    G = build_mlp([100, 256, 512, 1024, 784], nn.LeakyReLU(0.2)).append(nn.Tanh())
    return _build_image_gan_step(
        G, build_mlp([784, 1024, 512, 256, 1], nn.LeakyReLU(0.2), 2), digits[:, :-1], 128, skip=5
    )


def build_cifar_step(images: Tensor) -> Step:
    """Build a GDA step in float32."""
    leaky = nn.LeakyReLU(0.2)
    G = nn.Sequential(nn.Linear(100, 4096), leaky, nn.Unflatten(1, (256, 4, 4)))
    for n in 256, 128, 128:
        G.extend([nn.ConvTranspose2d(n, 128, 4, 2, 1), leaky])
    G.extend([nn.Conv2d(128, 3, 3, padding=1), nn.Tanh()])
    D = nn.Sequential()
    for n_in, n_out in pairwise([3, 64, 128, 128, 256]):
        D.extend([nn.Conv2d(n_in, n_out, 3, 1 if n_in == 3 else 2, 1), leaky])
    D.extend([nn.Flatten(), nn.Dropout(0.4), nn.Linear(4096, 1)])
    return _build_image_gan_step(G, D, images.permute(0, 3, 1, 2).contiguous(), 64, skip=1)


def build_cesp_gan_step(digits: Tensor) -> Step:
    """Build a CESP step with the authors' power iteration: ten Hessian-vector products per player."""
    G = build_mlp([10, 100, 784], nn.LeakyReLU(0.2)).append(nn.Sigmoid()).to(digits.device)
    D = build_mlp([784, 100, 1], nn.LeakyReLU(0.2)).to(digits.device)
    xs, ys = list(G.parameters()), list(D.parameters())
    optimizer_g = torch.optim.Adagrad(xs, 0.05, initial_accumulator_value=0.1)
    optimizer_d = torch.optim.SGD(ys, 0.005, maximize=True)

    def flatten_tensors(tensors: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])

    def compute_curvature_step(g: Tensor, weights: list[Tensor], scale: float) -> list[Tensor]:
        v = F.normalize(torch.rand_like(g), dim=0)
        for i in range(10):
            w = flatten_tensors(torch.autograd.grad(g, weights, v, retain_graph=True))
            v = F.normalize(3 * v - w, dim=0) if i < 9 else v
        curvature_step = scale * (v @ w).clamp(max=0) * torch.sign(v @ g.detach()) * v
        return list(curvature_step.split([weight.numel() for weight in weights]))

    def step() -> None:
        fake = G(torch.randn(1000, 10, device=digits.device))
        f = -F.softplus(-D(sample_batch(digits, 1000) / 255)).mean() - F.softplus(D(fake)).mean()
        grads = torch.autograd.grad(f, xs + ys, create_graph=True)
        curvature_steps = compute_curvature_step(
            flatten_tensors(grads[:4]), xs, 0.1
        ) + compute_curvature_step(-flatten_tensors(grads[4:]), ys, 0.01)
        with torch.no_grad():
            for weight, g, curvature_step in zip(xs + ys, grads, curvature_steps, strict=True):
                weight.grad = g.detach()
                weight += curvature_step.view_as(weight)
        optimizer_g.step()
        optimizer_d.step()

    return step


BUILDERS = {
    "mixture": build_mixture_step,
    "mnist": build_mnist_step,
    "cifar": build_cifar_step,
    "cesp-gan": build_cesp_gan_step,
}
