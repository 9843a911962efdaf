import pytest
from matplotlib.figure import Figure

from minmax import GDA, AcceptReject, plot, solve


def f(x, y):
    return -3 * x**2 - y**2 + 4 * x * y


def test_paths_match_solve_and_limits_exclude_divergence():
    methods = [GDA(0.05), AcceptReject(0.3, sigma=0.5)]
    ax = plot(f, 5.5, 5.5, methods, seed=3, ax=Figure().subplots())
    assert [line.get_label() for line in ax.lines] == ["GDA: diverged", "AcceptReject: converged", "start"]
    assert (
        ax.lines[1].get_xdata().tolist() == solve(f, 5.5, 5.5, methods[1], seed=3, path=True).path_x.tolist()
    )
    assert -50 < ax.get_xlim()[0] < 0 and 5.5 < ax.get_xlim()[1] < 50


def test_labels_limits_and_partial_domain():
    def g(x, y):
        return x - x.log() - (y**2 if y > 0 else 2 * y**2)

    methods = {"slow": GDA(0.01), "fast": GDA(0.1)}
    ax = plot(g, 2, 1, methods, steps=5, limits=((-1, 3), (-2, 2)), ax=Figure().subplots())
    assert (ax.get_xlim(), ax.lines[0].get_label()) == ((-1, 3), "slow: max steps")
    assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()
    assert ax.collections


@pytest.mark.parametrize(
    ("name", "settings"),
    [("x0", {"x0": [1, 2]}), ("methods", {"methods": []}), ("limits", {"limits": (0, 1)})],
)
def test_invalid_argument_is_named(name, settings):
    with pytest.raises(ValueError, match=f"^{name}"):
        plot(f, **{"x0": 1, "y0": 1, "methods": GDA(0.1)} | settings)
