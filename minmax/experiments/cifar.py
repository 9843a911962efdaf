"""The GANs of Keswani et al. on CIFAR-10, evaluated by the Inception score."""

import hashlib
import inspect
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from minmax import OMD, AcceptReject, Adam, checks, files
from minmax.experiments import data as datasets
from minmax.experiments import inception
from minmax.experiments.base import Observation, Scale
from minmax.experiments.data import Data
from minmax.experiments.image_gan import ADAM, ALTERNATING, LR, RELEASED, ImageGAN
from minmax.experiments.networks import (
    apply_dropout,
    compute_wasserstein_value,
    convert_to_uint8,
    initialize_weights,
    leaky_relu,
    permute_kernel,
)
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.locks import hold_lock
from minmax.methods.base import State
from minmax.torch_internals import has_native_bfloat16

Moments = tuple[Tensor, Tensor]
PROTOCOLS = ("released", "standard")
TABLE_STEPS = (5000, 25_000, 50_000)  # the iterations of the paper's table
NEGATIVE_SLOPE = 0.3  # in the networks of the OMD variant
MIN_FID_IMAGE_COUNT = 2049  # with fewer images the features' covariance is singular
SPLIT_SIZE = 5000  # of the standard protocol
CHUNK_SIZE = 100  # images that are generated at once for scoring


