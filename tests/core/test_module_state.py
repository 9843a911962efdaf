"""State that a forward pass changes: `Trainer` keeps it, and `diagnose` and `certify` restore it."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Adam, Extragradient, Trainer, Unrolled

LR = 0.05
METHODS = {
    "gda": GDA(LR, rule=Adam(), k=2),
    "omd": OMD(LR),
    "extragradient": Extragradient(LR),
    "accept-reject": AcceptReject(LR, skip=1),
    "gaussian": AcceptReject(LR, sigma=0.01, skip=1),
    "cesp": CESP(LR, solver=minmax.Lanczos(products=4)),
    "unrolled": Unrolled(LR, k=2),
    "recommended": minmax.recommended(10),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
BATCHES = [torch.linspace(size, 40, 2 * size, dtype=torch.float64).sin().view(-1, 2) for size in (6, 4, 8, 9)]


class Layer(nn.Linear):
    """A linear layer that calls `change(self, inputs)` first."""

    def __init__(self, change):
        super().__init__(2, 2)
        self.change, self.length, self.initialized, self.history, self.cache = change, 0, False, [], {}
        self.register_buffer("table", torch.zeros(0))
        self.register_buffer("mean", None)
        self.register_buffer("count", torch.zeros(()))
        self.target = nn.Parameter(torch.ones(2), requires_grad=False)
        self.double()
        self.total, self.sizes = torch.zeros(()), np.zeros(10)

    def forward(self, inputs):
        offset = self.change(self, inputs)
        return super().forward(inputs) + (0 if offset is None else offset)


def clamp_under_no_grad(layer, inputs):
    with torch.no_grad():
        layer.weight.clamp_(-0.2, 0.2)


def clamp_data(layer, inputs):
    layer.weight.data.clamp_(-0.2, 0.2)


def assign_data(layer, inputs):
    layer.weight.data = layer.weight.data / layer.weight.data.norm()


def initialize_with_attribute(layer, inputs):
    if not layer.initialized:
        layer.bias.data, layer.initialized = -inputs.detach().mean(0), True


def initialize_with_buffer(layer, inputs):
    if not layer.count:
        layer.bias.data.copy_(-inputs.mean(0))
        layer.count += 1


def replace_buffer(layer, inputs):
    if len(inputs) > layer.length:
        layer.length, layer.table = len(inputs), torch.arange(len(inputs)) / 9
    return layer.table[: len(inputs), None]


def resize_buffer(layer, inputs):
    if len(inputs) > layer.length:
        layer.length = len(inputs)
        layer.table.resize_(len(inputs)).fill_(0.3)
    return layer.table[: len(inputs), None]


def register_buffer(layer, inputs):
    if len(inputs) not in layer.cache:
        layer.cache[len(inputs)] = f"table_{len(inputs)}"
        layer.register_buffer(f"table_{len(inputs)}", torch.ones(len(inputs), 1), persistent=len(inputs) > 4)
    return getattr(layer, layer.cache[len(inputs)])


def fill_empty_buffer(layer, inputs):
    layer.mean = torch.ones(2) if layer.mean is None else layer.mean / 2
    return layer.mean


def update_frozen_parameter(layer, inputs):
    layer.target.data = layer.target.data * 0.9
    return layer.target


def update_attributes(layer, inputs):
    layer.length += 1
    layer.total += len(inputs)
    layer.sizes[len(inputs)] += 1
    layer.history.append(len(inputs))
    return layer.length / 10


PARAMETER_CHANGES = [
    clamp_under_no_grad,
    clamp_data,
    assign_data,
    initialize_with_attribute,
    initialize_with_buffer,
]
STATE_CHANGES = [
    replace_buffer,
    resize_buffer,
    register_buffer,
    fill_empty_buffer,
    update_frozen_parameter,
    update_attributes,
]
every_change = pytest.mark.parametrize("change", PARAMETER_CHANGES + STATE_CHANGES)


def create_players(change):
    torch.manual_seed(0)
    return Layer(change), Layer(change)


def compute_value(x, y, batch):
    return y(x(batch).tanh()).sin().mean()


def read_state(*layers):
    """Return copies of the tensors, and the other attributes."""
    tensors = [
        dict(layer.named_parameters())
        | dict(layer.named_buffers())
        | {"total": layer.total, "sizes": layer.sizes}
        for layer in layers
    ]
    attributes = [(m.length, m.initialized, m.history, m.cache, list(m.state_dict())) for m in layers]
    return copy.deepcopy((tensors, attributes))


def assert_same_state(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=tolerance)
    assert actual[1] == expected[1]


def train_with_torch(x, y, schedule):
    """Take Adam steps. Each item of `schedule` names the players that one forward pass updates."""
    optimizers = {
        "x": torch.optim.Adam(x.parameters(), LR),
        "y": torch.optim.Adam(y.parameters(), LR, maximize=True),
    }
    for batch in BATCHES:
        for names in schedule:
            x.zero_grad(), y.zero_grad()
            compute_value(x, y, batch).backward()
            for name in names:
                optimizers[name].step()


@pytest.mark.parametrize("form", ["modules", "parameters"])
@every_change
def test_simultaneous_gda_matches_torch_optim(change, form):
    (x, y), expected = create_players(change), create_players(change)
    players = (x, y) if form == "modules" else (x.parameters(), y.parameters())
    trainer = Trainer(*players, lambda _x, _y, batch: compute_value(x, y, batch), GDA(LR, rule=Adam()))
    for batch in BATCHES:
        trainer.step(batch)
    train_with_torch(*expected, ["xy"])
    assert_same_state(read_state(x, y), read_state(*expected))


@pytest.mark.parametrize("change", [*PARAMETER_CHANGES, replace_buffer, resize_buffer, register_buffer])
def test_alternating_gda_matches_torch_optim(change):
    players, expected = create_players(change), create_players(change)
    trainer = Trainer(*players, compute_value, GDA(LR, rule=Adam(), k=2, simultaneous=False))
    for batch in BATCHES:
        trainer.step(batch)
    train_with_torch(*expected, ["x", "y", "y"])
    assert_same_state(read_state(*players), read_state(*expected))


@every_method
@pytest.mark.parametrize("loss_x", [None, compute_value], ids=["f", "f-and-loss_x"])
@pytest.mark.parametrize("change", STATE_CHANGES)
def test_state_advances_once_per_step(change, loss_x, method):
    players, expected = create_players(change), create_players(change)
    trainer = Trainer(*players, compute_value, method, loss_x=loss_x)
    for batch in BATCHES:
        trainer.step(batch)
        compute_value(*expected, batch)
    for layer, source in zip(expected, players, strict=True):
        layer.weight, layer.bias = source.weight, source.bias
    assert_same_state(read_state(*players), read_state(*expected))


@pytest.mark.parametrize("name", [name for name in METHODS if name != "gaussian"])
@pytest.mark.parametrize("loss_x", [None, compute_value], ids=["f", "f-and-loss_x"])
@pytest.mark.parametrize("change", [initialize_with_attribute, initialize_with_buffer])
def test_data_dependent_initialization_equals_initializing_first(change, loss_x, name):
    players, expected = create_players(change), create_players(change)
    compute_value(*expected, BATCHES[0])
    for pair in (players, expected):
        trainer = Trainer(*pair, compute_value, METHODS[name], loss_x=loss_x, seed=0)
        for batch in BATCHES:
            trainer.step(batch)
    assert_same_state(read_state(*players), read_state(*expected))


@every_method
@pytest.mark.parametrize("loss_x", [None, compute_value], ids=["f", "f-and-loss_x"])
@pytest.mark.parametrize("change", [clamp_under_no_grad, clamp_data])
def test_parameter_write_is_kept(change, loss_x, method):
    x, y = create_players(change)
    x.weight.data.fill_(5), y.weight.data.fill_(5)
    Trainer(x, y, compute_value, method, loss_x=loss_x).step(BATCHES[0])
    assert max(x.weight.abs().max(), y.weight.abs().max()) < 0.4


@pytest.mark.parametrize("name", [name for name in METHODS if name != "gaussian"])
def test_batch_norm_that_only_loss_x_calls_advances(name):
    x, y = nn.ModuleList([nn.Linear(2, 2), nn.BatchNorm1d(2)]).double(), nn.Linear(2, 1).double()
    x[1].register_buffer("per_objective", torch.zeros(2))
    expected = copy.deepcopy(x[1])

    def value(x, y, batch):
        x[1].per_objective[0] += 1
        return y(x[0](batch)).square().mean()

    def loss_x(x, y, batch):
        x[1].per_objective[1] += 1
        return y(x[0](x[1](batch))).square().mean()

    trainer = Trainer(x, y, value, METHODS[name], loss_x=loss_x)
    for batch in BATCHES:
        trainer.step(batch)
        expected(batch)
        expected.per_objective += 1
    torch.testing.assert_close(dict(x[1].named_buffers()), dict(expected.named_buffers()))


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_matches_torch_optim(normalize):
    def create_normalized_players():
        torch.manual_seed(0)
        return [normalize(nn.Linear(2, 2).double()) for _ in "xy"]

    players, expected = create_normalized_players(), create_normalized_players()
    trainer = Trainer(*players, compute_value, GDA(LR, rule=Adam()))
    for batch in BATCHES:
        trainer.step(batch)
    train_with_torch(*expected, ["xy"])
    torch.testing.assert_close([m.state_dict() for m in players], [m.state_dict() for m in expected])


@every_method
def test_shared_buffers_and_modules_of_neither_player_advance_once(method):
    x, y = create_players(lambda layer, inputs: layer.count.add_(1) * 0)
    y.count = x.count
    indirect, direct = {"norm": [nn.BatchNorm1d(2).double()]}, Layer(None)

    def value(x, y, batch):
        direct.count += 1
        return nn.MSELoss()(compute_value(x, y, indirect["norm"][0](batch)), batch.sum())

    Trainer(x, y, value, method).step(BATCHES[0])
    assert y.count is x.count
    assert (x.count, direct.count, indirect["norm"][0].num_batches_tracked) == (2, 1, 1)


def run_certify(f, x, y, batch):
    return minmax.certify(f, x, y, batch, method=AcceptReject(LR, sigma=0.1, k=2), proposals=2)


@pytest.mark.parametrize("inspect", [minmax.diagnose, run_certify])
@every_change
def test_inspection_changes_nothing(change, inspect):
    (x, y), other = create_players(change), [[Layer(change)]]
    expected, addresses = read_state(x, y, *other[0]), [w.data_ptr() for w in x.parameters()]
    inspect(lambda x, y, batch: compute_value(x, y, other[0][0](batch)), x, y, BATCHES[0])
    assert_same_state(read_state(x, y, *other[0]), expected, tolerance=0)
    assert [w.data_ptr() for w in x.parameters()] == addresses


@pytest.mark.parametrize("inspect", [minmax.diagnose, run_certify])
def test_inspection_keeps_what_the_objective_restores_itself(inspect):
    template = nn.BatchNorm1d(2).double()
    hidden, expected = [[template]], dict(template.named_parameters())

    def value(x, y, batch):
        hidden[0][0].eval()
        outputs = torch.func.functional_call(hidden[0][0], {"weight": 2 * x, "bias": y}, batch)
        hidden[0][0].train()
        return outputs.square().mean()

    inspect(value, [1.0, 2.0], [0.0, 1.0], BATCHES[0])
    assert template.training and template.weight is expected["weight"] and template.bias is expected["bias"]


def test_compiled_module_is_compiled_once():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    x, y = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double(), nn.Linear(2, 1).double()
    trainer = Trainer(torch.compile(x, backend=record_graph), y, compute_value, Extragradient(LR))
    for _ in range(3):
        trainer.step(BATCHES[0])
    assert len(graphs) == 1 and x[1].num_batches_tracked == 3


def run_step(f, x, y, batch):
    return Trainer(x, y, f, Extragradient(LR)).step(batch)


@pytest.mark.parametrize(
    ("run", "failing_call"), [(minmax.diagnose, 1), (run_certify, 1), (run_certify, 4), (run_step, 2)]
)
@every_change
def test_exception_changes_nothing(change, run, failing_call):
    players, values = create_players(change), []
    expected = read_state(*players)

    def raise_interrupt(x, y, batch):
        values.append(compute_value(x, y, batch))
        if len(values) == failing_call:
            x.eval(), y.weight.requires_grad_(False)
            raise KeyboardInterrupt
        return values[-1]

    with pytest.raises(KeyboardInterrupt):
        run(raise_interrupt, *players, BATCHES[0])
    assert_same_state(read_state(*players), expected, tolerance=0)
    assert players[0].training and players[1].weight.requires_grad


@every_change
def test_rejection_restores_the_players(change):
    players = create_players(change)
    trainer = Trainer(*players, compute_value, AcceptReject(LR, delta=100, compare="fresh"))
    trainer.step(BATCHES[0])
    expected = read_state(*players)
    assert not trainer.step(BATCHES[2])["accepted"]
    assert_same_state(read_state(*players), expected, tolerance=0)


def test_player_that_moves_in_a_rejected_step_advances():
    x, y = create_players(update_attributes)
    trainer = Trainer(x, y, compute_value, AcceptReject(LR, delta=100, compare="fresh", undo="x"))
    assert [trainer.step(batch)["accepted"] for batch in BATCHES[:3]] == [True, False, False]
    assert (x.length, y.length) == (1, 3)


@pytest.mark.parametrize("form", ["modules", "parameters"])
@pytest.mark.parametrize("loss_x", [None, compute_value], ids=["f", "f-and-loss_x"])
@pytest.mark.parametrize("settings", [{"delta": 100}, {"sigma": 1e308}], ids=["gradient", "overflow"])
def test_rejected_step_tracks_batch_norm_at_unmoved_x(settings, loss_x, form):
    torch.manual_seed(0)
    x, y = (nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)).double() for _ in "xy")
    players = (x, y) if form == "modules" else (x.parameters(), y.parameters())

    def bind_modules(f):
        return f and (lambda _x, _y, batch: f(x, y, batch))

    trainer = Trainer(*players, bind_modules(compute_value), AcceptReject(LR), loss_x=bind_modules(loss_x))
    trainer.step(BATCHES[0])
    trainer.method = AcceptReject(LR, **settings)
    for batch in BATCHES[1:]:
        expected_x, expected_y = copy.deepcopy((x, y))
        compute_value(copy.deepcopy(x), expected_y, batch)
        assert not trainer.step(batch)["accepted"]
        torch.testing.assert_close(x.state_dict(), expected_x.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(dict(y.named_buffers()), dict(expected_y.named_buffers()))
        assert not torch.equal(y[1].weight, expected_y[1].weight)


def test_alternating_step_compares_each_parameter_once(monkeypatch):
    sizes = []
    monkeypatch.setattr("minmax.adapters.tensors.is_identical", lambda w, _: not sizes.append(w.numel()))
    Trainer(
        torch.ones(2), torch.ones(3), lambda x, y, _: x.sum() * y.sum(), GDA(LR, simultaneous=False)
    ).step()
    assert sizes == [2, 3]


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that would synchronize a GPU with the host."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.equal, torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.__bool__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("layer_type", "expected"), [(nn.LayerNorm, 2), (nn.BatchNorm1d, 3)])
@pytest.mark.parametrize("depth", [1, 5])
def test_device_synchronizes_once_per_player_and_once_for_buffers(monkeypatch, depth, layer_type, expected):
    monkeypatch.setattr("minmax.adapters.tensors.HOST_DEVICE_TYPE", None)
    x, y = (nn.Sequential(*(layer_type(2) for _ in range(depth))).double() for _ in "xy")
    trainer = Trainer(x, y, lambda x, y, batch: y(x(batch)).sin().mean(), GDA(LR))
    with HostReadCounter() as counter:
        trainer.step(BATCHES[0])
    assert counter.count == expected + 1  # the reported value is read too


@pytest.mark.parametrize("name", ["gda", "cesp"])
def test_batched_comparison_gives_same_result(monkeypatch, name):
    states = []
    for host_device_type in "cpu", None:
        monkeypatch.setattr("minmax.adapters.tensors.HOST_DEVICE_TYPE", host_device_type)
        torch.manual_seed(0)
        players = nn.ModuleList(nn.Sequential(Layer(clamp_data), nn.BatchNorm1d(2)) for _ in "xy").double()
        trainer = Trainer(*players, lambda x, y, batch: y(x(batch)).sin().mean(), METHODS[name])
        for batch in BATCHES:
            trainer.step(batch)
        states.append(players.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_large_parameter_write_is_detected():
    x, y = nn.Embedding(64, 512, max_norm=1.0), nn.Linear(512, 1)
    Trainer(x, y, lambda x, y, rows: y(x(rows)).mean(), GDA(1e-6)).step(torch.tensor([63]))
    assert x.weight[63].norm().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: setattr(m, "bias", nn.Parameter(m.bias.detach() + 1)), "replaced.*'bias'"),
        (lambda m, _: setattr(m.bias, "data", m.bias.data[:1]), "shape.*'bias'"),
    ],
)
def test_replacing_parameter_in_forward_raises(change, message):
    players = create_players(change)
    expected = read_state(*players)
    with pytest.raises(ValueError, match=message):
        run_step(compute_value, *players, BATCHES[0])
    assert_same_state(read_state(*players), expected, tolerance=0)


@pytest.fixture(scope="module")
def distributed_module(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = (tmp_path_factory.mktemp("distributed") / "store").as_uri()
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield DistributedDataParallel(nn.Linear(2, 2).double())
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("run", [run_step, minmax.diagnose, run_certify])
@pytest.mark.parametrize(
    "wrap", [lambda m: m, nn.Sequential, lambda m: {"a": [m]}, lambda m: m.parameters(), lambda m: m.module]
)
def test_distributed_data_parallel_raises_unless_it_is_a_trained_player(distributed_module, wrap, run):
    modules, player = [[distributed_module]], wrap(distributed_module)
    if run is run_step and isinstance(player, dict | nn.Module) and player is not distributed_module.module:
        before = distributed_module.module.weight.clone()
        run(lambda _, y, batch: compute_value(modules[0][0], y, batch), player, Layer(print), BATCHES[0])
        assert not torch.equal(distributed_module.module.weight, before)
        return
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        run(lambda _, y, batch: compute_value(modules[0][0], y, batch), player, Layer(print), BATCHES[0])


@pytest.mark.parametrize("run", [run_step, minmax.diagnose, run_certify])
def test_inference_mode_is_named(run):
    players = create_players(clamp_data)
    with torch.inference_mode(), pytest.raises(ValueError, match="inference_mode"):
        run(compute_value, *players, BATCHES[0])
    with pytest.raises(ValueError, match="inference_mode"):
        run(torch.inference_mode()(partial(compute_value)), *players, BATCHES[0])


@every_method
def test_no_grad_has_no_effect(method):
    players, expected = create_players(clamp_data), create_players(clamp_data)
    Trainer(*expected, compute_value, method, seed=0).step(BATCHES[0])
    with torch.no_grad():
        Trainer(*players, compute_value, method, seed=0).step(BATCHES[0])
    assert_same_state(read_state(*players), read_state(*expected), tolerance=0)
