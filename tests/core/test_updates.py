"""Each method's update, against closed forms."""

from dataclasses import replace

import pytest
import torch

from minmax import (
    CESP,
    GDA,
    OMD,
    SGD,
    AcceptReject,
    Adagrad,
    Adam,
    Extragradient,
    Graduated,
    Trainer,
    Unrolled,
    solve,
)
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.torch_internals import pytree

METHODS = [
    GDA(0.05),
    GDA(0.05, k=3, simultaneous=False, rule=Adam()),
    OMD(0.05, rule=Adam()),
    Extragradient(0.05),
    Unrolled(0.05, k=2, rule=Adam()),
    Graduated(0.05, rule=Adam(), decay=0.01, half_life=20),
    CESP(0.05, rule=Adagrad()),
    AcceptReject(0.05, k=2, rule=Adam()),
]


def f(x, y):
    """∇x f = 2x + 3y and ∇y f = 3x − 2y. At (1, 2) they are 8 and −1."""
    return x**2 + 3 * x * y - y**2


def compute_nonlinear(x, y):
    return (x**2).sum() + (x.sum() * y).sin().sum() - (y**2).sum() * (1 + x[0] ** 2)


def compute_end_point(method, steps=1, f=f, start=(1, 2)):
    result = solve(f, *start, method, steps)
    return float(result.x), float(result.y)


@pytest.mark.parametrize(
    ("method", "steps", "expected"),
    [
        (GDA(0.1), 1, (0.2, 1.9)),
        (GDA(0.1), 2, (0.2 - 0.61, 1.9 - 0.32)),
        (GDA((0.1, 0.5)), 1, (0.2, 1.5)),
        (GDA(0.1, simultaneous=False), 1, (0.2, 2 - 0.34)),
        (Graduated(0.1, decay=0.5, half_life=1), 1, (0.2, 1.66 / 2)),
        (Graduated(0.1, decay=0.5, half_life=1), 2, (0.2 - 0.289 / 2, (0.83 + 0.01665 - 0.166) * 0.75)),
        (GDA(0.1, k=2), 1, (0.2, 1.9 - 0.32)),
        (GDA(lambda t: 0.1 / (1 + t)), 2, (0.2 - 0.305, 1.9 - 0.16)),
        (GDA(0.1, rule=(Adam(), SGD())), 1, (0.9, 1.9)),
        (OMD(0.1), 1, (0.2, 1.9)),
        (OMD(0.1), 2, (0.2 - 0.1 * (2 * 6.1 - 8), 1.9 + 0.1 * (2 * -3.2 + 1))),
        (OMD(lambda t: 0.1 / (1 + t)), 2, (0.2 - 0.05 * (2 * 6.1 - 8), 1.9 + 0.05 * (2 * -3.2 + 1))),
        (Extragradient(0.1), 1, (1 - 0.61, 2 - 0.32)),
        # y₁ = 1.9 and dy₁/dx = 0.3, so the total derivative is 7.7 + 0.3 · (−0.8).
        (Unrolled(0.1, k=1), 1, (1 - 0.746, 1.9)),
        (CESP(0.1), 2, (0.2 - 0.61, 1.9 - 0.32)),
    ],
)
def test_steps_match_closed_form(method, steps, expected):
    assert compute_end_point(method, steps) == pytest.approx(expected)


def test_curvature_step_ignores_lr_and_rule():
    def compute_negated(x, y):  # λx = −2 and λy = 2; the gradients are −8 and 1
        return -f(x, y)

    assert compute_end_point(CESP(0.1, rho=(2, 5)), f=compute_negated) == pytest.approx(
        (1 + 0.8 + 0.5, 2 + 0.1 + 0.2)
    )
    expected = (1 + 0.8 / 65**0.5 + 0.5, 2 + 0.1 / 2**0.5 + 0.2)
    assert compute_end_point(CESP(0.1, rho=(2, 5), rule=Adagrad(1.0)), f=compute_negated) == pytest.approx(
        expected
    )
    assert compute_end_point(CESP(0.1, rho=(2, 5)), f=compute_negated, start=(0, 0)) == pytest.approx(
        (-0.5, 0.2)
    )


