"""A numerical test of whether autograd can differentiate a custom `autograd.Function`'s backward pass.

The graph cannot tell: a backward pass that detaches its input looks like that of a linear function, such as
gradient reversal, whose second derivative really is zero. So autograd is compared with finite differences.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minmax.adapters.generators import preserve_generators, seed_generators
from minmax.game import compute_gradients, compute_inner_product, convert_to_dense, flatten_tensors

RELATIVE_TOLERANCE = 0.02
MIN_SIGNAL_TO_NOISE = 10  # of a mismatch, to the difference between two finite-difference estimates


def _copy_promoted(value: Any) -> Any:
    """Copy a tensor, in at least float32 if it is floating point."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype
    return value.detach().to(dtype, copy=True)


def _compute_vjp(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: list[Tensor], graph: bool = False
) -> list[Tensor]:
    total = compute_inner_product(outputs, cotangents)
    return convert_to_dense(compute_gradients(total, leaves, graph, retain=True), leaves)


class FunctionCall:
    """One `function.apply` call, as the map from its inputs and output gradients to its input gradients."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function = function
        self._keywords = list(kwargs)
        values = [*args, *kwargs.values()]
        self._indices = [i for i, arg in enumerate(values) if torch.is_tensor(arg) and arg.requires_grad]
        self._values = [value.detach() if torch.is_tensor(value) else value for value in values]

    def is_twice_differentiable(self, with_respect_to_inputs: bool) -> bool:
        """Compare autograd with finite differences, in the inputs or else in the outputs' gradients."""
        inputs = [_copy_promoted(self._values[index]).requires_grad_() for index in self._indices]
        self._device = inputs[0].device
        without_autocast = torch.autocast(self._device.type, enabled=False)
        with preserve_generators(self._device), torch.enable_grad(), without_autocast:
            outputs = self._run_forward(inputs)
            cotangents = [torch.randn_like(output).requires_grad_() for output in outputs]
            gradients = _compute_vjp(outputs, cotangents, inputs, graph=True)
            if not with_respect_to_inputs:
                return self._matches_in_cotangents(inputs, outputs, cotangents, gradients)
            # A relative perturbation stays in the function's domain; an absolute one works near zero.
            relative = [torch.randn_like(tensor) * tensor.detach() for tensor in inputs]
            absolute = [torch.randn_like(tensor) for tensor in inputs]
            return all(self._matches_along(d, inputs, cotangents, gradients) for d in (relative, absolute))

    def _run_forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [_copy_promoted(value) for value in self._values]
        for index, tensor in zip(self._indices, inputs, strict=True):
            values[index] = tensor.clone()  # the function may work in place
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        seed_generators(0, self._device)
        result = self.function.apply(*values[:count], **kwargs)
        outputs = result if isinstance(result, tuple) else [result]
        return [output for output in outputs if torch.is_tensor(output) and output.requires_grad]

    def _matches_in_cotangents(
        self, inputs: list[Tensor], outputs: list[Tensor], cotangents: list[Tensor], gradients: list[Tensor]
    ) -> bool:
        step = 1e-2
        upper, lower = (
            _compute_vjp(outputs, [cotangent.detach() * scale for cotangent in cotangents], inputs)
            for scale in (1 + step, 1 - step)
        )
        estimate = [((a - b) / (2 * step)).nan_to_num(0, 0, 0) for a, b in zip(upper, lower, strict=True)]
        expected = compute_inner_product(estimate, estimate)
        actual = compute_inner_product(_compute_vjp(gradients, estimate, cotangents), cotangents)
        return not (actual - expected).abs() > RELATIVE_TOLERANCE * expected

    def _matches_along(
        self, direction: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor], gradients: list[Tensor]
    ) -> bool:
        epsilon = max(torch.finfo(tensor.dtype).eps for tensor in inputs)
        step = epsilon ** (1 / 3)

        def compute_gradient(distance: float) -> Tensor:
            point = [
                (u + distance * d).detach().requires_grad_() for u, d in zip(inputs, direction, strict=True)
            ]
            return flatten_tensors(_compute_vjp(self._run_forward(point), cotangents, point))

        try:
            upper, lower, far_upper, far_lower = (compute_gradient(step * n) for n in (1, -1, 2, -2))
        except (ValueError, RuntimeError, AssertionError):  # the perturbed inputs are outside the domain
            return True
        estimate = (upper - lower) / (2 * step)
        noise = (estimate - (far_upper - far_lower) / (4 * step)).abs()
        error = estimate - flatten_tensors(_compute_vjp(gradients, direction, inputs))  # by symmetry
        rounding = 16 * epsilon * (upper.abs() + lower.abs()) / step
        is_wrong = (error.abs() > RELATIVE_TOLERANCE * estimate.abs() + rounding) & (estimate != 0)
        # Across a kink, as of ReLU, the estimate depends on the step. A missing term does not.
        is_missing = is_wrong & (error.abs() > MIN_SIGNAL_TO_NOISE * noise)
        if 2 * is_missing.sum() <= is_wrong.sum():
            return True
        # A surrogate gradient can have an asymmetric Jacobian, so confirm without assuming symmetry.
        weights = torch.where(is_missing, error, 0)
        expected = (weights * estimate)[is_missing].sum()
        weighted_rows = _compute_vjp([flatten_tensors(gradients)], [weights], inputs)
        actual = compute_inner_product(weighted_rows, direction)
        return not (actual - expected).abs() > weights.square().sum() / 2
