"""Tracing a step into a graph of tensor operations, and the rewrites that make the graph cheaper."""

import logging
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from minmax import torch_internals
from minmax.torch_internals import OpOverload, TorchDispatchMode

aten = torch.ops.aten
FILL_OPERATORS = (aten.ones_like.default, aten.zeros_like.default, aten.new_zeros.default)
MAX_THIN_DIMENSION = 8  # a matrix product with a dimension this small is memory-bound

# oneDNN's product as a custom operator, because Inductor accepts the original only with constant weights.
_library = torch.library.Library("minmax", "DEF")
_library.define("linear(Tensor a, Tensor w, Tensor? bias) -> Tensor")
_library.impl("linear", lambda a, w, bias: a.new_empty(len(a), len(w)), "Meta")
_library.impl("linear", torch_internals.run_onednn_linear, "CPU")


def trace_step(
    step: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    rewrites: Any = None,
    allow_constants: bool = False,
) -> GraphModule:
    """Trace `step` with its derivatives, at the shapes of `inputs` and with `rewrites` by operator.

    Common subexpressions are eliminated, so a batch or forward pass that oracle calls share runs once.
    With `allow_constants`, `step` may read tensors other than `inputs`, which the graph then holds.
    """
    trace = partial(torch_internals.create_tracer, allow_constants=allow_constants)
    module = trace(step, rewrites)(*inputs)
    if _has_mutation(module):
        module = trace(torch.func.functionalize(module), rewrites)(*inputs)
    if _has_mutation(module):
        raise RuntimeError("the step writes to a tensor that it did not create")
    graph = module.graph
    nodes_by_expression: dict[str, Node] = {}
    for node in graph.nodes:
        if node.target in (aten.view.default, torch_internals.UNSAFE_VIEW):
            node.target = aten.reshape.default  # later rewrites may change the strides
        if (source := _find_identity_source(node)) is not None:
            for user in list(node.users):
                replacements = {argument: argument for argument in user.all_input_nodes} | {node: source}
                user.args, user.kwargs = map_arg((user.args, user.kwargs), replacements.__getitem__)
        elif node.op == "call_function":
            equivalent = nodes_by_expression.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if equivalent is not node:
                node.replace_all_uses_with(equivalent)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _has_mutation(module: GraphModule) -> bool:
    return any(torch_internals.is_mutating_operator(node.target) for node in module.graph.nodes)


def _find_identity_source(node: Node) -> Any:
    """Return the argument that `node` returns unchanged, as with a factor or exponent of 1, or None."""
    if node.target in (aten.detach.default, aten.alias.default):
        return node.args[0]
    if node.target is torch_internals.TO_COPY and isinstance(node.args[0], int | float):
        return node.args[0]  # vmap converts a number to a CPU tensor, which a CUDA graph should not read
    if node.target in (aten.mul.Tensor, aten.mul.Scalar, aten.pow.Tensor_Scalar):
        is_commutative = node.target is not aten.pow.Tensor_Scalar
        for operand, other in [node.args, node.args[::-1]] if is_commutative else [node.args]:
            if isinstance(operand, Node) and _is_one(other):
                before, after = operand.meta["val"], node.meta["val"]
                if (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device):
                    return operand
    return None


def _is_one(value: Any) -> bool:
    if not isinstance(value, Node):
        return bool(value == 1)
    if value.target in (aten.reshape.default, aten.expand.default):
        return _is_one(value.args[0])
    is_zeroth_power = value.target is aten.pow.Tensor_Scalar and value.args[1] == 0
    return bool(is_zeroth_power) or value.target is aten.ones_like.default


