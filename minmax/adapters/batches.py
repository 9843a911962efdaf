"""The batches of one `Trainer` step, and the game whose oracles average over micro-batches and ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from minmax.adapters.discovery import suspend_observer
from minmax.adapters.distributed import average_over_ranks
from minmax.adapters.generators import get_generator_states, set_generator_states
from minmax.game import Game, Objective, PlayerGradient
from minmax.keys import Key
from minmax.rules import TensorDict

Shard = tuple[Objective, Key]  # an objective on one micro-batch of one rank, with the key of its noise


class BatchSource:
    """Maps each key of a step to `batch`, or to an item of the iterator `batches`.

    With `accumulate`, a batch is a sequence of micro-batches.
    """

    def __init__(self, batch: Any, batches: Iterator[Any] | None, accumulate: bool) -> None:
        if batches is not None and batch is not None:
            raise ValueError("step takes either batch or batches, not both")
        if not isinstance(batches, Iterator | None):
            raise ValueError(
                f"batches must be an iterator that lasts across steps, not {type(batches).__name__}: call "
                "iter() once, before the loop"
            )
        self._batch, self._batches, self._accumulate = batch, batches, accumulate
        self._batches_by_key: dict[Key, Any] = {}
        self.micro_batch: Any = None  # what the next call of a bound function receives
        self.metrics: TensorDict = {}  # what the last call returned

    def bind_function(self, name: str, f: Callable[..., Any]) -> Callable[..., Tensor]:
        """Return `f` as a function that runs on `micro_batch`, and stores its `metrics`."""
        return partial(self._call_function, name, f)

    def _call_function(self, name: str, f: Callable[..., Any], x: Any, y: Any, _: Any) -> Tensor:
        result = f(x, y, self.micro_batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result
        self.metrics = {key: _convert_metric(name, key, metric) for key, metric in result[1].items()}
        return result[0]

    @contextmanager
    def separate_generators(self, device: torch.device) -> Iterator[None]:
        """Let `batches` advance the caller's random generators, which the block seeds and restores."""
        if self._batches is None:
            yield
            return
        self._device, self._generator_states = device, get_generator_states(device)
        try:
            yield
        finally:
            set_generator_states(self._generator_states, device)

    def list_micro_batches(self, key: Key) -> Sequence[Any]:
        """Return the micro-batches of `key`. Equal keys give the same ones."""
        if key not in self._batches_by_key:
            batches = self._batches
            self._batches_by_key[key] = self._batch if batches is None else self._draw_batch(batches)
        batch = self._batches_by_key[key]
        if not self._accumulate:
            return [batch]
        if not isinstance(batch, list | tuple) or not batch:
            raise ValueError(
                "with accumulate=True, a batch must be a non-empty list or tuple of micro-batches"
            )
        return batch

    def _draw_batch(self, batches: Iterator[Any]) -> Any:
        set_generator_states(self._generator_states, self._device)
        try:
            with suspend_observer():  # or else each evaluation would reset the data pipeline's modules
                return next(batches)
        except StopIteration:
            count = len(self._batches_by_key)
            raise ValueError(f"batches ended after {count} of this step's batches: make it endless") from None
        finally:
            self._generator_states = get_generator_states(self._device)


def _convert_metric(function_name: str, name: str, metric: Any) -> Tensor:
    if isinstance(metric, Tensor) and metric.numel() == 1:
        return metric.detach().reshape(()).clone()
    if isinstance(metric, Real):
        return torch.tensor(metric, dtype=torch.float64 if isinstance(metric, float) else None, device="cpu")
    kind = f"a tensor of shape {tuple(metric.shape)}" if isinstance(metric, Tensor) else type(metric).__name__
    raise ValueError(f"the metric {name!r} of {function_name} must be a scalar, not {kind}")


