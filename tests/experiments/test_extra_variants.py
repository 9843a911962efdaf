"""The variants that the papers lack: their controls, gradient budget and metrics."""

from dataclasses import replace

import pytest
import torch

import minmax
from minmax.claims import search
from minmax.experiments import get_paper_variants, get_variants, mixture
from minmax.experiments.controls import RandomAccept, SameBatchTest
from minmax.experiments.suites import SUITES, list_suite_variants
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.runs.spec import plan_runs

SUITE_VARIANTS = sorted({pair for name in SUITES for pair in list_suite_variants(name)})


def collect_decisions(method, f, count):
    game, state, decisions = Game(f, Player([()]), Player([()]), noisy=True), None, []
    for t in range(count):
        state, info = method.step(game, state or method.init(torch.ones(1), torch.ones(1)), Key(t))
        decisions.append(bool(info["accepted"]))
    return torch.tensor(decisions)


def test_random_accept_ignores_objective():
    method = RandomAccept.from_method(replace(mixture.RELEASED, k=1), accept_probability=0.3)
    accepted = collect_decisions(method, lambda x, y, key: x[0] - y[0] ** 2, 800)
    assert torch.equal(accepted[:100], collect_decisions(method, lambda x, y, key: y[0] * 9 + x[0] ** 2, 100))
    assert accepted[::4].all()
    assert float(accepted.view(-1, 4)[:, 1:].float().mean()) == pytest.approx(0.3, abs=0.06)


def test_only_same_batch_test_cancels_noise():
    def f(x, y, key):  # y gains far more than x does, so that f rises at every step
        return 1e-3 * x[0] + 100 * y[0] + key.normal(like=x[0])

    assert collect_decisions(SameBatchTest.from_method(mixture.RELEASED), f, 40).all()
    assert not collect_decisions(mixture.RELEASED, f, 40).all()
    assert not collect_decisions(mixture.ABLATION_METHODS["fresh"], f, 40).all()


@pytest.mark.parametrize(("experiment", "method"), SUITE_VARIANTS)
def test_variants_have_equal_gradient_budget(experiment, method):
    config = replace(get_variants(experiment)[method], batch=2)
    data = torch.zeros(2, 785) if experiment == "mnist" else config.load().rows
    game = Game(lambda x, y, key: x[0] * y[0], Player([()]), Player([()]), noisy=True)
    game.loss_x = game.f if config.game(data).loss_x else None
    config.method.step(game, config.method.init(torch.ones(1), torch.ones(1)), Key(0))
    assert game.calls["gradient"] * config.steps == (2000 if experiment == "mnist" else 10_500)


def test_recommended_variant_equals_public_preset():
    for experiment in SUITES["recommended"]:
        config = get_variants(experiment)["recommended"]
        assert config.method == minmax.recommended(config.steps)


def test_extra_variants_run_only_on_request():
    assert {run.variant_name for run in plan_runs("mixture")} == set(get_paper_variants("mixture"))
    assert [run.seed for run in plan_runs("mixture", ["coin"])] == list(range(40))


def test_search_excludes_evaluation_seeds_and_mixtures():
    assert min(int(trial["seed"]) for trial in search.load_trials()) >= 1000
    assert {trial["experiment"] for trial in search.load_trials()} == {"mixture", "mnist"}


def test_uniform_mixture_mode_count_thresholds(monkeypatch):
    groups = [((2, 0.05), 3000), ((0, 2.2), 64), ((-2, 0), 63), ((0, 0), 1993)]  # the threshold is 64
    points = torch.cat([torch.tensor([point]).float().expand(count, 2) for point, count in groups])
    monkeypatch.setattr(mixture, "generate_samples", lambda *_: points)
    config = get_paper_variants("ring")["released"]
    data = config.load().rows
    metrics = config.observe(config.create_initial_state(data, Key(0)), data, Key(1)).metrics
    assert (metrics["modes"], metrics["on_target"]) == (2, 3063 / 5120)


@pytest.mark.parametrize(("suffix", "scale"), [("small", 0.2), ("large", 5)])
def test_ring_metrics_do_not_depend_on_data_scale(suffix, scale):
    configs = get_variants("ring")
    base, scaled = configs["recommended"], configs[f"recommended-{suffix}"]
    points = base.load().rows.repeat(100, 1) + 0.15 * Key(0).normal(800, 2, like=torch.ones(1))
    expected = base.compute_metrics(points, base.load().rows)
    assert 0 < expected["on_target"] < sum(expected["counts"]["near"]) / 800 < 1
    assert scaled.compute_metrics(scale * points, scaled.load().rows) == expected


def test_search_counts_distinct_settings():
    assert search.count_settings_by_family() == {"additions": 177, "gda": 47, "released": 50}


@pytest.mark.parametrize("steps", [0, -5, 2.5, "100"])
def test_preset_requires_positive_integer_steps(steps):
    with pytest.raises(ValueError, match="steps"):
        minmax.recommended(steps)
