"""Time one implementation in its own process, and print the setup and per-iteration seconds as JSON.

It prints an empty line after the setup and after each round. A round starts at a line, or the end, of stdin.
"""

import json
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from benchmarks import plain
from minmax.engine.graph import FastMatmulMode
from minmax.experiments.base import Training
from minmax.runs.loop import Loop
from minmax.runs.spec import plan_runs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEAK_SIZE = 8192 if DEVICE == "cuda" else 1024  # of the square matrices whose product defines the peak


def read_clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def multiply_matrices(matrix: torch.Tensor, count: int) -> None:
    with FastMatmulMode():
        for _ in range(count):
            matrix @ matrix


def prepare_training(
    implementation: str, experiment: str, variant: str, steps: int, seed_count: int
) -> Callable[[int], Any]:
    """Compile the implementation, and return a function that trains `seed_count` seeds for `steps`.

    An iteration of the implementation "peak" is one large float32 matrix product.
    """
    if implementation == "peak":
        matrix = torch.randn(PEAK_SIZE, PEAK_SIZE, device=DEVICE)
        return lambda _: multiply_matrices(matrix, steps * seed_count)
    config = plan_runs(experiment, [variant], [0], {"steps": steps})[0].variant_config
    assert isinstance(config, Training)
    data = config.load().rows.to(DEVICE)
    torch.set_flush_denormal(True)
    if implementation == "jax":
        import jax

        from benchmarks import with_jax

        jax.config.update("jax_default_matmul_precision", "float32")
        run = with_jax.BUILDERS[experiment](jax.numpy.asarray(data.cpu().numpy()), steps)
        keys = jax.random.split(jax.random.key(0), seed_count if seed_count > 1 else ())
        compiled = jax.jit(jax.vmap(run) if seed_count > 1 else run).lower(keys).compile()
        return lambda _: jax.block_until_ready(compiled(keys))
    if implementation == "plain":

        def train_seed(seed: int, steps: int = steps) -> None:
            torch.manual_seed(seed)
            step = plain.BUILDERS[experiment](data)
            for _ in range(steps):
                step()

        train_seed(0, 2)
        return train_seed
    torch.set_num_threads(1)
    loop, seeds = Loop(config, data, "compiled"), list(range(seed_count))
    initial_runs = [loop.start_run(seed) for seed in seeds]
    next(loop.advance_runs(seeds, deepcopy(initial_runs), observe=False))
    return lambda _: list(loop.advance_runs(seeds, deepcopy(initial_runs), observe=False))


if __name__ == "__main__":
    implementation, experiment, variant = sys.argv[1:4]
    round_count, steps, seed_count = map(int, sys.argv[4:])
    start_time = read_clock()
    train_seed = prepare_training(implementation, experiment, variant, steps, seed_count)
    setup_seconds = read_clock() - start_time
    print(flush=True)
    iteration_seconds = []
    for i in range(round_count):
        sys.stdin.readline()
        start_time = read_clock()
        train_seed(i)
        iteration_seconds.append((read_clock() - start_time) / steps / seed_count)
        print(flush=True)
    print(json.dumps({"setup_seconds": setup_seconds, "iteration_seconds": iteration_seconds}))
