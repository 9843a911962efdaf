"""The private PyTorch APIs that minmax uses. No other module refers to one."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "TorchDispatchMode", "pytree"]

COMPILED_FUNCTION_PACKAGE = "torch._functorch._aot_autograd"  # defines the autograd nodes of torch.compile
COMPILED_MODULE_PREFIX = "_orig_mod."  # torch.compile inserts this into parameter names
MODULE_CALL_ATTRIBUTE = "_call_impl"
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default

call_module = nn.Module._call_impl
copy_tensors = torch._foreach_copy_
get_version = attrgetter("_version")  # the counter that in-place operations on a tensor increment
is_functorch_active = torch._C._are_functorch_transforms_active


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def run_backward(value: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
    """Compute `torch.autograd.grad` without its checks, which take a tenth of a small problem's step."""
    engine: Any = torch.autograd.Variable._execution_engine
    outputs, cotangents = (value,), (torch.ones_like(value),)
    return list(engine.run_backward(outputs, cotangents, False, False, tuple(leaves), allow_unreachable=True))


def broadcast_buffers(replica: nn.parallel.DistributedDataParallel) -> None:
    """Copy the buffers of rank 0 to every rank, if a forward pass of `replica` would."""
    if replica.will_sync_module_buffers():
        replica._sync_buffers()


def get_registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the mutable mappings that hold the parameters and the buffers of `module`."""
    return module._parameters, module._buffers


def get_function_class(node: Any) -> Any:
    """Return the `autograd.Function` whose backward pass `node` runs, or None."""
    return getattr(node, "_forward_cls", None)


def is_mutating_operator(target: Any) -> bool:
    """Return whether `target` is an operator that writes to one of its arguments."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute inputs @ weight.T + bias with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def create_tracer(function: Callable[..., Any], rewrites: Any, allow_constants: bool) -> Callable[..., Any]:
    """Return a function that traces `function` on fake tensors, beside real ones if `allow_constants`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, rewrites, tracing_mode="fake", _allow_non_fake_inputs=allow_constants)


def get_materialize_operator() -> Callable[..., Tensor]:
    """Return the operator (tensor, strides) that makes Inductor store a tensor instead of recomputing it."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order


def compile_with_inductor(module: Any, inputs: Sequence[Tensor], config: dict[str, Any]) -> Any:
    """Compile the graph `module` for the shapes of `inputs`, with the Inductor settings in `config`."""
    from torch._inductor import standalone_compile

    options = {"config_patches": config}
    return standalone_compile(module, list(inputs), dynamic_shapes="from_example_inputs", options=options)
