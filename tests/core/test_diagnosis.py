import math

import pytest
import torch
from scipy import stats
from torch import nn

from minmax import GDA, AcceptReject, certify, diagnose
from minmax.equilibrium import compute_wilson_interval

SQRT_2 = 2**0.5


def compute_toy(x, y):
    return 2 * x**2 + y**2 + 4 * x * y + 4 / 3 * y**3 - y**4 / 4


def create_diagonal_quadratic(a, b):
    """Return a quadratic with the Hessian diagonals `a` and `b`, and its stationary point."""
    return (
        (lambda x, y: (a * x**2).sum() / 2 + (b * y**2).sum() / 2),
        torch.zeros_like(a),
        torch.zeros_like(b),
    )


@pytest.mark.parametrize(
    ("point", "max_eig_y", "eigenvalues", "saddle", "stable"),
    [
        ((0, 0), 2, (-1 - 7**0.5 * 1j, -1 + 7**0.5 * 1j), False, True),
        ((-2 - SQRT_2, 2 + SQRT_2), -4 * SQRT_2, (-4.8284 - 3.9133j, -4.8284 + 3.9133j), True, True),
        ((-2 + SQRT_2, 2 - SQRT_2), 4 * SQRT_2, (-1.8760, 3.5328), False, False),
    ],
)
def test_cesp_toy_stationary_points(point, max_eig_y, eigenvalues, saddle, stable):
    report = diagnose(compute_toy, *point)
    assert (report.grad_norm, report.min_eig_x, report.max_eig_y) == pytest.approx((0, 4, max_eig_y))
    assert report.jacobian_eigenvalues == pytest.approx(eigenvalues, abs=1e-4)
    assert (report.is_local_saddle, report.gda_stable) == (saddle, stable)


@pytest.mark.parametrize(
    ("f", "point", "saddle", "stable", "reason"),
    [
        (lambda x, y: x**2 - y**2, (1, 0), False, False, "not stationary"),
        (lambda x, y: x * y, (0, 0), None, None, "degenerate"),
        (lambda x, y: x**3 - y**2, (0, 0), None, None, "degenerate: x"),
        (lambda x, y: x**3 - y**2, (1e-4, 0), None, None, "degenerate: x"),
        (lambda x, y: x**3 - y**2, (0.01, 0), False, False, "not stationary"),
        (lambda x, y: x**2 - y**4, (0, 0), None, None, "degenerate: y"),
        (lambda x, y: (x[0] + x[1] / 3) ** 2 - y**2, ([0, 0], 0), None, None, "degenerate: x"),
        (lambda x, y: x * y + y**2, (0, 0), False, False, "y can improve"),
        (lambda x, y: 1e-12 * (x**2 - y**2), (0, 0), True, True, "stationary"),
        (compute_toy, (-3.4142, 3.4142), True, True, "stationary"),
    ],
)
def test_degenerate_point_has_no_verdict(f, point, saddle, stable, reason):
    report = diagnose(f, *point)
    assert (report.is_local_saddle, report.gda_stable) == (saddle, stable)
    assert report.reason.startswith(reason)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("min_eigenvalue", "saddle"), [(0.5, True), (0, None), (-0.01, False)])
def test_isolated_eigenvalue_decides_verdict(min_eigenvalue, saddle, dtype):
    a = torch.linspace(1, 1.01, 100_000, dtype=dtype)
    a[123] = min_eigenvalue
    report = diagnose(*create_diagonal_quadratic(a, torch.tensor([-2, -3], dtype=dtype)))
    assert (report.min_eig_x, report.max_eig_y) == pytest.approx((min_eigenvalue, -2), abs=1e-4)
    assert report.is_local_saddle is saddle
    assert report.gda_stable is (saddle or None)
    assert report.jacobian_eigenvalues is None


def test_unconverged_eigenvalue_has_no_verdict():
    report = diagnose(
        *create_diagonal_quadratic(torch.linspace(-0.01, 100, 1000), -torch.ones(3)), products=5
    )
    assert report.min_eig_x > 0
    assert report.residuals[0] > 1
    assert report.is_local_saddle is None
    assert "converged" in report.reason


