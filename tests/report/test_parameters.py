"""Notebook parameters, as `--param`, papermill and an edited cell give them."""

import numpy as np
import pytest

from minmax import shipped
from minmax.errors import UserError
from minmax.report.notebook import Notebook
from minmax.report.parameters import COMMON_DEFAULTS, NOTEBOOKS, read_source_parameters, resolve_parameters


def create_namespace(notebook, **values):
    return NOTEBOOKS[notebook] | COMMON_DEFAULTS | values


def test_parameter_cells_hold_registered_defaults():
    sources = {file.stem: read_source_parameters(file.stem) for file in shipped.NOTEBOOKS.glob("*.py")}
    assert sources == {name: create_namespace(name) for name in NOTEBOOKS}


@pytest.mark.parametrize(
    ("notebook", "name", "value", "expected"),
    [
        ("toys", "delta", "3e-3", 0.003),
        ("toys", "delta", np.float64(0.5), 0.5),
        ("toys", "delta", 0, 0.0),
        ("toys", "steps", "1e3", 1000),
        *(("toys", "start", start, (-1.0, 2.0)) for start in ("-1,2", "(-1, 2)", "[-1, 2]", [-1, 2])),
        ("toys", "deltas", "0.1", 0.1),
        ("toys", "seeds", "0-4", "0-4"),
        ("toys", "seeds", 0, "0"),
        *(("toys", "seeds", seeds, "0, 1") for seeds in ("[0, 1]", [0, 1], range(2))),
        ("dimension", "dimensions", "10,100,1000", (10, 100, 1000)),
        ("dimension", "lr", 0.2, 0.2),
    ],
)
def test_notebook_converts_parameter(notebook, name, value, expected):
    namespace = create_namespace(notebook, **{name: value})
    assert Notebook(notebook, namespace).changed_parameters == {name: expected}
    assert repr(namespace[name]) == repr(expected)


def test_default_in_other_spelling_is_unchanged():
    namespace = create_namespace("toys", start=[5.5, 5.5], delta="0.03", seeds="none", dpi=50, scale="Quick")
    assert Notebook("toys", namespace).changed_parameters == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("delta", value) for value in ("small", -1, float("nan"), None, True, "0.1,0.2")),
        *(("steps", value) for value in (0, 2.5, "1,000", [1, 2])),
        *(("start", value) for value in (1, "1,2,3", "a,b")),
        ("deltas", []),
        ("seeds", "4-0"),
        ("scale", "quik"),
    ],
)
def test_notebook_rejects_bad_value(name, value):
    with pytest.raises(UserError, match=name.removesuffix("s")):
        Notebook("toys", create_namespace("toys", **{name: value}))


@pytest.mark.parametrize("name", ["detla", "Delta"])
def test_notebook_rejects_misspelt_papermill_parameter(name):
    with pytest.raises(UserError, match="Did you mean 'delta'"):
        Notebook("toys", create_namespace("toys", In=["", f"# Parameters\n{name} = 0.1\n"]))


def test_notebook_reports_deleted_parameter():
    namespace = create_namespace("toys")
    del namespace["delta"]
    with pytest.raises(UserError, match="does not assign delta"):
        Notebook("toys", namespace)


def test_override_applies_to_notebooks_that_have_it():
    assert resolve_parameters(["toys", "mnist"], {"Max-Rejections": "5", "dpi": "300"}) == {
        "toys": create_namespace("toys", max_rejections=5, dpi=300),
        "mnist": create_namespace("mnist", dpi=300),
    }