def fold_constants(module: GraphModule) -> GraphModule:
    """Precompute the nodes that depend on no input's values, such as the seed of a backward pass."""

    def get_constant(node: Node) -> Tensor:
        if node.op == "get_attr":
            return getattr(module, str(node.target))
        like = node.meta["val"]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and isinstance(node.meta["val"], Tensor):
            has_constant_inputs = {source.op for source in node.all_input_nodes} == {"get_attr"}
            is_random = torch.Tag.nondeterministic_seeded in node.target.tags
            if node.target in FILL_OPERATORS or (has_constant_inputs and not is_random):
                args, kwargs = map_arg((node.args, node.kwargs), get_constant)
                module.register_buffer(node.name, node.target(*args, **kwargs))
                node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def get_cpu_matmul_rewrites(fused: bool) -> dict[Any, Callable[..., Tensor]]:
    """Return rewrites of matrix products for x86.

    With AVX-512 they use oneDNN, which is up to twice as fast as the default, MKL. With AVX2, MKL is faster.
    If a compiler follows (`fused`), thin products become sums that it can merge with their neighbours.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    if not torch.backends.mkldnn.is_available() or "AVX" not in capability:
        return {}

    def multiply_matrices(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        (m, k), n = a.shape, b.shape[1]
        if a.dtype != torch.float32 or (min(m, k, n) <= MAX_THIN_DIMENSION and not fused):
            return NotImplemented
        if min(m, k, n) > MAX_THIN_DIMENSION:
            if capability != "AVX512":
                return NotImplemented
            # oneDNN copies a transposed left factor, so transpose the product if that copies less.
            if bias is None and not a.is_contiguous() and n * (k + m) < m * k:
                return multiply_matrices(b.T, a.T).T
            return torch.ops.minmax.linear(a.contiguous() if fused else a, b.T, bias)
        if k <= MAX_THIN_DIMENSION:
            result = sum((a[:, i, None] * b[i] for i in range(1, k)), a[:, :1] * b[0])
        elif n <= MAX_THIN_DIMENSION:
            result = torch.stack([(a * b[:, j]).sum(1) for j in range(n)], 1)
        else:
            result = torch.stack([(a[i, :, None] * b).sum(0) for i in range(m)])
        return result if bias is None else result + bias

    def multiply_add(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
        return NotImplemented if scales or bias.dim() != 1 else multiply_matrices(a, b, bias)

    return {
        aten.mm.default: multiply_matrices,
        aten.addmm.default: multiply_add,
        aten.convolution_backward.default: _rewrite_transposed_backward,
    }


def _rewrite_transposed_backward(g: Tensor, h: Tensor, w: Tensor, biases: Any, *options: Any) -> Any:
    """Compute a transposed convolution's gradients by regular convolutions, which are faster in oneDNN."""
    stride, padding, dilation, transposed, _, groups, output_mask = options
    if not transposed:
        return NotImplemented
    options = stride, padding, dilation, False, [0] * len(stride), groups
    input_gradient = aten.convolution(g, w, None, *options) if output_mask[0] else None
    weight_gradient = None
    if output_mask[1]:
        weight_gradient = aten.convolution_backward(h, g, w, None, *options, [False, True, False])[1]
    return input_gradient, weight_gradient, g.sum([0, *range(2, g.dim())]) if output_mask[2] else None


class FastMatmulMode(TorchDispatchMode):
    """Applies the matrix product rewrites of a traced step to eager code."""

    def __init__(self) -> None:
        super().__init__()
        self.rewrites = get_cpu_matmul_rewrites(fused=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.mm.default, aten.addmm.default) and self.rewrites and args[0].is_cpu:
            result = self.rewrites[func](*args, **kwargs or {})
            if result is not NotImplemented:
                return result.contiguous()
        return func(*args, **kwargs or {})


def compile_graph(module: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Fuse the graph with Inductor, whose cache on disk makes a second compilation take seconds."""
    # By default Inductor repeats the update of a flat vector for each layer that is split from it, and
    # computes Adam's moments once for the update and again for the output. So those are materialized.
    materialize = torch_internals.get_materialize_operator()
    graph = module.graph
    splits = graph.find_nodes(op="call_function", target=aten.split_with_sizes.default)
    shared = [node for node in graph.output_node().all_input_nodes if len(node.users) > 1]
    for flat in dict.fromkeys([*(split.args[0] for split in splits), *shared]):
        if flat.op != "placeholder" and flat.meta["val"].dim():
            with graph.inserting_after(flat):
                materialized = graph.call_function(materialize, (flat, flat.meta["val"].stride()))
            flat.replace_all_uses_with(materialized, partial(operator.is_not, materialized))
    module.recompile()
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # full float32 is intended
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of no CUDA on a CPU
    config = {
        "realize_opcount_threshold": 8,  # inlining the random hashes any deeper quadruples the compile time
        "deterministic": inputs[0].is_cuda,  # otherwise reductions are selected by timing
        "size_asserts": False,
    }
    if inputs[0].is_cpu:
        config["compile_threads"] = 1  # the workers already fill the cores
    return torch_internals.compile_with_inductor(module, inputs, config)
