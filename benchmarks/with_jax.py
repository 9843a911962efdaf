"""The accept/reject step of the authors' code in JAX and optax. A run is one `jit` of a `scan`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax, nn, random

Layers = list[tuple[Array, Array]]
Run = Callable[[Array], Any]


def init_layers(key: Array, widths: list[int]) -> Layers:
    glorot = nn.initializers.glorot_uniform()
    return [(glorot(random.fold_in(key, i), s), jnp.zeros(s[1])) for i, s in enumerate(pairwise(widths))]


def apply_mlp(net: Layers, h: Array, slope: float, dropout: Array | None = None) -> Array:
    for i, (w, b) in enumerate(net[:-1]):
        h = nn.leaky_relu(h @ w + b, slope) if slope else nn.relu(h @ w + b)
        if dropout is not None and i < 2:
            h = h * random.bernoulli(random.fold_in(dropout, i), 0.7, h.shape) / 0.7
    return h @ net[-1][0] + net[-1][1]


def compute_discriminator_loss(logits: Array) -> Array:
    real, fake = jnp.split(logits, 2)
    return nn.softplus(-real).mean() + nn.softplus(fake).mean()


def apply_update(optimizer: Any, net: Layers, optimizer_state: Any, grads: Layers) -> tuple[Layers, Any]:
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return optax.apply_updates(net, updates), optimizer_state


def select_tree(is_accepted: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), new, old)


def build_mixture_run(centers: Array, steps: int) -> Run:
    optimizer_g, optimizer_d = optax.adam(1e-3, 0.5), optax.adam(1e-4, 0.5)

    def compute_loss(G: Layers, D: Layers, key: Array) -> Array:
        a, b, c = random.split(key, 3)
        real = centers[random.randint(a, (512,), 0, 5)] + 0.01 * random.normal(b, (512, 2))
        return compute_discriminator_loss(
            apply_mlp(D, jnp.concatenate([real, apply_mlp(G, random.normal(c, (512, 256)), 0)]), 0)
        )

    def step(state: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
        (old, D, state_g, state_d, previous_loss), keys = state, random.split(inputs[1], 6)
        grad_g, grad_d = jax.grad(compute_loss, (0, 1))(old, D, keys[0])
        G, state_g = apply_update(optimizer_g, old, state_g, jax.tree.map(jnp.negative, grad_g))
        D, state_d = apply_update(optimizer_d, D, state_d, grad_d)
        for key in keys[1:]:
            loss, grad_d = jax.value_and_grad(compute_loss, 1)(G, D, key)
            D, state_d = apply_update(optimizer_d, D, state_d, grad_d)
        return (
            select_tree((inputs[0] % 4 == 0) | (loss < previous_loss), G, old),
            D,
            state_g,
            state_d,
            loss,
        ), None

    def run(key: Array) -> Any:
        a, b, c = random.split(key, 3)
        G, D = init_layers(a, [256, 128, 128, 2]), init_layers(b, [2, 128, 128, 1])
        initial_state = G, D, optimizer_g.init(G), optimizer_d.init(D), jnp.zeros(())
        return lax.scan(step, initial_state, (jnp.arange(steps), random.split(c, steps)))[0]

    return run


def build_mnist_run(digits: Array, steps: int) -> Run:
    adam = optax.adam(2e-4, 0.5, eps=1e-7)

    def sample_fake(G: Layers, key: Array) -> Array:
        return jnp.tanh(apply_mlp(G, random.normal(key, (128, 100)), 0.2))

    def compute_loss(D: Layers, G: Layers, key: Array, dropout: Array | None = None) -> Array:
        a, b = random.split(key)
        real = digits[random.randint(a, (128,), 0, len(digits)), :-1] / 127.5 - 1
        return compute_discriminator_loss(
            apply_mlp(D, jnp.concatenate([real, sample_fake(G, b)]), 0.2, dropout)
        )

    def step(state: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
        (old, state_g, state_d), k = state, random.split(inputs[1], 6)
        grad_g = jax.grad(lambda G: nn.softplus(-apply_mlp(old[1], sample_fake(G, k[0]), 0.2, k[1])).mean())(
            old[0]
        )
        G, state_g = apply_update(adam, old[0], state_g, grad_g)
        D, state_d = apply_update(adam, old[1], state_d, jax.grad(compute_loss)(old[1], G, k[2], k[3]))
        is_accepted = lax.cond(
            inputs[0] % 5 == 0,
            lambda: True,
            lambda: compute_loss(D, G, k[4]) > compute_loss(*old[::-1], k[5]),
        )
        return (select_tree(is_accepted, (G, D), old), state_g, state_d), None

    def run(key: Array) -> Any:
        a, b, c = random.split(key, 3)
        G, D = init_layers(a, [100, 256, 512, 1024, 784]), init_layers(b, [784, 1024, 512, 256, 1])
        return lax.scan(
            step, ((G, D), adam.init(G), adam.init(D)), (jnp.arange(steps), random.split(c, steps))
        )[0]

    return run


BUILDERS = {"mixture": build_mixture_run, "mnist": build_mnist_run}
