"""The base classes of experiments. An instance is a variant: a method with all the settings of a run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from minmax import AcceptReject, checks
from minmax.curvature import Lanczos
from minmax.experiments.data import STAND_IN, Data
from minmax.game import Game
from minmax.keys import Key
from minmax.methods.base import Method, State, check_method

Checks = Iterator[tuple[str, bool]]  # the parts of a record that must agree, and whether they do
Outputs = dict[str, Any]  # metrics and samples, by name


@dataclass
class Observation:
    """The metrics and samples of a run at one iteration."""

    metrics: dict[str, Any] = field(default_factory=dict)
    samples: Tensor | None = None


@dataclass(frozen=True)
class Scale:
    """An experiment at a reduced scale: the same code and networks, with fewer seeds and steps."""

    seed_count: int = 1
    overrides: dict[str, Any] = field(default_factory=dict)  # by `--set` name
    variant_names: tuple[str, ...] | None = None  # None selects all
    variant_overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    reference_steps: int = 0  # if set, overrides["steps"] is multiplied by variant.steps / reference_steps


@dataclass(frozen=True, kw_only=True)
class Experiment(ABC):
    method: Method
    steps: int

    setting_limits: ClassVar[dict[str, int]] = {"steps": 10**7, "batch": 2**16, "k": 10**3}  # for `--set`
    observation_settings: ClassVar[tuple[str, ...]] = ("steps", "every")  # no effect on the initial steps
    # Relative. An analytic experiment is replayed with the same eager code, on another processor at most.
    replay_tolerance: ClassVar[float] = 1e-4

    def __post_init__(self) -> None:
        check_method(self.method)
        checks.check_count("steps", self.steps)
        check_method(self.method)

    def load(self, stand_in: bool = False) -> Data:
        """Load the training set. A finished run is reused only while this returns the same tensor.

        Args:
            stand_in: whether a smaller real data set may replace a missing one.

        Returns:
            The tensor and the name of its source.
        """
        return Data(torch.empty(0), "none")

    @abstractmethod
    def seconds(self) -> float:
        """Estimate the duration of one run on one core, for scheduling and progress bars."""

    def estimate_local_seconds(self) -> float:
        """Estimate the duration of one run on one core of this machine, for `--dry-run`."""
        return self.seconds()

    def is_protocol_source(self, source: str) -> bool:
        """Return whether a run on the data named `source` may be pooled with the variant's own runs."""
        return source != STAND_IN

    def is_protocol_prefix(self, overrides: dict[str, Any]) -> bool:
        """Return whether a run with `overrides` is an initial part of this variant, and may decide claims."""
        return False

    def check_record(self, record: dict[str, Any]) -> Checks:
        """Derive a finished record's metrics again from its other parts. Its samples are NumPy arrays."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class AnalyticExperiment(Experiment):
    """An experiment on a function in closed form, short enough to need no checkpoints."""

    @abstractmethod
    def run_seed(self, seed: int) -> Outputs:
        """Run one seed and return its outputs. Tensors are stored as samples, and the rest as metrics."""

    def replay_seed(self, seed: int, stored: Outputs) -> tuple[str, Outputs, Outputs]:
        """Repeat a stored run, or a part of it if the whole is expensive.

        Args:
            seed: the run's seed.
            stored: its outputs, with samples as nested lists.

        Returns:
            A description of the repeated part, its stored outputs and its new outputs.
        """
        return "whole", stored, self.run_seed(seed)


@dataclass(frozen=True, kw_only=True)
class Training(Experiment):
    """An experiment that trains networks, with checkpoints and curves."""

    batch: int
    every: int  # iterations between observations

    seeds_at_once: ClassVar[int] = 64  # on a GPU
    use_vmap: ClassVar[bool] = True  # whether seeds that step together are faster with shared kernels
    use_threads: ClassVar[bool] = False  # whether one run is faster with several threads
    # Runs are trained compiled and replayed eagerly, which sums in another order, and Adam's first steps can
    # turn a gradient's rounding error into a full step of that weight. The default is about four times the
    # largest error measured on the experiments that use it.
    replay_tolerance = 3e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_count("batch", self.batch)
        checks.check_count("every", self.every)
        if isinstance(self.method, AcceptReject) and (self.method.eps or self.method.omega):
            raise ValueError(
                "eps and omega do not apply to networks, which take k ascent steps and never halt"
            )
        solver = getattr(self.method, "solver", None)
        if isinstance(solver, Lanczos) and (solver.tol or solver.products > solver.basis):
            raise ValueError("a traced Lanczos step has a fixed length: it needs tol = 0, products ≤ basis")

    @abstractmethod
    def weights(self, key: Key) -> tuple[Tensor, Tensor]:
        """Return the initial x and y as flat vectors on the CPU, drawn from `key`."""

    @abstractmethod
    def game(self, data: Tensor) -> Game:
        """Return the game on `data`, which is the tensor from `load` on the training device."""

    @abstractmethod
    def observe(self, state: State, data: Tensor, key: Key) -> Observation:
        """Measure one run, at iteration 0, every `every` iterations and at the end.

        Args:
            state: the run's current state.
            data: the tensor from `load`.
            key: the same key at every observation of a run.

        Returns:
            The metrics, and any samples to store.
        """

    def create_initial_state(self, data: Tensor, key: Key) -> State:
        """Return the initial state, on the device of `data`."""
        x, y = self.weights(key)
        return self.method.init(x.to(data.device), y.to(data.device))

    def select_precision(self, device: torch.device) -> torch.dtype:
        """Return the dtype in which the networks compute on `device`."""
        return torch.float32

    def force_float32(self) -> Self:
        """Return a variant that computes in float32 on every device."""
        return self
