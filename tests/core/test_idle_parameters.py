"""A parameter without a gradient is skipped, as in a hand-written `torch.optim` loop of each method."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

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
)

LR = 0.05
RULES = {
    "sgd": (SGD(), torch.optim.SGD),
    "adam": (Adam(), torch.optim.Adam),
    "adagrad": (Adagrad(), partial(torch.optim.Adagrad, initial_accumulator_value=0.1)),
}
# Head 1 starts late, head 0 pauses and resumes, and head 2 is never used.
HEADS = [0, 0, 1, 1, 1, 0, 1, 0]
INPUTS = torch.randn(len(HEADS), 5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
BATCHES = list(zip(HEADS, INPUTS, strict=True))


def create_players():
    torch.manual_seed(0)
    return [nn.ModuleList(nn.Linear(2, width) for _ in range(3)).double() for width in (2, 1)]


def compute_value(x, y, batch):
    head, inputs = batch
    return y[head](x[head](inputs).tanh()).sin().mean()


class ReferenceLoop:
    def __init__(self, optimizer_class):
        self.x, self.y = self.players = create_players()
        self.optimizers = {p: optimizer_class(p.parameters(), LR, maximize=p is self.y) for p in self.players}
        self.previous_moves = {}

    def update_players(self, batch, *players):
        self.x.zero_grad(), self.y.zero_grad()
        compute_value(self.x, self.y, batch).backward()
        for player in players:
            self.optimizers[player].step()

    def copy_weights(self):
        return {w: w.detach().clone() for player in self.players for w in player.parameters()}

    def run_gda(self, batch, t):
        self.update_players(batch, self.x, self.y)

    def run_alternating(self, batch, t):
        for player in (self.x, self.y, self.y):
            self.update_players(batch, player)

    def run_omd(self, batch, t):
        before = self.copy_weights()
        self.update_players(batch, self.x, self.y)
        for w in before:
            if w.grad is not None:
                move = w.data - before[w]
                w.data += move - self.previous_moves.get(w, move)
                self.previous_moves[w] = move

    def run_extragradient(self, batch, t):
        before = self.copy_weights()
        self.update_players(batch, self.x, self.y)
        self.update_players(batch)
        for w in before:
            w.data.copy_(before[w])
        for optimizer in self.optimizers.values():
            optimizer.step()

    def run_graduated(self, batch, t):
        self.optimizers[self.x].param_groups[0]["lr"] = LR * 0.5 ** (t / 4)
        self.update_players(batch, self.x)
        self.update_players(batch, self.y)
        for w in self.y.parameters():
            if w.grad is not None:
                w.data *= 1 - 0.1 * 0.5 ** (t / 4)


METHODS = {
    "gda": (GDA, ReferenceLoop.run_gda),
    "alternating": (partial(GDA, k=2, simultaneous=False), ReferenceLoop.run_alternating),
    "omd": (OMD, ReferenceLoop.run_omd),
    "extragradient": (Extragradient, ReferenceLoop.run_extragradient),
    "graduated": (partial(Graduated, decay=0.1, half_life=4), ReferenceLoop.run_graduated),
    "accept-all": (partial(AcceptReject, k=2, skip=1), ReferenceLoop.run_alternating),
    "cesp-without-curvature-step": (partial(CESP, rho=1e30), ReferenceLoop.run_gda),
}


@pytest.mark.parametrize("rule_name", RULES)
@pytest.mark.parametrize("method_name", METHODS)
def test_idle_parameters_match_torch_optim(method_name, rule_name):
    (create_method, run_reference), (rule, optimizer_class) = METHODS[method_name], RULES[rule_name]
    reference, players = ReferenceLoop(optimizer_class), create_players()
    trainer = Trainer(*players, compute_value, create_method(LR, rule=rule))
    for t, batch in enumerate(BATCHES):
        trainer.step(batch)
        run_reference(reference, batch, t)
        for actual, expected in zip(players, reference.players, strict=True):
            torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("rule_name", RULES)
@pytest.mark.parametrize("create_method", [partial(Unrolled, k=3), partial(CESP, rho=1.0)])
def test_each_head_trains_as_if_it_were_alone(create_method, rule_name):
    method, (x, y) = create_method(LR, rule=RULES[rule_name][0]), create_players()
    expected_x, expected_y = copy.deepcopy((x, y))
    trainer = Trainer(x, y, compute_value, method, seed=0)
    separate = [Trainer([a], [b], compute_value, method) for a, b in zip(expected_x, expected_y, strict=True)]
    for head, inputs in BATCHES:
        idle = [w for player in (x, y) for i in range(3) if i != head for w in player[i].parameters()]
        expected_idle = copy.deepcopy(idle)
        trainer.step((head, inputs))
        separate[head].step((0, inputs))
        torch.testing.assert_close(idle, expected_idle, rtol=0, atol=0)
    for actual, expected in ((x, expected_x), (y, expected_y)):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_zero_gradient_is_not_a_missing_gradient():
    x, y = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    trainer = Trainer(x, y, lambda x, y, scale: scale * x @ y, GDA(LR, rule=Adam()))
    trainer.step(1.0)
    before = x.detach().clone()
    trainer.step(0.0)
    assert (x < before).all()


def test_unrolled_moves_a_parameter_that_only_the_response_depends_on():
    x, y = [nn.Parameter(torch.ones(())) for _ in range(2)], nn.Parameter(torch.ones(()))
    method = Unrolled(0.5, k=1, rule=(Adagrad(0), SGD()))
    Trainer(x, y, lambda x, y, _: x[0] * y, method, loss_x=lambda x, y, _: x[1] * y).step()
    assert [w.item() for w in x] == [0.5, 0.5]


def test_idle_parameter_is_projected_like_the_others():
    x, y = create_players()
    expected = y[2].weight.detach().clamp(-0.01, 0.01)
    Trainer(x, y, compute_value, GDA(LR, rule=Adam()), project=lambda w: w.clamp(-0.01, 0.01)).step(
        BATCHES[0]
    )
    assert torch.equal(y[2].weight, expected)


def test_objectives_may_toggle_requires_grad():
    def create_objective(train_x):
        def compute_objective(x, y, batch):
            x.requires_grad_(train_x), y.requires_grad_(not train_x)
            return compute_value(x, y, batch)

        return compute_objective

    reference, (x, y) = ReferenceLoop(torch.optim.Adam), create_players()
    trainer = Trainer(x, y, create_objective(False), GDA(LR, rule=Adam()), loss_x=create_objective(True))
    for t, batch in enumerate(BATCHES):
        trainer.step(batch)
        reference.run_gda(batch, t)
    torch.testing.assert_close(x.state_dict(), reference.x.state_dict())
    torch.testing.assert_close(y.state_dict(), reference.y.state_dict())
