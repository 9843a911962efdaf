import math
import random

import numpy as np
import pytest
import torch

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Adagrad, Adam, Lanczos, PowerIteration, Unrolled, solve

PAPER_METHOD = AcceptReject(0.05, sigma=0.5, eps=1e-3, delta=0.03, omega=1 / 21)
SADDLE = (-2 - 2**0.5, 2 + 2**0.5)


def F1(x, y):
    return -3 * x**2 - y**2 + 4 * x * y


def F2(x, y):
    return 3 * x**2 + y**2 + 4 * x * y


def F3(x, y):
    return (4 * x**2 - (y - 3 * x + 0.05 * x**3) ** 2 - 0.1 * y**4) * torch.exp(-(x**2 + y**2) / 100)


def compute_cesp_toy(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


def compute_quadratic(x, y):
    return ((x - 1) ** 2).sum() - ((y + 2) ** 2).sum()


def get_point(result):
    return float(result.x), float(result.y)


@pytest.mark.parametrize(
    ("f", "method", "expected", "status"),
    [
        (F1, GDA, (1.98352077151e17,) * 2, "diverged"),
        (F1, OMD, (7.07898853801e18,) * 2, "diverged"),
        (F2, GDA, (0, 0), "converged"),
        (F2, OMD, (0, 0), "converged"),
        (F3, GDA, (-0.175241957, -1.581727932), "max_steps"),
        (F3, OMD, (-1.541401012, -2.272667679), "max_steps"),
    ],
)
def test_keswani_toys_after_400_steps(f, method, expected, status):
    result = solve(f, 5.5, 5.5, method=method(lr=0.05), steps=400)
    assert get_point(result) == pytest.approx(expected, rel=1e-8, abs=1e-12)
    assert (result.status, result.steps) == (status, 400)


@pytest.mark.parametrize("f", [F1, F3])
def test_accept_reject_halts_near_the_min_max_point(f):
    result = solve(f, 5.5, 5.5, PAPER_METHOD)
    assert result.status == "converged"
    assert math.hypot(*get_point(result)) < 1


def test_f2_is_unbounded_at_first_step():
    result = solve(F2, 5.5, 5.5, PAPER_METHOD)
    assert (result.status, result.steps) == ("unbounded", 1)
    assert math.isfinite(result.value)


@pytest.mark.parametrize(
    ("method", "start", "expected"),
    [(GDA(0.01), (-3, -1), (0, 0)), (CESP(0.01), (-3, -1), SADDLE), (CESP(0.01), (0, 0), SADDLE)],
)
def test_cesp_toy_end_points(method, start, expected):
    result = solve(compute_cesp_toy, *start, method, steps=5000, tol=1e-6)
    assert result.status == "converged"
    assert get_point(result) == pytest.approx(expected, abs=1e-5)


def test_fixed_point_or_tolerance_stops_early():
    exact, approximate = (solve(compute_quadratic, 0, 0, GDA(0.2), tol=tol) for tol in (None, 1e-3))
    assert exact.status == approximate.status == "converged"
    assert approximate.steps < exact.steps < 100
    assert get_point(exact) == pytest.approx((1, -2), abs=1e-14)
    assert 2 * math.dist(get_point(approximate), (1, -2)) <= 1e-3


@pytest.mark.parametrize("lr", [1e-30, lambda t: 0.0])
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_zero_step_is_not_convergence(lr, tol):
    assert solve(compute_quadratic, 5, 5, GDA(lr), steps=20, tol=tol).status == "max_steps"


def test_distant_optimum_is_not_divergence():
    assert solve(lambda x, y: (x - 1e9) ** 2 - y**2, 0, 0, GDA(0.01), steps=100).status == "max_steps"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("f", [F1, lambda x, y: x.sqrt() - y**2, lambda x, y: x.log() - y**2])
@pytest.mark.parametrize("method", [GDA(0.9), CESP(0.9), Unrolled(0.9, k=1)], ids=repr)
def test_divergence_stops_at_finite_point(method, f, dtype):
    result = solve(f, *torch.ones(2, dtype=dtype), method, steps=10_000, path=True)
    assert result.status == "diverged"
    assert len(result.path_x) == result.steps + 1 < 100
    assert result.path_x.isfinite().all() and result.path_y.isfinite().all()


@pytest.mark.parametrize(
    ("x0", "shape", "dtype"),
    [
        (3, (), torch.float64),
        ([[0, 1, 2]], (1, 3), torch.float64),
        (np.arange(4.0)[::-1], (4,), torch.float64),
        (torch.arange(3), (3,), torch.float64),
        (torch.zeros(3, 2).T, (2, 3), torch.float32),
        (torch.zeros(2, requires_grad=True), (2,), torch.float32),
    ],
)
def test_initial_point_types_and_shapes(x0, shape, dtype):
    before = repr(x0)
    result = solve(compute_quadratic, x0, x0, GDA(0.2), path=True)
    torch.testing.assert_close(result.x, torch.ones(shape, dtype=dtype))
    assert result.status == "converged"
    assert result.path_y.shape == (result.steps + 1, *shape)
    assert repr(x0) == before


def test_path_and_history():
    result = solve(compute_quadratic, 0, 0, GDA(0.25), steps=2, path=True)
    assert result.path_x.tolist() == [0, 0.5, 0.75]
    assert result.history == {"value": [-3, -0.75]}
    assert result.value == -0.1875
    assert solve(compute_quadratic, 0, 0, GDA(0.25), steps=0, path=True).path_y.tolist() == [0]


def test_seed_fixes_noise_and_generators_are_restored():
    def sample_noise():
        return torch.rand(()) + np.random.rand() + random.random()

    def solve_with_seed(seed):
        return get_point(
            solve(
                lambda x, y: compute_quadratic(x, y) + sample_noise() * x, 0, 0, GDA(0.1), steps=3, seed=seed
            )
        )

    def seed_generators():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed_generators()
    first, next_noise = solve_with_seed(0), sample_noise()
    assert first == solve_with_seed(0) != solve_with_seed(1)
    seed_generators()
    assert sample_noise() == next_noise


def test_solve_under_no_grad():
    with torch.no_grad():
        assert solve(compute_cesp_toy, -3, 3, CESP(0.05)).status == "converged"


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lr", lambda: GDA(-0.1)),
        ("lr", lambda: GDA(math.nan)),
        ("lr", lambda: GDA((0.1, 0.1, 0.1))),
        ("lr at step 1", lambda: solve(compute_quadratic, 0, 0, GDA(lambda t: 0.1 - t))),
        ("rule", lambda: GDA(0.1, rule=Adam)),
        ("k", lambda: GDA(0.1, k=0)),
        ("k", lambda: Unrolled(0.1, k=1.5)),
        ("omega", lambda: AcceptReject(0.1, omega=0)),
        ("omega", lambda: AcceptReject(0.1, omega=1.5)),
        ("sigma", lambda: AcceptReject(0.1, sigma=-1)),
        ("eps", lambda: AcceptReject(0.1, eps=0)),
        ("delta", lambda: AcceptReject(0.1, delta=-1)),
        ("skip", lambda: AcceptReject(0.1, skip=0)),
        ("compare", lambda: AcceptReject(0.1, compare="last")),
        ("undo", lambda: AcceptReject(0.1, undo="y")),
        ("simultaneous", lambda: AcceptReject(0.1, sigma=1, simultaneous=True)),
        ("rho", lambda: CESP(0.1, rho=(1, 0))),
        ("solver", lambda: CESP(0.1, solver=Lanczos)),
        ("betas", lambda: Adam((0.9, 1))),
        ("initial", lambda: Adagrad(-1)),
        ("basis", lambda: Lanczos(basis=2)),
        ("steps", lambda: PowerIteration(0)),
        ("method", lambda: solve(compute_quadratic, 0, 0, GDA)),
        ("steps", lambda: solve(compute_quadratic, 0, 0, GDA(0.1), steps=-1)),
        ("seed", lambda: solve(compute_quadratic, 0, 0, GDA(0.1), seed=0.5)),
        ("tol", lambda: solve(compute_quadratic, 0, 0, GDA(0.1), tol=0)),
        ("x0 must be finite", lambda: solve(compute_quadratic, math.inf, 0, GDA(0.1))),
        ("y0 must be a number", lambda: solve(compute_quadratic, 0, "1", GDA(0.1))),
        ("x0 .*Trainer", lambda: solve(compute_quadratic, torch.nn.Linear(1, 1), 0, GDA(0.1))),
        ("x has nothing to train", lambda: solve(compute_quadratic, [], 0, GDA(0.1))),
        ("f must be a function", lambda: solve(None, 0, 0, GDA(0.1))),
        (r"f must .*scalar.*\(2,\)", lambda: solve(F1, [0, 0], 0, GDA(0.1))),
        ("f must .*not float", lambda: solve(lambda x, y: (x * y).item(), 0, 0, GDA(0.1))),
        ("f has no gradient", lambda: solve(lambda x, y: (x * y).detach(), 0, 0, GDA(0.1))),
    ],
)
def test_invalid_argument_is_named(name, call):
    with pytest.raises(ValueError, match=f"^{name}"):
        call()


