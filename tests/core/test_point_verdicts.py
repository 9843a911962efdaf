"""The verdicts of `diagnose` against closed forms, with dense and matrix-free solvers."""

import math

import pytest
import torch
from torch import nn

from minmax import diagnose

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
SOLVERS = pytest.mark.parametrize("padding", [0, 100], ids=["dense", "matrix-free"])
# Values of (padding, dtype). The matrix-free solvers are slow, so each table runs them in one dtype.
DENSE_CONFIGURATIONS = [(0, torch.float32), (0, torch.float64)]

# Each value is (is_stationary, is_local_saddle, is_local_minimax).
SADDLE, MINIMAX_ONLY, NEITHER = (True, True, True), (True, False, True), (True, False, False)
DEGENERATE, NOT_STATIONARY = (True, None, None), (False, False, False)


def get_verdicts(report):
    return report.is_stationary, report.is_local_saddle, report.is_local_minimax


def diagnose_padded(f, x, y, padding, dtype=torch.float64, scale=1.0, offset=0.0, **options):
    """Diagnose scale · f + offset, with `padding` more coordinates per player at a strict saddle."""
    x, y = (torch.tensor(point, dtype=dtype).reshape(-1) for point in (x, y))
    weights = torch.linspace(1, 2, padding, dtype=dtype)

    def padded_f(u, v):
        rest = weights @ (u[len(x) :] ** 2 - v[len(y) :] ** 2)
        return scale * (f(u[: len(x)], v[: len(y)]).sum() + rest) + offset

    zeros = torch.zeros(padding, dtype=dtype)
    return diagnose(padded_f, torch.cat([x, zeros]), torch.cat([y, zeros]), **options)


def compute_saddle(x, y):
    return (x - 3) ** 2 + (x - 3) * (y - 1) - (y - 1) ** 2


def compute_f1(x, y):
    return -3 * x**2 - y**2 + 4 * x * y


@pytest.mark.parametrize(("padding", "dtype"), [*DENSE_CONFIGURATIONS, (100, torch.float64)], ids=str)
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e-4, 1e9), (1e12, 0)])
@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (compute_saddle, (3.0002, 0.9999), SADDLE),
        (compute_saddle, (3.002, 1), NOT_STATIONARY),
        (compute_f1, (1e-5, 0), MINIMAX_ONLY),
        (lambda x, y: -3 * x**2 - y**2 + x * y, (0, 0), NEITHER),
    ],
)
def test_verdicts_ignore_scale_and_offset(f, point, expected, scale, offset, dtype, padding):
    assert get_verdicts(diagnose_padded(f, *point, padding, dtype, scale, offset)) == expected


CASES = {
    "x-scaled": (lambda x, y: 1e-12 * (x - 3) ** 2 - y**2, 3, 0, SADDLE),
    "x-scaled-away": (lambda x, y: 1e-12 * (x - 3) ** 2 - y**2, 0, 0, NOT_STATIONARY),
    "y-scaled-away": (lambda x, y: 1e12 * (x - 3) ** 2 - (y - 1) ** 2, 3, 0, NOT_STATIONARY),
    "y-scaled-convex": (lambda x, y: x**2 + 1e-12 * y**2, 0, 0, NEITHER),
    "y-units": (lambda x, y: compute_f1(x, 1e-6 * y), 0, 0, MINIMAX_ONLY),
    "x-units": (lambda x, y: compute_f1(1e-6 * x, y), 0, 0, MINIMAX_ONLY),
    "stiff": (lambda x, y: 1e6 * (x[0] - 1) ** 2 + 1e-6 * (x[1] - 3) ** 2 - y**2, [1, 3], 0, SADDLE),
    "stiff-away": (
        lambda x, y: 1e6 * (x[0] - 1) ** 2 + 1e-6 * (x[1] - 3) ** 2 - y**2,
        [1, 0],
        0,
        NOT_STATIONARY,
    ),
    "stiff-concave": (lambda x, y: 1e6 * x[0] ** 2 - 1e-6 * x[1] ** 2 - y**2, [0, 0], 0, NEITHER),
    "linear": (lambda x, y: 1e-9 * x - y**2, 0, 0, NOT_STATIONARY),
    "linear-oblique": (lambda x, y: x.sum() ** 2 + 1e-6 * x[0] - y**2, [0, 0], 0, NOT_STATIONARY),
    "asymptote": (lambda x, y: (-x).exp() - y**2, 40, 0, NOT_STATIONARY),
    "singularity": (lambda x, y: -x.log() - y**2, 1e-6, 0, NOT_STATIONARY),
    "distant": (lambda x, y: (x - 1e6) ** 2 - y**2, 1e6, 0, SADDLE),
    "distant-away": (lambda x, y: (x - 1e6) ** 2 - y**2, 1e6 + 3, 0, NOT_STATIONARY),
    "bilinear": (lambda x, y: x * y, 1e-5, -1e-5, DEGENERATE),
    "bilinear-away": (lambda x, y: 1e-9 * x * y, 1, 1, NOT_STATIONARY),
    "lagrangian": (lambda x, y: x**2 + y * (1 - x), 1, 2, DEGENERATE),
    "linear-in-x": (lambda x, y: x * y - y**2, 0, 0, (True, None, True)),
    "quartic": (lambda x, y: x**4 - y**2, 1e-4, 0, DEGENERATE),
    "quartic-away": (lambda x, y: x**4 - y**2, 2e-3, 0, NOT_STATIONARY),
    "inflection-left": (lambda x, y: x**3 - y**2, -1e-4, 0, DEGENERATE),
    "inflection-shifted": (lambda x, y: (x - 1) ** 3 - y**2, 1 + 1e-6, 0, DEGENERATE),
    "inflection-near": (lambda x, y: x**3 - y**2, 1e-7, 0, DEGENERATE),
    "inflection-second": (lambda x, y: x[0] ** 2 + 1e6 * x[1] ** 3 - y**2, [5e-4, 1e-6], 0, DEGENERATE),
    "valley": (lambda x, y: (x[0] + x[1] / 700 - 1) ** 2 - y**2, [0.5001, 350], 0, DEGENERATE),
    "circle": (lambda x, y: (x @ x - 1) ** 2 - y**2, [0.6 - 1e-5, 0.8], 0, DEGENERATE),
    "unused": (lambda x, y: x[0] ** 2 - y**2, [1e-5, 7], 0, DEGENERATE),
    "zero-schur": (lambda x, y: -((0.3 * x - 0.7 * y) ** 2), 0, 0, (True, False, None)),
    "flat-y": (lambda x, y: -(x**2) + x * y, 0, 0, (True, False, None)),
    "f2": (lambda x, y: 3 * x**2 + y**2 + 4 * x * y, 0, 0, NEITHER),
}


