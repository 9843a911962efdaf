import copy
import gc
import io
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader

import minmax
from minmax import CESP, GDA, OMD, SGD, AcceptReject, Adagrad, Adam, Extragradient, Lanczos, Trainer, Unrolled

ADAM = Adam((0.5, 0.999))
METHODS = {
    "gda": GDA(0.01, rule=ADAM, k=2),
    "omd": OMD((0.01, lambda t: 0.02 / (1 + t)), rule=(ADAM, SGD())),
    "extragradient": Extragradient(0.01, rule=ADAM),
    "unrolled": Unrolled(0.01, rule=ADAM, k=2),
    "cesp": CESP(0.01, rule=Adagrad(), solver=Lanczos(products=5)),
    "recommended": minmax.recommended(10),
    "accept-reject": AcceptReject(0.01, rule=ADAM),
    "gaussian": AcceptReject(0.01, sigma=0.01, compare="accepted"),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
BATCHES = torch.randn(6, 16, 2, generator=torch.Generator().manual_seed(0))


def create_networks(seed=0):
    """BatchNorm, dropout and both spectral norms; frozen, unused and tied parameters."""
    torch.manual_seed(seed)
    G = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 2))
    G[3].weight = G[0].weight
    G[0].bias.requires_grad_(False)
    G.unused = nn.Parameter(torch.ones(3))
    head = nn.utils.spectral_norm(nn.Linear(8, 1))
    return G, nn.Sequential(spectral_norm(nn.Linear(2, 8)), nn.Tanh(), nn.Dropout(0.2), head)


def compute_value(G, D, real):
    return -(F.softplus(-D(real)).mean() + F.softplus(D(G(torch.randn_like(real)))).mean())


def compute_generator_loss(G, D, real):
    return F.softplus(-D(G(torch.randn_like(real)))).mean()


def compute_penalized_value(G, D, real):
    real = real.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(D(real).sum(), real, create_graph=True)
    return compute_value(G, D, real) - gradient.square().mean()


def copy_state(*parts):
    return [{k: v.clone() for k, v in part.state_dict().items() if torch.is_tensor(v)} for part in parts]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_penalty_loss_x_and_clipping_match_torch_optim():
    torch.manual_seed(0)
    actual = nn.Linear(2, 2).double(), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    G, D = copy.deepcopy(actual)

    def f(G, D, real):
        fake = G(real.flip(1))
        (gradient,) = torch.autograd.grad(D(fake).sum(), fake, create_graph=True)
        return D(real).mean() - D(fake).square().mean() - gradient.square().mean()

    def compute_loss(G, D, real):
        return -D(G(real)).mean()

    method = GDA((0.01, lambda t: 0.1 * 0.9**t), rule=(ADAM, SGD()), simultaneous=False)
    trainer = Trainer(*actual, f, method, loss_x=compute_loss, project=(None, lambda w: w.clamp_(-0.3, 0.3)))
    optimizer_x = torch.optim.Adam(G.parameters(), 0.01, (0.5, 0.999))
    optimizer_y = torch.optim.SGD(D.parameters(), 0.1, maximize=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer_y, 0.9)
    for real in BATCHES.double():
        trainer.step(real)
        for optimizer, objective in ((optimizer_x, compute_loss), (optimizer_y, f)):
            optimizer.zero_grad()
            objective(G, D, real).backward()
            optimizer.step()
        schedule.step()
        for w in D.parameters():
            w.data.clamp_(-0.3, 0.3)
    torch.testing.assert_close(copy_state(*actual), copy_state(G, D))


@every_method
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "penalty, loss and projection"])
def test_standard_layers_train(method, extras):
    G, D = create_networks()
    (before,), mean = copy_state(G), G[1].running_mean
    options = (
        {"loss_x": compute_generator_loss, "project": (None, lambda w: w.clamp_(-0.2, 0.2))} if extras else {}
    )
    trainer = Trainer(G, D, compute_penalized_value if extras else compute_value, method, **options)
    infos = [trainer.step(real) for real in BATCHES]
    assert json.loads(json.dumps(infos)) == infos
    assert G[1].num_batches_tracked == sum(info.get("accepted", True) for info in infos)
    assert G[1].running_mean is mean and mean.any()
    assert G[3].weight is G[0].weight and not torch.equal(G[0].weight, before["0.weight"])
    assert torch.equal(G[0].bias, before["0.bias"])
    assert getattr(method, "sigma", None) or torch.equal(G.unused, before["unused"])
    assert all(w.grad is None for w in D.parameters())
    assert all(w.abs().max() <= 0.2 for w in D.parameters()) == extras


