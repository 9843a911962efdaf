"""Inception scores under the released and the standard protocol, and a Fréchet distance."""

import contextlib
import hashlib
import io
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minmax import files
from minmax.errors import UserError
from minmax.experiments import data
from minmax.experiments.data import MissingData

REPOSITORY, FILE = "timm/inception_v3.tv_in1k", "model.safetensors"
SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
BATCH_SIZES = {"cpu": 10, "cuda": 100}  # fixed, so that a score does not depend on the machine's memory
MEMORY_FORMATS = {"cpu": torch.channels_last, "cuda": torch.contiguous_format}  # the faster one in float32
SAVE_SECONDS = 20
ImageSource = Callable[[int, int], Tensor]  # images i to j of a sequence, as (n, 3, 32, 32) in [0, 1]


def resolve_weights() -> tuple[Path, str]:
    """Return the weights' path and hash. MINMAX_INCEPTION and MINMAX_INCEPTION_SHA256 override them."""
    configured_path = os.environ.get("MINMAX_INCEPTION")
    default_path = data.get_data_directory() / "inception.safetensors"
    hint = f"Save https://huggingface.co/{REPOSITORY}/resolve/main/{FILE} as {default_path}."
    file = Path(configured_path).expanduser() if configured_path else default_path
    if configured_path and not file.is_file():
        raise UserError(f"MINMAX_INCEPTION names {file}, which does not exist.")
    if not file.is_file():
        try:
            file = _fetch_from_hub(data.is_offline())
        except Exception as error:
            reason = "MINMAX_OFFLINE forbids a download" if data.is_offline() else "the download failed"
            raise MissingData(f"The Inception weights are missing, and {reason}. {hint}") from error
    expected = os.environ.get("MINMAX_INCEPTION_SHA256", SHA256).strip().lower()
    if _hash_file(file, file.stat().st_mtime_ns) != expected:
        raise UserError(f"The Inception weights in {file} are damaged: the SHA-256 is not {expected}. {hint}")
    return file, expected


@cache
def _fetch_from_hub(offline: bool) -> Path:
    """Return the path of the hub's file. It is verified by its hash, so a cached copy needs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, FILE)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(REPOSITORY, FILE, local_files_only=offline))


@cache
def _hash_file(file: Path, modification_time: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def load_network(file: Path, device: torch.device) -> tuple[nn.Module, nn.Module]:
    """Return Inception v3 up to its pooled features, and its last layer, with the weights in `file`."""
    from safetensors.torch import load_file
    from torchvision.models import inception_v3
    from torchvision.models.inception import BasicConv2d

    body = inception_v3(aux_logits=False, transform_input=False, init_weights=False).eval()
    body.load_state_dict({k: v for k, v in load_file(file).items() if not k.startswith("AuxLogits")})
    for block in body.modules():
        if isinstance(block, BasicConv2d):
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    head, body.fc = body.fc, nn.Identity()
    return body.to(device, memory_format=MEMORY_FORMATS[device.type]), head.to(device)


@torch.no_grad()
def _compute_features_and_logits(batch: Tensor, released: bool) -> tuple[Tensor, Tensor]:
    body, head = load_network(resolve_weights()[0], batch.device)
    batch = batch.float().contiguous(memory_format=MEMORY_FORMATS[batch.device.type])
    if released:  # as in the authors' code: no smoothing, and none of the network's preprocessing
        features = body(F.interpolate(batch, 299, mode="nearest-exact"))
    else:
        features = body(F.interpolate(2 * batch - 1, 299, mode="bilinear"))
    return features.double(), head(features).double()


def compute_score(
    images: ImageSource,
    image_count: int,
    split_size: int,
    released: bool = False,
    cache_path: Path | None = None,
    keep_cache: bool = False,
) -> tuple[float, Tensor, Tensor]:
    """Return the Inception score, and the mean and covariance of the features.

    The score is exp E KL(p(label | image) ‖ p(label)), averaged over splits. `released` selects the authors'
    preprocessing. The running sums are saved in `cache_path` periodically, and resumed from it.
    """
    device, split_count = images(0, 1).device, max(1, image_count // split_size)
    edges = [image_count * split // split_count for split in range(split_count + 1)]
    batches = [
        (split, start, min(start + BATCH_SIZES[device.type], edges[split + 1]))
        for split in range(split_count)
        for start in range(edges[split], edges[split + 1], BATCH_SIZES[device.type])
    ]
    sums: dict[str, Any] = {"done": 0, "sum": 0, "products": 0}
    sums |= {"p": [0] * split_count, "p_log_p": [0] * split_count}
    with contextlib.suppress(Exception):  # a missing or corrupt cache file restarts the scoring
        sums = torch.load(cache_path or "", map_location=device, weights_only=True)
    save_time = time.monotonic()
    for split, start, stop in batches[sums["done"] :]:
        features, logits = _compute_features_and_logits(images(start, stop), released)
        p = logits.softmax(1)
        sums["p"][split] += p.sum(0)
        sums["p_log_p"][split] += torch.xlogy(p, p).sum()
        sums["sum"] += features.sum(0)
        sums["products"] += features.T @ features
        sums["done"] += 1
        is_complete = sums["done"] == len(batches)
        if cache_path and ((keep_cache and is_complete) or time.monotonic() - save_time > SAVE_SECONDS):
            torch.save(sums, buffer := io.BytesIO())
            files.write_atomically(cache_path, buffer.getvalue())
            save_time = time.monotonic()
    if cache_path and not keep_cache:
        cache_path.unlink(missing_ok=True)
    counts = torch.tensor(edges, device=device).diff()
    marginals, mean = torch.stack(sums["p"]) / counts[:, None], sums["sum"] / image_count
    scores = (torch.stack(sums["p_log_p"]) / counts - torch.xlogy(marginals, marginals).sum(1)).exp()
    return float(scores.mean()), mean, (sums["products"] - image_count * mean.outer(mean)) / (image_count - 1)


def compute_frechet_distance(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> float:
    """Return the Fréchet distance between two Gaussians, each given as a mean and a covariance."""
    values, vectors = torch.linalg.eigh(a[1])
    root = vectors * values.clamp(min=0).sqrt()
    cross = torch.linalg.eigvalsh(root.T @ b[1] @ root).clamp(min=0).sqrt().sum()
    return float((a[0] - b[0]).square().sum() + a[1].trace() + b[1].trace() - 2 * cross)
