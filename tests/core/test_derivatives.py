"""Derivatives through checkpoints, custom functions and attention are correct, or raise an error."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import BackwardCFunction, Function, once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Adam, Extragradient, Trainer, Unrolled

FIRST_ORDER = {
    "gda": GDA(0.05, rule=Adam(), simultaneous=False),
    "omd": OMD(0.05),
    "extragradient": Extragradient(0.05),
    "accept-reject": AcceptReject(0.05),
    "recommended": minmax.recommended(10),
}
SECOND_ORDER = {
    "cesp": CESP(0.05, rho=1.0, solver=minmax.Lanczos(products=6)),
    "unrolled": Unrolled(0.05, k=2),
}
METHODS = FIRST_ORDER | SECOND_ORDER
BATCHES = torch.randn(2, 3, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def create_players(dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, width)).to(dtype) for width in (4, 1)]


def train_players(value, method, players=None, dtype=torch.float64):
    players = players or create_players(dtype)
    trainer = Trainer(*players, value, method, seed=0)
    for batch in BATCHES.to(dtype):
        trainer.step(batch)
    assert all(w.grad is None for player in players for w in player.parameters())
    return [player.state_dict() for player in players]


def call_directly(block, inputs):
    return block(inputs)


def create_block_value(call):
    def value(x, y, batch):
        fake = call(x[1], x[0](batch).tanh())
        return call(lambda hidden: call(y[1], y[0](hidden).tanh()), fake).sin().mean()

    return value


@pytest.mark.filterwarnings("ignore:.*checkpoint")
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_changes_no_result(name, use_reentrant):
    actual = train_players(
        create_block_value(partial(checkpoint, use_reentrant=use_reentrant)), METHODS[name]
    )
    torch.testing.assert_close(actual, train_players(create_block_value(call_directly), METHODS[name]))


class ThirdPartyCheckpoint(Function):
    @staticmethod
    def forward(ctx, block, inputs):
        ctx.block, ctx.inputs = block, inputs.detach()
        return block(inputs)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(ctx.inputs.requires_grad_()).backward(gradient)
        return None, ctx.inputs.grad


@pytest.mark.parametrize("name", METHODS)
def test_third_party_reentrant_checkpoint(name):
    value = create_block_value(ThirdPartyCheckpoint.apply)
    if name in SECOND_ORDER:
        with pytest.raises(ValueError, match=r"second derivative.*reentrant"):
            train_players(value, METHODS[name])
    else:
        expected = train_players(create_block_value(call_directly), METHODS[name])
        torch.testing.assert_close(train_players(value, METHODS[name]), expected)


def test_reentrant_checkpoint_without_differentiable_input():
    def value(x, y, batch):
        with torch.no_grad():
            target = checkpoint(x, batch, use_reentrant=True)
        return y(x[1](checkpoint(x[0], batch, use_reentrant=True)) + target).sin().mean()

    x, y = create_players()
    with pytest.raises(ValueError, match="use_reentrant=False"):
        train_players(value, GDA(0.05), (x, y))
    x[0].requires_grad_(False)
    expected = train_players(
        lambda x, y, b: y(x(b) + x(b).detach()).sin().mean(), GDA(0.05), copy.deepcopy((x, y))
    )
    torch.testing.assert_close(train_players(value, GDA(0.05), (x, y)), expected)


def create_sine(derivative, decorate=lambda backward: backward):
    """Return sin as a custom function whose backward pass is `derivative(ctx, inputs, gradient)`."""

    class Sine(Function):
        @staticmethod
        def forward(ctx, inputs):
            ctx.save_for_backward(inputs)
            ctx.cosine = inputs.cos()
            return inputs.sin()

        @staticmethod
        @decorate
        def backward(ctx, gradient):
            return derivative(ctx, *ctx.saved_tensors, gradient)

    return Sine.apply


class SetupContextSine(Function):
    @staticmethod
    def forward(inputs, scale=1.0):
        return scale * inputs.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0].detach())

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].cos() * gradient, None


BROKEN_SINES = {
    "once-differentiable": create_sine(lambda _, u, g: u.cos() * g, once_differentiable),
    "detached-input": create_sine(lambda _, u, g: u.detach().cos() * g),
    "detached-gradient": create_sine(lambda _, u, g: u.cos() * g.detach()),
    "partly-detached": create_sine(lambda _, u, g: (u.cos() + u.detach().cos()) * g / 2),
    "saved-derivative": create_sine(lambda ctx, _, g: ctx.cosine * g),
    "numpy": create_sine(lambda _, u, g: torch.as_tensor(u.detach().cos().numpy() * g.detach().numpy())),
    "setup-context": SetupContextSine.apply,
}


def create_value(activation):
    return lambda x, y, batch: y[1](activation(y[0](x(batch)))).square().mean()


def create_penalized_value(activation):
    def value(x, y, batch):
        fake = x(batch)
        score = y[1](activation(y[0](fake)))
        (gradient,) = torch.autograd.grad(score.sum(), fake, create_graph=True)
        return score.mean() - gradient.square().sum()

    return value


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("sine", BROKEN_SINES.values(), ids=BROKEN_SINES)
def test_missing_second_derivative_raises_before_any_change(sine, name, dtype):
    value = (create_value if name in SECOND_ORDER else create_penalized_value)(sine)
    players = create_players(dtype)
    with pytest.raises(ValueError, match=r"second derivative of .*Sine"):
        train_players(value, METHODS[name], players, dtype)
    expected = [player.state_dict() for player in create_players(dtype)]
    torch.testing.assert_close([player.state_dict() for player in players], expected, rtol=0, atol=0)
    assert "__init__" not in vars(BackwardCFunction) and "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize("y", [0.0, 1e-9, 0.7])
@pytest.mark.parametrize("sine", BROKEN_SINES.values(), ids=BROKEN_SINES)
def test_diagnose_rejects_missing_second_derivative(sine, y):
    with pytest.raises(ValueError, match="second derivative"):
        minmax.diagnose(lambda x, y: x**2 + sine(y + 1) ** 2, 0.0, y)


@pytest.mark.parametrize("sine", BROKEN_SINES.values(), ids=BROKEN_SINES)
def test_first_derivative_suffices_without_a_penalty(sine):
    torch.testing.assert_close(
        train_players(create_value(sine), GDA(0.05)), train_players(create_value(torch.sin), GDA(0.05))
    )


def test_penalty_from_torch_func_requires_a_second_derivative():
    class Sine(SetupContextSine):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

    def create_functional_penalty(activation):
        def value(x, y, batch):
            gradient = torch.func.grad(lambda fake: y[1](activation(y[0](fake))).sum())(x(batch))
            return -gradient.square().sum()

        return value

    with pytest.raises(ValueError, match=r"second derivative of .*SetupContextSine"):
        train_players(create_functional_penalty(SetupContextSine.apply), GDA(0.05))
    actual = train_players(create_functional_penalty(Sine.apply), GDA(0.05))
    torch.testing.assert_close(actual, train_players(create_functional_penalty(torch.sin), GDA(0.05)))


def test_unneeded_second_derivative_may_be_missing():
    def create_input_penalty(activation):
        def value(x, y, batch):
            batch = batch.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(y(activation(batch)).sum(), batch, create_graph=True)
            return y(x(batch)).mean() - gradient.square().sum()

        return value

    actual = train_players(create_input_penalty(BROKEN_SINES["detached-input"]), GDA(0.05))
    torch.testing.assert_close(actual, train_players(create_input_penalty(torch.sin), GDA(0.05)))


def create_function(forward, derivative):
    class Custom(Function):
        @staticmethod
        def forward(ctx, inputs):
            ctx.save_for_backward(inputs)
            return forward(inputs)

        @staticmethod
        def backward(ctx, gradient):
            return derivative(*ctx.saved_tensors, gradient)

    return Custom.apply


def test_second_derivative_check_does_not_recurse():
    calls = []
    sine = create_function(lambda u: calls.append(u) or u.sin(), lambda u, g: u.cos() * g)
    Trainer(*create_players(), create_penalized_value(sine), GDA(0.05)).step(BATCHES[0])
    assert 1 < len(calls) <= 11  # the evaluation, two checks, and four finite differences in two directions


class InPlaceDropout(Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.mask = (torch.rand_like(inputs) < 0.5).to(inputs)
        ctx.mark_dirty(inputs)
        return inputs.mul_(ctx.mask)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.mask * gradient


def attach_surrogate(values, surrogate):
    return values.detach() + (surrogate - surrogate.detach())


# Each custom function with an equivalent of built-in operations.
CORRECT_FUNCTIONS = {
    "sine": (create_function(torch.sin, lambda u, g: u.cos() * g), torch.sin),
    "relu": (create_function(torch.relu, lambda u, g: (u > 0) * g), torch.relu),
    "reversal": (create_function(torch.clone, lambda u, g: -g), lambda u: attach_surrogate(u, -u)),
    "straight-through": (
        create_function(torch.sign, lambda u, g: (u.abs() < 1) * g),
        lambda u: attach_surrogate(u.sign(), u.clamp(-1, 1)),
    ),
    "dropout": (lambda u: InPlaceDropout.apply(u.clone()), lambda u: u * (torch.rand_like(u) < 0.5)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["gda", *SECOND_ORDER])
@pytest.mark.parametrize("functions", CORRECT_FUNCTIONS.values(), ids=CORRECT_FUNCTIONS)
def test_twice_differentiable_function_is_accepted(functions, name, dtype):
    create = create_value if name in SECOND_ORDER else create_penalized_value
    actual, expected = (train_players(create(function), METHODS[name], dtype=dtype) for function in functions)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("name", SECOND_ORDER)
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointed_attention_matches_plain_attention(name, use_reentrant):
    def train_attention(call):
        torch.manual_seed(0)
        players = (
            nn.Linear(4, 4).double(),
            nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).double(),
        )
        return train_players(
            lambda x, y, batch: call(y, x(batch))[..., 0].tanh().mean(), METHODS[name], players
        )

    actual = train_attention(partial(checkpoint, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, train_attention(call_directly))


def test_penalty_through_fused_attention_names_the_cause():
    def compute_attention(inputs):
        return F.scaled_dot_product_attention(*[inputs[None]] * 3)[0]

    with pytest.raises(RuntimeError, match=r"second derivative.*SDPBackend\.MATH"):
        train_players(create_penalized_value(compute_attention), GDA(0.05))
    with sdpa_kernel(SDPBackend.MATH):
        actual = train_players(create_penalized_value(compute_attention), GDA(0.05))
    expected = train_players(create_penalized_value(lambda u: (u @ u.mT / 2).softmax(-1) @ u), GDA(0.05))
    torch.testing.assert_close(actual, expected)


def test_product_is_valid_after_an_evaluation_at_another_point():
    class ProbeCurvature(minmax.Method):
        def move(self, game, state, key):
            value, (gradient,) = game.expand(state.x, state.y, key, "x")
            game.value(state.x + 1, state.y, key)
            return state, {"value": value, "curvature": gradient.product(torch.ones(1))[0]}

    trainer = Trainer(torch.ones(1), torch.ones(1), lambda x, y, _: x**3 @ y, ProbeCurvature(0.1))
    assert trainer.step()["curvature"] == 6