@every_method
def test_resumed_run_is_bitwise_identical(method):
    def create_run(seed):
        G, D = create_networks(seed)
        return G, D, Trainer(G, D, lambda *arguments: compute_value(*arguments).double() / 3, method)

    uninterrupted, resumed, file = create_run(0), create_run(1), io.BytesIO()
    for real in BATCHES[:3]:
        uninterrupted[2].step(real)
    saved = [
        copy.deepcopy(uninterrupted[0].state_dict()),
        copy.deepcopy(uninterrupted[1].state_dict()),
        uninterrupted[2].state_dict(),
    ]
    expected = [uninterrupted[2].step(real) for real in BATCHES[3:]]
    torch.save(saved, file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert [resumed[2].step(real) for real in BATCHES[3:]] == expected
    assert_identical(copy_state(*resumed), copy_state(*uninterrupted))


@pytest.mark.parametrize(
    "form", [lambda m: m.parameters(), lambda m: dict(m.named_parameters()), lambda m: [m]]
)
def test_parameter_collections_match_modules(form):
    (G, D), modules = create_networks(), create_networks()
    actual = Trainer(
        form(G), form(D), lambda x, y, real: compute_value(G, D, real), METHODS["accept-reject"], seed=0
    )
    reference = Trainer(*modules, compute_value, METHODS["accept-reject"], seed=0)
    assert [actual.step(real) for real in BATCHES] == [reference.step(real) for real in BATCHES]
    assert_identical(copy_state(G, D), copy_state(*modules))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensors_as_players(requires_grad):
    x, y = torch.ones(2, 2, requires_grad=requires_grad), torch.ones((), dtype=torch.float64)
    Trainer(x, y, lambda x, y, _: x.sum() * y, GDA(0.5)).step()
    assert (x.tolist(), float(y), x.requires_grad) == ([[0.5, 0.5], [0.5, 0.5]], 3, requires_grad)


@every_method
def test_buffers_advance_as_in_one_forward_pass(method):
    class Counter(nn.BatchNorm1d):
        def forward(self, batch):
            self.sample_count = self.sample_count + len(batch)  # rebound, rather than changed in place
            return super().forward(batch)

    G = Counter(2)
    G.register_buffer("sample_count", torch.zeros(()))
    Trainer(G, nn.Linear(2, 1), lambda G, D, real: D(G(real)).square().mean(), method).step(BATCHES[0])
    torch.testing.assert_close(G.running_mean, 0.1 * BATCHES[0].mean(0))
    assert G.sample_count == 16


def test_training_continues_after_rejections():
    G, D = create_networks()
    trainer = Trainer(G, D, compute_value, AcceptReject(0.01, rule=ADAM, delta=100, omega=1, compare="fresh"))
    assert trainer.step(BATCHES[0])["accepted"] is True
    before = copy_state(G, D)
    assert [trainer.step(real)["accepted"] for real in BATCHES[:2]] == [False, False]
    assert_identical(copy_state(G, D), before)
    trainer.method = replace(trainer.method, delta=0, compare="response")
    assert any(trainer.step(real)["accepted"] for real in BATCHES)


def test_compared_evaluations_use_same_noise():
    noise = []

    def f(x, y, _):
        noise.append((float(torch.rand(())), np.random.rand(), random.random()))
        return x**2 - y**2 + 1e3 * sum(noise[-1])

    trainer = Trainer(*(torch.ones((), dtype=torch.float64) for _ in "xy"), f, AcceptReject(0.1))
    state = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    assert all(trainer.step()["accepted"] for _ in range(10))
    assert noise[1:3] == noise[3:5]
    assert len({draw for draws in noise for draw in draws}) == 10 * 3 * 3
    assert torch.equal(torch.get_rng_state(), state[0])
    assert (np.random.get_state()[1] == state[1]).all() and random.getstate() == state[2]


def test_eigen_solve_uses_fixed_noise():
    masks = []

    def f(x, y, _):
        masks.append(torch.randn(10))
        return (masks[-1] * x**2).sum() / 2 - y**2

    info = Trainer(torch.ones(10), torch.ones(()), f, CESP(0.1)).step()
    assert len(masks) == 1
    assert (info["min_eig_x"], info["max_eig_y"]) == pytest.approx((float(masks[0].min()), -2), abs=1e-4)
    assert (info["gradient_calls"], info["hessian_calls"]) == (2, 11)


def test_compare_response_trains_where_accepted_stalls():
    def train_gan(**settings):
        torch.manual_seed(0)
        G, D = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
        trainer = Trainer(
            G, D, compute_value, AcceptReject(0.02, rule=ADAM, **settings), loss_x=compute_generator_loss
        )
        accepted = [trainer.step(3 + torch.randn(64, 2))["accepted"] for _ in range(300)]
        return sum(accepted[-100:]), float((G.bias.detach() - 3).abs().max())

    (accepts, error), (frozen_accepts, frozen_error) = train_gan(), train_gan(compare="accepted")
    assert accepts > 50 and error < 1
    assert frozen_accepts < 10 and frozen_error > 1


@every_method
def test_autocast_inside_or_around_the_step(method):
    def compute_with_autocast(G, D, real):
        with torch.autocast("cpu", torch.bfloat16):
            return compute_value(G, D, real)

    def compute_under_autocast(G, D, real):
        assert D(real.detach()).dtype == torch.bfloat16
        return compute_value(G, D, real)

    def create_players():
        torch.manual_seed(0)
        return nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    first, second = (
        Trainer(*create_players(), compute_with_autocast, method),
        Trainer(*create_players(), compute_under_autocast, method),
    )
    expected = [first.step(real) for real in BATCHES]
    with torch.autocast("cpu", torch.bfloat16):
        assert [second.step(real) for real in BATCHES] == expected
        assert_identical(second.x(BATCHES[0]), first.x(BATCHES[0]))


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: (row, 0), lambda row: {0: row}])
def test_batch_is_passed_unchanged(wrap):
    sizes = []

    def f(G, D, batch):
        real = batch if torch.is_tensor(batch) else batch[0]
        sizes.append(len(real))
        return compute_value(G, D, real)

    trainer = Trainer(*create_networks(), f, GDA(0.01))
    for batch in DataLoader([wrap(row) for row in BATCHES[0]], batch_size=6, shuffle=True):
        trainer.step(batch)
    assert sizes == [6, 6, 4]


