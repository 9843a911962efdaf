"""The options of a training script: order, batches, accumulation, clipping, float16 and metrics."""

import copy
import json
from dataclasses import replace
from itertools import batched, count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Adam, Extragradient, Lanczos, Trainer, Unrolled

BATCHES = torch.randn(12, 6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
METHODS = {
    "gda": GDA(0.05, rule=Adam(), k=2),
    "omd": OMD(0.05, simultaneous=False, first_player="y"),
    "extragradient": Extragradient(0.05),
    "unrolled": Unrolled(0.05, k=2),
    "cesp": CESP(0.05, solver=Lanczos(products=4)),
    "recommended": minmax.recommended(10),
    "accept-reject": AcceptReject(0.05, rule=Adam(), delta=0.01),
    "gaussian": AcceptReject(0.05, sigma=0.05),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def create_networks(dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, n)).to(dtype) for n in (2, 1)]


def create_optimizers(players):
    return [torch.optim.Adam(player.parameters(), 0.01) for player in players]


def compute_value(G, D, real):
    return -(F.softplus(-D(real).to(real)).mean() + F.softplus(D(G(real.flip(1))).to(real)).mean())


def compute_with_metrics(G, D, real):
    return compute_value(G, D, real), {"d_real": D(real).mean()}


def read_weights(players):
    return copy.deepcopy([player.state_dict() for player in players])


def drop_calls(info):
    return {name: value for name, value in info.items() if not name.endswith("_calls")}


@pytest.mark.parametrize("has_optimizers", [False, True])
def test_y_first_with_fresh_batches_and_clipping_matches_loop(has_optimizers):
    players, expected = create_networks(), create_networks()
    method = GDA(k=2, simultaneous=False, first_player="y")
    if has_optimizers:
        options = {"method": method, "optimizers": create_optimizers(players)}
    else:
        options = {"method": replace(method, lr=0.01, rule=Adam())}
    trainer, batches = Trainer(*players, compute_with_metrics, max_grad_norm=0.02, **options), iter(BATCHES)
    optimizers = create_optimizers(expected)
    for group in batched(BATCHES, 3):
        info, outputs = trainer.step(batches=batches), []
        for index, real in zip((1, 1, 0), group, strict=True):
            value, metrics = compute_with_metrics(*expected, real)
            outputs.append({"value": value.item(), "d_real": metrics["d_real"].item()})
            optimizers[index].zero_grad()
            (-value if index else value).backward()
            assert nn.utils.clip_grad_norm_(expected[index].parameters(), 0.02) > 0.02
            optimizers[index].step()
        assert drop_calls(info) == pytest.approx(outputs[1])
    torch.testing.assert_close(read_weights(players), read_weights(expected))
    with pytest.raises(ValueError, match="batches ended after 0"):
        trainer.step(batches=batches)


def test_compared_ascents_get_the_same_batches():
    indices = []

    def f(x, y, index):
        indices.append(index)
        return x**2 - y**2

    Trainer(torch.ones(()), torch.ones(()), f, AcceptReject(0.1, k=2)).step(batches=count())
    assert indices == [0, 1, 2, 3, 1, 2, 3]


def test_batches_advance_the_global_generator():
    received = []

    def f(x, y, batch):
        received.append(batch)
        return x * y * torch.rand(())

    trainer = Trainer(torch.ones(()), torch.ones(()), f, GDA(0.1, k=2))
    torch.manual_seed(0)
    batches = (torch.rand(()) for _ in count())
    for _ in range(2):
        trainer.step(batches=batches)
    received.append(torch.rand(()))
    torch.manual_seed(0)
    assert received == [torch.rand(()) for _ in range(5)]


@every_method
def test_modules_that_supply_batches_keep_their_state(method):
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.index = 0

        def forward(self):
            indices.append(self.index)
            self.index += 1
            return BATCHES[indices[-1]]

    sampler, indices = Sampler(), []
    trainer, batches = Trainer(*create_networks(), compute_value, method), iter(sampler, None)
    for _ in range(3):
        trainer.step(batches=batches)
    assert len(indices) >= 3 and indices == list(range(sampler.index))


@every_method
def test_accumulation_equals_the_joined_batch(method):
    players, expected = create_networks(), create_networks()
    trainer = Trainer(*players, compute_with_metrics, method, accumulate=True, seed=0)
    reference = Trainer(*expected, compute_with_metrics, method, seed=0)
    for real in BATCHES[:3]:
        assert trainer.step(real.chunk(3)) == pytest.approx(reference.step(real))
    torch.testing.assert_close(read_weights(players), read_weights(expected))


def test_micro_batches_have_different_noise():
    noise = []

    def f(x, y, _):
        noise.append(torch.rand(()).item())
        return x * y

    Trainer(torch.ones(()), torch.ones(()), f, Extragradient(0.1), accumulate=True).step([0, 0])
    assert noise[0] != noise[1] and noise[:2] == noise[2:]


def compute_in_float16(G, D, real):
    with torch.autocast("cpu", torch.float16):
        return compute_value(G, D, real)


@pytest.mark.parametrize(("factor", "scale", "forward_count"), [(1e6, 1.0, 0), (1, 2.0**40, 2)])
def test_gda_with_optimizers_keeps_buffers_only_of_finite_forward_passes(factor, scale, forward_count):
    G, D = create_networks(torch.float32)
    G.insert(1, normalization := nn.BatchNorm1d(3))
    options = {"optimizers": create_optimizers([G, D]), "scaler": torch.amp.GradScaler("cpu", scale)}
    trainer = Trainer(G, D, compute_value, GDA(simultaneous=False, first_player="y"), **options)
    with torch.autocast("cpu", torch.float16):
        assert trainer.step(batches=iter([factor * BATCHES[0].float(), BATCHES[1].float()]))["skipped"]
    assert normalization.running_var.isfinite().all() and normalization.num_batches_tracked == forward_count