@pytest.mark.parametrize(("padding", "dtype"), [*DENSE_CONFIGURATIONS, (100, torch.float32)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_verdicts_match_closed_form(name, dtype, padding):
    f, x, y, expected = CASES[name]
    assert get_verdicts(diagnose_padded(f, x, y, padding, dtype)) == expected


@SOLVERS
@pytest.mark.parametrize(("tol", "expected"), [(0.11, SADDLE), (0.09, NOT_STATIONARY)])
def test_tol_is_a_distance(tol, expected, padding):
    assert get_verdicts(diagnose_padded(compute_saddle, 3.06, 1.08, padding, scale=1e6, tol=tol)) == expected


def create_symmetric_matrix(eigenvalues):
    basis = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues), dtype=torch.float64)).Q
    return basis * eigenvalues @ basis.T


@DTYPES
@pytest.mark.parametrize("size", [8, 101], ids=["dense", "matrix-free"])
@pytest.mark.parametrize(("min_eigenvalue", "expected"), [(0.2, True), (0, None), (-0.2, False)])
def test_minimax_follows_schur_complement(min_eigenvalue, expected, size, dtype):
    torch.manual_seed(0)
    spectrum = torch.linspace(1, 1.5, size, dtype=torch.float64)
    schur = create_symmetric_matrix(torch.cat([spectrum[1:], spectrum.new_tensor([min_eigenvalue])]))
    # With three distinct eigenvalues, each conjugate-gradient solve with yy takes few products.
    yy = -create_symmetric_matrix((4 * spectrum).round() / 4)
    xy = 3 * torch.randn_like(schur) / math.sqrt(size)
    xx = schur + xy @ yy.inverse() @ xy.T
    xx, xy, yy = (block.to(dtype) for block in (xx, xy, yy))
    x, y = 1e-6 * torch.randn(2, size, dtype=dtype)
    report = diagnose(lambda x, y: x @ xx @ x / 2 + x @ xy @ y + y @ yy @ y / 2, x, y)
    assert get_verdicts(report) == (True, False, expected)


@pytest.mark.parametrize(("distance", "expected"), [(1e-4, SADDLE), (1e-2, NOT_STATIONARY)])
def test_rotated_ill_conditioned_quadratic(distance, expected):
    torch.manual_seed(0)
    xx = create_symmetric_matrix(torch.logspace(-10, 0, 6, dtype=torch.float64))
    flat_direction = torch.linalg.eigh(xx).eigenvectors[:, 0]
    assert get_verdicts(diagnose(lambda x, y: x @ xx @ x - y**2, distance * flat_direction, 0)) == expected


def test_rounding_error_of_a_redundant_bias_is_not_curvature():
    torch.manual_seed(0)
    inputs, normalize = torch.randn(9, 1, dtype=torch.float64), nn.BatchNorm1d(1, affine=False).double()

    def f(x, y):
        return (x[0] - 1) ** 2 + normalize(inputs + x[1]).exp().mean() - y**2

    for bias in 0, 1e-3, 0.05, 0.3, -1.7, 2.9:
        assert get_verdicts(diagnose(f, [1.0001, bias], 0)) == DEGENERATE


def test_unconverged_newton_step_withholds_verdict():
    torch.manual_seed(0)
    xx = create_symmetric_matrix(torch.logspace(-6, 0, 210, dtype=torch.float64))
    report = diagnose(lambda x, y: x @ xx @ x - y**2, torch.full((210,), 1e-6).double(), 0, products=5)
    assert get_verdicts(report) == (None, None, None)
    assert "allow more products" in report.reason