@every_method
def test_step_creates_no_tensor_reference_cycles(method):
    trainer = Trainer(*create_networks(), compute_value, method, project=lambda w: w.clamp(-1, 1))
    trainer.step(BATCHES[0])
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        trainer.step(BATCHES[1])
        gc.collect()
        assert not any(torch.is_tensor(part) for part in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_weights_changed_between_steps_are_read():
    x, y = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    trainer = Trainer(x, y, lambda x, y, _: x * y, GDA(0.5))
    trainer.step()
    y.data.clamp_(max=1)
    assert trainer.step()["value"] == 0.5


def test_sparse_gradients_and_channels_last():
    G = nn.Embedding(5, 8, sparse=True)
    D = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

    def f(G, D, rows):
        return D(G(rows).view(-1, 2, 2, 2)).square().mean()

    rows = torch.tensor([1, 3])
    gx, gy = torch.autograd.grad(f(G, D, rows), [G.weight, D.weight])
    expected = G.weight - gx.to_dense(), D.weight + gy
    Trainer(G, D, f, GDA(1.0)).step(rows)
    torch.testing.assert_close((G.weight, D.weight), expected)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "gaussian"])
@pytest.mark.parametrize("fault", ["value", "gradient", "exception"])
def test_failed_step_changes_nothing(name, fault):
    G, D = create_networks()
    trainer = Trainer(G, D, compute_value, METHODS[name])
    trainer.step(BATCHES[0])
    before = copy_state(G, D, trainer)
    faults = {
        "value": lambda f: f + math.nan,
        "gradient": lambda f: (f - f).sqrt(),
        "exception": lambda f: 1 / 0,
    }
    trainer.value = lambda *arguments: faults[fault](compute_value(*arguments))
    with pytest.raises(ZeroDivisionError if fault == "exception" else FloatingPointError):
        trainer.step(BATCHES[1])
    assert_identical(copy_state(G, D, trainer), before)
    assert trainer.steps == 1


def test_nan_gaussian_proposal_is_rejected():
    G, D = create_networks()
    before = copy_state(G, D)
    info = Trainer(G, D, compute_value, METHODS["gaussian"]).step(BATCHES[0] * math.nan)
    assert math.isnan(info["value"]) and not info["accepted"]
    assert_identical(copy_state(G, D), before)


