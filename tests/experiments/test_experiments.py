"""The experiments' networks, losses and metrics, against independent arithmetic."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchmetrics.image.inception import InceptionScore

from minmax.experiments import (
    cesp_toy,
    cifar,
    dimension,
    get_paper_variants,
    inception,
    mixture,
    mnist,
    networks,
)
from minmax.experiments.data import load_cifar10
from minmax.game import Player
from minmax.keys import Key


@pytest.mark.parametrize(
    ("experiment", "method", "sizes"),
    [
        ("mixture", "gda", (257 * 128 + 129 * 128 + 129 * 2, 3 * 128 + 129 * 128 + 129)),
        ("mnist", "gda", (1_486_352, 1_460_225)),
        ("cesp-gan", "paper-gda", (11 * 100 + 101 * 784, 785 * 100 + 101)),
        ("cesp-robust", "gda", (31 * 8 + 9, 569)),
        ("cifar", "gda", (1_466_115, 522_497)),
    ],
)
def test_network_sizes(experiment, method, sizes):
    assert tuple(map(len, get_paper_variants(experiment)[method].weights(Key(0)))) == sizes


def test_initial_weights_depend_only_on_seed():
    variants = get_paper_variants("mixture")
    assert torch.equal(variants["gda"].weights(Key(1))[0], variants["released"].weights(Key(1))[0])
    assert not torch.equal(variants["gda"].weights(Key(1))[0], variants["gda"].weights(Key(2))[0])
    first_layer = Player(mixture.G).split(variants["gda"].weights(Key(1))[0])[0]
    torch.testing.assert_close(first_layer @ first_layer.T, 0.64 * torch.eye(128))


def test_gan_value_is_stable_log_likelihood():
    p = torch.tensor([0.9, 0.6, 0.2, 0.3])
    expected = (math.log(0.9) + math.log(0.6) + math.log(0.8) + math.log(0.7)) / 2
    assert float(networks.compute_gan_value(p.logit())) == pytest.approx(expected)
    assert float(networks.compute_gan_value(torch.tensor([-200.0, 200.0]))) == -400


def test_mixture_weights():
    samples = Key(0).sample_rows(100_000, get_paper_variants("mixture")["gda"].load().rows)
    fractions = [float((samples == torch.tensor(center)).all(1).float().mean()) for center in mixture.CENTERS]
    assert fractions == pytest.approx([0.4, 0.2, 0.2, 0.2], abs=0.006)


def test_mode_count_thresholds(monkeypatch):
    groups = [((0, 1.05), 3000), ((1.2, 0), 103), ((0, -1), 102), ((-1.3, 0), 1915)]  # 2% is 102.4 points
    points = torch.cat([torch.tensor([point]).float().expand(n, 2) for point, n in groups])
    monkeypatch.setattr(mixture, "generate_samples", lambda *_: points)
    config = get_paper_variants("mixture")["gda"]
    data = config.load().rows
    metrics = config.observe(config.create_initial_state(data, Key(0)), data, Key(1)).metrics
    assert metrics["modes"] == 2
    assert metrics["on_target"] == pytest.approx(3102 / 5120)


def test_acceptance_test_disables_dropout():
    config = replace(get_paper_variants("mnist")["released"], batch=4)
    game, (x, y) = config.game(torch.zeros(5, 785, dtype=torch.uint8)), config.weights(Key(0))
    xs, ys = game.x.split(x), game.y.split(y)
    images = config.sample_real_and_fake(xs, torch.zeros(5, 784, dtype=torch.uint8), Key(3))
    assert game.value(x, y, Key(3)) == networks.compute_gan_value(
        networks.apply_mlp(ys, images, networks.leaky_relu)
    )
    assert game.value(x, y, Key(3)) != game.gradient(x, y, Key(3), "y")[0]
    dropped = networks.apply_dropout(torch.ones(100_000), 0.3, Key(0))
    assert (float((dropped == 0).float().mean()), float(dropped.mean())) == pytest.approx((0.3, 1), abs=0.01)


def test_digit_classifier_matches_scikit_learn():
    digits = get_paper_variants("mnist")["gda"].load(stand_in=True).rows
    w, b = mnist.fit_digit_classifier(digits[::2])
    oracle = LogisticRegression(tol=1e-8, max_iter=1000).fit(digits[::2, :-1] / 255, digits[::2, -1])
    held_out = digits[1::2, :-1] / 255
    assert (held_out @ w + b).numpy() == pytest.approx(oracle.decision_function(held_out), abs=0.1)


def test_cifar_generator_matches_torch_modules():
    config = replace(get_paper_variants("cifar")["gda"], bfloat16=False)
    upsampling_layers = [
        layer for n in (256, 128, 128) for layer in (nn.ConvTranspose2d(n, 128, 4, 2, 1), nn.LeakyReLU(0.2))
    ]
    reference_network = nn.Sequential(*upsampling_layers, nn.Conv2d(128, 3, 3, padding=1), nn.Tanh())
    x = Player(config.G).split(config.weights(Key(0))[0])
    for parameter, stored in zip(reference_network.parameters(), x[2:], strict=True):
        parameter.data = networks.permute_kernel(stored) if stored.dim() == 4 else stored
    h = networks.leaky_relu(Key(1).normal(2, 100, like=x[0]) @ x[0].T).view(2, 4, 4, 256)
    expected = reference_network(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    torch.testing.assert_close(config.generate_images(x, 2, Key(1)), expected)


@pytest.fixture
def logits(monkeypatch):
    """Mock the network: an image is its own logits, and its first six elements are its features."""
    monkeypatch.setattr(
        inception, "_compute_features_and_logits", lambda batch, released: (batch[:, :6], batch)
    )
    return 3 * Key(0).normal(205, 1000, like=torch.empty(0).double())


@pytest.mark.filterwarnings("ignore:std")  # torchmetrics', of a single split
def test_inception_score_equals_torchmetrics(logits):
    def compute_expected(batch):
        metric = InceptionScore(feature=nn.Identity(), splits=1)
        metric.update(batch)
        return float(metric.compute()[0])

    score, mean, covariance = inception.compute_score(lambda i, j: logits[i:j], 205, 100)
    assert score == pytest.approx(
        (compute_expected(logits[:102]) + compute_expected(logits[102:])) / 2, rel=1e-9
    )
    torch.testing.assert_close((mean, covariance), (logits[:, :6].mean(0), logits[:, :6].T.cov()))


def test_interrupted_scoring_resumes(logits, tmp_path, monkeypatch):
    monkeypatch.setattr(inception, "SAVE_SECONDS", -1)
    with pytest.raises(ZeroDivisionError):
        inception.compute_score(
            lambda i, j: logits[i:j] if i < 150 else 1 / 0, 200, 100, cache_path=tmp_path / "m"
        )
    remaining_logits = torch.cat([torch.full((150, 1000), torch.nan), logits[150:]])
    resumed = inception.compute_score(lambda i, j: remaining_logits[i:j], 200, 100, cache_path=tmp_path / "m")
    assert resumed[0] == inception.compute_score(lambda i, j: logits[i:j], 200, 100)[0]
    assert not (tmp_path / "m").exists()


def test_cached_sums_are_reused(logits, tmp_path):
    first_result = inception.compute_score(
        lambda i, j: logits[i:j], 200, 100, cache_path=tmp_path / "m", keep_cache=True
    )
    second_result = inception.compute_score(
        lambda i, j: logits[i:j] * torch.nan, 200, 100, cache_path=tmp_path / "m", keep_cache=True
    )
    assert second_result[0] == first_result[0]


def test_frechet_distance_equals_scipy():
    a, b = (Key(i).normal(50, 6, like=torch.empty(0).double()) * (1 + i) + i for i in range(2))
    cross = np.trace(scipy.linalg.sqrtm((a.T.cov() @ b.T.cov()).numpy())).real
    expected = (
        float((a.mean(0) - b.mean(0)).square().sum() + a.T.cov().trace() + b.T.cov().trace()) - 2 * cross
    )
    assert inception.compute_frechet_distance(
        (a.mean(0), a.T.cov()), (b.mean(0), b.T.cov())
    ) == pytest.approx(expected)


def test_real_images_outscore_untrained_generator(load_or_skip):
    load_or_skip(inception.resolve_weights)
    data = load_or_skip(load_cifar10).rows
    config = replace(get_paper_variants("cifar")["gda"], images=10, batch=2, steps=1)
    observation = config.observe(
        config.create_initial_state(data, Key(0))._replace(t=torch.tensor(1)), data, Key(1)
    )
    assert observation.metrics["real_score_standard"] > 2.5
    assert observation.metrics["score_standard"] < 1.2
    assert observation.samples.shape == (25, 32, 32, 3)


@pytest.mark.parametrize(("t", "standard"), [(5000, True), (10_000, False), (25_000, True), (30_000, True)])
def test_standard_score_iterations(t, standard, monkeypatch):
    monkeypatch.setattr(cifar, "_score_images", lambda *_, **__: (2.0, None))
    config, data = replace(get_paper_variants("cifar")["gda"], images=10, steps=30_000), torch.empty(0)
    state = config.method.init(*config.weights(Key(0)))._replace(t=torch.tensor(t))
    metrics = config.observe(state, data, Key(1)).metrics
    assert "score_released" in metrics and ("score_standard" in metrics) == standard


def test_gda_basin_counts_on_authors_grid():
    basins = cesp_toy.compute_basins(
        replace(get_paper_variants("cesp-toy")["gda"].method, lr=0.001), 14, 12_000
    )
    assert basins.flatten().bincount().tolist() == [82, 114]


@pytest.mark.parametrize("d", [2, 50])
def test_dimension_objective_is_bounded_nonconvex_nonconcave(d):
    w = torch.linspace(0.5, 1, d).double()
    points = [scale * Key(i).normal(2, d, like=w) for i, scale in enumerate([0.1, 1, 10, 1e4] * 25)]
    assert all(abs(dimension.compute_objective(w, *point)) <= dimension.B for point in points)
    zero, distant_y = torch.zeros_like(w), torch.full_like(w, 5 / d**0.5)
    hessian_x = torch.autograd.functional.hessian(lambda x: dimension.compute_objective(w, x, zero), zero)
    hessian_y = torch.autograd.functional.hessian(
        lambda y: dimension.compute_objective(w, zero, y), distant_y
    )
    assert torch.linalg.eigvalsh(hessian_x)[0] < 0 < torch.linalg.eigvalsh(hessian_y)[-1]


def test_critic_gradient_matches_autograd():
    config = replace(get_paper_variants("cifar")["omd"], bfloat16=False)
    y = Player(config.D).load_parameters(config.weights(Key(0))[1])
    images = Key(1).normal(3, 32, 32, 3, like=y[0]).requires_grad_()
    (expected,) = torch.autograd.grad(config.apply_discriminator(y, images).sum(), images, create_graph=True)
    actual = config.compute_input_gradient(y, images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(s.norm(), y[::2]) for s in (actual, expected)))