def test_public_names_have_docstrings():
    assert "Status" in minmax.__all__
    assert all(getattr(minmax, name).__doc__ for name in minmax.__all__)


def test_ill_conditioning_is_not_convergence():
    result = minmax.solve(lambda x, y: 0.1 * (x - 5) ** 2 - 1e6 * y**2, 0, 1, minmax.GDA(4e-7), steps=300)
    assert result.status == "max_steps"


def test_overshoot_is_stalled():
    assert solve(lambda x, y: 20 * x**2 - y**2, 1, 1, AcceptReject(0.1)).status == "stalled"


def clamp_under_no_grad(x):
    with torch.no_grad():
        x.clamp_(max=0.5)


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)])
@pytest.mark.parametrize(
    "write",
    [
        clamp_under_no_grad,
        lambda x: x.data.clamp_(max=0.5),
        lambda x: setattr(x, "data", x.data.clamp(max=0.5)),
    ],
    ids=["no_grad", "data", "assignment"],
)
@pytest.mark.parametrize("method", [GDA(0.1, simultaneous=False), CESP(0.1), Unrolled(0.1, k=2)], ids=repr)
def test_write_by_f_has_same_effect_as_in_trainer(method, write, shape):
    def f(x, y, _=None):
        write(x)
        return compute_quadratic(x, y) + (x * y).sin().sum()

    x, y = (torch.ones(shape, dtype=torch.float64) for _ in "xy")
    result = solve(f, x, y, method, steps=3)
    assert (x == 1).all()
    trainer = minmax.Trainer(x, y, f, method)
    for _ in range(3):
        trainer.step()
    write(x)  # `solve` evaluates f at its last point
    torch.testing.assert_close((result.x, result.y), (x, y))


def test_product_is_valid_after_evaluation_elsewhere():
    class Probe(minmax.Method):
        def move(self, game, state, key):
            _, (gradient,) = game.expand(state.x, state.y, key, "x")
            game.value(state.x + 1, state.y + 1, key)
            return state, {"value": gradient.product(torch.ones_like(state.x))[0]}

    assert solve(lambda x, y: x**3 * y, 2, 3, Probe(0.1), steps=1, path=True).history == {"value": [36]}
