"""`solve`, `diagnose` and `certify` under a projection, against closed forms."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from minmax import CESP, GDA, AcceptReject, Extragradient, Trainer, certify, diagnose, solve

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


def project_box(w):
    return w.clamp_(-1, 1)


def project_ball(w):
    return w / max(1.0, w.norm().item())


def project_simplex(w):
    """Use NumPy, through which autograd cannot differentiate."""
    descending = np.sort(w.numpy())[::-1]
    thresholds = (descending.cumsum() - 1) / np.arange(1, len(w) + 1)
    return (w - float(thresholds[descending > thresholds][-1])).clamp(min=0)


def compute_corner(x, y):
    """On the box, the solution is (1, −1)."""
    return (x - 3) ** 2 - (y + 2) ** 2


def compute_edge(x, y):
    """On the box, the solution is (1, 0.5)."""
    return (x - 3) ** 2 + x * y - y**2


def compute_matrix_game(x, y):
    """Rock, paper, scissors, and a fourth, dominated strategy of x."""
    return x @ x.new_tensor([[0, 1, -1], [-1, 0, 1], [1, -1, 0], [2, 2, 2]]) @ y


def compute_linear(x, y):
    return -3 * x[0] - 4 * x[1] - y**2 / 2


def compute_valley(x, y):
    """On the ball, the solution is (1, 0, 0)."""
    return -x[0] + (x[1] + x[2]) ** 2 - y**2


PROBLEMS = {
    "corner": (compute_corner, project_box, (0, 0), (1, -1)),
    "edge": (compute_edge, project_box, (0, 0), (1, 0.5)),
    "interior": (lambda x, y: x**2 + x * y - y**2, project_box, (1, 1), (0, 0)),
    "zero multiplier": (lambda x, y: (x - 1) ** 2 - y**2, project_box, (0, 1), (1, 0)),
    "flat": (lambda x, y: -1e-9 * x[0] + x[1] ** 2 - y**2, project_box, ([1, 1], 1), ([1, 0], 0)),
    "ball": (compute_linear, (project_ball, None), ([0, -1], 1), ([0.6, 0.8], 0)),
    "valley": (compute_valley, (project_ball, None), ([0, 0.5, 0], 1), ([1, 0, 0], 0)),
    "simplex": (
        compute_matrix_game,
        project_simplex,
        ([0, 0, 0.5, 0.5], [1, 0, 0]),
        ([1 / 3, 1 / 3, 1 / 3, 0], [1 / 3] * 3),
    ),
    "matrix-free": (
        lambda x, y: (x - torch.linspace(-2, 2, 300)).square().sum() - (y - x.mean()) ** 2,
        project_box,
        ([0] * 300, 1),
        (torch.linspace(-2, 2, 300).clamp(-1, 1).tolist(), 0),
    ),
}


def create_point(coordinates, dtype=torch.float64):
    return [torch.tensor(part, dtype=dtype) for part in coordinates]


def compute_distance(result, solution):
    x, y = create_point(solution)
    return math.hypot((result.x - x).norm(), (result.y - y).norm())


@DTYPES
@pytest.mark.parametrize("name", PROBLEMS)
def test_constrained_solution_is_convergence(name, dtype):
    f, project, start, solution = PROBLEMS[name]
    result = solve(f, *create_point(start, dtype), Extragradient(0.2), project=project, tol=1e-4)
    assert result.status == "converged"
    assert compute_distance(result, solution) <= 1.01e-4
    assert diagnose(f, result.x, result.y, project=project).is_stationary
    assert diagnose(f, *create_point(start, dtype), project=project).is_stationary is False


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("f", [compute_corner, compute_edge])
@pytest.mark.parametrize("method_type", [GDA, AcceptReject])
def test_convergence_ignores_scale(method_type, f, scale):
    result = solve(lambda x, y: scale * f(x, y), 0, 0, method_type(0.3 / scale), project=project_box)
    assert result.status == "converged" and result.steps < 100
    assert compute_distance(result, (1, -1 if f is compute_corner else 0.5)) < 1e-5


@DTYPES
@pytest.mark.parametrize(
    ("f", "project", "start"),
    [
        (lambda x, y: 1e-9 * x - y**2, project_box, (1, 0)),
        (lambda x, y: 1e-9 * x[0] ** 2 + (x[1] - 3) ** 2 - y**2, project_box, ([1, 1], 0)),
        (lambda x, y: 1e-9 * compute_linear(x, y), (project_ball, None), ([1, 0], 0)),
        (lambda x, y: 1e-9 * compute_matrix_game(x, y), project_simplex, ([1, 0, 0, 0], [1, 0, 0])),
    ],
)
def test_small_feasible_gradient_is_not_convergence(f, project, start, dtype):
    result = solve(f, *create_point(start, dtype), GDA(0.1), 3, project=project, tol=1e-3)
    assert result.status == "max_steps"


@pytest.mark.parametrize(
    "settings", [{"eps": 1e-3}, {"k": 1}, {"delta": 0.01, "eps": 0.1}, {"sigma": 0.5, "eps": 1e-3}], ids=str
)
@pytest.mark.parametrize(("f", "solution"), [(compute_corner, (1, -1)), (compute_edge, (1, 0.5))])
def test_accept_reject_reaches_certified_equilibrium(f, solution, settings):
    method = AcceptReject(0.2, omega=0.1, **settings)
    result = solve(f, 0, 0, method, project=project_box)
    assert result.status == "converged"
    assert compute_distance(result, solution) < 0.05
    assert certify(f, result.x, result.y, method=method, project=project_box, proposals=40).is_equilibrium


def test_step_lost_in_rounding_is_stalled():
    method = AcceptReject((1e-30, 0.4), delta=0.01, omega=0.2)
    assert solve(compute_edge, -1, 0, method, project=project_box).status == "stalled"


@pytest.mark.parametrize("method", [GDA(0.1), CESP(0.1)])
def test_solve_matches_trainer_from_projected_start(method):
    result = solve(compute_edge, -5, 0, method, 6, project=project_box, path=True)
    x, y = create_point((-1, 0))
    trainer = Trainer(x, y, lambda x, y, _: compute_edge(x, y), method, project=project_box)
    for _ in range(6):
        trainer.step()
    assert (result.path_x[0], result.x, result.y) == (-1, x, y)


def test_objective_may_be_undefined_outside_feasible_set():
    result = solve(lambda x, y: x + x**1.5 - y**2, -1, 1, GDA(0.3), project=(torch.relu, None))
    assert (result.status, result.x) == ("converged", 0)


@pytest.mark.parametrize(
    ("f", "point", "verdicts", "reason"),
    [
        (compute_edge, (1, 0.5), (True, None, None, None), "constrained: x"),
        (lambda x, y: x**2 + y**2, (0, 1), (True, None, None, None), "constrained: y"),
        (lambda x, y: -x + y**2, (1, 0), (True, False, False, None), "y can improve"),
        (lambda x, y: x**2 - y**2, (0, 0), (True, True, True, True), "stationary"),
        (compute_corner, (3, -2), (False, False, False, False), "not stationary"),
    ],
)
def test_diagnosis_under_projection(f, point, verdicts, reason):
    report = diagnose(f, *point, project=project_box)
    assert (
        report.is_stationary,
        report.is_local_saddle,
        report.is_local_minimax,
        report.gda_stable,
    ) == verdicts
    assert report.reason.startswith(reason)


@DTYPES
@pytest.mark.parametrize(("distance", "expected"), [(-5e-4, True), (8e-4, True), (1.5e-3, False)])
def test_tolerance_is_distance_to_boundary_solution(distance, expected, dtype):
    point = create_point((1 - distance, 0), dtype)
    assert (
        diagnose(lambda x, y: (x - 1.005) ** 2 - y**2, *point, project=project_box).is_stationary is expected
    )


def test_diagnosis_without_projection_suggests_it():
    assert diagnose(compute_corner, 1, -1).reason.endswith("pass project")


def test_diagnose_projects_each_parameter_of_a_module():
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[0.6, 0.8]]), "bias": torch.tensor([1.0])})

    def f(x, layer):
        return x**2 + layer(torch.tensor([3.0, 4.0]))

    assert diagnose(f, torch.tensor(0.0), layer, project=(None, project_ball)).is_stationary


def test_certify_uses_projected_gradient():
    method = AcceptReject(0.2, eps=1e-3)
    certificate = certify(compute_corner, 1, -1, method=method, project=project_box)
    assert certificate.grad_norm_y < 1e-12 and certificate.is_equilibrium
    assert certify(compute_corner, 1, 1, method=method, project=project_box).is_equilibrium is False
    assert certify(compute_corner, -1, -1, method=method, project=project_box).is_equilibrium is False
    with pytest.raises(ValueError, match="must be feasible"):
        certify(compute_corner, 3, -1, method=method, project=project_box)


@pytest.mark.parametrize("project", [1.0, (None,), torch.atleast_2d])
def test_invalid_projection_raises(project):
    with pytest.raises(ValueError, match=r"^project"):
        solve(compute_edge, 0, 0, GDA(0.1), project=project)
