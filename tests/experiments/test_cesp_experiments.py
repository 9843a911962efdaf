"""The smaller experiments of Adolphs et al., against independent arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import minmax
from minmax.experiments import cesp_noise, cesp_one_step, cesp_robust, cesp_toy
from minmax.keys import Key


def test_gradient_noise_is_independent_with_standard_deviation_sigma():
    starts = torch.zeros(4000, 2, dtype=torch.float64)  # the gradient is 0 there
    noise = cesp_toy.run_from_starts(minmax.GDA(0.001), starts, 1, sigma=5.0) / 0.001
    torch.testing.assert_close(noise.T.cov(), 25 * torch.eye(2).double(), atol=2, rtol=0)


def test_noisy_seed_matches_single_run_and_its_record():
    config = replace(cesp_noise.ROWS["gda"], steps=20, sigmas=(5.0,))
    outputs = config.run_seed(103)
    start = torch.tensor([config.start], dtype=torch.float64)
    expected = cesp_toy.run_from_starts(config.method, start, 20, sigma=5.0, first_seed=103)
    torch.testing.assert_close(outputs["final_points"], expected)
    assert not torch.equal(config.run_seed(104)["final_points"], expected)
    points = np.array([[0.0, 1.0], [-3.0, 3.0], [np.nan, 0.0]])
    for near_origin, is_consistent in ([True, False, False], True), ([True, False, True], False):
        record = {"metrics": {"near_origin": near_origin}, "samples": {"final_points": points}}
        assert [result for _, result in config.check_record(record)] == [is_consistent]


def test_one_step_matches_closed_form():
    config = replace(cesp_one_step.ROWS["cesp"], start_count=50)
    assert config.gamma == minmax.diagnose(cesp_toy.f, 0.0, 0.0).max_eig_y / (2 * config.method.rho) / 4
    config = replace(config, gamma=0.02)  # so that some starts do not escape
    outputs = config.run_seed(0)
    x, y = (config.gamma * outputs["starts"].double()).T
    gradient_y, curvature = 4 * x + 2 * y + 4 * y**2 - y**3, 2 + 8 * y - 3 * y**2
    expected = torch.stack([x - 0.04 * (x + y), y + 0.01 * (gradient_y + curvature * gradient_y.sign())], 1)
    torch.testing.assert_close(outputs["final_points"], (expected / config.gamma).float())
    assert 0 < outputs["escape_count"] == (expected.abs() > config.gamma).any(1).sum() < 50
    record = {"metrics": {"escape_count": 50}, "samples": {"final_points": outputs["final_points"].numpy()}}
    assert [result for _, result in config.check_record(record)] == [False]


def test_robust_objective_and_spectrum_match_torch_modules():
    config = replace(cesp_robust.ROWS["gda"], width=2, steps=1)
    data = config.load().rows
    assert (data.shape, int(data[:, -1].sum())) == ((569, 31), 357)
    state = config.create_initial_state(data, Key(0))
    state = state._replace(y=2 * state.y * Key(1).uniform(569, like=state.y), t=state.t + 1)
    network = nn.Sequential(nn.Linear(30, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid())

    def compute_expected_value(x):
        weights = dict(zip(dict(network.named_parameters()), config.classifier.split(x), strict=True))
        predictions, labels = torch.func.functional_call(network, weights, data[:, :-1])[:, 0], data[:, -1]
        log_likelihoods = labels * predictions.log() + (1 - labels) * (1 - predictions).log()
        return -state.y @ log_likelihoods - 569 * (state.y - 1 / 569).square().sum()

    observation = config.observe(state, data, Key(2))
    spectrum = torch.linalg.eigvalsh(torch.autograd.functional.hessian(compute_expected_value, state.x))
    expected = [float(value) for value in (compute_expected_value(state.x), spectrum[0], spectrum[-1])]
    actual = [observation.metrics[name] for name in ("value", "min_eig_x", "max_eig_x")]
    assert actual == pytest.approx(expected, rel=1e-4)

    record = {"settings": {"steps": 1, "width": 2}, "samples": {"1": observation.samples.numpy()}}
    for error, is_consistent in (0, True), (1e-3, False):
        record["metrics"] = {"min_eig_x": observation.metrics["min_eig_x"] + error}
        assert [result for _, result in cesp_robust.ROWS["gda"].check_record(record)] == [is_consistent]


def test_robust_classifier_rejects_minibatches():
    with pytest.raises(ValueError, match="batch must be 569"):
        replace(cesp_robust.ROWS["gda"], batch=64)