def apply_conv(h: Tensor, w: Tensor, b: Tensor, stride: int = 1, padded: bool = True) -> Tensor:
    return F.conv2d(h, permute_kernel(w).to(h.dtype), b.to(h.dtype), stride, w.shape[1] // 2 if padded else 0)


def apply_transposed_conv(h: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Apply a transposed convolution that doubles the height and the width."""
    padding, output_padding = (w.shape[1] - 1) // 2, w.shape[1] % 2
    return F.conv_transpose2d(h, permute_kernel(w).to(h.dtype), b.to(h.dtype), 2, padding, output_padding)


def apply_dense(h: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.linear(h, w.to(h.dtype), b.to(h.dtype))


def _get_conv_shapes(n_in: int, n_out: int, side: int, transposed: bool = False) -> list[tuple[int, ...]]:
    return [(n_in, side, side, n_out) if transposed else (n_out, side, side, n_in), (n_out,)]


@dataclass(frozen=True, kw_only=True)
class Cifar(ImageGAN):
    """Images are (n, 32, 32, 3) outside the networks, so that their layers run channels-last."""

    steps: int = 50_000
    batch: int = 64
    every: int = 5000
    images: int = 50_000  # scored under the standard protocol; the released one takes up to 1,000 of them
    bfloat16: bool = True  # in the layers, on hardware that has it; weights, losses and scores stay float32

    G = [  # noqa: RUF012
        *[(4096, 100), (4096,), *_get_conv_shapes(256, 128, 4, transposed=True)],
        *[*_get_conv_shapes(128, 128, 4, transposed=True) * 2, *_get_conv_shapes(128, 3, 3)],
    ]
    D = [  # noqa: RUF012
        *[*_get_conv_shapes(3, 64, 3), *_get_conv_shapes(64, 128, 3), *_get_conv_shapes(128, 128, 3)],
        *[*_get_conv_shapes(128, 256, 3), (1, 4096), (1,)],
    ]
    setting_limits = ImageGAN.setting_limits | {"images": 50_000}
    observation_settings = (*ImageGAN.observation_settings, "images")
    seeds_at_once = 5
    use_vmap = False  # vmap would make the convolutions grouped, and slow
    use_threads = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("images", self.images, 2)
        checks.check_choice("bfloat16", self.bfloat16, (True, False))

    def load(self, stand_in: bool = False) -> Data:
        images, source = datasets.load_cifar10()
        return Data(images, f"{source}, Inception weights {inception.resolve_weights()[1][:12]}")

    def is_protocol_source(self, source: str) -> bool:
        _, _, weights_hash = source.partition(", Inception weights ")
        return super().is_protocol_source(source) and inception.SHA256.startswith(weights_hash)

    def is_protocol_prefix(self, overrides: dict[str, Any]) -> bool:
        """Accept fewer steps, and fewer scored images down to one split. Neither changes the training."""
        return (
            overrides.keys() <= {"steps", "images"}
            and overrides.get("steps", self.steps) <= self.steps
            and SPLIT_SIZE <= overrides.get("images", self.images) <= self.images
        )

    def seconds(self) -> float:
        step_seconds = (0.42 if isinstance(self.method, AcceptReject) else 0.32) * self.batch / 64
        standard_count = 1 + sum(t < self.steps and t % self.every == 0 for t in TABLE_STEPS)
        image_count = standard_count * self.images + -(-self.steps // self.every) * min(self.images, 1000)
        return self.steps * step_seconds + image_count * 0.06

    def estimate_local_seconds(self) -> float:
        is_float32 = self.select_precision(torch.device("cpu")) is torch.float32
        return self.seconds() * (4 if is_float32 else 1)  # `seconds` assumes bfloat16

    def select_precision(self, device: torch.device) -> torch.dtype:
        return torch.bfloat16 if self.bfloat16 and has_native_bfloat16(device) else torch.float32

    def force_float32(self) -> Self:
        return replace(self, bfloat16=False)

    def generate_images(self, x: list[Tensor], count: int, key: Key) -> Tensor:
        z = key.normal(count, 100, like=x[0]).to(self.select_precision(x[0].device))
        h = leaky_relu(apply_dense(z, *x[:2])).view(count, 4, 4, 256).permute(0, 3, 1, 2)
        for i in (2, 4, 6):
            h = leaky_relu(apply_transposed_conv(h, x[i], x[i + 1]))
        return apply_conv(h, x[8], x[9]).tanh().permute(0, 2, 3, 1)

    def apply_discriminator(self, y: list[Tensor], images: Tensor, dropout_key: Key | None) -> Tensor:
        h = images.permute(0, 3, 1, 2)
        for i in (0, 2, 4, 6):
            h = leaky_relu(apply_conv(h, y[i], y[i + 1], stride=2 if i else 1))
        return apply_dense(apply_dropout(h.permute(0, 2, 3, 1).flatten(1).float(), 0.4, dropout_key), *y[8:])

    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        if (t := int(state.t)) == 0:  # an untrained generator scores 1, and scoring is expensive
            return Observation()
        x = Player(self.G).split(state.x)

        @lru_cache(maxsize=2)
        def generate_chunk(index: int) -> Tensor:
            return (self.generate_images(x, CHUNK_SIZE, key.fold(index)).float().permute(0, 3, 1, 2) + 1) / 2

        def get_images(start: int, stop: int) -> Tensor:
            """Return a range of one fixed sequence, so that both protocols score the same images."""
            return torch.stack([generate_chunk(i // CHUNK_SIZE)[i % CHUNK_SIZE] for i in range(start, stop)])

        name = hashlib.sha256(get_images(0, CHUNK_SIZE).cpu().contiguous().numpy().data).hexdigest()[:16]
        metrics = {}
        # At every point of a curve, the standard score would cost several times the training.
        for protocol in PROTOCOLS if t in (*TABLE_STEPS, self.steps) else PROTOCOLS[:1]:
            metrics[f"score_{protocol}"], moments = _score_images(get_images, self.images, protocol, name)
            metrics[f"real_score_{protocol}"], real_moments = score_real_images(data, self.images, protocol)
            if protocol == "standard" and self.images >= MIN_FID_IMAGE_COUNT:
                metrics["fid"] = inception.compute_frechet_distance(moments, real_moments)
        samples = convert_to_uint8(get_images(0, 25).permute(0, 2, 3, 1)) if t == self.steps else None
        return Observation(metrics, samples)


def _score_images(
    images: inception.ImageSource, count: int, protocol: str, name: str, keep_cache: bool = False
) -> tuple[float, Moments]:
    """Score `count` images. `name` must identify them, since it is the key of their cached sums."""
    weights_hash = inception.resolve_weights()[1][:12]
    cache_path = datasets.get_cache_directory() / "scores" / f"{name}-{count}-{weights_hash}.{protocol}"
    files.require_writable(cache_path.parent, "Set XDG_CACHE_HOME to another directory.")
    count, split_size = (min(count, 1000), 100) if protocol == "released" else (count, SPLIT_SIZE)
    with hold_lock(cache_path.with_suffix(".lock"), "the scores") if keep_cache else nullcontext():
        score, mean, covariance = inception.compute_score(
            images, count, split_size, protocol == "released", cache_path, keep_cache
        )
    return score, (mean, covariance)


def score_real_images(data: Tensor, count: int, protocol: str) -> tuple[float, Moments]:
    """Return the score and the feature moments of the first `count` real images. The result is cached."""
    name = f"real-{data.device.type}-{_hash_calibration_inputs(data)}"
    return _score_images(
        lambda i, j: data[i:j].permute(0, 3, 1, 2) / 255, count, protocol, name, keep_cache=True
    )


@lru_cache(maxsize=1)
def _hash_calibration_inputs(data: Tensor) -> str:
    """Hash the images and the scoring code, so that a cached score is not reused after either changes."""
    definitions: list[Any] = [score_real_images, _score_images, inception]
    source = "".join(map(inspect.getsource, definitions))
    return hashlib.sha256((datasets.hash_tensor(data) + source).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class CifarWasserstein(Cifar):
    """The networks and the WGAN-GP loss behind the published OMD variant (Daskalakis et al., 2018)."""

    replay_tolerance = 1e-2  # its initial steps differ by up to 2e-3 with other threads or kernels
    # A batch-normalized layer's bias is the normalization's shift, and is followed by its scale minus one.
    G = [  # noqa: RUF012
        *[(1024, 100), (1024,), (8192, 1024), (8192,), (8192,)],
        *[*_get_conv_shapes(128, 128, 5, transposed=True), (128,), *_get_conv_shapes(128, 64, 5), (64,)],
        *[*_get_conv_shapes(64, 64, 5, transposed=True), (64,), *_get_conv_shapes(64, 3, 5)],
    ]
    D = [  # noqa: RUF012
        *[*_get_conv_shapes(3, 64, 5), *_get_conv_shapes(64, 128, 5), *_get_conv_shapes(128, 128, 5)],
        *[(1024, 6272), (1024,), (1, 1024), (1,)],
    ]

    def seconds(self) -> float:
        return super().seconds() + self.steps * 0.5 * self.batch / 64

    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        glorot, he = torch.nn.init.xavier_uniform_, torch.nn.init.kaiming_normal_
        first_layer = initialize_weights(self.D[:2], glorot, key.fold(1))
        other_layers = initialize_weights(self.D[2:], he, key.fold(3))
        return initialize_weights(self.G, glorot, key.fold(0)), torch.cat([first_layer, other_layers])

    def generate_images(self, x: list[Tensor], count: int, key: Key) -> Tensor:
        def apply_normalized(layer: Any, h: Tensor, w: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            h = layer(h, w, torch.zeros_like(shift))
            return _leaky_relu(F.batch_norm(h, None, None, 1 + scale, shift, training=True, eps=1e-3))

        z = key.uniform(count, 100, like=x[0]).to(self.select_precision(x[0].device))
        h = apply_normalized(apply_dense, _leaky_relu(apply_dense(z, *x[:2])), *x[2:5])
        h = h.view(count, 8, 8, 128).permute(0, 3, 1, 2)
        for layer, i in (apply_transposed_conv, 5), (apply_conv, 8), (apply_transposed_conv, 11):
            h = apply_normalized(layer, h, *x[i : i + 3])
        return apply_conv(h, x[14], x[15]).tanh().permute(0, 2, 3, 1)

    def compute_activations(self, y: list[Tensor], images: Tensor) -> list[Tensor]:
        h1 = _leaky_relu(apply_conv(images.permute(0, 3, 1, 2), y[0], y[1]))
        h2 = _leaky_relu(apply_conv(h1, y[2], y[3], stride=2, padded=False))
        h3 = _leaky_relu(apply_conv(h2, y[4], y[5], stride=2))
        return [h1, h2, h3, _leaky_relu(apply_dense(h3.permute(0, 2, 3, 1).flatten(1), *y[6:8]))]

    def apply_discriminator(self, y: list[Tensor], images: Tensor, dropout_key: Key | None = None) -> Tensor:
        return apply_dense(self.compute_activations(y, images)[-1].float(), *y[8:])

    def compute_input_gradient(self, y: list[Tensor], images: Tensor) -> Tensor:
        """Return the critic's gradient at each image, by explicit backpropagation.

        Autograd would differentiate it again through kernels the size of an image, which cuDNN does slowly.
        """
        *feature_maps, last_hidden = (h.detach() for h in self.compute_activations(y, images))
        g = y[8].to(last_hidden.dtype).expand_as(last_hidden)
        g = g.where(last_hidden > 0, NEGATIVE_SLOPE * g) @ y[6].to(g.dtype)
        g = g.view(-1, 7, 7, 128).permute(0, 3, 1, 2)
        for i, stride, padding in (2, 2, 2), (1, 2, 0), (0, 1, 2):
            w = permute_kernel(y[2 * i]).to(g.dtype)
            g = g.where(feature_maps[i] > 0, NEGATIVE_SLOPE * g)
            g = F.conv_transpose2d(g, w, None, stride, padding, stride - 1)
        return g.permute(0, 2, 3, 1)

    def game(self, data: Tensor) -> Game:
        def compute_value(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            images = self.sample_real_and_fake(x, data, key)
            mix = key.fold(2).uniform(self.batch, 1, 1, 1, like=images)
            real, fake = images.chunk(2)
            gradient = self.compute_input_gradient(y, real.lerp(fake, mix))
            # The authors' penalty takes one norm over the whole batch, not one for each image.
            value = compute_wasserstein_value(self.apply_discriminator(y, images))
            return value - 10 * (gradient.float().norm() - 1) ** 2

        def loss_x(x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            return -self.apply_discriminator(y, self.generate_images(x, self.batch, key.fold(0))).mean()

        return Game(compute_value, Player(self.G), Player(self.D), loss_x=loss_x, noisy=True)


_leaky_relu = partial(F.leaky_relu, negative_slope=NEGATIVE_SLOPE)

ROWS = {
    "released": Cifar(method=replace(RELEASED, skip=2)),
    "gda": Cifar(method=ALTERNATING),
    "omd": CifarWasserstein(method=OMD(1e-4, rule=Adam(betas=(0.5, 0.9)), simultaneous=False)),
    # The published OMD variant changed the networks and the loss as well. This one changes only the method.
    "omd-control": Cifar(method=OMD(LR, rule=ADAM, simultaneous=False)),
}
REDUCED_SCALES = {
    "quick": Scale(1, {"steps": 20, "every": 10, "images": 30}, ("released", "gda", "omd")),
    "tiny": Scale(1, {"steps": 2, "every": 1, "batch": 2, "images": 2}, ("released", "gda", "omd")),
}
