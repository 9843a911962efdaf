"""Compare `Lanczos` with SciPy's `eigsh` on the extreme Hessian eigenvalues along a training run.

The run is the MNIST GAN of CESP with a new batch at each step. It is sampled early, where the extreme
eigenvalues are isolated, and later, where y's is in a cluster. `eigsh` runs with its defaults, and tuned:
warm-started, with a small basis. All solvers stop at a residual of tol · |λ|. That does not exclude an
adjacent eigenvalue, so each solver's error is measured, and the last line compares those within 1%.
"""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from minmax import Lanczos
from minmax.curvature import Eigenpair, MatVec
from minmax.experiments.cesp_gan import CODE_DEFAULT_VARIANTS
from minmax.game import PlayerGradient
from minmax.keys import Key
from minmax.methods.cesp import find_extreme_eigenpairs

MAX_RELATIVE_ERROR = 0.01


@dataclass(frozen=True)
class Eigsh:
    tol: float
    tuned: bool

    def find_min_eigenpair(self, product: MatVec, start: Tensor, key: Key, eager: bool = True) -> Eigenpair:
        n = len(start)
        operator = LinearOperator((n, n), lambda v: product(torch.from_numpy(v)).numpy(), dtype="float32")
        v0 = start if self.tuned and start.any() else key.normal(n, like=start)
        options = {"k": 1, "which": "SA", "tol": self.tol, "v0": v0.numpy(), "ncv": 6 if self.tuned else None}
        value, vector = map(torch.from_numpy, eigsh(operator, **options))
        return Eigenpair(value[0], vector[:, 0], self.tol * value[0].abs())


@dataclass
class SolverRun:
    name: str
    solver: Lanczos | Eigsh
    starts: tuple[Tensor, Tensor]
    measurements: list[list[float]] = field(
        default_factory=list
    )  # seconds, products, λx and −λy of each step

    def solve(self, x: PlayerGradient, y: PlayerGradient, key: Key, is_timed: bool) -> None:
        start_time, start_calls = time.process_time(), x.game.calls["hessian"]
        low, high = find_extreme_eigenpairs(x, y, self.solver, self.starts, key)
        self.starts = low.vector, high.vector
        if is_timed:
            cost = [time.process_time() - start_time, x.game.calls["hessian"] - start_calls]
            self.measurements.append([*cost, float(low.value), -float(high.value)])


def run_solvers(steps: list[int]) -> list[SolverRun]:
    experiment, root_key = CODE_DEFAULT_VARIANTS["gda"], Key(0)
    data = experiment.load(stand_in=True).rows
    game, state = experiment.game(data), experiment.create_initial_state(data, root_key.fold(-1))
    zero_starts = torch.zeros_like(state.x), torch.zeros_like(state.y)
    solver_runs = []
    for tol in (1e-2, 1e-3):
        solver_runs.append(SolverRun("Lanczos", Lanczos(tol, products=1000), zero_starts))
        solver_runs += [
            SolverRun("eigsh" + " tuned" * tuned, Eigsh(tol, tuned), zero_starts) for tuned in (False, True)
        ]
    for t in range(steps[-1] + 1):
        key = root_key.fold(t)
        state, _ = experiment.method.step(game, state, key)
        if t in steps or t + 1 in steps:  # the untimed solve before a range provides the start vectors
            _, (x, y) = game.expand(state.x, state.y, key.fold(2), "xy")
            for solver_run in solver_runs[:: 1 if t % 2 else -1]:
                solver_run.solve(x, y, key.fold(3), is_timed=t in steps)
    return solver_runs


def main() -> None:
    torch.set_num_threads(1)
    solver_runs = run_solvers([*range(100, 105), *range(1500, 1505)])
    measurements = np.array([solver_run.measurements for solver_run in solver_runs])
    seconds, products, values = measurements[..., 0], measurements[..., 1], measurements[..., 2:]
    # Every estimate is an upper bound, so the minimum is the most accurate.
    errors = abs(values / values.min(0) - 1).max((1, 2))

    def print_solver(i: int, reference_index: int) -> None:
        name, tol = solver_runs[i].name, solver_runs[i].solver.tol
        reference_tol = solver_runs[reference_index].solver.tol
        ratio = float(seconds[i].sum() / seconds[reference_index].sum())
        low, high = np.quantile(seconds[i] / seconds[reference_index], [0.25, 0.75]).tolist()
        print(
            f"{name:12} tol {tol:<6}{products[i].mean():4.0f} products a step, worst error {errors[i]:.1%}, "
            f"{ratio:.2f}x the time of Lanczos at tol {reference_tol} ({low:.2f} to {high:.2f})"
        )

    def find_best_index(name: str) -> int:
        """Return the index of the solver's fastest accurate run, or else of its most accurate run."""
        indices = [i for i, solver_run in enumerate(solver_runs) if solver_run.name.startswith(name)]
        return min(indices, key=lambda i: (max(errors[i], MAX_RELATIVE_ERROR), seconds[i].sum()))

    for i in range(len(solver_runs)):
        print_solver(i, reference_index=i - i % 3)
    print(f"SciPy's best against Lanczos's best within {MAX_RELATIVE_ERROR:.0%} (target at least 2x):")
    print_solver(find_best_index("eigsh"), find_best_index("Lanczos"))


if __name__ == "__main__":
    main()
