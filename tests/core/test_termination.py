"""The statuses of `solve` and the verdicts of `certify`, against closed forms."""

import math

import pytest
import torch

from minmax import GDA, AcceptReject, Adam, Extragradient, Trainer, certify, solve
from minmax.equilibrium import compute_wilson_interval, decide_equilibrium

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
RESCALINGS = pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 1e12)])


def compute_saddle(x, y):
    return (x - 3) ** 2 - (y - 1) ** 2


def compute_coupled(x, y):
    return x**2 / 2 + 2 * x * y - y**2 / 2


def compute_lagrangian(x, y):
    """Minimise x² subject to x = 1. The solution is (1, 2)."""
    return x**2 + y * (1 - x)


def rescale_objective(f, scale, offset):
    return lambda x, y: scale * f(x, y) + offset


def create_point(x, y, dtype=torch.float64):
    return torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype)


def get_point(result):
    return float(result.x), float(result.y)


@DTYPES
@RESCALINGS
@pytest.mark.parametrize(
    "create_method",
    [GDA, lambda lr: GDA(lr, k=2), AcceptReject, lambda lr: AcceptReject(lr, k=1)],
    ids=["gda", "gda-k2", "accept-reject", "accept-reject-k1"],
)
@pytest.mark.parametrize("tol", [None, 1e-4])
def test_convergence_ignores_scale_and_offset(create_method, tol, scale, offset, dtype):
    f, method = rescale_objective(compute_saddle, scale, offset), create_method(0.3 / scale)
    result = solve(f, *create_point(0, 0, dtype), method, tol=tol)
    assert result.status == "converged" and result.steps < 100
    assert math.dist(get_point(result), (3, 1)) <= (tol or 1e-5)


@DTYPES
@pytest.mark.parametrize("tol", [None, 1e-3])
@pytest.mark.parametrize(
    ("f", "start"),
    [
        (rescale_objective(compute_saddle, 1e-12, 0), (0, 0)),
        (lambda x, y: 1e-9 * (x - 3) ** 2 - (y - 1) ** 2, (0, 0)),
        (lambda x, y: (x - 3) ** 2 - 1e-9 * (y - 1) ** 2, (0, 0)),
        (lambda x, y: 1e-9 * x - y**2, (0, 1)),
        (lambda x, y: (-x).exp() - y**2, (30, 1)),
        (lambda x, y: 1e-9 * x * y, (1, 1)),
        (lambda x, y: 1e-9 * (x - 1e6) ** 2 - y**2, (1e6 + 3, 1)),
        (lambda x, y: x**6 - y**2, (0.02, 1)),
    ],
)
def test_flat_direction_is_not_convergence(f, start, tol, dtype):
    assert solve(f, *create_point(*start, dtype), GDA(0.3), steps=20, tol=tol).status == "max_steps"


@DTYPES
@pytest.mark.parametrize(
    ("f", "start"),
    [
        (lambda x, y: x * y, (1, 1)),
        (lambda x, y: (x.sum() / 3 - 1) ** 2 - y**2, ([0, 5], 1)),
        (lambda x, y: (x @ x - 1) ** 2 / 8 - y**2, ([0.3, 0.9], 1)),
        (lambda x, y: (x - 1e9) ** 2 - y**2, (0, 1)),
        (lambda x, y: x.relu() ** 2 - y**2, (-1, 1)),
        (lambda x, y: ((x - 1) ** 2).sum() - y**2, ([0] * 300, 1)),
    ],
    ids=["bilinear", "valley", "circle", "distant", "plateau", "matrix-free"],
)
def test_stationary_point_is_convergence(f, start, dtype):
    assert solve(f, *create_point(*start, dtype), Extragradient(0.35), steps=400).status == "converged"


@pytest.mark.parametrize(("scale", "status"), [(1, "converged"), (1e-9, "max_steps")])
def test_status_needs_no_second_derivative(scale, status):
    def f(x, y):
        return scale * torch.cdist(x, torch.ones_like(x)).square().sum() - y**2

    assert solve(f, [[3.0, 2.0]], 1, GDA(0.2), steps=60, tol=1e-4).status == status


@pytest.mark.parametrize(
    ("f", "start", "solution"), [(compute_coupled, (1, 3), (0, 0)), (compute_lagrangian, (3, 0), (1, 2))]
)
class TestFixedAscentLength:
    def test_solve_reaches_solution(self, f, start, solution):
        result = solve(f, *start, AcceptReject(0.1, k=1), tol=1e-4)
        assert result.status == "converged"
        assert math.dist(get_point(result), solution) <= 1e-4

    def test_trainer_reaches_solution(self, f, start, solution):
        x, y = create_point(*start)
        trainer = Trainer(x, y, lambda x, y, _: f(x, y), AcceptReject(0.1))
        for _ in range(300):
            trainer.step()
        assert math.dist((x, y), solution) < 1e-3


@pytest.mark.parametrize("compare", ["accepted", "fresh"])
def test_frozen_ascent_is_stalled(compare):
    result = solve(compute_coupled, 1, 3, AcceptReject(0.05, k=1, compare=compare))
    assert result.status == "stalled"


