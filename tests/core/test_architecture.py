"""Imports go one way between the layers, and one module holds every private PyTorch name."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "minmax"
# From the lowest to the highest. Every module that is not listed belongs to the core.
LAYERS = ["core", "engine", "experiments", "runs", "claims", "results", "report", "cli", "__main__"]
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}


@pytest.fixture(scope="module")
def syntax_trees():
    paths = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    return {path.relative_to(PACKAGE_DIRECTORY): ast.parse(path.read_text("utf-8")) for path in paths}


def get_layer_index(name):
    name = "engine" if name == "__init__" else name  # the public API includes `solve_batch`
    return LAYERS.index(name) if name in LAYERS else 0


def list_imports(tree):
    """Return the dotted name of everything that `tree` imports, also inside functions."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would bypass this check"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def find_upward_imports(layer, tree):
    submodules = [name for name in list_imports(tree) if name.startswith("minmax.")]
    return [name for name in submodules if get_layer_index(name.split(".")[1]) > get_layer_index(layer)]


def list_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def find_private_names(tree):
    """Return private imports from torch, and private attributes that are not the module's own."""
    imports = list_imports(tree)
    names = [name for name in imports if re.match(r"torch\b.*\._[a-zA-Z]", name)]
    allowed = NAMED_TUPLE_ATTRIBUTES | set(list_defined_names(tree))
    receivers = {"self", "super()"} | sys.stdlib_module_names.intersection(imports)
    receivers |= {name.rpartition(".")[2] for name in imports if name.startswith("minmax.")} - {"pytree"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in receivers:
            attribute = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            attribute = getattr(node.args[1], "value", None)
        else:
            continue
        if isinstance(attribute, str) and re.match("_[a-zA-Z]", attribute) and attribute not in allowed:
            names.append(attribute)
    return names


def test_imports_follow_layer_order(syntax_trees):
    violations = {
        path.as_posix(): find_upward_imports(path.parts[0].removesuffix(".py"), tree)
        for path, tree in syntax_trees.items()
    }
    assert {path: names for path, names in violations.items() if names} == {}


def test_private_torch_names_are_in_one_module(syntax_trees):
    paths = [path.as_posix() for path, tree in syntax_trees.items() if find_private_names(tree)]
    assert paths == ["torch_internals.py"]


@pytest.mark.parametrize(
    "source",
    ["def f():\n    from minmax.report.style import RC", "from minmax import cli", "import minmax.runs"],
)
def test_upward_import_is_detected(source):
    assert find_upward_imports("plotting", ast.parse(source))


@pytest.mark.parametrize(
    "source",
    ["from torch.utils import _pytree", "torch._C.f()", "tensor._version", "getattr(node, '_forward_cls')"],
)
def test_private_name_is_detected(source):
    assert find_private_names(ast.parse(source))


def test_import_loads_no_heavy_module():
    script = """
import sys, minmax
for method in (minmax.GDA(0.1), minmax.CESP(0.1), minmax.Unrolled(0.1), minmax.AcceptReject(0.1)):
    minmax.solve(lambda x, y: x**2 - y**2, 1, 1, method, steps=2)
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    libraries = {"matplotlib", "pandas", "IPython", "jupyter_client", "torchvision", "scipy", "sympy"}
    assert "minmax.solver" in modules
    assert not modules & {*libraries, "torch._dynamo", "torch._inductor", "minmax.engine"}
    assert "minmax.experiments" not in modules


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_public_names_load_on_first_use():
    script = """
import pickle, sys, minmax
assert set(minmax.__all__) <= set(dir(minmax))
assert [name for name in sys.modules if name.startswith(("torch", "numpy", "minmax."))] == []
assert minmax.rules.Optimistic
from minmax import *
assert all(globals()[name].__name__ == name for name in minmax.__all__)
assert pickle.loads(pickle.dumps(GDA(0.1))) == minmax.GDA(0.1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
@pytest.mark.parametrize("argv", [["--help"], ["--version"], ["run", "--help"], ["figures", "--help"]])
def test_help_does_not_load_torch(argv):
    script = """
import contextlib, sys
from minmax.cli import main
with contextlib.suppress(SystemExit):
    main()
assert not {"torch", "numpy"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, *argv])
