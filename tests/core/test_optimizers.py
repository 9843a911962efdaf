"""`Trainer` with `torch.optim` optimizers, against hand-written loops."""

import copy
import io
import math
import warnings
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Extragradient, Graduated, Lanczos, Trainer, Unrolled
from minmax.torch_internals import pytree

BATCHES = torch.randn(8, 6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
METHODS = {
    "gda": GDA(k=2),
    "omd": OMD(),
    "extragradient": Extragradient(),
    "graduated": Graduated(decay=0.05, half_life=3),
    "cesp": CESP(rho=5.0, solver=Lanczos(tol=0, basis=30)),
    "accept-reject": AcceptReject(k=2, delta=0.01),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def compute_value(G, D, real):
    return -(F.softplus(-D(real)).mean() + F.softplus(D(G(real.flip(1)))).mean())


class Script:
    """Two networks with parameter groups, weight decay and schedulers, and the parts of a training loop."""

    def __init__(self, normalize=False):
        torch.manual_seed(0)
        self.G = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
        self.D = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
        if normalize:
            self.G.insert(2, nn.BatchNorm1d(3).double())
            nn.utils.parametrizations.spectral_norm(self.D[0])
        groups = [
            {"params": self.G[:1].parameters(), "lr": 0.03, "weight_decay": 0},
            {"params": self.G[1:].parameters()},
        ]
        self.optimizers = (
            torch.optim.AdamW(groups, 0.01, weight_decay=0.3),
            torch.optim.RMSprop(self.D.parameters(), 0.01, weight_decay=0.1, momentum=0.5),
        )
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in self.optimizers]
        self.parameters = {"x": list(self.G.parameters()), "y": list(self.D.parameters())}

    def create_trainer(self, method, value=compute_value, **options):
        return Trainer(self.G, self.D, value, method, optimizers=self.optimizers, **options)

    def run_epoch(self, step):
        results = []
        for batch in BATCHES:
            results.append(step(batch))
            for scheduler in self.schedulers:
                scheduler.step()
        return results

    def compute_gradients(self, batch):
        self.G.zero_grad(), self.D.zero_grad()
        compute_value(self.G, self.D, batch).backward()
        for w in self.parameters["y"]:
            w.grad.neg_()

    def step_optimizers(self, players):
        for player in players:
            self.optimizers["xy".index(player)].step()

    def update_players(self, batch, *schedule):
        for players in schedule:
            self.compute_gradients(batch)
            self.step_optimizers(players)

    def read_weights(self, player):
        return nn.utils.parameters_to_vector(self.parameters[player]).detach()

    def write_weights(self, player, flat):
        nn.utils.vector_to_parameters(flat.clone(), self.parameters[player])

    def read_state(self):
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return copy.deepcopy([self.G.state_dict(), self.D.state_dict(), *states])

    def read_player(self, player):
        return self.read_weights(player), copy.deepcopy(self.optimizers["xy".index(player)].state_dict())

    def restore_player(self, player, saved, include_optimizer=True):
        self.write_weights(player, saved[0])
        if include_optimizer:
            self.optimizers["xy".index(player)].load_state_dict(copy.deepcopy(saved[1]))


def assert_matches_loop(method, step, normalize=False, **options):
    actual, expected = Script(normalize), Script(normalize)
    infos = actual.run_epoch(actual.create_trainer(method, **options).step)
    results = expected.run_epoch(lambda batch: step(expected, batch))
    torch.testing.assert_close(actual.read_state(), expected.read_state(), rtol=1e-7, atol=1e-9)
    assert all(w.grad is None for w in actual.D.parameters())
    return infos, results


@pytest.mark.parametrize(
    ("method", "schedule"),
    [
        (GDA(), ["xy"]),
        (GDA(k=2), ["xy", "y"]),
        (GDA(k=2, simultaneous=False), "xyy"),
        (GDA(k=2, simultaneous=False, first_player="y"), "yyx"),
    ],
)
def test_gda_matches_loop_with_batch_norm_and_spectral_norm(method, schedule):
    assert_matches_loop(method, lambda script, batch: script.update_players(batch, *schedule), normalize=True)


def test_omd_matches_loop():
    previous = {}

    def step(script, batch):
        starts = {player: script.read_weights(player) for player in "xy"}
        script.update_players(batch, "xy")
        for player, start in starts.items():
            move = script.read_weights(player) - start
            script.write_weights(player, start + 2 * move - previous.get(player, move))
            previous[player] = move

    assert_matches_loop(OMD(), step)


def test_extragradient_matches_loop():
    def step(script, batch):
        starts = {player: script.read_weights(player) for player in "xy"}
        script.update_players(batch, "xy")
        script.compute_gradients(batch)
        for player, start in starts.items():
            script.write_weights(player, start)
        script.step_optimizers("xy")

    assert_matches_loop(Extragradient(), step)


def test_graduated_matches_loop():
    def step(script, batch):
        factor, start = 0.5 ** (script.schedulers[0].last_epoch / 3), script.read_weights("x")
        script.update_players(batch, "x")
        script.write_weights("x", start.lerp(script.read_weights("x"), factor))
        script.update_players(batch, "y")
        script.write_weights("y", script.read_weights("y") * (1 - 0.05 * factor))

    assert_matches_loop(METHODS["graduated"], step)


def test_cesp_matches_loop():
    def step(script, batch):
        script.compute_gradients(batch)
        points = {}
        for player, sign in ("x", 1), ("y", -1):
            weights, loss = script.parameters[player], sign * compute_value(script.G, script.D, batch)
            g = torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, create_graph=True)])
            rows = [torch.autograd.grad(entry, weights, retain_graph=True) for entry in g]
            values, vectors = torch.linalg.eigh(
                torch.stack([torch.cat([p.flatten() for p in r]) for r in rows])
            )
            direction = vectors[:, 0] * (vectors[:, 0] @ g.detach()).sign()
            points[player] = script.read_weights(player) + values[0].clamp(max=0) / 10 * direction
        for player, point in points.items():
            script.write_weights(player, point)
        script.step_optimizers("xy")

    infos, _ = assert_matches_loop(METHODS["cesp"], step)
    assert infos[0]["min_eig_x"] < 0 < infos[0]["max_eig_y"]


