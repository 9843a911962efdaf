"""Time `solve` relative to a hand-written autograd loop, and `solve_batch` relative to `solve`."""

import statistics
import time
from functools import partial

import torch
from torch import Tensor

import minmax
from benchmarks.trainer import time_steps
from minmax.experiments import cesp_toy

DIMENSION, STEP_COUNT, LR = 20, 5000, 1e-3
ROUND_COUNT = 9
TARGET = 0.8  # the minimum speed of `solve`, as a multiple of the loop's
START_COUNT, BATCH_ROUND_COUNT = 10_000, 3
BATCH_TARGET = 5  # the maximum time of `solve_batch`, as a multiple of that of `solve` from one start


def compute_forsaken(x: Tensor, y: Tensor) -> Tensor:
    """A polynomial game in which GDA has a limit cycle."""
    return x * (y - 0.45) + (x**2 - y**2) / 4 - (x**4 - y**4) / 2 + (x**6 - y**6) / 6


def compute_ripple(x: Tensor, y: Tensor) -> Tensor:
    """A game with many local saddles."""
    return torch.log1p(x**2) + torch.sin(3 * x) * torch.cos(2 * y) - torch.log1p(y**2)


BATCH_CASES = {
    "Adolphs et al.'s toy, GDA": (cesp_toy.f, minmax.GDA(0.01)),
    "Adolphs et al.'s toy, CESP": (cesp_toy.f, minmax.CESP(0.01)),
    "limit cycle, extragradient": (compute_forsaken, minmax.Extragradient(0.02)),
    "ripple, GDA": (compute_ripple, minmax.GDA(0.01)),
    "ripple, accept/reject": (compute_ripple, minmax.AcceptReject((0.002, 0.02), k=1)),
}


def time_batches() -> None:
    torch.manual_seed(0)
    x0, y0 = 4 * torch.rand(2, START_COUNT, dtype=torch.float64) - 2
    start_time = time.process_time()
    minmax.solve_batch(cesp_toy.f, x0[:2], y0[:2], minmax.GDA(0.01), 1)
    seconds = time.process_time() - start_time
    print(f"\nThe first solve_batch of a process, which imports the tracer: {seconds:.2f} s")
    print(f"CPU time of 1,000 steps from {START_COUNT:,} starts, and from one (target {BATCH_TARGET}x)")
    for name, (f, method) in BATCH_CASES.items():
        run_batch = partial(minmax.solve_batch, f, x0, y0, method)
        run_single = partial(minmax.solve, f, x0[0], y0[0], method)
        times = time_steps([run_batch, run_single], BATCH_ROUND_COUNT)
        batch, single = map(statistics.median, zip(*times, strict=True))
        print(
            f"  {name:28}{batch:5.2f} s, {single:.2f} s ({run_single().steps} steps): {batch / single:.1f}x"
        )


def time_single_run() -> None:
    torch.manual_seed(0)
    coupling = torch.randn(DIMENSION, DIMENSION, dtype=torch.float64) / DIMENSION**0.5
    x0, y0 = torch.randn(2, DIMENSION, dtype=torch.float64)

    def f(x: Tensor, y: Tensor) -> Tensor:
        return x @ x / 2 + x @ coupling @ y - y @ y / 2

    def run_solve() -> Tensor:
        return minmax.solve(f, x0, y0, minmax.GDA(LR), STEP_COUNT).x

    def run_manual_loop() -> Tensor:
        x, y = x0.clone().requires_grad_(), y0.clone().requires_grad_()
        for _ in range(STEP_COUNT):
            gradient_x, gradient_y = torch.autograd.grad(f(x, y), (x, y))
            with torch.no_grad():
                x -= LR * gradient_x
                y += LR * gradient_y
        return x.detach()

    torch.testing.assert_close(run_solve(), run_manual_loop())
    times = list(time_steps([run_solve, run_manual_loop], ROUND_COUNT))
    low, speed, high = statistics.quantiles([manual / own for own, manual in times], method="inclusive")
    solve_us, manual_us = (1e6 * statistics.median(run) / STEP_COUNT for run in zip(*times, strict=True))
    print(
        f"\n{STEP_COUNT} GDA steps in {DIMENSION} dimensions: solve {solve_us:.0f} µs a step, by hand "
        f"{manual_us:.0f} µs: {speed:.2f}x its speed (quartiles {low:.2f} to {high:.2f}; target {TARGET}x)"
    )


def main() -> None:
    torch.set_num_threads(1)
    time_single_run()
    time_batches()


if __name__ == "__main__":
    main()
