from functools import partial

import pytest
import torch

from minmax import SGD, Adagrad, Adam
from minmax.rules import Optimistic

GRADIENTS = torch.randn(30, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def compute_directions(rule, gradients):
    memory, directions = rule.init(gradients[0].detach()), []
    for g in gradients:
        d, memory = rule.compute_direction(g, memory)
        directions.append(d)
    return torch.stack(directions)


@pytest.mark.parametrize(
    ("rule", "optimizer_class"),
    [
        (SGD(), torch.optim.SGD),
        (Adam(), torch.optim.Adam),
        (Adam((0.5, 0.9), 0.1), partial(torch.optim.Adam, betas=(0.5, 0.9), eps=0.1)),
        (Adagrad(0.0), torch.optim.Adagrad),
        (Adagrad(0.3, 0.1), partial(torch.optim.Adagrad, initial_accumulator_value=0.3, eps=0.1)),
    ],
)
def test_rules_match_torch_optim(rule, optimizer_class):
    w = torch.zeros(4, dtype=torch.float64)
    optimizer = optimizer_class([w], lr=1.0)
    for g, expected in zip(GRADIENTS, -compute_directions(rule, GRADIENTS).cumsum(0), strict=True):
        w.grad = g.clone()
        optimizer.step()
        torch.testing.assert_close(w, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("rule", [SGD(), Adam()])
def test_optimism_starts_with_a_plain_step(rule):
    d = compute_directions(rule, GRADIENTS)
    expected = torch.cat([d[:1], 2 * d[1:] - d[:-1]])
    torch.testing.assert_close(compute_directions(Optimistic(rule), GRADIENTS), expected)


@pytest.mark.parametrize("rule", [SGD(), Adam(), Adagrad(), Optimistic(Adam())])
def test_rules_change_nothing_in_place(rule):
    g = GRADIENTS[1].clone()
    _, memory = rule.compute_direction(GRADIENTS[0], rule.init(g))
    before = {name: tensor.clone() for name, tensor in memory.items()}
    rule.compute_direction(g, memory)
    torch.testing.assert_close((g, memory), (GRADIENTS[1], before), rtol=0, atol=0)


@pytest.mark.parametrize("rule", [Adam(), Adagrad(0.0)])
def test_rules_are_differentiable_even_at_a_zero_gradient(rule):
    gradients = GRADIENTS[:3].clone().requires_grad_()
    torch.testing.assert_close(compute_directions(rule, gradients), compute_directions(rule, GRADIENTS[:3]))
    assert torch.autograd.gradcheck(partial(compute_directions, rule), gradients)
    zero = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(compute_directions(rule, zero).sum(), zero)[0].isfinite().all()
