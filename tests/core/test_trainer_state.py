"""Optimizer state follows parameters, through changes to the players and through checkpoints.

Running this file as a script, with version 0.2.0 on the import path, writes `fixtures/trainer-0.2.0.pt`.
"""

import copy
import io
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import minmax
from minmax import CESP, GDA, OMD, SGD, AcceptReject, Adagrad, Adam, Extragradient, Trainer, Unrolled

FIXTURE_PATH = Path(__file__).parent / "fixtures/trainer-0.2.0.pt"
BATCHES = torch.linspace(0, 300, 8 * 6 * 2, dtype=torch.float64).sin().view(8, 6, 2)
METHODS = {
    "gda-sgd": GDA(0.05),
    "gda-adam": GDA(0.05, rule=Adam(), k=2, simultaneous=False),
    "gda-adagrad": GDA((0.05, lambda t: 0.1 / (1 + t)), rule=(Adagrad(), SGD())),
    "omd-sgd": OMD(0.05),
    "omd-adam": OMD(0.05, rule=Adam()),
    "extragradient": Extragradient(0.05, rule=Adam()),
    "unrolled": Unrolled(0.05, rule=Adam(), k=2),
    "cesp": CESP(0.05, rule=Adagrad()),
    "recommended": minmax.recommended(10),
    "accept-reject": AcceptReject(0.05, rule=Adam(), compare="fresh", undo="all"),
    "gaussian": AcceptReject(0.05, sigma=0.05, compare="accepted", skip=3),
}


def create_players():
    x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 2))
    x[3].bias.requires_grad_(False)
    return x.double(), nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()


def compute_noisy_value(x, y, batch):
    return y(batch).tanh().mean() - y(x(batch + random.random())).square().mean()


def write_fixture():
    runs = {}
    for name, method in METHODS.items():
        torch.manual_seed(0)
        x, y = create_players()
        trainer = Trainer(x, y, compute_noisy_value, method, seed=7)
        for batch in BATCHES[:4]:
            trainer.step(batch)
        saved = copy.deepcopy([part.state_dict() for part in (x, y, trainer)])
        metrics = [trainer.step(batch) for batch in BATCHES[4:]]
        runs[name] = {"saved": saved, "metrics": metrics, "final": [x.state_dict(), y.state_dict()]}
    torch.save(runs, FIXTURE_PATH)


@pytest.mark.parametrize("name", METHODS)
def test_released_state_loads_and_resumes(name):
    run = torch.load(FIXTURE_PATH, weights_only=True)[name]
    x, y = create_players()
    trainer = Trainer(x, y, compute_noisy_value, METHODS[name])
    for part, state in zip((x, y, trainer), run["saved"], strict=True):
        part.load_state_dict(state)
    for key, expected in run["saved"][2].items():
        actual = trainer.state_dict()[key]
        assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected
    for batch, expected in zip(BATCHES[4:], run["metrics"], strict=True):
        metrics = trainer.step(batch)
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-7)
    torch.testing.assert_close([x.state_dict(), y.state_dict()], run["final"])


def create_blocks(order="ab"):
    torch.manual_seed(0)
    blocks = {name: nn.Linear(2, 2).double() for name in "ab"}
    return nn.ModuleDict({name: blocks[name] for name in order}), nn.Linear(2, 1).double()


def compute_value(x, y, batch):
    for name in sorted(x):
        batch = x[name](batch).tanh()
    return y(batch).square().mean()


def reload_state(trainer):
    file = io.BytesIO()
    torch.save(trainer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def freeze_and_swap(x, y, step):
    x["a"].requires_grad_(step not in (2, 3, 4))
    x["b"].requires_grad_(step >= 2)


def freeze_player(x, y, step):
    y.requires_grad_(step not in (2, 3))


def reorder_blocks(x, y, step):
    if step == 3:
        x["a"] = x.pop("a")


def replace_parameter(x, y, step):
    if step == 3:
        x["a"].weight = nn.Parameter(x["a"].weight.detach().clone())


def add_block(x, y, step):
    if step == 3:
        x["0"] = copy.deepcopy(x["a"])


def train_with_torch(change_players, optimizer_class):
    x, y = create_blocks()
    optimizers = {}
    for step, batch in enumerate(BATCHES):
        change_players(x, y, step)
        x.zero_grad(), y.zero_grad()
        compute_value(x, y, batch).backward()
        for player in (x, y):
            for w in player.parameters():
                optimizers.setdefault(w, optimizer_class([w], 0.05, maximize=player is y)).step()
    return x.state_dict(), y.state_dict()


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("rule", "optimizer"), [(Adam(), torch.optim.Adam), (Adagrad(0), torch.optim.Adagrad)]
)
@pytest.mark.parametrize(
    "change_players", [freeze_and_swap, freeze_player, reorder_blocks, replace_parameter, add_block]
)
def test_changing_parameters_matches_torch_optim(change_players, rule, optimizer, resume):
    x, y = create_blocks()
    change_players(x, y, 0)
    trainer = Trainer(x, y, compute_value, GDA(0.05, rule=rule))
    for step, batch in enumerate(BATCHES):
        change_players(x, y, step)
        if resume:
            state = reload_state(trainer)
            x, y = copy.deepcopy((x.requires_grad_(), y.requires_grad_()))
            trainer = Trainer(x, y, compute_value, trainer.method)
            trainer.load_state_dict(state)
            if change_players in (freeze_and_swap, freeze_player):
                change_players(x, y, step)
        trainer.step(batch)
    torch.testing.assert_close((x.state_dict(), y.state_dict()), train_with_torch(change_players, optimizer))