@pytest.mark.parametrize("width", [3, 40], ids=["dense", "matrix-free"])
def test_modules_against_a_dense_hessian(width):
    torch.manual_seed(0)
    G = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 1)).double()
    D, batch = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double(), torch.randn(9, 2).double()
    before = {name: tensor.clone() for name, tensor in G.state_dict().items()}
    report = diagnose(lambda G, D, batch: D(G(batch)).square().mean(), G, D, batch)
    torch.testing.assert_close(G.state_dict(), before, rtol=0, atol=0)

    def compute_spectrum(module):
        weights = list(module.parameters())
        g = torch.autograd.grad(D(G(batch)).square().mean(), weights, create_graph=True)
        rows = [
            torch.autograd.grad(entry, weights, retain_graph=True) for part in g for entry in part.ravel()
        ]
        return torch.linalg.eigvalsh(torch.stack([torch.cat([p.ravel() for p in row]) for row in rows]))

    expected = float(compute_spectrum(G)[0]), float(compute_spectrum(D)[-1])
    assert (report.min_eig_x, report.max_eig_y) == pytest.approx(expected, rel=1e-6)
    assert (report.jacobian_eigenvalues is None) == (width == 40)


@pytest.mark.parametrize("f", [lambda x, y: x.log() + y, lambda x, y: x**1.5 + y])
def test_singular_point_raises(f):
    with pytest.raises(ValueError, match="not finite"):
        diagnose(f, 0, 0)


@pytest.mark.parametrize(("k", "n"), [(0, 1), (0, 200), (3, 20), (20, 20), (81, 263)])
def test_wilson_against_scipy(k, n):
    assert compute_wilson_interval(k, n) == pytest.approx(
        tuple(stats.binomtest(k, n).proportion_ci(method="wilson"))
    )


def test_certify_probability_matches_closed_form():
    # L = x², so from x = 1 a proposal improves by δ exactly if |1 + Δ| < √(1 − δ).
    method = AcceptReject(0.5, sigma=1.0, delta=0.36)
    certificate = certify(lambda x, y: x**2 - (y - x) ** 2, 1, 1, method=method, proposals=400)
    p = stats.norm.cdf(-0.2) - stats.norm.cdf(-1.8)
    assert abs(certificate.probability - p) < 4 * math.sqrt(p * (1 - p) / 400)
    assert certificate.interval == compute_wilson_interval(certificate.improved, 400)
    assert certificate.is_equilibrium is False


@pytest.mark.parametrize(("y", "proposals", "verdict"), [(0, 40, True), (0, 10, None), (1, 40, False)])
def test_certify_needs_a_stationary_y_and_enough_proposals(y, proposals, verdict):
    method = AcceptReject(0.5, sigma=1.0, omega=0.1)
    certificate = certify(lambda x, y: x**2 - y**2, 0, y, method=method, proposals=proposals)
    assert (certificate.grad_norm_y, certificate.improved, certificate.is_equilibrium) == (2 * y, 0, verdict)


def test_certify_counts_failed_ascent_as_undecided():
    method = AcceptReject(1.5, sigma=1.0, omega=0.5)
    certificate = certify(lambda x, y: x - (y - x) ** 2, 0, 0, method=method, proposals=10)
    assert (certificate.undecided, certificate.is_equilibrium) == (10, None)


def test_certify_restores_modules():
    G, D = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1)
    before = [{name: tensor.clone() for name, tensor in module.state_dict().items()} for module in (G, D)]
    method = AcceptReject(0.01)
    certificate = certify(lambda G, D, z: D(G(z)).mean(), G, D, torch.randn(8, 2), method=method, proposals=5)
    assert (certificate.improved, certificate.proposals) == (1, 1)
    torch.testing.assert_close([G.state_dict(), D.state_dict()], before, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "method"), [("method", GDA(0.1)), ("omega", AcceptReject(0.1, omega=None))])
def test_certify_validates_method(name, method):
    with pytest.raises(ValueError, match=f"^{name}"):
        certify(compute_toy, 0, 0, method=method)


@pytest.mark.parametrize(
    ("curvature_x", "verdicts", "prefix", "detail"),
    [
        (-3, (False, True), "a local minimax point", "not a local saddle"),
        (0, (None, True), "a local minimax point", "undecided as a local saddle"),
        (-4, (False, None), "x can improve", "degenerate: x under y's response"),
        (-5, (False, False), "x can improve", "x under y's response can improve"),
    ],
)
def test_reason_explains_minimax_verdict(curvature_x, verdicts, prefix, detail):
    report = diagnose(lambda x, y: curvature_x * x**2 - y**2 + 4 * x * y, 0, 0)
    assert (report.is_local_saddle, report.is_local_minimax) == verdicts
    assert report.reason.startswith(prefix) and detail in report.reason


def test_diagnose_accepts_objective_with_metrics():
    assert diagnose(lambda x, y: (x**2 - y**2, {"x": x}), 0, 0).is_local_saddle