@pytest.mark.parametrize("settings", [{"sigma": 0.5}, {"delta": 0.01}])
def test_halt_waits_until_y_is_stationary(settings):
    result = solve(compute_coupled, 1, 3, AcceptReject(0.05, k=1, omega=0.1, **settings))
    assert result.status == "converged"
    assert abs(2 * result.x - result.y) <= 1e-3


@RESCALINGS
@pytest.mark.parametrize("settings", [{}, {"k": 1}, {"delta": 0.01}, {"compare": "accepted"}], ids=str)
@pytest.mark.parametrize("lr_x", [1.5, 1.0, 1e-30], ids=["overshoot", "reflection", "rounding"])
def test_defective_gradient_step_is_stalled(lr_x, settings, scale, offset):
    settings = settings | {"delta": scale * settings.get("delta", 0)}
    method = AcceptReject((lr_x / scale, 0.4 / scale), omega=0.2, **settings)
    assert solve(rescale_objective(compute_saddle, scale, offset), 1, 1, method).status == "stalled"


@pytest.mark.parametrize(
    ("offset", "settings"), [(0, {"sigma": 1e-30}), (1e18, {"sigma": 0.5, "compare": "accepted"})]
)
def test_gaussian_proposal_lost_in_rounding_is_stalled(offset, settings):
    method = AcceptReject(0.4, omega=0.2, **settings)
    assert solve(rescale_objective(compute_saddle, 1, offset), 1, 1, method).status == "stalled"


@RESCALINGS
@pytest.mark.parametrize("sigma", [None, 0.5])
def test_no_gain_of_delta_is_convergence(sigma, scale, offset):
    method = AcceptReject((0.1 / scale, 0.4 / scale), sigma=sigma, delta=0.01 * scale)
    result = solve(rescale_objective(compute_saddle, scale, offset), 0, 0, method)
    assert result.status == "converged"
    assert abs(result.x - 3) < 0.2 and abs(result.y - 1) < 1e-3


@pytest.mark.parametrize(
    "method",
    [
        AcceptReject(0.1),
        AcceptReject(0.1, eps=1e-3),
        AcceptReject(0.1, compare="accepted"),
        AcceptReject(0.1, rule=Adam((0.5, 0.999)), k=3),
    ],
    ids=["default", "eps", "accepted", "adam"],
)
def test_gradient_proposals_converge_at_solution(method):
    result = solve(compute_coupled, 1, 3, method, steps=300)
    assert result.status == "converged"
    assert math.hypot(*get_point(result)) < 1e-2


def test_start_at_solution_is_convergence_for_any_learning_rate():
    assert solve(compute_saddle, 3, 1, AcceptReject(1.5)).status == "converged"


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_unbounded_ascent_ignores_scale(scale):
    result = solve(lambda x, y: scale * (x**2 + y**2), 1, 1, AcceptReject(0.3 / scale))
    assert result.status == "unbounded"


@RESCALINGS
@pytest.mark.parametrize(
    ("point", "settings", "verdict"),
    [
        ((3, 1), {}, True),
        ((3 + 1e-9, 1), {}, True),
        ((2.9, 1), {"delta": 0.1}, True),
        ((2, 1), {}, False),
        ((3, 0), {}, False),
        ((9, 1), {"lr": 1.5}, None),
    ],
)
def test_certify_evaluates_deterministic_proposal_once(point, settings, verdict, scale, offset):
    lr = settings.get("lr", 0.3) / scale, 0.3 / scale
    method = AcceptReject(lr, delta=scale * settings.get("delta", 0))
    certificate = certify(
        rescale_objective(compute_saddle, scale, offset), *point, method=method, proposals=10
    )
    assert (certificate.proposals, certificate.interval) == (1, None)
    assert certificate.is_equilibrium is verdict


@pytest.mark.parametrize(
    ("noise", "proposals", "interval"), [(0, 1, None), (0.01, 20, compute_wilson_interval(20, 20))]
)
def test_certify_gives_interval_on_a_batch_only_with_noise(noise, proposals, interval):
    def f(x, y, batch):
        return ((x - batch + noise * torch.randn(2)) ** 2).mean() - y**2

    certificate = certify(f, 5, 0, torch.tensor([1.0, 2.0]), method=AcceptReject(0.1), proposals=20)
    assert (certificate.improved, certificate.proposals) == (proposals, proposals)
    assert (certificate.interval, certificate.is_equilibrium) == (interval, False)


@pytest.mark.parametrize(
    ("y_is_stationary", "improved", "undecided", "verdict"),
    [
        (True, 0, 0, True),
        (False, 0, 0, False),
        (True, 0, 10, None),
        (True, 10, 0, None),
        (True, 30, 0, False),
    ],
)
def test_equilibrium_verdict(y_is_stationary, improved, undecided, verdict):
    assert decide_equilibrium(y_is_stationary, improved, undecided, 200, 0.05) is verdict