def test_detached_generator_warns():
    trainer = Trainer(*create_networks(), lambda G, D, z: D(G(z).detach()).mean(), GDA(0.1))
    with pytest.warns(UserWarning, match="gives x no gradient"):
        trainer.step(BATCHES[0])


SHARED_LAYER = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (nn.Sequential(nn.Linear(2, 2), SHARED_LAYER), "share a parameter"),
        (SHARED_LAYER.weight.detach(), "share a parameter"),
        (nn.Linear(2, 2, device="meta"), "x and y must be on one device"),
        ([nn.Linear(2, 2), nn.Linear(2, 2, device="meta")], "x must be on one device"),
        (nn.Linear(2, 2).requires_grad_(False), "nothing to train"),
        (nn.Linear(2, 2).bfloat16(), "autocast"),
        (nn.LazyLinear(2), "lazy"),
        (2 * SHARED_LAYER.weight, "computed from others"),
        (1.0, "holds float"),
    ],
)
def test_invalid_players_fail_at_construction(x, message):
    with pytest.raises(ValueError, match=message):
        Trainer(x, SHARED_LAYER, compute_value, GDA(0.1))


def test_invalid_return_values_fail_at_a_step():
    G, D = create_networks()
    with pytest.raises(ValueError, match=r"scalar.*\(16, 1\)"):
        Trainer(G, D, lambda G, D, z: D(G(z)), GDA(0.1)).step(BATCHES[0])
    with pytest.raises(ValueError, match="project must return"):
        Trainer(G, D, compute_value, GDA(0.1), project=torch.sum).step(BATCHES[0])


@pytest.mark.parametrize(
    ("players", "method", "message"),
    [
        (create_networks, OMD(0.1, rule=ADAM), "is 'GDA', expected 'OMD'"),
        (create_networks, GDA(0.1), "does not match the update rule"),
        (lambda: create_networks()[::-1], GDA(0.1, rule=ADAM), "differ in the parameter names"),
    ],
)
def test_mismatched_state_raises(players, method, message):
    state = Trainer(*create_networks(), compute_value, GDA(0.1, rule=ADAM)).state_dict()
    with pytest.raises(ValueError, match=message):
        Trainer(*players(), compute_value, method).load_state_dict(state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@every_method
def test_cuda_noise_comes_from_the_seed(method):
    def train_gan():
        G, D = (module.cuda() for module in create_networks())
        torch.cuda.seed()
        trainer, state = Trainer(G, D, compute_value, method, seed=0), torch.cuda.get_rng_state()
        infos = [trainer.step(real) for real in BATCHES.cuda()]
        assert torch.equal(torch.cuda.get_rng_state(), state)
        return [info["value"] for info in infos]

    assert train_gan() == pytest.approx(train_gan())


def test_bfloat16_value_keeps_accepting():
    torch.manual_seed(0)
    G, D = (
        torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.ReLU(), torch.nn.Linear(16, n)) for n in (2, 1)
    )

    def compute_value(G, D, real):
        log = torch.nn.functional.logsigmoid
        return log(D(real)).mean() + log(-D(G(torch.randn_like(real)))).mean()

    trainer = minmax.Trainer(G, D, compute_value, minmax.AcceptReject(2e-4, rule=minmax.Adam()))
    with torch.autocast("cpu", torch.bfloat16):
        assert sum(trainer.step(torch.randn(64, 2) + 2)["accepted"] for _ in range(50)) > 35


@pytest.mark.parametrize(
    "method", [minmax.CESP(0.01, solver=minmax.Lanczos(products=3)), minmax.Unrolled(0.01, k=1)]
)
def test_second_order_methods_support_attention(method):
    x, D = torch.randn(1, 3, 8), torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    before = x.clone()
    info = minmax.Trainer(x, D, lambda x, D, _: D(x)[..., 0].sum(), method).step()
    assert info["hessian_calls"] > 0
    assert not torch.equal(x, before)


def test_changed_rule_class_raises():
    trainer = minmax.Trainer(torch.ones(1), torch.ones(1), lambda x, y, _: x @ y, minmax.GDA(0.1))
    trainer.method = minmax.GDA(0.1, rule=minmax.Adam())
    with pytest.raises(ValueError, match="new Trainer"):
        trainer.step()