@pytest.mark.parametrize("undo", ["x", "players", "all"])
@pytest.mark.parametrize("compare", ["response", "fresh"])
def test_accept_reject_matches_loop(compare, undo):
    delta = {"response": 0.002, "fresh": 0}[compare]
    reverse = compare == "fresh"

    def step(script, batch):
        start = {player: script.read_player(player) for player in "xy"}
        if compare == "response":
            script.update_players(batch, "y", "y")
        reference, reference_y = compute_value(script.G, script.D, batch).item(), script.read_player("y")
        script.restore_player("y", start["y"])
        script.update_players(batch, "x", "y", "y")
        gain = reference - compute_value(script.G, script.D, batch).item()
        if (-gain > 0.02 if reverse else gain > delta) or not script.schedulers[0].last_epoch:
            return True
        script.restore_player("x", start["x"], include_optimizer=undo == "all")
        if undo != "x":
            script.restore_player("y", reference_y, include_optimizer=undo == "all" or compare == "response")
        return False

    method = AcceptReject(k=2, delta=0.02 if reverse else delta, compare=compare, undo=undo, reverse=reverse)
    infos, decisions = assert_matches_loop(method, step)
    assert [info["accepted"] for info in infos] == decisions
    assert True in decisions[1:] and (False, False) in pairwise(decisions)


@pytest.mark.parametrize("method", [GDA(k=2), Graduated(k=2, simultaneous=True, decay=0, half_life=1e300)])
def test_clipping_and_projection_match_loop(method):
    def step(script, batch):
        for players in "xy", "y":
            script.compute_gradients(batch)
            assert nn.utils.clip_grad_norm_(script.G.parameters(), 0.001) > 0.001
            nn.utils.clip_grad_norm_(script.D.parameters(), 0.3)
            script.step_optimizers(players)
            script.write_weights("y", script.read_weights("y").clamp(-0.5, 0.5))

    assert_matches_loop(
        method, step, max_grad_norm=(0.001, 0.3), project=(None, lambda w: w.clamp(-0.5, 0.5))
    )


@every_method
def test_frozen_and_unused_parameters_do_not_decay(method):
    script = Script()
    script.G[2].unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    script.optimizers[0].add_param_group({"params": [script.G[2].unused]})
    trainer = script.create_trainer(method)
    trainer.step(BATCHES[0])
    frozen = script.G[2].bias.requires_grad_(False).clone()
    script.G[2].bias.grad = stale_gradient = torch.ones_like(frozen)
    trainer.step(BATCHES[1])
    assert torch.equal(script.G[2].bias, frozen) and script.G[2].bias.grad is stale_gradient
    assert script.G[2].unused.tolist() == [1, 1] and script.G[2].unused not in script.optimizers[0].state


@pytest.mark.parametrize("name", ["gda", "extragradient"])
def test_fused_optimizer_matches_unfused_in_channels_last(name):
    def train_networks(fused):
        torch.manual_seed(0)
        players = [nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last) for _ in "xy"]
        optimizers = [torch.optim.Adam(player.parameters(), fused=fused) for player in players]
        trainer = Trainer(
            *players, lambda x, y, z: y(x(z)).sin().mean(), METHODS[name], optimizers=optimizers
        )
        trainer.step(torch.randn(3, 2, 4, 4))
        return [player.state_dict() for player in players]

    torch.testing.assert_close(train_networks(True), train_networks(False))


