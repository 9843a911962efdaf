"""AcceptReject's decisions, with gradients from one function and tested values from a fixed sequence."""

import math
from dataclasses import replace

import pytest
import torch

from minmax import GDA, AcceptReject, Adam, solve
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.base import Status

BASE_METHOD = AcceptReject(0.1, rule=Adam(), k=1, compare="accepted")
STATE_FIELDS = ("x", "y", "memory_x", "memory_y")


def f(x, y):
    return x**2 + 3 * x * y - y**2


def create_stub_game(values, eager=True):
    remaining = iter(values)

    def get_next_value(x, y, key):
        return torch.tensor(next(remaining), dtype=torch.float64)

    return Game(
        lambda x, y, key: f(*x, *y),
        Player([()]),
        Player([()]),
        evaluation_objective=get_next_value,
        eager=eager,
    )


def run_steps(method, values, steps, eager=True):
    game, infos = create_stub_game(values, eager), []
    states = [method.init(*torch.tensor([[1.0], [2.0]], dtype=torch.float64))]
    for t in range(steps):
        state, info = method.step(game, states[-1], Key(0).fold(t))
        states.append(state)
        infos.append(info)
    return states, infos


def format_decisions(method, values, steps, eager=True):
    return "".join("A" if info["accepted"] else "r" for info in run_steps(method, values, steps, eager)[1])


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(
    ("settings", "values", "expected"),
    [
        ({}, [5, 6, 5.5, 5, 4], "ArrrA"),
        ({"delta": 1.0}, [5, 4.5, 4, 3.9], "ArrA"),
        ({"compare": "previous"}, [5, 6, 5.5, 7], "ArAr"),
        ({"compare": "previous"}, [5, math.nan, 4], "ArA"),
        ({"compare": "fresh"}, [9, 1, 9, 1, 20, 21], "ArA"),
        ({"compare": "response"}, [9, 1, 9, 1, 20, 21], "ArA"),
        ({"skip": 3}, [1, 2, 3, 4, 3.5, 6, 7], "ArrAArA"),
        ({"skip": lambda t: t == 2}, [1, 2, 3, 4], "ArAr"),
        ({"skip": 1}, [math.nan, 1, math.inf, -math.inf, 2], "rArrA"),
        ({"compare": "previous", "reverse": True, "skip": 4}, [5, 4, 4.5, 3, 2], "ArArA"),
    ],
)
def test_decisions_follow_settings(settings, values, expected, eager):
    assert format_decisions(replace(BASE_METHOD, **settings), values, len(expected), eager) == expected


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize("simultaneous", [True, False])
@pytest.mark.parametrize(
    ("undo", "restored"), [("x", STATE_FIELDS[:1]), ("players", STATE_FIELDS[:2]), ("all", STATE_FIELDS)]
)
def test_undo_restores_state_fields(undo, restored, simultaneous, eager):
    method = replace(BASE_METHOD, undo=undo, simultaneous=simultaneous, k=2)
    states, _ = run_steps(method, [5, 6, 7, 4], 4, eager)
    carries = [(5, 1, 0), (5, 1, 1), (5, 1, 2), (4, 2, 0)]
    for t, carry in enumerate(carries):
        old, new = states[t : t + 2]
        proposed, _ = GDA(0.1, rule=Adam(), k=2, simultaneous=simultaneous).step(
            create_stub_game([]), old, Key(0)
        )
        for field in STATE_FIELDS:
            expected = old if t in (1, 2) and field in restored else proposed
            torch.testing.assert_close(getattr(new, field), getattr(expected, field), rtol=0, atol=0)
        assert tuple(new.carry[name] for name in ("reference", "accepts", "rejections")) == carry
        assert new.t == t + 1


@pytest.mark.parametrize("undo", ["x", "players", "all"])
def test_non_finite_proposal_restores_optimizer_state(undo):
    (_, old, new), infos = run_steps(replace(BASE_METHOD, undo=undo), [5, math.nan], 2)
    torch.testing.assert_close(new[:4], old[:4], rtol=0, atol=0)
    assert infos[-1]["status"] == Status.DIVERGED


