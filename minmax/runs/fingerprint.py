"""The hash of the source code that a run depends on."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import minmax
from minmax.errors import UserError
from minmax.experiments.user_files import LIBRARIES, PACKAGE_PREFIX, qualify_import
from minmax.runs.checksums import hash_json

PACKAGE = Path(__file__).parent.parent
# These validate, write files or list names. They cannot change a result.
IGNORED_MODULES = {
    "minmax",
    "minmax.checks",
    "minmax.errors",
    "minmax.files",
    "minmax.locks",
    "minmax.experiments",
}
# Importing only these does not make a module depend on the loaders of the data sets.
IGNORED_NAMES = {f"minmax.experiments.data.{name}" for name in ("Data", "MissingData", "STAND_IN")}
# An experiment's declarations for planning and verification. They cannot change a run's result.
IGNORED_DEFINITIONS = {
    *("REDUCED_SCALES", "setting_limits", "observation_settings", "estimate_local_seconds"),
    *("is_protocol_prefix", "check_record", "replay_tolerance", "replay_seed", "SUMMARY_METRICS"),
}
METHOD_MODULES = {"minmax", "minmax.experiments.controls"}


def compute_fingerprint(config: Any) -> str:
    """Hash the code that trains the variant `config`.

    That is the training loop, the modules that define the experiment and its settings, and all that they
    import, except installed libraries. Comments, docstrings, formatting and `IGNORED_DEFINITIONS` do not
    count.
    """
    return _hash_modules(frozenset({"minmax.runs.loop", *_find_defining_modules(config)}))


def hash_user_modules(names: Iterable[str]) -> str:
    """Hash the imported modules `names` and all that they import, as `compute_fingerprint` does."""
    return _hash_modules(frozenset(names))


def _find_defining_modules(value: Any) -> Iterator[str]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _find_defining_modules(item)
    elif is_dataclass(value):
        yield from (base.__module__ for base in type(value).__mro__)
        yield from _find_defining_modules([getattr(value, field.name) for field in fields(value)])
    elif callable(value):
        yield getattr(value, "__module__", None) or "builtins"


@cache
def _hash_modules(root_names: frozenset[str]) -> str:
    pending_names, visited_names, sources = set(root_names), set(IGNORED_MODULES), []
    while pending_names := pending_names - visited_names:
        name = pending_names.pop()
        visited_names.add(name)
        if file := _find_source_file(name):
            source, imported_names = _parse_module(name, file, file.read_bytes())
            sources.append(source)
            pending_names |= imported_names | {name.rpartition(".")[0]}
    return hash_json(sorted(filter(None, sources)))


def _find_source_file(name: str) -> Path | None:
    """Locate a module of minmax or of the user, without importing it."""
    package, *parts = name.split(".")
    if not package or package in LIBRARIES:  # even if they are installed from a source tree
        return None
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
        directories = getattr(sys.modules[package], "__path__", [])
    elif spec := importlib.util.find_spec(package):
        origin, directories = spec.origin, spec.submodule_search_locations or []
    else:
        return None
    files = [Path(origin)] if origin and not parts else []
    if parts:
        stems = [Path(directory, *parts) for directory in directories]
        files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
        files.insert(0, Path(getattr(sys.modules.get(name), "__file__", None) or ""))
    is_own_code = package == "minmax" or package.startswith(PACKAGE_PREFIX)
    for file in files:
        is_installed = not is_own_code and {"site-packages", "dist-packages"}.intersection(file.parts)
        if file.suffix == ".py" and file.is_file() and not is_installed:
            return file
    return None


@cache
def _parse_module(name: str, file: Path, source: bytes) -> tuple[str, frozenset[str]]:
    """Return the part of a module's source that affects results, and the modules that it may import."""
    try:
        tree = ast.parse(source, file)
    except SyntaxError as error:  # in a module that only a function imports
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from error
    is_package = file.name == "__init__.py" and not name.endswith(".__init__")
    package = name if is_package else name.rpartition(".")[0]
    called_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
        if isinstance(node, ast.Module | ast.ClassDef):
            node.body = [child for child in node.body if _get_defined_name(child) not in IGNORED_DEFINITIONS]
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            calls = (child for child in ast.walk(node) if isinstance(child, ast.Call))
            called_names |= {part for call in calls for part in ast.unparse(call.func).split(".")}

    module_names = set()
    imported_names = {qualify_import(name, imported_name) for imported_name in _find_imports(tree, package)}
    for imported_name in imported_names - IGNORED_NAMES:
        parent, _, attribute = imported_name.rpartition(".")
        exported = parent in METHOD_MODULES and getattr(importlib.import_module(parent), attribute, None)
        # A method that is created only at module level affects just the variants whose settings hold it.
        if not _creates_method(exported) or attribute in called_names:
            module_names |= {imported_name, parent, getattr(exported, "__module__", parent)}
    return ast.unparse(tree), frozenset(module_names)


def _get_defined_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(statement, "name", None)


def _creates_method(value: Any) -> bool:
    """Return whether `value` is a class of methods, or a function that returns a method."""
    result_type = value.__annotations__.get("return") if inspect.isfunction(value) else value
    return isinstance(result_type, type) and issubclass(result_type, minmax.Method)


def _find_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the absolute dotted names of the imported modules and attributes."""
    aliases = {"minmax"}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
                aliases |= {alias.asname for alias in names if alias.name == "minmax" and alias.asname}
            case ast.ImportFrom(module=module, names=names, level=level) if package or not level:
                parent = importlib.util.resolve_name("." * level + (module or ""), package)
                is_whole_api = parent == "minmax" and names[0].name == "*"
                attributes = minmax.__all__ if is_whole_api else [alias.name for alias in names]
                yield from (f"{parent}.{attribute}" for attribute in attributes)
            case ast.Attribute(value=ast.Name(id=owner), attr=attribute) if owner in aliases:
                yield f"minmax.{attribute}"
            case ast.Call(func=function, args=[ast.Constant(value=str(target)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield f"{package}{target}" if target.startswith(".") else target
