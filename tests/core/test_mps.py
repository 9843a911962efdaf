"""Players on Apple's MPS device, which has no float64. The device is simulated by marking CPU storages."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from minmax import (
    CESP,
    GDA,
    AcceptReject,
    Adam,
    Key,
    Lanczos,
    Trainer,
    Unrolled,
    certify,
    diagnose,
    recommended,
    solve,
)
from minmax.torch_internals import TorchDispatchMode, pytree

DEVICE = torch.device("mps")


def list_tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_marked", False)


def mark_tensor(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("MPS does not support float64")
    tensor.untyped_storage().is_marked = True
    return tensor


class PropagateDevice(TorchDispatchMode):
    """Marks the results of operators on marked tensors, and rejects float64 beside one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(map(is_on_device, inputs := list_tensors((args, kwargs)))):
            if func is not torch.ops.aten.copy_.default:
                pytree.tree_map_only(torch.Tensor, mark_tensor, result)
            if any(tensor.dtype == torch.float64 and tensor.dim() for tensor in inputs):
                raise TypeError(f"MPS does not support float64 in {func}")
        return result


class TransferToDevice(TorchFunctionMode):
    """Implements the functions that name a device, since to the dispatcher every tensor is on the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == torch.Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if func == torch.Tensor.is_mps.__get__:
            return is_on_device(args[0])
        if func is torch.Tensor.cpu and is_on_device(args[0]):
            result = args[0].clone()
            result.untyped_storage().is_marked = False
            return result
        if func is torch.Tensor.to and is_on_device(args[0]) and len(args) == 2 and args[1] is DEVICE:
            return args[0]
        if func is torch.Tensor.to and not is_on_device(args[0]) and len(args) > 1:
            if torch.is_tensor(args[1]) and is_on_device(args[1]):
                return mark_tensor(args[0].to(args[1].dtype, copy=True))
            if args[1] == DEVICE:
                return mark_tensor(args[0].clone())
        if kwargs.get("device") == DEVICE or (func is torch.Tensor.new_tensor and is_on_device(args[0])):
            return mark_tensor(func(*args, **kwargs | {"device": "cpu"}))
        return func(*args, **kwargs)


@pytest.fixture(autouse=True)
def simulate_device(monkeypatch):
    for name in "get_rng_state", "set_rng_state", "manual_seed":
        monkeypatch.setattr(torch.mps, name, lambda *_: None)
    with TransferToDevice(), PropagateDevice():
        yield


def compute_saddle(x, y):
    return (x - 1).square().sum() + x[0] * y[0] - y.square().sum()


def create_point(x_size=2):
    return torch.ones(x_size, device=DEVICE), torch.zeros(2, device=DEVICE)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.double,
        lambda tensor: tensor.to("cpu", torch.float64),
        lambda tensor: torch.zeros(2, dtype=torch.float64).copy_(tensor),
        lambda tensor: torch.zeros(2, dtype=torch.float64, device=(2 * tensor).device),
    ],
)
def test_simulation_rejects_float64(convert):
    with pytest.raises(TypeError, match="MPS"):
        convert(create_point()[0])


@pytest.mark.parametrize("eager", [True, False])
def test_lanczos(eager):
    diagonal = torch.tensor([-2.0, 1, 1.1, 1.2, 1.3, 1.4], device=DEVICE)
    pair = Lanczos(tol=1e-5, basis=4).find_min_eigenpair(diagonal.mul, 0 * diagonal, Key(0).fold(0), eager)
    assert float(pair.value) == pytest.approx(-2, abs=1e-3)
    assert all(map(is_on_device, pair))


@pytest.mark.parametrize("project", [None, lambda w: w.clamp(-0.5, 0.5)], ids=["free", "constrained"])
@pytest.mark.parametrize("method", [CESP(0.4), AcceptReject(0.4, eps=1e-2)], ids=["cesp", "accept-reject"])
def test_solve(method, project):
    result = solve(compute_saddle, *create_point(), method, 20, project=project, tol=0.05)
    assert result.status == "converged" and is_on_device(result.x)


@pytest.mark.parametrize("x_size", [2, 300], ids=["dense", "matrix-free"])
def test_diagnose(x_size):
    x, y = create_point(x_size)
    x[0], y[0] = 0.8, 0.4
    assert diagnose(compute_saddle, x, y).is_local_saddle


def test_number_beside_device_tensor_is_float32():
    result = solve(lambda x, y: x.square().sum() - y**2, create_point()[0], 1.0, GDA(0.25), 2)
    assert is_on_device(result.y) and float(result.y) == 0.25


def test_certify():
    assert certify(compute_saddle, *create_point(), method=AcceptReject(0.4, k=2)).is_equilibrium is False


@pytest.mark.parametrize(
    "method",
    [GDA(0.1, rule=Adam()), CESP(0.1), AcceptReject(0.1), Unrolled(0.1, k=2), recommended(10)],
    ids=lambda method: type(method).__name__,
)
def test_trainer(method):
    G, D = nn.Linear(2, 2, device=DEVICE), nn.Linear(2, 1, device=DEVICE)
    before = G.weight.clone()
    Trainer(G, D, lambda G, D, batch: D(G(batch)).square().mean(), method).step(create_point()[0])
    assert is_on_device(G.weight) and not torch.equal(G.weight, before)