class AveragedGame(Game):
    """The mean of `game` over the micro-batches of `source` and the ranks of the process group `group`.

    Derivatives are computed of `scale` times each objective, and then divided by it. With a `scale`,
    `derivative_sum` is the sum of all of them, and is not finite after an overflow.
    """

    def __init__(self, game: Game, source: BatchSource, group: Any, scale: Tensor | None) -> None:
        super().__init__(game.f, game.x, game.y, game.loss_x, noisy=True)
        self._game, self._source, self._group, self._scale = game, source, group, scale
        self.derivative_sum = torch.zeros((), device="cpu") if scale is None else torch.zeros_like(scale)
        self._evaluations: list[tuple[Tensor, TensorDict]] = []

    def select_metrics(self, value: Tensor) -> TensorDict:
        """Return the metrics of the evaluation that gave `value`, and the latest of any other metric."""
        ordered = sorted(self._evaluations, key=lambda pair: pair[0].data_ptr() == value.data_ptr())
        return {name: metric for _, metrics in ordered for name, metric in metrics.items()}

    def has_finite_values(self) -> bool:
        """Return whether every forward pass gave a finite value. This synchronizes with the device."""
        return all(value.isfinite() for value, _ in self._evaluations)

    def _evaluate_objective(
        self, f: Objective, x: Tensor, y: Tensor, key: Key, players: str, graph: bool
    ) -> tuple[Tensor, list[PlayerGradient]]:
        shards = self._bind_micro_batches(f, key)
        is_averaged = len(shards) > 1 or self._group is not None
        local: dict[str, PlayerGradient] = {}  # with several micro-batches, their graphs are not kept

        def evaluate_shard(objective: Objective, shard_key: Key) -> TensorDict:
            self._source.metrics = {}
            value, gradients = self._game.expand(x, y, shard_key, players, graph, objective)
            terms = {f"metric.{name}": metric for name, metric in self._source.metrics.items()}
            if len(shards) == 1:
                local.update(zip(players, gradients, strict=True))
            if is_averaged:
                terms |= {f"flags.{gradient.player}": self._encode_flags(gradient) for gradient in gradients}
                terms = {name: term.to(value, non_blocking=True) for name, term in terms.items()}
            return terms | {"value": value} | {gradient.player: gradient.g for gradient in gradients}

        def multiply_shard(player: str, v: Tensor, others: str | None, shard: Shard) -> TensorDict:
            if local:
                return {"product": local[player].product(v, others)}
            # On copies, so that the forward pass does not write to the method's state again.
            _, (gradient,) = self._game.expand(x.clone(), y.clone(), shard[1], player, True, shard[0])
            return {"product": gradient.product(v, others)}

        def compute_product(player: str, v: Tensor, others: str | None) -> Tensor:
            idle = self.x.idle, self.y.idle
            product = self._compute_mean(multiply_shard(player, v, others, shard) for shard in shards)
            self.x.idle, self.y.idle = idle  # evaluating again has set those of one shard
            return self._unscale_derivative(product["product"])

        mean = self._compute_mean(evaluate_shard(*shard) for shard in shards)
        value = mean["value"] if self._scale is None else mean["value"] / self._scale
        metrics = {name.removeprefix("metric."): m for name, m in mean.items() if name.startswith("metric.")}
        self._evaluations.append((value.detach(), metrics))
        gradients: list[PlayerGradient] = []
        for name in players:
            player, varying = getattr(self, name), local[name].find_varying_parts() if local else []
            if is_averaged and (graph or any(player.idle)):  # otherwise every parameter has a gradient
                used, varying = (mean[f"flags.{name}"] > 0).tolist()
                player.idle = [not is_used for is_used in used]
            g, product = self._unscale_derivative(mean[name]), partial(compute_product, name)
            gradients.append(_AveragedGradient(self, name, g, [], {}, varying=varying, compute=product))
        return value, gradients

    def _encode_flags(self, gradient: PlayerGradient) -> Tensor:
        """Return two rows: whether each parameter has a gradient on this shard, and whether that varies."""
        used = [not is_idle for is_idle in getattr(self, gradient.player).idle]
        return torch.tensor([used, gradient.find_varying_parts()], device="cpu")

    def _bind_micro_batches(self, f: Objective, key: Key) -> list[Shard]:
        """Return this rank's shards of `f` on the batch of `key`."""

        def evaluate_micro_batch(micro_batch: Any, x: list[Tensor], y: list[Tensor], key: Key) -> Tensor:
            self._source.micro_batch = micro_batch
            return f(x, y, key) if self._scale is None else f(x, y, key) * self._scale

        objectives = [partial(evaluate_micro_batch, batch) for batch in self._source.list_micro_batches(key)]
        rank, size = (0, 1) if self._group is None else (self._group.rank(), self._group.size())
        if len(objectives) * size == 1:
            return [(objectives[0], key)]
        return [(objective, key.fold(-1).fold(i * size + rank)) for i, objective in enumerate(objectives)]

    def _compute_mean(self, shards: Iterator[TensorDict]) -> TensorDict:
        """Average the terms of each name over this rank's `shards`, and then over the ranks."""
        total, count = next(shards), 1
        for terms in shards:
            if terms.keys() != total.keys():
                raise ValueError("an objective must return the same metric names for every micro-batch")
            total, count = {name: term + terms[name] for name, term in total.items()}, count + 1
        mean = {name: term / count for name, term in total.items()} if count > 1 else total
        return mean if self._group is None else average_over_ranks(mean, self._group)

    def _unscale_derivative(self, derivative: Tensor) -> Tensor:
        if self._scale is None:
            return derivative
        derivative = derivative / self._scale
        self.derivative_sum = self.derivative_sum + derivative.sum().float()
        return derivative


@dataclass(eq=False)
class _AveragedGradient(PlayerGradient):
    varying: list[bool] = field(kw_only=True)
    compute: Callable[[Tensor, str | None], Tensor] = field(kw_only=True)

    def find_varying_parts(self) -> list[bool]:
        return self.varying

    def product(self, v: Tensor, players: str | None = None) -> Tensor:
        self.game.calls["hessian"] += 1
        return self.compute(v, players)
