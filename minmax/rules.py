"""Update rules: how a gradient becomes a direction.

A rule is a pure function of the gradient and its own state. `torch.optim` updates in place, which would
rule out undoing a step, differentiating through it, and batching it over seeds.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from minmax import checks

TensorDict = dict[str, Tensor]


class Rule(ABC):
    """x moves by −lr · direction and y by +lr · direction.

    A rule is elementwise. Each tensor of its state is a scalar, or has the shape of the gradient.
    """

    def init(self, weights: Tensor) -> TensorDict:
        """Return the initial state for the flat vector `weights`."""
        return {}

    @abstractmethod
    def compute_direction(self, g: Tensor, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        """Return the direction for the gradient `g`, and the state that follows `memory`."""


def apply_rule(
    rule: Rule, g: Tensor, memory: TensorDict, sizes: list[int], idle: list[bool]
) -> tuple[Tensor, TensorDict]:
    """Apply `rule` to the flat gradient `g` of parameters with `sizes`, skipping the `idle` ones.

    As in `torch.optim`, an idle parameter has direction zero and keeps its state. Each scalar of the state,
    such as Adam's bias correction, then becomes a vector with one element per parameter.
    """
    if not memory or (len(sizes) == 1 and not idle[0]):
        return rule.compute_direction(g, memory)
    if not any(idle) and all(tensor.shape != (len(sizes),) for tensor in memory.values()):
        return rule.compute_direction(g, memory)
    scalar_names = [name for name, tensor in rule.init(g.detach()[:1]).items() if not tensor.dim()]
    scalars = {name: memory[name].expand(len(sizes)) for name in scalar_names}
    signatures = list(zip(idle, *(tensor.tolist() for tensor in scalars.values()), strict=True))
    offsets = [0, *accumulate(sizes)]
    directions, states = [], []
    # Adjacent parameters with equal scalars share one call of the rule.
    for (is_idle, *_), group in groupby(range(len(sizes)), key=signatures.__getitem__):
        indices = list(group)
        span = slice(offsets[indices[0]], offsets[indices[-1] + 1])
        state = {
            name: scalars[name][indices[0]] if name in scalars else memory[name][span] for name in memory
        }
        direction, state = (g[span], state) if is_idle else rule.compute_direction(g[span], state)
        directions.append(direction)
        states.append(state | {name: state[name].expand(len(indices)) for name in scalars})
    next_memory = {name: torch.cat([state[name] for state in states]) for name in memory}
    if len(sizes) == 1:
        next_memory |= {name: next_memory[name][0] for name in scalars}
    return torch.cat(directions), next_memory


def _divide_by_sqrt(numerator: Tensor, v: Tensor, scale: Tensor | float, eps: Tensor | float) -> Tensor:
    """Compute numerator / (scale · √v + eps), in one new tensor unless it will be differentiated."""
    if v.requires_grad:
        # The root has no derivative at 0, which an unrolled step meets wherever a gradient vanishes.
        return numerator / ((v + 1e-30).sqrt() * scale + eps)
    denominator = v.sqrt().mul_(scale).add_(eps)
    return torch.div(numerator, denominator, out=denominator)


@dataclass(frozen=True)
class SGD(Rule):
    """The gradient itself."""

    def compute_direction(self, g: Tensor, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        return g, memory


@dataclass(frozen=True)
class Adam(Rule):
    """m̂ / (√v̂ + eps), with m̂ and v̂ the bias-corrected running means of g and g²."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            checks.check_number("betas", beta, "[0, 1)")
        checks.check_number("eps", self.eps)

    def init(self, weights: Tensor) -> TensorDict:
        shapes = {"m": weights.shape, "v": weights.shape, "c1": (), "c2": ()}
        return {name: weights.new_zeros(shape) for name, shape in shapes.items()}

    def compute_direction(self, g: Tensor, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        beta1, beta2 = self.betas
        m = torch.lerp(memory["m"], g, 1 - beta1)
        v = (beta2 * memory["v"]).addcmul_(g, g, value=1 - beta2)
        # The corrections 1 − βⁿ are running means of 1. Both go in the denominator, to save passes.
        c1, c2 = beta1 * memory["c1"] + (1 - beta1), beta2 * memory["c2"] + (1 - beta2)
        return _divide_by_sqrt(m, v, c1 / c2.sqrt(), self.eps * c1), {"m": m, "v": v, "c1": c1, "c2": c2}


@dataclass(frozen=True)
class Adagrad(Rule):
    """g / (√(initial + Σ g²) + eps): a positive-definite preconditioner, as CESP requires."""

    initial: float = 0.1
    eps: float = 1e-10

    def __post_init__(self) -> None:
        checks.check_number("initial", self.initial, "[0, inf)")
        checks.check_number("eps", self.eps)

    def init(self, weights: Tensor) -> TensorDict:
        return {"sum": torch.full_like(weights, self.initial)}

    def compute_direction(self, g: Tensor, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        total = torch.addcmul(memory["sum"], g, g)
        return _divide_by_sqrt(g, total, 1, self.eps), {"sum": total}


@dataclass(frozen=True)
class Optimistic(Rule):
    """2d(t) − d(t−1) for the directions d of another rule. d(−1) = d(0), so the first step is a plain one."""

    rule: Rule

    def init(self, weights: Tensor) -> TensorDict:
        started = weights.new_zeros((), dtype=torch.bool)
        return self.rule.init(weights) | {"last": torch.zeros_like(weights), "started": started}

    def compute_direction(self, g: Tensor, memory: TensorDict) -> tuple[Tensor, TensorDict]:
        d, inner_memory = self.rule.compute_direction(g, memory)
        extrapolated = torch.where(memory["started"], 2 * d - memory["last"], d)
        return extrapolated, inner_memory | {"last": d, "started": torch.ones_like(memory["started"])}
