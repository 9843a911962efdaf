"""The training loop, for one seed or for several that step together."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minmax.engine.stepper import Engine, Stepper
from minmax.experiments.base import Training
from minmax.keys import Key
from minmax.runs.progress import Progress
from minmax.torch_internals import pytree

INIT, TRAIN, OBSERVE = range(3)  # a seed's separate streams, so that all methods start from the same weights
REPLAY_STEP_COUNT = 3  # iterations that are stored for `minmax verify` to replay
CHECK_INTERVAL = 25  # iterations between divergence checks, each of which synchronizes with the GPU


class Loop:
    """Trains runs of one variant. It caches its traced step for later seeds."""

    def __init__(self, config: Training, data: Tensor, engine: Engine) -> None:
        self.config, self.data, self.engine = config, data, engine
        self._requested_engine = engine  # `self.engine` becomes a slower one if tracing or compilation fails
        self._steppers: dict[int, Stepper] = {}
        if data.is_cuda:  # for bitwise reproducibility, and accumulation in float32
            torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def get_precision(self) -> str:
        """Return the name of the dtype in which the networks compute."""
        return str(self.config.select_precision(self.data.device)).removeprefix("torch.")

    def start_run(self, seed: int) -> Progress:
        """Return the run of `seed` at iteration 0."""
        return Progress(self.config.create_initial_state(self.data, Key(seed).fold(INIT)))

    def advance_runs(self, seeds: list[int], runs: list[Progress], observe: bool = True) -> Iterator[int]:
        """Train `runs` in place and in lockstep until they end, yielding each checkpointable iteration."""
        stepper, config = self._prepare_stepper(seeds, runs), self.config
        t = max(run.step_count for run in runs)
        # Processor time measures a run's cost independently of the machine's load.
        clock = time.process_time if self.data.is_cpu else time.perf_counter
        while active_runs := {i: run for i, run in enumerate(runs) if not run.has_ended}:
            start_time, stop = clock(), self._find_next_stop(t)
            if t == 0 and observe:
                for i, run in active_runs.items():
                    self._observe_run(seeds[i], run)
            values, accept_counts = _run_steps(stepper, stop - t)
            states = stepper.get_state()
            is_finite = (values.sum(1) + states.x.sum(1) + states.y.sum(1)).isfinite().tolist()
            for i, run in active_runs.items():
                previous_state = run.state
                run.state = pytree.tree_map(
                    lambda leaf, i=i: leaf[i].clone() if len(runs) > 1 else leaf[0], states
                )
                run.results["accepts"] += accept_counts[i] if accept_counts else 0
                run.results["calls"] = {name: count * stop for name, count in stepper.calls.items()}
                if t == 0:
                    run.add_initial_steps(previous_state, values[i])
                if is_finite[i] and observe and (stop % config.every == 0 or stop == config.steps):
                    self._observe_run(seeds[i], run)
                if stop == config.steps or not is_finite[i]:
                    run.end_run(is_finite[i], has_acceptance_test=bool(accept_counts))
                    if self.engine != self._requested_engine:
                        run.results["requested_engine"] = self._requested_engine
            for run in active_runs.values():
                run.results["seconds"] += (clock() - start_time) / len(active_runs)
            t = stop
            yield t

    def _find_next_stop(self, t: int) -> int:
        stops = [(t // interval + 1) * interval for interval in (CHECK_INTERVAL, self.config.every)]
        return min(stop for stop in (*stops, REPLAY_STEP_COUNT, self.config.steps) if stop > t)

    def _prepare_stepper(self, seeds: list[int], runs: list[Progress]) -> Stepper:
        state = pytree.tree_map(lambda *leaves: torch.stack(leaves), *(run.state for run in runs))
        keys = torch.tensor([Key(seed).fold(TRAIN).state for seed in seeds], device=self.data.device)
        if len(seeds) in self._steppers:
            self._steppers[len(seeds)].load_state(state, keys)
        else:
            self._steppers.clear()  # frees the previous stepper's memory first
            config = self.config
            self._steppers[len(seeds)] = Stepper(
                config.method, config.game, self.data, state, keys, self.engine, vmap=config.use_vmap
            )
            self.engine = self._steppers[len(seeds)].engine
        return self._steppers[len(seeds)]

    def _observe_run(self, seed: int, run: Progress) -> None:
        matmul_mode: Any = contextlib.nullcontext()
        if self.engine != "eager" and self.data.is_cpu:
            from minmax.engine.graph import FastMatmulMode

            matmul_mode = FastMatmulMode()
        with matmul_mode:
            observation = self.config.observe(run.state, self.data, Key(seed).fold(OBSERVE))
        run.add_observation(observation)


def _run_steps(stepper: Stepper, step_count: int) -> tuple[Tensor, list[int]]:
    """Return each run's values of f, and its count of accepted steps if the method reports those."""
    values, accept_counts = [], torch.zeros((), dtype=torch.int64)
    for _ in range(step_count):
        info = stepper.run_step()
        values.append(info["value"].clone())
        if "accepted" in info:
            accept_counts = accept_counts + info["accepted"].long()
    return torch.stack(values, 1), accept_counts.tolist() if "accepted" in info else []
