"""`solve_batch`, against `solve` from each start."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from minmax import (
    CESP,
    GDA,
    OMD,
    AcceptReject,
    Adagrad,
    Extragradient,
    Status,
    Unrolled,
    recommended,
    solve,
    solve_batch,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


def compute_toy(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


def compute_saddle(x, y):
    return (x - 3) ** 2 - (y - 1) ** 2


def compare_with_solve(f, x0, y0, method, steps, tol=None, atol=1e-9, project=None):
    """Assert that each start has the status and, unless it diverges, the result of `solve`."""
    batch = solve_batch(f, x0, y0, method, steps, tol=tol, project=project)
    results = [solve(f, x, y, method, steps, tol=tol, project=project) for x, y in zip(x0, y0, strict=True)]
    assert batch.status.tolist() == [result.status for result in results]
    for index, result in enumerate(results):
        if result.status != "diverged":
            actual = batch.x[index], batch.y[index], float(batch.value[index])
            torch.testing.assert_close(actual, (result.x, result.y, result.value), atol=atol, rtol=atol)
    assert batch.x.isfinite().all() and batch.y.isfinite().all()
    return batch.status.tolist()


@dataclass(frozen=True, kw_only=True)
class StoppingGDA(GDA):
    """Keeps its initial x, and ends the run once x has moved by 1."""

    def init(self, x, y):
        return super().init(x, y)._replace(carry={"start": x})

    def move(self, game, state, key):
        state, info = super().move(game, state, key)
        has_moved = (state.x - state.carry["start"]).norm() > 1
        return state, info | {"status": torch.where(has_moved, Status.CONVERGED, Status.RUNNING)}


@pytest.mark.parametrize(
    "method",
    [
        OMD(0.02),
        Extragradient(0.5, rule=Adagrad()),
        CESP(0.02),
        Unrolled(0.02, k=2),
        recommended(10),
        AcceptReject(0.02, k=2),
        StoppingGDA(0.02),
    ],
    ids=lambda method: type(method).__name__,
)
def test_method_matches_solve(method):
    compare_with_solve(compute_toy, [-3, 1, 0.1], [-1, 3, 0.2], method, 10)


@pytest.mark.parametrize("method", [GDA(0.3), AcceptReject(0.3, k=2)], ids=["gda", "accept-reject"])
@pytest.mark.parametrize(("steps", "expected"), [(1, "max_steps"), (60, "converged")])
def test_projection_matches_solve(method, steps, expected):
    project = (lambda x: x / x.norm(dim=1).clamp(min=1), lambda y: y.clamp_(-0.5, 0.5))
    x0, y0 = [[[0, 0.5]], [[-4, 3]]], [0, -9]
    # `solve` stops at convergence, so its point is less precise.
    statuses = compare_with_solve(
        lambda x, y: compute_saddle(x, y).sum(), x0, y0, method, steps, atol=1e-6, project=project
    )
    assert statuses == [expected] * 2


def test_projection_that_branches_raises():
    with pytest.raises(ValueError, match="cannot be batched"):
        solve_batch(compute_saddle, [0, 1], [0, 1], GDA(0.1), project=lambda w: w if w < 1 else w.sign())


def test_each_start_has_its_own_status():
    statuses = compare_with_solve(compute_toy, [-3.4, 0.01, 0, 0], [3.4, 0, 0, 50], GDA(0.1), 50)
    assert statuses == ["converged", "max_steps", "converged", "diverged"]


@pytest.mark.parametrize(
    "f", [lambda x, y: -(x**2) - y**2, lambda x, y: x.log() - y**2], ids=["growth", "domain"]
)
def test_divergence_with_finite_gradient(f):
    assert compare_with_solve(f, [1], [1], GDA(0.3), 40) == ["diverged"]


@DTYPES
@pytest.mark.parametrize(
    ("f", "start", "status"),
    [
        (lambda x, y: 1e-9 * (x - 3) ** 2 - (y - 1) ** 2, (0, 0), "max_steps"),
        (lambda x, y: 1e-9 * x - y**2, (0, 1), "max_steps"),
        (lambda x, y: x**6 - y**2, (0.02, 1), "max_steps"),
        (lambda x, y: (x.sum() - 1) ** 2 / 2 - y**2, ([0, 5], 1), "converged"),
        (lambda x, y: (x @ x - 1) ** 2 / 4 - y**2, ([0.3, 0.9], 1), "converged"),
        (lambda x, y: x.relu() ** 2 - y**2, (-1, 1), "converged"),
    ],
    ids=["flat", "linear", "degenerate", "valley", "circle", "plateau"],
)
def test_stationarity_matches_solve(f, start, status, dtype):
    x0, y0 = (torch.tensor([part], dtype=dtype) for part in start)
    assert compare_with_solve(f, x0, y0, GDA(0.3), 25, tol=1e-3, atol=2e-3) == [status]


@pytest.mark.parametrize(
    ("f", "x0"),
    [
        (lambda x, y: (x - 1).square().sum() - y**2, torch.zeros(2, 300)),
        (lambda x, y: torch.cdist(x, torch.ones_like(x)).square().sum() - y**2, torch.zeros(2, 1, 2)),
    ],
    ids=["matrix-free", "no second derivative"],
)
def test_status_needs_no_dense_hessian(f, x0):
    statuses = compare_with_solve(f, x0, torch.tensor([1, 1e6]), GDA(0.3), 12, tol=1e-3, atol=2e-3)
    assert statuses == ["converged", "max_steps"]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (AcceptReject((1.5, 0.4), k=1, omega=0.2), ["stalled", "converged"]),
        (AcceptReject(0.3, k=1, delta=0.01, omega=0.2), ["converged", "converged"]),
    ],
)
def test_accept_reject_halt_matches_solve(method, expected):
    assert compare_with_solve(compute_saddle, [1, 3], [0, 1], method, 30, atol=2e-3) == expected


def test_objective_may_refer_to_tensors_and_modules():
    torch.manual_seed(0)
    coupling, network = torch.randn(4, 3), nn.Sequential(nn.Linear(3, 1), nn.Tanh())

    def f(x, y):
        return x.flatten() @ coupling @ y + network(y)

    compare_with_solve(f, torch.randn(2, 2, 2), torch.randn(2, 3), GDA(0.1), 5, atol=1e-5)


def test_randomness_depends_on_seed_and_start():
    method = AcceptReject(0.1, sigma=1.0, k=1)
    first, repeated, other = (
        solve_batch(compute_saddle, [0, 0], [0, 0], method, 1, seed=s) for s in (0, 0, 1)
    )
    assert torch.equal(first.x, repeated.x)
    assert len({*first.x.tolist(), *other.x.tolist()}) == 4


@pytest.mark.parametrize(
    ("f", "method"),
    [
        (compute_toy, AcceptReject(0.1)),
        (compute_toy, GDA(lambda t: 0.1)),
        (lambda x, y: x * y if x > 0 else y, GDA(0.1)),
        (lambda x, y: x * y * x.tolist(), GDA(0.1)),
        (lambda x, y: x * y * random.random(), GDA(0.1)),
    ],
    ids=["ascent loop", "schedule", "branch", "conversion", "noise"],
)
def test_unbatchable_problem_raises(f, method):
    with pytest.raises(ValueError, match="cannot be batched"):
        solve_batch(f, [1, 2], [1, 2], method)


@pytest.mark.parametrize(("x0", "y0"), [(1, 1), ([1, 2], [1]), ([], [])])
def test_starts_must_have_equal_length(x0, y0):
    with pytest.raises(ValueError, match=r"^x0 and y0"):
        solve_batch(compute_toy, x0, y0, GDA(0.1))


def test_zero_steps_return_starts():
    assert compare_with_solve(compute_toy, [0, 1], [0, 2], GDA(0.1), 0) == ["max_steps"] * 2