@pytest.mark.parametrize("seed", range(5))
def test_linear_methods_and_cesp_on_random_quadratics(seed):
    like = torch.ones(1, dtype=torch.float64)
    H, z = Key(seed).fold(0).normal(7, 7, like=like), Key(seed).fold(1).normal(7, like=like)
    H = H + H.T
    J, eye = 0.05 * torch.cat([-H[:3], H[3:]]), torch.eye(7)

    def run_method(method, steps):
        result = solve(
            lambda x, y: torch.cat([x, y]) @ H @ torch.cat([x, y]) / 2, z[:3], z[3:], method, steps
        )
        return torch.cat([result.x, result.y])

    torch.testing.assert_close(run_method(GDA(0.05), 9), (eye + J).matrix_power(9) @ z)
    torch.testing.assert_close(run_method(Extragradient(0.05), 9), (eye + J + J @ J).matrix_power(9) @ z)
    (lx, Vx), (ly, Vy), g = torch.linalg.eigh(H[:3, :3]), torch.linalg.eigh(H[3:, 3:]), H @ z
    dx = lx[0].clamp(max=0) * (Vx[:, 0] @ g[:3]).sign() * Vx[:, 0]
    dy = ly[-1].clamp(min=0) * (Vy[:, -1] @ g[3:]).sign() * Vy[:, -1]
    torch.testing.assert_close(run_method(CESP(0.05, rho=4), 1), z + J @ z + torch.cat([dx, dy]) / 8)


@pytest.mark.parametrize("rule", [SGD(), Adam((0.5, 0.9), eps=0.1)])
def test_unrolled_gradient_by_finite_differences(rule):
    x0, y0 = torch.tensor([[0.3, -0.7], [0.5, 0.2]], dtype=torch.float64)

    def compute_unrolled_value(x):
        return solve(compute_nonlinear, x, y0, GDA((lambda t: 0.0, 0.2), rule=rule), steps=4).value

    expected = [
        (compute_unrolled_value(x0 + h) - compute_unrolled_value(x0 - h)) / 2e-6
        for h in 1e-6 * torch.eye(2, dtype=x0.dtype)
    ]
    method = Unrolled((1.0, 0.2), rule=(SGD(), rule), k=4)
    assert (x0 - solve(compute_nonlinear, x0, y0, method, steps=1).x).tolist() == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_step_is_pure_and_matches_branch_free_step(method):
    game = Game(lambda x, y, key: compute_nonlinear(*x, *y), Player([(2,)]), Player([(2,)]))
    state = method.init(*torch.tensor([[0.3, -0.7], [0.5, 0.2]], dtype=torch.float64))
    state, _ = method.step(game, state, Key(0))
    before = pytree.tree_map(torch.clone, state)
    (eager, info), (traced, traced_info) = (
        method.step(replace(game, eager=eager), state, Key(1)) for eager in (True, False)
    )
    torch.testing.assert_close((traced[:4], traced_info), (eager[:4], info))
    torch.testing.assert_close(state, before, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_trainer_and_solve_take_the_same_steps(method):
    x, y = torch.tensor([0.3, -0.7]), torch.tensor([0.5, 0.2])
    result = solve(compute_nonlinear, x, y, method, steps=5)
    trainer = Trainer(x, y, lambda x, y, _: compute_nonlinear(x, y), method, seed=0)
    for _ in range(5):
        trainer.step()
    torch.testing.assert_close((x, y), (result.x, result.y), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "calls"),
    [
        (GDA(0.1), (0, 2, 0)),
        (GDA(0.1, k=6), (0, 7, 0)),
        (OMD(0.1), (0, 2, 0)),
        (Extragradient(0.1), (0, 4, 0)),
        (CESP(0.1), (0, 2, 2)),
        (Unrolled(0.1, k=3), (0, 8, 3)),
        (AcceptReject(0.1, k=2), (2, 5, 0)),
        (AcceptReject(0.1, k=2, compare="accepted", reuse_value=True), (0, 3, 0)),
    ],
)
def test_calls_per_step(method, calls):
    expected = {kind: 2 * n for kind, n in zip(("value", "gradient", "hessian"), calls, strict=True)}
    assert solve(f, 1, 2, method, steps=2).calls == expected
