"""Guards for the constructs on which `torch.autograd.grad` silently omits a derivative.

torch has no hook for reentrant checkpoints or custom functions, so this file patches two of its classes
while a `Problem` is open.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from minmax.adapters.double_backward import FunctionCall
from minmax.adapters.patching import ThreadValue, patch_attribute
from minmax.torch_internals import COMPILED_FUNCTION_PACKAGE, get_function_class, pytree

_active_guard = ThreadValue["AutogradGuard"]()
_apply_reentrant_checkpoint = CheckpointFunction.apply


def find_graph_leaves(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Return the leaf tensors that `outputs` can be differentiated with respect to."""
    outputs = [output for output in outputs if output.requires_grad]
    leaves = {output for output in outputs if output.is_leaf}
    pending, visited = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [child for child, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                leaves.add(node.variable)  # type: ignore[attr-defined]
    return leaves


def compute_gradients_by_backward(
    value: Tensor, leaves: list[Tensor], parameters: Iterable[Tensor]
) -> list[Tensor | None]:
    """Differentiate with `backward`, which also reaches parameters that a nested `backward` call handles.

    The pass may write the `.grad` of `parameters` too. Every `.grad` is restored.
    """
    previous = {w: w.grad for w in (*leaves, *parameters, *find_graph_leaves([value]))}
    try:
        for w in previous:
            w.grad = None
        value.backward()
        return [w.grad for w in leaves]
    finally:
        for w, gradient in previous.items():
            w.grad = gradient


class _Guard(Function):
    """A zero that calls `check` when a derivative is required through it, and adds nothing to it."""

    @staticmethod
    def forward(ctx: Any, check: Callable[[], None], *tensors: Tensor) -> Tensor:
        ctx.check = check
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        ctx.check()
        return (None,) * len(ctx.needs_input_grad)


def _require_second_derivative(call: FunctionCall, with_respect_to_inputs: bool) -> None:
    name = call.function.__name__
    if call.function.__module__.startswith(COMPILED_FUNCTION_PACKAGE):
        raise ValueError("a second derivative is required, which torch.compile does not provide")
    with _active_guard.override_value(None):  # the test calls the function, which must not be tested again
        is_valid = call.is_twice_differentiable(with_respect_to_inputs)
    if not is_valid:
        raise ValueError(
            f"a second derivative of the autograd.Function {name} is required, but is missing: write "
            f"{name}.backward with torch operations on its saved inputs or outputs, without "
            "once_differentiable, detach() or NumPy"
        )


def _guard_backward(node: Any, call: FunctionCall, inputs: list[Tensor]) -> None:
    """Make a second derivative through `node` test the function first."""
    with torch.enable_grad():
        input_guard = _Guard.apply(cache(partial(_require_second_derivative, call, True)), *inputs)
    check_cotangents = cache(partial(_require_second_derivative, call, False))

    def attach_guards(gradients: tuple[Any, ...], cotangents: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not torch.is_grad_enabled():  # without create_graph
            return None
        guard = input_guard
        if differentiable := [tensor for tensor in cotangents if tensor is not None and tensor.requires_grad]:
            guard = guard + _Guard.apply(check_cotangents, *differentiable)
        return tuple(g if g is None or g.is_sparse else g + guard.to(g.device) for g in gradients)

    node.register_hook(attach_guards)


class AutogradGuard:
    """Makes derivatives through checkpoints and custom functions correct, or raises an error.

    `needs_backward` is set if a custom function has used one of the players' `parameters` that is not among
    its inputs, as third-party reentrant checkpoints do. Only `Tensor.backward` gives such a gradient.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.needs_backward = False
        self._parameters = set(parameters)
        self._function_inputs: list[set[Tensor]] = []  # of each custom forward pass in progress
        self._unverified_calls: list[FunctionCall] = []
        self._is_transformed = False
        self._pending_node: Any = None  # of the custom function whose `forward` is about to be called
        self._forward_patch = ExitStack()

    @contextmanager
    def install_patches(self) -> Iterator[None]:
        """Intercept this thread's checkpoints and custom functions for the length of the block."""
        with (
            _active_guard.override_value(self),
            torch.autograd.set_multithreading_enabled(False),  # so that a GPU recomputes in this thread too
            patch_attribute(CheckpointFunction, "apply", _apply_checkpoint),
            patch_attribute(BackwardCFunction, "__init__", _initialize_node),
            self._forward_patch,
        ):
            yield

    def observe_module(self, module: nn.Module) -> None:
        """Record that `module` is about to be called."""
        if self._function_inputs:
            used = self._parameters.intersection(w for w in module.parameters() if w.requires_grad)
            self.needs_backward |= not used <= self._function_inputs[0]

    def _run_checkpoint(self, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        """Run a reentrant checkpoint as a non-reentrant one, which has the same gradients."""
        if any(torch.is_tensor(arg) and arg.requires_grad for arg in args):
            return checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state, early_stop=False
            )
        outputs = function(*args)
        tensors = [output for output in pytree.tree_leaves(outputs) if torch.is_tensor(output)]
        if torch.is_grad_enabled() and self._parameters & find_graph_leaves(tensors):
            raise ValueError(
                "a reentrant checkpoint has no input that requires grad, so the parameters inside it get no "
                "gradient: pass use_reentrant=False"
            )
        return pytree.tree_map_only(Tensor, Tensor.detach, outputs)

    def verify_transformed_calls(self) -> None:
        """Require a second derivative of each custom function that `torch.func` has differentiated."""
        while self._unverified_calls:
            call = self._unverified_calls.pop()
            for with_respect_to_inputs in (True, False):
                _require_second_derivative(call, with_respect_to_inputs)

    def _run_forward(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the `forward` of the pending node's function, and guard its backward pass."""
        node, self._pending_node = self._pending_node, None
        self._forward_patch.close()
        function, was_transformed = get_function_class(node), self._is_transformed
        arguments = args[1:] if args and args[0] is node else args
        inputs = [a for a in (*arguments, *kwargs.values()) if torch.is_tensor(a) and a.requires_grad]
        with ExitStack() as stack:
            if not issubclass(function, Function):  # a wrapper of `torch.func.grad`, which bypasses hooks
                self._is_transformed = True
                stack.callback(setattr, self, "_is_transformed", was_transformed)
                return forward(*args, **kwargs)
            if inputs:
                call = FunctionCall(function, arguments, kwargs)
                _guard_backward(node, call, inputs)
                if was_transformed:
                    self._unverified_calls.append(call)
            self._function_inputs.append(set(inputs))
            stack.callback(self._function_inputs.pop)
            return forward(*args, **kwargs)


def _apply_checkpoint(*args: Any) -> Any:
    guard = _active_guard.value
    return guard._run_checkpoint(*args) if guard else _apply_reentrant_checkpoint(*args)


def _initialize_node(node: Any) -> None:
    """Intercept the `forward` call that follows the creation of `node`, to see its arguments.

    Patching `Function.apply` instead would miss aliases such as `swish = Swish.apply`.
    """
    guard, function = _active_guard.value, get_function_class(node)
    if not guard or function in (None, _Guard) or not torch.is_grad_enabled():
        return
    forward = function.forward

    @wraps(forward)
    def dispatch_forward(*args: Any, **kwargs: Any) -> Any:
        guard = _active_guard.value  # of the calling thread
        if guard and get_function_class(guard._pending_node) is function:
            return guard._run_forward(forward, args, kwargs)
        return forward(*args, **kwargs)

    guard._pending_node = node
    guard._forward_patch.enter_context(patch_attribute(function, "forward", staticmethod(dispatch_forward)))
