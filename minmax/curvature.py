"""The smallest eigenpair of a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from minmax import checks
from minmax.keys import Key

MatVec = Callable[[Tensor], Tensor]


class Eigenpair(NamedTuple):
    value: Tensor
    vector: Tensor
    residual: Tensor  # ‖Hv − λv‖: some eigenvalue lies within this of `value`


class Solver(Protocol):
    def find_min_eigenpair(self, product: MatVec, start: Tensor, key: Key, eager: bool = True) -> Eigenpair:
        """Find the smallest eigenpair of the symmetric map `product`, from an earlier eigenvector or zeros.

        Unless `eager`, control flow may not depend on data.
        """


def _normalize_vector(v: Tensor) -> Tensor:
    return v / v.norm().clamp_min(torch.finfo(v.dtype).tiny)


@dataclass(frozen=True)
class Lanczos:
    """Thick-restart Lanczos with a warm start. It finds the algebraic extreme, whatever its size.

    It stops when the residual is at most `tol` · |λ|, or after `products` products. A matrix of up to `basis`
    rows is solved exactly. Memory is `basis` vectors. Where the lowest eigenvalues cluster, a warm start with
    a loose `tol` can settle on a neighbour of the extreme.
    """

    tol: float = 1e-3
    products: int = 100
    basis: int = 20

    def __post_init__(self) -> None:
        checks.check_number("tol", self.tol, "[0, 1)")
        checks.check_count("products", self.products)
        checks.check_count("basis", self.basis, 4)

    def find_min_eigenpair(self, product: MatVec, start: Tensor, key: Key, eager: bool = True) -> Eigenpair:
        n = len(start)
        if n == 1:
            v = torch.ones_like(start)
            return Eigenpair(product(v)[0], v, start.new_zeros(()))
        # Add noise, since `start` may still be an eigenvector but no longer that of the smallest eigenvalue.
        v = _normalize_vector(start + 0.03 * _normalize_vector(key.normal(n, like=start)))
        size = min(n, self.basis, self.products)
        if not eager:
            return _run_fixed_cycle(product, v, size)
        V, T = v.new_empty(size, n), torch.zeros(size, size, dtype=torch.float64, device="cpu")
        relative_error, j = 8 * torch.finfo(v.dtype).eps, 0
        for remaining_count in reversed(range(self.products)):
            V[j] = v
            w, h = _orthogonalize_vector(product(v), V[: j + 1])
            beta = w.norm()
            if not beta.isfinite():
                return Eigenpair(beta * torch.nan, v, beta)
            T[j, : j + 1] = h.cpu()  # MPS cannot convert to float64, even in a copy to the CPU
            j += 1
            theta, S = torch.linalg.eigh(T[:j, :j])
            residual = float(beta) * abs(float(S[-1, 0]))
            rounding_error = relative_error * float(theta.abs().max())
            # One vector can have a small residual while it holds little of an isolated lowest eigenvector.
            max_residual = max(self.tol * abs(float(theta[0])), rounding_error)
            has_converged = n > size and j > 2 and residual <= max_residual
            if has_converged or beta <= rounding_error or j == n or not remaining_count:
                break
            if j == size:  # restart from the lower half of the Ritz vectors, in slices to save memory
                j = size // 2
                for part in V.split(2**16, dim=1):
                    part[:j] = S[:, :j].T.to(V) @ part
                T[:j, :j] = theta[:j].diag()
            v = w / beta
        return Eigenpair(theta[0].to(v), _normalize_vector(S[:, 0].to(V) @ V[:j]), v.new_tensor(residual))


def _orthogonalize_vector(w: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """Return w orthogonalized against the rows of V, twice to limit rounding error, and the coefficients."""
    h = V @ w
    w = w - h @ V
    return w - (V @ w) @ V, h


def _run_fixed_cycle(product: MatVec, v: Tensor, size: int) -> Eigenpair:
    """Run one Lanczos cycle of `size` products. A traced step can neither stop early nor call `eigh`."""
    V, is_active = v[None], v.new_ones((), dtype=torch.bool)
    rows: list[Tensor] = []
    index = torch.arange(size, device=v.device)
    for j in range(size):
        w, h = _orthogonalize_vector(product(V[j]), V)
        row = torch.cat([h, h.new_zeros(size - j - 1)])
        # Once the Krylov space is exhausted its new vectors are zero, and must not count as eigenvalue 0.
        rows.append(torch.where(is_active, row, (index == j) * rows[0][0]) if j else row)
        is_active = is_active & (w.norm() > 8 * torch.finfo(v.dtype).eps * h.norm())
        w = torch.where(is_active, w, 0)
        V = torch.cat([V, _normalize_vector(w)[None]])
    T = torch.stack(rows)
    if T.is_mps:  # which has no float64
        T, index = T.cpu(), index.cpu()
    T = T.double()
    T = T + T.tril(-1).T
    # A high power of the shifted matrix projects on the lowest eigenvector.
    P = (2 * T.norm() + 1e-100) * (index == index[:, None]) - T
    for _ in range(6):
        P = torch.linalg.matrix_power(P / P.norm(), 16)
    s = _normalize_vector(P[0])
    return Eigenpair((s @ T @ s).to(v), _normalize_vector(s.to(v) @ V[:size]), w.norm() * s[-1].abs().to(v))


@dataclass(frozen=True)
class PowerIteration:
    """The solver of CESP's talk and released code: v ← (shift · I − H) v, from a new uniform vector.

    It finds the eigenvalue farthest from `shift`, so it returns the wrong end of the spectrum once the
    largest eigenvalue passes about twice `shift`. Use `Lanczos` except for replication.
    """

    steps: int = 9
    shift: float = 3.0

    def __post_init__(self) -> None:
        checks.check_count("steps", self.steps)
        checks.check_number("shift", self.shift, "[0, inf)")

    def find_min_eigenpair(self, product: MatVec, start: Tensor, key: Key, eager: bool = True) -> Eigenpair:
        v = _normalize_vector(key.uniform(len(start), like=start))
        for _ in range(self.steps):
            v = _normalize_vector(self.shift * v - product(v))
        w = product(v)
        value = v @ w
        return Eigenpair(value, v, (w - value * v).norm())
