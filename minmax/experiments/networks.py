"""Networks as functions of a list of weights, with dropout masks drawn from a key."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from minmax.game import flatten_tensors
from minmax.keys import Key

Shapes = list[tuple[int, ...]]
Initializer = Callable[..., Tensor]  # one of torch.nn.init's functions


def get_dense_shapes(*widths: int) -> Shapes:
    """Return the weight and bias shapes of dense layers with the given `widths`."""
    return [shape for n_in, n_out in pairwise(widths) for shape in ((n_out, n_in), (n_out,))]


def initialize_weights(shapes: Shapes, init: Initializer, key: Key) -> Tensor:
    """Return a flat vector with matrices and kernels drawn by `init`, and zero biases."""
    generator = torch.Generator().manual_seed(int(key.state))
    tensors = [torch.zeros(shape) for shape in shapes]
    for tensor in tensors:
        if tensor.dim() > 1:
            init(permute_kernel(tensor) if tensor.dim() == 4 else tensor, generator=generator)
    return flatten_tensors(tensors)


def permute_kernel(stored: Tensor) -> Tensor:
    """Convert a stored kernel to PyTorch's axis order. Channels-last memory is faster on CPUs and GPUs."""
    return stored.permute(0, 3, 1, 2)


def leaky_relu(h: Tensor) -> Tensor:
    return F.leaky_relu(h, 0.2)


def apply_dropout(h: Tensor, rate: float, key: Key | None) -> Tensor:
    """Zero each element of `h` with probability `rate`. A `key` of None disables dropout."""
    if key is None or not rate:
        return h
    return h * (key.uniform(*h.shape, like=h.new_empty((), dtype=torch.float32)) >= rate) / (1 - rate)


def apply_mlp(
    weights: Sequence[Tensor],
    h: Tensor,
    activation: Callable[[Tensor], Tensor],
    dropout_rates: Sequence[float] = (),
    key: Key | None = None,
) -> Tensor:
    """Apply dense layers, with `activation` between them and, given a `key`, dropout in the first ones."""
    *hidden_layers, output_layer = zip(weights[::2], weights[1::2], strict=True)
    for i, layer in enumerate(hidden_layers):
        h = activation(F.linear(h, *layer))
        if key and i < len(dropout_rates):
            h = apply_dropout(h, dropout_rates[i], key.fold(i))
    return F.linear(h, *output_layer)


def compute_gan_value(logits: Tensor) -> Tensor:
    """Return E log D(real) + E log(1 − D(fake)), from the logits of a real batch followed by a fake one."""
    real, fake = logits.float().chunk(2)
    return -(F.softplus(-real).mean() + F.softplus(fake).mean())


def compute_wasserstein_value(scores: Tensor) -> Tensor:
    """Return E D(real) − E D(fake), from the scores of a real batch followed by a fake one."""
    real, fake = scores.float().chunk(2)
    return real.mean() - fake.mean()


def convert_to_uint8(images: Tensor) -> Tensor:
    """Convert pixels in [0, 1] to uint8."""
    return (images.float() * 255).round().clamp(0, 255).to(torch.uint8)