@pytest.mark.parametrize(("omega", "rejections"), [(1, 1), (0.3, 4), (1 / 3, 3), (1 / 49, 49)])
def test_halts_after_consecutive_rejections(omega, rejections):
    _, infos = run_steps(replace(BASE_METHOD, omega=omega), range(100), 1 + rejections)
    assert [info["status"] for info in infos] == [Status.RUNNING] * rejections + [Status.CONVERGED]


def test_acceptance_or_no_omega_prevents_halt():
    assert not any(
        info["status"] for info in run_steps(replace(BASE_METHOD, omega=0.5), [5, 6, 4, 6, 3], 5)[1]
    )
    assert not any(info["status"] for info in run_steps(replace(BASE_METHOD, omega=None), range(60), 60)[1])


def test_skip_probability():
    accepted = format_decisions(
        replace(BASE_METHOD, skip=lambda t: torch.tensor(0.25)), range(600), 600
    ).count("A")
    assert abs(accepted - 150) < 4 * (600 * 0.25 * 0.75) ** 0.5


def test_reused_value_precedes_last_ascent_step():
    result = solve(f, 1, 2, AcceptReject(0.1, k=2, simultaneous=True, reuse_value=True), steps=1, path=True)
    assert result.history["value"] == [pytest.approx(f(0.2, 1.9))]


@pytest.mark.parametrize("seed", range(4))
def test_accepted_values_decrease_by_delta(seed):
    method = AcceptReject(0.3, sigma=0.5, eps=1e-4, delta=0.01, omega=0.1)
    result = solve(f, 3, 0, method, seed=seed, path=True)
    accepted = torch.tensor(result.history["accepted"])
    assert result.status == "converged"
    assert (torch.tensor(result.history["value"])[accepted].diff() < -0.01).all()
    assert ((3 * result.path_x - 2 * result.path_y)[1:].abs() < 1e-4).all()
    assert torch.equal(result.path_x.diff() != 0, accepted)


def test_proposal_standard_deviation_is_sigma():
    method = AcceptReject(0.1, sigma=0.5, k=1)
    result = solve(lambda x, y: x.sum() - y**2, torch.zeros(20_000), 0, method, steps=1)
    assert float(result.x.std()) == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    ("game", "lr", "status"),
    [
        (lambda x, y: x**2 + y**2, 0.3, "unbounded"),
        (lambda x, y: x**2 + y, 0.3, "unbounded"),
        (lambda x, y: x**2 + y.exp(), 1.0, "unbounded"),
        (lambda x, y: x**2 - y**2, 1.5, "diverged"),
        (lambda x, y: (x - y) * math.nan, 0.1, "diverged"),
    ],
    ids=["quadratic", "linear", "overflow", "overshoot", "NaN"],
)
def test_failed_ascent_returns_finite_point(game, lr, status, monkeypatch):
    monkeypatch.setattr("minmax.methods.accept_reject.MAX_ASCENT_STEPS", 200)  # "linear" runs to the limit
    result = solve(game, 1, 1, AcceptReject(lr, sigma=0.5, omega=0.5))
    assert result.status == status
    assert result.steps <= 2
    assert (result.x + result.y).isfinite()


def test_proposal_outside_domain_is_rejected():
    method = AcceptReject(0.4, sigma=0.5)
    result = solve(lambda x, y: x - x.log() / 10 - y**2, 0.5, 1, method, path=True)
    assert any(map(math.isnan, result.history["value"]))
    assert result.status == "converged"
    assert float(result.x) == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize("undo", ["players", "all"])
def test_rejection_keeps_ascent_from_unmoved_x(undo, eager):
    method = replace(BASE_METHOD, compare="response", undo=undo)
    (_, old, new), infos = run_steps(method, [9, 1, 9, 1], 2, eager)
    expected = method.ascend(create_stub_game([]), old, 3 * old.x - 2 * old.y)
    assert not infos[-1]["accepted"]
    torch.testing.assert_close((new.x, new.y, new.memory_y), (old.x, expected.y, expected.memory_y))


@pytest.mark.parametrize("eager", [True, False])
def test_rejection_discards_non_finite_reference_ascent(eager):
    (_, old, new), _ = run_steps(replace(BASE_METHOD, compare="response"), [9, 1, 9, math.nan], 2, eager)
    torch.testing.assert_close((new.y, new.memory_y), (old.y, old.memory_y), rtol=0, atol=0)