def test_scaler_matches_loop():
    players, expected = create_networks(torch.float32), create_networks(torch.float32)
    scaler, expected_scaler = (torch.amp.GradScaler("cpu", 2.0**20, growth_interval=2) for _ in range(2))
    options = {"optimizers": create_optimizers(players), "scaler": scaler, "max_grad_norm": 0.1}
    trainer = Trainer(*players, compute_in_float16, GDA(simultaneous=False), **options)
    optimizers, skipped = create_optimizers(expected), []
    for real in BATCHES.float():
        skipped.append(trainer.step(real)["skipped"])
        for player, optimizer, sign in zip(expected, optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            expected_scaler.scale(sign * compute_in_float16(*expected, real)).backward()
            expected_scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(player.parameters(), 0.1)
            expected_scaler.step(optimizer)
        expected_scaler.update()
        assert scaler.state_dict() == expected_scaler.state_dict()
    assert skipped[0] and False in skipped
    torch.testing.assert_close(read_weights(players), read_weights(expected))


@every_method
def test_scaler_recovers_gradients_that_underflow(method):
    def train_networks(f, scaler=None):
        players = create_networks(torch.float32)
        start = nn.utils.parameters_to_vector(players[1].parameters())
        settings = replace(method, lr=1e7, rule=minmax.SGD())
        Trainer(*players, lambda *a: 1e-8 * f(*a), settings, scaler=scaler, seed=0).step(BATCHES[0].float())
        return nn.utils.parameters_to_vector(players[1].parameters()) - start

    expected = train_networks(compute_value)
    scaled = train_networks(compute_in_float16, torch.amp.GradScaler("cpu", 2.0**30))
    assert (scaled - expected).norm() < 0.01 * expected.norm()
    assert (train_networks(compute_in_float16) - expected).norm() > 0.5 * expected.norm()


@pytest.mark.parametrize("method", [*METHODS.values(), AcceptReject(), CESP()])
def test_overflow_skips_the_step_and_lowers_the_scale(method):
    players, scaler = create_networks(torch.float32), torch.amp.GradScaler("cpu", 2.0**40)
    optimizers = create_optimizers(players) if method.lr is None else None
    trainer = Trainer(*players, compute_in_float16, method, optimizers=optimizers, scaler=scaler)
    before = read_weights(players)
    info = trainer.step(BATCHES[0].float())
    assert info["skipped"] and not info.get("accepted") and scaler.get_scale() == 2.0**39
    torch.testing.assert_close(read_weights(players), before, rtol=0, atol=0)
    assert not any(optimizer.state for optimizer in optimizers or ())
    scaler.update(16.0)
    assert not trainer.step(BATCHES[0].float())["skipped"]


@pytest.mark.parametrize("name", ["gda", "omd", "extragradient", "unrolled", "accept-reject"])
def test_learning_rate_of_zero_fixes_a_player(name):
    players = create_networks()
    before = read_weights(players)
    Trainer(*players, compute_value, replace(METHODS[name], lr=(0, 0.1))).step(BATCHES[0])
    torch.testing.assert_close(players[0].state_dict(), before[0], rtol=0, atol=0)
    assert not torch.equal(players[1][0].weight, before[1]["0.weight"])


@every_method
def test_metrics_belong_to_the_reported_value(method):
    def f(G, D, real):
        value = compute_value(G, D, real + torch.randn_like(real))
        return value, {"copy": value, "size": len(real), "is_negative": value < 0, "constant": 0.1}

    def compute_loss(G, D, real):
        return D(G(real)).mean(), {"from_loss": 1}

    info = Trainer(*create_networks(), f, method, loss_x=compute_loss).step(BATCHES[0])
    assert info["copy"] == info["value"] and ("from_loss" in info) != bool(getattr(method, "sigma", None))
    assert json.dumps([info["size"], info["is_negative"], info["constant"]]) == "[6, true, 0.1]"


@pytest.mark.parametrize(
    ("metrics", "options", "arguments", "message"),
    [
        ({"value": 1}, {}, {}, r"\['value'\] are reserved"),
        ({"accepted": 0}, {}, {}, r"\['accepted'\] are reserved"),
        ({"logits": torch.ones(3)}, {}, {}, r"'logits' of value must be a scalar.*\(3,\)"),
        ({}, {"accumulate": True}, {"batch": BATCHES[0]}, "list or tuple of micro-batches"),
        ({}, {"accumulate": True}, {"batch": []}, "non-empty"),
        ({}, {"accumulate": 4}, {}, "accumulate must be True or False"),
        ({}, {}, {"batches": [1, 2]}, "must be an iterator"),
        ({}, {}, {"batch": 1, "batches": count()}, "not both"),
        ({}, {"max_grad_norm": (None, 0)}, {}, "max_grad_norm must be"),
        ({}, {"scaler": 1024}, {}, "scaler must be"),
        ({}, {"process_group": "world"}, {}, "process_group must be"),
    ],
)
def test_invalid_option_raises(metrics, options, arguments, message):
    x, y = torch.ones(()), torch.ones(())
    with pytest.raises(ValueError, match=message):
        Trainer(x, y, lambda x, y, _: (x * y, metrics), GDA(0.1), **options).step(**arguments)
    assert x == y == 1


@pytest.mark.parametrize(("first_player", "message"), [("y", "simultaneous=False"), ("D", "must be one of")])
def test_invalid_first_player_raises(first_player, message):
    with pytest.raises(ValueError, match=message):
        GDA(0.1, first_player=first_player)
