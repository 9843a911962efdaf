"""Loading of data sets and weights, with synthetic files and a mock server on loopback."""

import functools
import gzip
import hashlib
import http.server
import os
import struct
import subprocess
import sys
import threading

import pytest
import torch
from torchvision.datasets import MNIST

from minmax.errors import UserError
from minmax.experiments import cifar, data, inception
from minmax.experiments.data import STAND_IN, MissingData
from minmax.runs.spec import plan_runs

DIGITS = (torch.arange(3 * 785) % 7).to(torch.uint8).view(3, 785)


@pytest.fixture
def archive_directory(tmp_path, monkeypatch):
    """A directory with the four archives of a three-digit MNIST. The data directory is empty."""
    images = struct.pack(">4i", 2051, 3, 28, 28) + DIGITS[:, :-1].numpy().tobytes()
    labels = struct.pack(">2i", 2049, 3) + DIGITS[:, -1].numpy().tobytes()
    directory, checksums = tmp_path / "données brutes", []
    directory.mkdir()
    for name, _ in MNIST.resources:
        (directory / name).write_bytes(gzip.compress(images if "images" in name else labels))
        checksums.append((name, hashlib.md5((directory / name).read_bytes()).hexdigest()))
    monkeypatch.setattr(MNIST, "resources", checksums)
    monkeypatch.setattr(MNIST, "mirrors", [])
    monkeypatch.setattr(data, "MNIST_SHA256", hashlib.sha256(DIGITS.numpy().data).hexdigest())
    monkeypatch.setenv("MINMAX_DATA", str(tmp_path / "data"))
    return directory


@pytest.fixture
def host_requests(archive_directory, monkeypatch):
    requested_paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=archive_directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requested_paths
        server.shutdown()


def test_mnist_is_downloaded(host_requests, monkeypatch):
    monkeypatch.setenv("MINMAX_OFFLINE", "0")
    assert torch.equal(data.load_mnist().rows, DIGITS)
    assert host_requests


def test_offline_error_names_archives_without_request(host_requests):
    with pytest.raises(MissingData, match=r"Put train-images-idx3-ubyte\.gz, .* in .*data"):
        data.load_mnist()
    assert not host_requests


def test_failed_download_raises_missing_data_repeatedly(host_requests, archive_directory, monkeypatch):
    monkeypatch.setenv("MINMAX_OFFLINE", "0")
    (archive_directory / "t10k-images-idx3-ubyte.gz").unlink()
    for _ in range(2):
        with pytest.raises(MissingData, match="could not be downloaded"):
            data.load_mnist()


def test_archives_are_extracted(archive_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(archive_directory.parent))
    monkeypatch.setenv("MINMAX_DATA", f"~/{archive_directory.name}")
    assert torch.equal(data.load_mnist().rows, DIGITS)


@pytest.mark.parametrize("corrupt", [lambda b: b[:-100], lambda b: b[:-1] + b"\xff", None])
def test_corrupt_data_is_not_replaced_by_stand_in(archive_directory, monkeypatch, corrupt):
    monkeypatch.setenv("MINMAX_DATA", str(archive_directory))
    data.load_mnist()
    data._read_mnist.cache_clear()
    for archive in archive_directory.glob("*.gz"):
        archive.unlink()
    file = archive_directory / "MNIST/raw/train-images-idx3-ubyte"
    file.write_bytes(corrupt(file.read_bytes())) if corrupt else file.unlink()
    with pytest.raises(UserError, match="damaged") as error:
        data.load_mnist(stand_in=True)
    assert not isinstance(error.value, MissingData)


def test_stand_in_run_is_not_protocol():
    (run,) = plan_runs("mnist", ["gda"], [0], stand_in=True)
    assert (run.source, run.is_protocol) == (STAND_IN, False)
    assert run.variant_config.load(stand_in=True).rows[:, -1].bincount().tolist() == [500, 500]


def test_invalid_weights_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("MINMAX_INCEPTION", str(tmp_path / "w"))
    with pytest.raises(UserError, match="does not exist"):
        inception.resolve_weights()
    (tmp_path / "w").write_bytes(b"half a file")
    with pytest.raises(UserError, match="damaged"):
        inception.resolve_weights()


def test_hub_file_is_resolved_once(tmp_path):
    content, requests = b"weights", []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.command, self.path))
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    script = """
import torch
from minmax.experiments import inception
inception.load_network = lambda file, device: (lambda batch: batch.mean((2, 3)), torch.nn.Identity())
inception.compute_score(lambda i, j: torch.ones(j - i, 3, 32, 32), 100, 50)
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "MINMAX_INCEPTION"))}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            "MINMAX_OFFLINE": "0",
            "MINMAX_INCEPTION_SHA256": hashlib.sha256(content).hexdigest(),
        }
        for _ in range(2):  # ten batches each; the second process finds the file in the cache
            subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        server.shutdown()
    path = f"/{inception.REPOSITORY}/resolve/main/{inception.FILE}"
    assert requests == [("HEAD", path), ("GET", path)]


def test_cached_score_of_real_images_depends_on_their_content(tmp_path, monkeypatch):
    batches = []

    def compute_features(batch, released):
        batches.append(batch)
        return (batch.double().mean((2, 3)),) * 2

    monkeypatch.setattr(data, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(inception, "resolve_weights", lambda: (None, inception.SHA256))
    monkeypatch.setattr(inception, "_compute_features_and_logits", compute_features)
    images = (torch.full((4, 32, 32, 3), value, dtype=torch.uint8) for value in (0, 255, 0))
    means = [float(cifar.score_real_images(tensor, 4, "released")[1][0][0]) for tensor in images]
    assert (means, len(batches)) == ([0, 1, 0], 2)


def test_real_mnist(load_or_skip):
    load_or_skip(data.load_mnist)
    (run,) = plan_runs("mnist", ["gda"], [0])
    assert run.is_protocol
    assert run.variant_config.load().rows.shape == (12_665, 785)


def test_real_cifar(load_or_skip):
    assert load_or_skip(data.load_cifar10).rows.shape == (50_000, 32, 32, 3)
