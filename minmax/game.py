"""The game min_x max_y f(x, y), as the oracles that a method may call.

Methods see each player as one flat vector, and a batch as a `Key`: equal keys give equal batches and noise.
Derivatives come from plain autograd, so f may itself call `torch.autograd.grad`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minmax.keys import Key
from minmax.rules import Rule, TensorDict

Objective = Callable[[list[Tensor], list[Tensor], Key], Tensor]
TensorsByPlayer = dict[str, list[Tensor]]


class Player:
    """The map between a player's flat vector and the tensors that f takes.

    Args:
        shapes: of the tensors, in the order of the flat vector.
        project: maps a flat vector to the feasible set.

    Attributes:
        idle: for each tensor, whether its last gradient was missing, as when `.grad` is None.
        max_grad_norm: a gradient with a larger norm is scaled down to it before an update.
        optimizer: if set, `run_optimizer` replaces the method's learning rate.
    """

    max_grad_norm: float | None = None
    optimizer: torch.optim.Optimizer | None = None

    def __init__(
        self, shapes: Iterable[Sequence[int]], project: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.project = project
        self.idle = [False] * len(self.shapes)

    def find_idle(self, g: Tensor) -> list[bool]:
        """Return which tensors a step along `g` skips: the idle ones to which the method added no term."""
        if not any(self.idle):
            return self.idle
        return [is_idle and not part.any() for is_idle, part in zip(self.idle, self.split(g), strict=True)]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of `flat` with the tensors' shapes."""
        parts = flat.split_with_sizes(self.sizes) if len(self.sizes) > 1 else [flat]
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def clip_gradient(self, g: Tensor) -> Tensor:
        """Limit the norm of `g` to `max_grad_norm`, by the formula of `torch.nn.utils.clip_grad_norm_`."""
        if self.max_grad_norm is None:
            return g
        return g * (self.max_grad_norm / (g.norm() + 1e-6)).clamp(max=1)

    def run_optimizer(
        self, flat: Tensor, g: Tensor, sign: int, rule: Rule, memory: TensorDict
    ) -> tuple[Tensor, TensorDict]:
        """Return `flat` and `memory` after a step of `optimizer` against (`sign` −1) or along (+1) `g`."""
        raise NotImplementedError

    def apply_projection(self, flat: Tensor) -> Tensor:
        """Project `flat` onto the feasible set."""
        return self.project(flat) if self.project else flat

    def load_parameters(self, flat: Tensor) -> list[Tensor]:
        """Return tensors that hold `flat`, to differentiate with respect to."""
        return [part.detach().requires_grad_() for part in self.split(flat)]


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Concatenate `tensors` into one vector."""
    parts = [tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def compute_inner_product(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """Compute Σ a · b differentiably. Passing b as `grad_outputs` instead would make torch import SymPy."""
    with torch.enable_grad():
        first, *rest = ((u * v).sum() for u, v in zip(a, b, strict=True))
        return sum(rest, first)


def compute_gradients(output: Tensor, leaves: list[Tensor], graph: bool, retain: bool) -> list[Tensor | None]:
    """Return ∂output/∂leaf for each leaf, or None if it is frozen or `output` does not depend on it.

    `graph` makes the result differentiable, and `retain` keeps the graph of `output`.
    """
    trainable = [leaf for leaf in leaves if leaf.requires_grad]
    if not output.requires_grad or not trainable:
        return [None] * len(leaves)
    gradients = iter(
        torch.autograd.grad(output, trainable, retain_graph=retain, create_graph=graph, allow_unused=True)
    )
    return [next(gradients) if leaf.requires_grad else None for leaf in leaves]


def convert_to_dense(gradients: list[Tensor | None], leaves: list[Tensor]) -> list[Tensor]:
    """Replace missing gradients by zeros, and the sparse gradients of embeddings by dense ones."""
    pairs = zip(gradients, leaves, strict=True)
    return [torch.zeros_like(leaf) if g is None else g.to_dense() for g, leaf in pairs]


def _select_attention_kernel(twice_differentiable: bool) -> AbstractContextManager[Any]:
    """Fused attention has no second derivative. Backward passes need this too: checkpoints rerun in them."""
    return sdpa_kernel(SDPBackend.MATH) if twice_differentiable else nullcontext()


@dataclass
class Game:
    """The objectives and players of min_x max_y f(x, y), with a count of the calls to each oracle."""

    f: Objective
    x: Player
    y: Player
    loss_x: Objective | None = None  # what x descends, where that is not f
    evaluation_objective: Objective | None = None  # f as an acceptance test measures it, as without dropout
    noisy: bool = False  # whether the objectives depend on the key
    eager: bool = True  # False while a step is traced: control flow may not then depend on data
    calls: dict[str, int] = field(default_factory=lambda: {"value": 0, "gradient": 0, "hessian": 0})

    def value(self, x: Tensor, y: Tensor, key: Key) -> Tensor:
        """Return f at the flat vectors `x` and `y`, on the batch of `key`."""
        self.calls["value"] += 1
        return self._evaluate_objective(self.evaluation_objective or self.f, x, y, key, "", graph=False)[0]

    def gradient(self, x: Tensor, y: Tensor, key: Key, players: str) -> list[Tensor]:
        """Return the value, then the gradient of each of `players` ("x", "y" or "xy") on its objective."""
        value, gradients = self.expand(x, y, key, players, graph=False)
        return [value] + [gradient.g for gradient in gradients]

    def expand(
        self, x: Tensor, y: Tensor, key: Key, players: str, graph: bool = True, f: Objective | None = None
    ) -> tuple[Tensor, list["PlayerGradient"]]:
        """Compute gradients that can also give Hessian-vector products.

        Args:
            x, y: the point, as flat vectors.
            key: selects the batch and the noise.
            players: "x", "y" or "xy".
            graph: keep what Hessian-vector products need.
            f: one objective for all `players`, in place of each one's own.

        Returns:
            The value, and a `PlayerGradient` for each of `players`.
        """
        if f is None and self.loss_x and players == "xy":
            _, gradients_x = self.expand(x, y, key, "x", graph)
            value, gradients_y = self.expand(x, y, key, "y", graph)
            return value, gradients_x + gradients_y
        self.calls["gradient"] += len(players)
        own_objective = self.loss_x if players == "x" else None
        return self._evaluate_objective(f or own_objective or self.f, x, y, key, players, graph)

    def _evaluate_objective(
        self, f: Objective, x: Tensor, y: Tensor, key: Key, players: str, graph: bool
    ) -> tuple[Tensor, list["PlayerGradient"]]:
        with torch.enable_grad(), _select_attention_kernel(graph):
            leaves = {"x": self.x.load_parameters(x), "y": self.y.load_parameters(y)}
            value = f(leaves["x"], leaves["y"], key)
            remaining = iter(self._differentiate_value(value, players, leaves, graph) if players else ())
            gradients = []
            for player in players:
                parts = convert_to_dense([next(remaining) for _ in leaves[player]], leaves[player])
                g = flatten_tensors([part.detach() for part in parts] if graph else parts)
                gradients.append(PlayerGradient(self, player, g, parts, leaves))
        return value.detach(), gradients

    def _differentiate_value(
        self, value: Tensor, players: str, leaves: TensorsByPlayer, graph: bool
    ) -> list[Tensor | None]:
        return compute_gradients(value, [w for p in players for w in leaves[p]], graph, retain=graph)


@dataclass(eq=False)
class PlayerGradient:
    """One player's gradient g at one point on one batch, with the graph that differentiates it again."""

    game: Game
    player: str
    g: Tensor
    parts: list[Tensor]
    leaves: TensorsByPlayer
    refresh_graph: Callable[[], None] | None = None  # evaluates again if the graph's tensors have changed

    def find_varying_parts(self) -> list[bool]:
        """Return, for each tensor of the player, whether its gradient depends on the point."""
        return [part.requires_grad for part in self.parts]

    def mask_unused_parameters(self, v: Tensor) -> Tensor:
        """Return `v` with zeros on the tensors whose gradient is constant, such as unused parameters."""
        if all(varying := self.find_varying_parts()):
            return v
        pairs = zip(getattr(self.game, self.player).split(v), varying, strict=True)
        return flatten_tensors(part * is_varying for part, is_varying in pairs)

    def product(self, v: Tensor, players: str | None = None) -> Tensor:
        """Return ∇(g · v) with respect to `players`; by default the player's own Hessian block times `v`."""
        if self.refresh_graph:
            self.refresh_graph()
        self.game.calls["hessian"] += 1
        leaves = [w for p in players or self.player for w in self.leaves[p]]
        derivative = compute_inner_product(self.parts, getattr(self.game, self.player).split(v.detach()))
        with _select_attention_kernel(twice_differentiable=True):
            gradients = compute_gradients(derivative, leaves, graph=False, retain=True)
        return flatten_tensors(convert_to_dense(gradients, leaves))