def test_removed_parameter_keeps_its_state_until_it_returns():
    def create_change():
        removed = []

        def change_players(x, y, step):
            if step == 2:
                removed.append(x.pop("a"))
            if step == 5:
                x["a"] = removed[0]

        return change_players

    (x, y), change_players = create_blocks(), create_change()
    trainer = Trainer(x, y, compute_value, GDA(0.05, rule=Adam()))
    for step, batch in enumerate(BATCHES):
        change_players(x, y, step)
        trainer.step(batch)
    expected = train_with_torch(create_change(), torch.optim.Adam)
    torch.testing.assert_close((x.state_dict(), y.state_dict()), expected)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "gaussian"])
def test_state_loads_into_reordered_modules(name):
    (x, y), (other_x, other_y) = create_blocks(), create_blocks("ba")
    trainer, resumed = (Trainer(*pair, compute_value, METHODS[name]) for pair in ((x, y), (other_x, other_y)))
    for batch in BATCHES[:4]:
        trainer.step(batch)
    for target, source in ((resumed, trainer), (other_x, x), (other_y, y)):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for batch in BATCHES[4:]:
        trainer.step(batch), resumed.step(batch)
    torch.testing.assert_close(other_x.state_dict(), x.state_dict())


@pytest.mark.parametrize("name", METHODS)
def test_frozen_parameter_is_neither_moved_nor_projected(name):
    x, y = create_blocks()
    trainer = Trainer(x, y, compute_value, METHODS[name], seed=0)
    trainer.step(BATCHES[0])
    trainer.project = lambda w: w * 0.9
    frozen = [x["a"].weight.requires_grad_(False), y.bias.requires_grad_(False)]
    expected, trainable = copy.deepcopy((frozen, x["b"].weight))
    for batch in BATCHES:
        trainer.step(batch)
    torch.testing.assert_close(frozen, expected, rtol=0, atol=0)
    assert not torch.equal(x["b"].weight, trainable)


def test_state_loads_into_a_list_of_the_same_parameters():
    x, y = create_blocks()
    trainer = Trainer(x, y, compute_value, METHODS["gda-adam"])
    trainer.step(BATCHES[0])
    resumed = Trainer(x.parameters(), [y], compute_value, trainer.method)
    resumed.load_state_dict(trainer.state_dict())
    assert torch.equal(resumed.state_dict()["memory_x.m"], trainer.state_dict()["memory_x.m"])


@pytest.mark.parametrize("fault", ["name", "shape", "steps"])
def test_mismatched_state_changes_nothing(fault):
    x, y = create_blocks()
    trainer = Trainer(x, y, compute_value, METHODS["gda-adam"])
    state = trainer.state_dict()
    trainer.step(BATCHES[0])
    expected = trainer.state_dict()["memory_x.m"]
    if fault == "name":
        state["parameters_x"]["c.bias"] = state["parameters_x"].pop("b.bias")
    elif fault == "shape":
        state["parameters_y"]["weight"] = [2, 1]
    else:
        del state["steps"]
    with pytest.raises(ValueError, match=fault):
        trainer.load_state_dict(state)
    assert trainer.steps == 1 and torch.equal(trainer.state_dict()["memory_x.m"], expected)


def test_state_follows_a_change_of_dtype():
    x, y = create_blocks()
    trainer = Trainer(x, y, compute_value, GDA(0.05, rule=Adam()))
    for step, batch in enumerate(BATCHES):
        dtype = torch.float64 if step < 4 else torch.float32
        x.to(dtype), y.to(dtype)
        trainer.step(batch.to(dtype))
    expected = train_with_torch(lambda *_: None, torch.optim.Adam)
    torch.testing.assert_close(
        (x.state_dict(), y.state_dict()), expected, check_dtype=False, atol=1e-5, rtol=0
    )


def test_joint_carry_raises_on_new_parameter():
    @dataclass(frozen=True, kw_only=True)
    class JointAverage(GDA):
        def init(self, x, y):
            return super().init(x, y)._replace(carry={"average": torch.cat([x, y])})

    x, y = create_blocks()
    trainer = Trainer(x, y, compute_value, JointAverage(0.1))
    add_block(x, y, 3)
    with pytest.raises(ValueError, match=r"trainable parameters of x.*carry\.average"):
        trainer.step(BATCHES[0])


if __name__ == "__main__":
    write_fixture()
