"""A step patches classes of torch. The patches are always removed, and never affect another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction, Function, once_differentiable
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from minmax import GDA, Trainer, solve

TIMEOUT = 60


class Square(Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.save_for_backward(inputs)
        return inputs.square()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def read_class_attributes():
    names = "_call_impl", "apply", "__init__", "forward"
    owners = nn.Module, CheckpointFunction, BackwardCFunction, Square
    return [vars(owner).get(name) for owner, name in zip(owners, names, strict=True)]


@pytest.fixture(autouse=True)
def assert_patches_removed():
    expected = read_class_attributes()
    yield
    assert read_class_attributes() == expected


def run_step(callback):
    """Take one step whose single evaluation calls `callback`, and return the new x."""

    def compute_value(x, y, _):
        callback()
        return Square.apply(x) - checkpoint(torch.square, y, use_reentrant=True)

    x = torch.ones(())
    Trainer(x, torch.ones(()), compute_value, GDA(0.25)).step()
    return float(x)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_error_removes_patches(error):
    def raise_error():
        raise error

    with pytest.raises(error):
        run_step(raise_error)


def test_error_in_custom_forward_removes_patches():
    with pytest.raises(TypeError):
        run_step(lambda: Square.apply(torch.ones(1, requires_grad=True), "unexpected"))


def test_nested_problem_keeps_outer_patches():
    hidden = [[nn.BatchNorm1d(1)]]

    def compute_value(x, y, _):
        assert solve(lambda u, v: Square.apply(u) - v**2, 1, 1, GDA(0.25), steps=1).x == 0.5
        with pytest.raises(ZeroDivisionError):
            solve(lambda u, v: 1 / 0, 1, 1, GDA(0.25))
        return x * y + hidden[0][0](torch.randn(2, 1)).sum()

    Trainer(torch.ones(()), torch.ones(()), compute_value, GDA(0.1, k=3)).step()
    assert hidden[0][0].num_batches_tracked == 1


def test_other_thread_is_unaffected():
    hidden = [[nn.BatchNorm1d(1)]]

    def use_torch():
        inputs = torch.ones(2, 1, requires_grad=True)
        hidden[0][0](inputs)
        assert checkpoint(torch.square, inputs, use_reentrant=True).grad_fn.name().startswith("Checkpoint")
        (gradient,) = torch.autograd.grad(Square.apply(inputs).sum(), inputs, create_graph=True)
        assert not gradient.requires_grad

    def compute_value(x, y, _):
        executor.submit(use_torch).result(TIMEOUT)
        return x * y

    with ThreadPoolExecutor(1) as executor:
        Trainer(torch.ones(()), torch.ones(()), compute_value, GDA(0.1, k=3)).step()
    assert hidden[0][0].num_batches_tracked == 3


def test_overlapping_steps_remove_patches():
    first_entered, second_entered = threading.Event(), threading.Event()

    def wait_for_second():
        first_entered.set()
        assert second_entered.wait(TIMEOUT)

    def wait_for_first():
        second_entered.set()
        assert first.result(TIMEOUT) == 0.5

    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(run_step, wait_for_second)
        assert first_entered.wait(TIMEOUT)
        assert run_step(wait_for_first) == 0.5
