import pytest
import torch
from scipy.sparse.linalg import eigsh

from minmax import Lanczos, PowerIteration
from minmax.keys import Key

PRECISE_SOLVER = Lanczos(tol=1e-9, products=600)
SPECTRA = {
    "1x1": [-2.5],
    "zero": [0, 0, 0],
    "identity": [2, 2, 2, 2],
    "plus and minus": [-3, -1, 1, 3],
    "small beside large": [-0.01, 0.5, 40, 100],
    "positive": [0.5, 1, 2, 7],
    "negative": [-7, -2, -1],
    "repeated": [1, 1, 1, 5, 5],
}


def create_matrix(spectrum, seed=0):
    spectrum = torch.as_tensor(spectrum, dtype=torch.float64)
    Q, _ = torch.linalg.qr(Key(seed).fold(9).normal(len(spectrum), len(spectrum), like=spectrum))
    return Q * spectrum @ Q.T


def find_eigenpair(solver, H, start=None, eager=True):
    """Return the smallest eigenpair of H, and the number of products."""
    calls = []
    start = H.new_zeros(len(H)) if start is None else start
    pair = solver.find_min_eigenpair(lambda v: calls.append(v) or H @ v, start, Key(0).fold(0), eager)
    return pair, len(calls)


def compute_residual(H, pair):
    return float((H @ pair.vector - pair.value * pair.vector).norm())


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_small_matrices_are_solved_exactly(spectrum, dtype, error, eager):
    H = create_matrix(spectrum).to(dtype)
    pair, _ = find_eigenpair(Lanczos(), H, eager=eager)
    assert float(pair.value) == pytest.approx(min(spectrum), abs=error)
    assert float(pair.vector.norm()) == pytest.approx(1)
    assert compute_residual(H, pair) < error


@pytest.mark.parametrize("seed", range(6))
def test_restarts_converge_to_dense_eigh_and_scipy(seed):
    H = create_matrix(Key(seed).normal(120, like=torch.ones(1)) * 10.0 ** (seed - 3), seed)
    pair, products = find_eigenpair(PRECISE_SOLVER, H)
    values, vectors = torch.linalg.eigh(H)
    assert products > PRECISE_SOLVER.basis
    assert float(pair.value) == pytest.approx(float(values[0]), rel=1e-10)
    assert float(pair.value) == pytest.approx(eigsh(H.numpy(), k=1, which="SA")[0][0], rel=1e-10)
    assert abs(float(pair.vector @ vectors[:, 0])) == pytest.approx(1)


@pytest.mark.parametrize(("products", "eager"), [(4, True), (4, False), (12, False), (30, True)])
def test_unconverged_residual_is_exact(products, eager):
    H = create_matrix(torch.linspace(-1, 50, 150))
    pair, product_count = find_eigenpair(Lanczos(tol=0, products=products), H, eager=eager)
    assert product_count == products
    assert float(pair.value) == pytest.approx(float(pair.vector @ H @ pair.vector))
    assert float(pair.residual) == pytest.approx(compute_residual(H, pair), rel=1e-6)


def test_branch_free_path_matches_eager():
    H, solver = create_matrix(torch.linspace(-1, 5, 60)), Lanczos(tol=0, products=8)
    (eager, _), (traced, _) = find_eigenpair(solver, H), find_eigenpair(solver, H, eager=False)
    assert float(traced.value) == pytest.approx(float(eager.value))
    assert abs(float(traced.vector @ eager.vector)) == pytest.approx(1)


def test_warm_start_saves_products():
    H = create_matrix([-1, *torch.linspace(0, 20, 150)])
    pair, cold_count = find_eigenpair(Lanczos(), H)
    warm_pair, warm_count = find_eigenpair(Lanczos(), H, pair.vector)
    assert warm_count < cold_count / 1.5
    assert float(warm_pair.value) == pytest.approx(-1, rel=1e-2)


def test_stale_warm_start_finds_minimum():
    H = torch.tensor([1.0, -1, 3], dtype=torch.float64).diag()
    assert float(find_eigenpair(Lanczos(), H, H[0])[0].value) == pytest.approx(-1)


def test_isolated_negative_eigenvalue():
    diagonal = torch.ones(200_000)
    diagonal[7] = -1
    pair = Lanczos().find_min_eigenpair(lambda v: diagonal * v, torch.zeros_like(diagonal), Key(0).fold(0))
    assert float(pair.value) == pytest.approx(-1, rel=1e-3)


def test_nan_propagates():
    assert find_eigenpair(Lanczos(), torch.full((3, 3), torch.nan))[0].value.isnan()


@pytest.mark.parametrize(("max_eigenvalue", "expected"), [(2, -1), (70, 70)])
def test_power_iteration_finds_eigenvalue_farthest_from_shift(max_eigenvalue, expected):
    pair, products = find_eigenpair(PowerIteration(), create_matrix([-1, 1.5, max_eigenvalue]))
    assert products == 10
    assert float(pair.value) == pytest.approx(expected, rel=1e-3)
