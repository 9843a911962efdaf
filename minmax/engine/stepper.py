"""Advancing one or several runs by a method's step, eagerly or through a traced graph."""

import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor

from minmax.game import Game
from minmax.keys import Key
from minmax.methods.base import Info, Method, State
from minmax.torch_internals import copy_tensors, pytree

Engine = Literal["eager", "traced", "compiled"]
ENGINES = get_args(Engine)
FlatStep = Callable[..., Sequence[Tensor]]


class CompileWarning(UserWarning):
    """The step runs on a slower engine than the requested one."""


def has_compiler() -> bool:
    """Return whether the C++ compiler that Inductor uses is installed."""
    return shutil.which(os.environ.get("CXX", "g++")) is not None


class Stepper:
    """Holds the `state` of several runs, along the first axis of every tensor, and steps them together.

    Iteration t of a run draws from `Key.from_tensors(key, t)`, with its element of `keys`. `game` receives
    `data`, which is an input of the graph rather than a constant, so that the compiler need not hash it.
    If tracing or compilation fails, a `CompileWarning` gives the cause and `engine` names the fallback.
    Without `report` a graph computes no metrics. Without `vmap` each run is a separate shard, and on a GPU
    the shards run concurrently. With `allow_constants` a graph may hold tensors that the step refers to.
    """

    def __init__(
        self,
        method: Method,
        game: Callable[[Tensor], Game],
        data: Tensor,
        state: State,
        keys: Tensor,
        engine: Engine,
        report: bool = True,
        vmap: bool = True,
        allow_constants: bool = False,
    ) -> None:
        self._method, self._create_game, self._data, self._report = method, game, data, report
        self.engine, self._vmap = engine, vmap and len(keys) > 1
        self._allow_constants = allow_constants
        self.calls: dict[str, int] = {}  # oracle calls per run and step
        self._metric_names: list[str] = []
        leaves, self._tree_spec = pytree.tree_flatten(state)
        self._leaf_count = len(leaves)
        self._step_function = self._build_step_function([*leaves, keys])
        self._shards = self._split_shards([*leaves, keys])
        self._cuda_graph = self._capture_cuda_graph() if keys.is_cuda and self.engine != "eager" else None

    def _split_shards(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Return each shard's inputs, cloned because the tracer merges inputs that are the same tensor."""
        indices = [slice(None)] if self._vmap else range(len(tensors[0]))
        return [[tensor[index].clone() for tensor in tensors] for index in indices]

    def _join_shards(self, shards: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Return new tensors, with the runs along their first axis."""
        return [(torch.cat if self._vmap else torch.stack)(parts) for parts in zip(*shards, strict=True)]

    def _run_method_step(self, *inputs: Tensor) -> Sequence[Tensor]:
        *leaves, key, data = inputs
        state, game = pytree.tree_unflatten(leaves, self._tree_spec), self._create_game(data)
        game.eager = self.engine == "eager"
        next_state, info = self._method.step(game, state, Key.from_tensors(key, state.t))
        info = info if self._report else {}
        self.calls, self._metric_names = game.calls, list(info)
        return [*self._tree_spec.flatten_up_to(next_state), *info.values()]

    def _build_step_function(self, tensors: list[Tensor]) -> FlatStep:
        """Return the step of one shard on `self.engine`, or on the next slower engine that works."""
        if self.engine == "eager":
            self._vmap = False
            return self._run_method_step
        from minmax.engine import graph  # the tracer takes a second to import

        inputs, is_compiled = [*self._split_shards(tensors)[0], self._data], self.engine == "compiled"
        run_inputs = [*(tensor[0] for tensor in inputs[:-1]), self._data] if self._vmap else inputs
        trace_step = partial(graph.trace_step, allow_constants=self._allow_constants)
        fallback: Engine = "eager"  # for data-dependent control flow, or a learning rate schedule
        try:
            module = trace_step(lambda *args: self._run_method_step(*args), run_inputs)
            if self._vmap:
                batched = torch.vmap(module, in_dims=(*[0] * len(tensors), None))
                module = trace_step(lambda *args: [out.contiguous() for out in batched(*args)], inputs)
            if inputs[0].is_cpu:
                module = trace_step(module, inputs, graph.get_cpu_matmul_rewrites(fused=is_compiled))
            if not is_compiled:
                return graph.fold_constants(module).forward
            fallback = "traced"  # for a compiler that is too old, or missing Python headers
            return graph.compile_graph(module, inputs)
        except Exception as error:
            stage = "Tracing" if fallback == "eager" else "Compilation"
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"{stage} failed ({cause}); using the {fallback} engine.", CompileWarning, 1)
        self.engine = fallback
        return self._build_step_function(tensors)

    @torch.no_grad()
    def _capture_cuda_graph(self) -> tuple[torch.cuda.CUDAGraph, list[Tensor]] | None:
        """Capture one in-place step of every shard. Return the graph and the tensors of its metrics."""
        streams, leaf_count = [torch.cuda.Stream() for _ in self._shards], self._leaf_count

        def run_shards(update_state: bool) -> list[Tensor]:
            main_stream, metrics = torch.cuda.current_stream(), []
            for stream, shard in zip(streams, self._shards, strict=True):
                stream.wait_stream(main_stream)
                with torch.cuda.stream(stream):
                    outputs = self._step_function(*shard, self._data)
                    metrics.append([value.clone() for value in outputs[leaf_count:]])  # may alias the state
                    if update_state:
                        copy_tensors(shard[:leaf_count], list(outputs[:leaf_count]))
            for stream in streams:
                main_stream.wait_stream(stream)
            return self._join_shards(metrics)

        for _ in range(2):  # libraries allocate and tune on first use, which capture forbids
            run_shards(update_state=False)
        try:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                return graph, run_shards(update_state=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warnings.warn(f"The step could not be captured in a CUDA graph: {error}", CompileWarning, 1)
            return None

    @torch.no_grad()
    def run_step(self) -> Info:
        """Run one iteration of every run, and return metrics that are valid until the next call."""
        if self._cuda_graph:
            graph, metrics = self._cuda_graph
            graph.replay()
        else:
            outputs = [self._step_function(*shard, self._data) for shard in self._shards]
            for shard, output in zip(self._shards, outputs, strict=True):
                shard[: self._leaf_count] = output[: self._leaf_count]
            metrics = self._join_shards([output[self._leaf_count :] for output in outputs])
        return dict(zip(self._metric_names, metrics, strict=True))

    def load_state(self, state: State, keys: Tensor) -> None:
        """Replace `state` and `keys` by those of other runs of the same shape, without tracing again."""
        shards = self._split_shards([*self._tree_spec.flatten_up_to(state), keys])
        if self._cuda_graph:  # a captured graph reads fixed addresses
            for target, source in zip(self._shards, shards, strict=True):
                copy_tensors(target, source)
        else:
            self._shards = shards

    def get_state(self) -> State:
        """Return a snapshot that later steps do not change."""
        leaves = self._join_shards([shard[: self._leaf_count] for shard in self._shards])
        return pytree.tree_unflatten(leaves, self._tree_spec)