@every_method
def test_resumed_run_is_bitwise_identical(method):
    def compute_noisy_value(G, D, real):
        return compute_value(G, D, real + torch.randn_like(real))

    scripts, file = [Script(normalize=True) for _ in range(2)], io.BytesIO()
    trainers = [s.create_trainer(method, compute_noisy_value, seed=i) for i, s in enumerate(scripts)]
    parts = [[s.G, s.D, *s.optimizers, trainer] for s, trainer in zip(scripts, trainers, strict=True)]
    trainers[0].step(BATCHES[0])
    torch.save([part.state_dict() for part in parts[0]], file)
    file.seek(0)
    for part, state in zip(parts[1], torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert trainers[1].step(BATCHES[1]) == trainers[0].step(BATCHES[1])
    torch.testing.assert_close(scripts[1].read_state(), scripts[0].read_state(), rtol=0, atol=0)


@every_method
def test_nan_batch_changes_nothing(method):
    script = Script(normalize=True)
    trainer = script.create_trainer(method)
    trainer.step(BATCHES[0])
    expected = script.read_state()
    with pytest.raises(FloatingPointError):
        trainer.step(BATCHES[1] * math.nan)
    torch.testing.assert_close(script.read_state(), expected, rtol=0, atol=0)
    assert trainer.steps == 1


def test_nan_gradient_does_not_reach_optimizers_on_a_device(monkeypatch):
    monkeypatch.setattr("minmax.adapters.tensors.HOST_DEVICE_TYPE", None)
    script = Script(normalize=True)
    with pytest.raises(FloatingPointError):
        script.create_trainer(GDA()).step(BATCHES[0] * math.nan)
    assert all(tensor.isfinite().all() for tensor in pytree.tree_leaves(script.read_state()))


@pytest.mark.parametrize("accumulate", [False, True])
def test_gda_reads_the_device_once_and_copies_no_weights(monkeypatch, accumulate):
    class CallRecorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    def compute_with_metric(G, D, real):
        return compute_value(G, D, real), {"mean": real.mean()}

    monkeypatch.setattr("minmax.adapters.tensors.HOST_DEVICE_TYPE", None)
    script, calls = Script(normalize=True), []
    optimizers = [torch.optim.SGD(player.parameters(), 0.1, 0.9) for player in (script.G, script.D)]
    options = {"optimizers": optimizers, "max_grad_norm": 1, "accumulate": accumulate}
    trainer = Trainer(script.G, script.D, compute_with_metric, GDA(k=3, simultaneous=False), **options)
    batch = list(BATCHES[:2]) if accumulate else BATCHES[0]
    trainer.step(batch)
    with CallRecorder():
        trainer.step(batch)
    reads = [getattr(torch.Tensor, name) for name in ("tolist", "item", "__bool__", "__float__", "__int__")]
    assert sum(call in (*reads, torch.equal) for call in calls) == 1
    assert calls.count(torch.cat) == 4 * (1 + accumulate)  # the gradients


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gda_synchronizes_once_on_cuda(recwarn):
    script, batch = Script(normalize=True), BATCHES[0].cuda()
    script.G.cuda(), script.D.cuda()
    trainer = script.create_trainer(GDA(k=3, simultaneous=False), max_grad_norm=1)
    trainer.step(batch)
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        trainer.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


def test_projected_ascent_to_eps_uses_the_learning_rate_of_the_optimizer():
    x, y = (torch.ones(1, requires_grad=True) for _ in "xy")
    optimizers = [torch.optim.SGD([w], 0.5) for w in (x, y)]
    options = {"optimizers": optimizers, "project": lambda w: w.clamp(-2, 2)}
    info = Trainer(x, y, lambda x, y, _: x @ x + y, AcceptReject(eps=1e-3), **options).step()
    assert (x.item(), y.item(), info["gradient_calls"]) == (0, 2, 9)


def create_sgd(parameters, **settings):
    return torch.optim.SGD(parameters, 0.1, **settings)


@pytest.mark.parametrize(
    ("method", "create_optimizers", "message"),
    [
        (Unrolled(), lambda s: s.optimizers, "Unrolled differentiates through"),
        (GDA(0.1), lambda s: s.optimizers, "replace the lr and rule"),
        (GDA(rule=minmax.Adam()), lambda s: s.optimizers, "replace the lr and rule"),
        (GDA(), lambda s: None, "lr must be set"),
        (GDA(), lambda s: s.optimizers[0], "must be two"),
        (GDA(), lambda s: s.optimizers[::-1], "order of optimizers"),
        (GDA(), lambda s: (s.optimizers[0], create_sgd(s.D[0].parameters())), r"lacks.*'2\.weight'"),
        (OMD(), lambda s: (s.optimizers[0], create_sgd(s.D.parameters(), maximize=True)), "maximize=True"),
        (GDA(), lambda s: (s.optimizers[0], torch.optim.LBFGS(s.D.parameters())), "LBFGS"),
        (GDA(), lambda s: (s.optimizers[0], torch.optim.SparseAdam(s.D.parameters())), "SparseAdam"),
    ],
)
def test_invalid_combination_fails_at_construction(method, create_optimizers, message):
    script = Script()
    with pytest.raises(ValueError, match=message):
        Trainer(script.G, script.D, compute_value, method, optimizers=create_optimizers(script))


def test_learning_rate_is_checked_after_construction_and_in_solve():
    trainer = Script().create_trainer(GDA())
    trainer.method = replace(trainer.method, lr=0.1)
    with pytest.raises(ValueError, match="replace the lr"):
        trainer.step(BATCHES[0])
    with pytest.raises(ValueError, match="lr must be set"):
        minmax.solve(lambda x, y: x * y, 1, 1, GDA())
