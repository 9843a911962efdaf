"""A training run in progress: its state, and the parts of its record so far."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from minmax.experiments.base import Observation
from minmax.methods.base import State


def _create_results() -> dict[str, Any]:
    return {"metrics": {}, "curves": {}, "samples": {}, "accepts": 0, "seconds": 0.0}


@dataclass
class Progress:
    state: State
    results: dict[str, Any] = field(default_factory=_create_results)

    @property
    def step_count(self) -> int:
        return int(self.state.t)

    @property
    def has_ended(self) -> bool:
        return "status" in self.results

    def add_initial_steps(self, origin: State, values: Tensor) -> None:
        """Store the `values` of f so far, and each player's distance from `origin`, for replays."""
        moves = [float((new - old).norm()) for new, old in zip(self.state[:2], origin[:2], strict=True)]
        self.results["opening"] = {"values": values.tolist(), "moves": moves}

    def add_observation(self, observation: Observation) -> None:
        """Replace the metrics, extend their curves, and store any samples."""
        self.results["metrics"] = observation.metrics
        for name, value in observation.metrics.items():
            if isinstance(value, int | float):
                self.results["curves"].setdefault(name, []).append([self.step_count, float(f"{value:.6g}")])
        if observation.samples is not None:
            self.results["samples"][str(self.step_count)] = observation.samples.cpu().clone()

    def end_run(self, is_finite: bool, has_acceptance_test: bool) -> None:
        """Set the status and the final metrics."""
        self.results |= {"status": "finished"} if is_finite else {"status": "diverged", "metrics": {}}
        self.results["metrics"]["steps"] = self.step_count
        accept_count = self.results.pop("accepts")
        if has_acceptance_test:
            self.results["metrics"]["accepted"] = accept_count / self.step_count
