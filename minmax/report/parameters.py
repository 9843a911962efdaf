"""The notebooks and their parameters, which each one assigns in its cell that is tagged `parameters`."""

import ast
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import jupytext

from minmax import shipped
from minmax.errors import UserError, resolve_name
from minmax.runs.literals import parse_literal
from minmax.runs.scales import SCALES
from minmax.runs.seeds import parse_seeds

Parameters = dict[str, Any]

_RUNS = {"steps": None, "seeds": None}
_HALTING = {"sigma": 0.5, "eps": 0.001, "delta": 0.03, "max_rejections": 21, "start": (5.5, 5.5)}
_CESP_GAN = {"lr": (0.1, 0.01), "rho": (1.0, 10.0), "batch": None, "live_steps": 10}
# The values behind the shipped results. They are repeated here so that an edit of the cell is detected.
NOTEBOOKS: dict[str, Parameters] = {
    "toys": {"lr": 0.05, "k": 6, "deltas": (0.3, 0.03, 0.003, 0.0003), "radius": 0.5, **_HALTING, **_RUNS},
    "mixture": {"k": 6, "radius": 0.25, "min_fraction": 0.02, "live_steps": 200, **_RUNS},
    "mnist": {"k": 1, "min_fraction": 0.05, "live_steps": 300, **_RUNS},
    "cifar": {"k": 1, "images": None, "split_size": 100, **_RUNS},
    "cesp-toy": {
        "rho": 50.0,
        "lr": 0.01,
        "adagrad_lr": 0.5,
        "start": (-3.0, -1.0),
        "side": None,
        "steps": None,
    },
    "cesp-noise": {
        "lr": 0.001,
        "sigmas": (0.0, 1.0, 5.0, 10.0),
        "start": (-3.0, -1.0),
        "live_steps": 3000,
        **_RUNS,
    },
    "cesp-one-step": {"rho": 50.0, "lr": 0.01, "gamma": 0.005, "start_count": None},
    "cesp-robust": {
        "width": 8,
        "penalty": 569.0,
        "lr": (0.5, 0.0004),
        "rho": 10.0,
        "live_steps": 50,
        "tail_fraction": 0.1,
        **_RUNS,
    },
    "cesp-gan": {"shift": 3.0, "tail_fraction": 0.25, **_CESP_GAN, **_RUNS},
    "cesp-two-loss": {"tail_fraction": 0.5, **_CESP_GAN, **_RUNS},
    "dimension": {
        "lr": (0.1, 0.4),
        "sigma": 0.3,
        "eps": 0.001,
        "delta": 0.001,
        "max_rejections": 20,
        "dimensions": None,
        **_RUNS,
    },
    "equilibrium": {"proposals": None, **_HALTING, **_RUNS},
    "ablation": {"alpha": 0.05, "live_steps": 100, **_RUNS},
    "recommended": {"decay": 0.004, "live_steps": 1500, **_RUNS},
}
COMMON_DEFAULTS = {"scale": "shipped", "dpi": 200}  # every notebook has these, and they are not settings
DPI_RANGE = range(30, 1201)
INJECTED_CELL_HEADER = "# Parameters\n"  # of the cell in which papermill assigns the given values


def read_source_parameters(notebook: str) -> Parameters:
    """Return the values in the parameter cell of a notebook's source file, which a user may have edited."""
    file = shipped.NOTEBOOKS / f"{notebook}.py"
    cells = jupytext.reads(file.read_text(encoding="utf-8"), "py:percent").cells
    source = "\n".join(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    values: Parameters = {}
    try:
        exec(source, {}, values)
    except Exception as error:
        raise UserError(f"The parameter cell of {file} raises {type(error).__name__}: {error}") from error
    _validate_names(notebook, values)
    return read_namespace(notebook, values)


def read_namespace(notebook: str, namespace: Mapping[str, Any]) -> Parameters:
    """Return the validated parameters in a notebook's globals, with text parsed and lists as tuples."""
    defaults = NOTEBOOKS[resolve_name("notebook", notebook, NOTEBOOKS)] | COMMON_DEFAULTS
    # papermill only warns of a misspelled name, so its cell is read from IPython's history, `In`.
    injected_cells = [cell for cell in namespace.get("In", ()) if cell.startswith(INJECTED_CELL_HEADER)]
    for cell in injected_cells[-1:]:
        nodes = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
        _validate_names(notebook, (node.id for node in nodes if isinstance(node.ctx, ast.Store)))
    if missing := [name for name in defaults if name not in namespace]:
        raise UserError(f"The parameter cell of {notebook} does not assign {', '.join(missing)}.")
    return {name: _convert_value(name, namespace[name], default) for name, default in defaults.items()}


def resolve_parameters(notebooks: list[str], overrides: Mapping[str, Any]) -> dict[str, Parameters]:
    """Return each notebook's validated parameters, with those of the `--param` `overrides` that it has."""
    known_names = [*(name for notebook in notebooks for name in NOTEBOOKS[notebook]), *COMMON_DEFAULTS]
    overrides = {resolve_name("notebook parameter", name, known_names): v for name, v in overrides.items()}
    if "scale" in overrides:
        raise UserError("Set the scale with --scale or --shipped, not with --param.")
    return {name: read_namespace(name, read_source_parameters(name) | overrides) for name in notebooks}


def find_changed_parameters(notebook: str, parameters: Parameters) -> Parameters:
    """Return those of a notebook's `parameters` that differ from the values behind the shipped results."""
    defaults = NOTEBOOKS[notebook]
    return {name: parameters[name] for name in defaults if parameters[name] != defaults[name]}


def _validate_names(notebook: str, names: Iterable[str]) -> None:
    for name in names:
        known_name = resolve_name("notebook parameter", name, NOTEBOOKS[notebook] | COMMON_DEFAULTS)
        if known_name != name:
            raise UserError(f"Unknown notebook parameter {name!r}. Did you mean {known_name!r}?")


def _convert_value(name: str, value: Any, default: Any) -> Any:
    """Parse `value` if it is text, and check that it has the type of `default`."""
    if name == "scale":
        return resolve_name("scale", str(value), ("shipped", *SCALES))
    if name == "seeds" and str(value).lower() != "none":
        text = value if isinstance(value, str) else ", ".join(map(str, _wrap_scalar(value)))
        parse_seeds(text := text.strip("[]() "))
        return text
    try:
        value = parse_literal(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from error
    if value is None and default is None:
        return None

    items = _wrap_scalar(value)
    is_count = default is None or isinstance(default, int)
    is_coordinate = name == "start"
    allows_list = isinstance(default, tuple) or name == "dimensions"
    is_list = isinstance(value, Iterable)
    is_valid = bool(items) and (allows_list or not is_list)
    is_valid &= all(isinstance(v, Real) and not isinstance(v, bool) and math.isfinite(v) for v in items)
    if name == "dpi":
        is_valid = is_valid and isinstance(value, Integral) and value in DPI_RANGE
        expected = f"an integer from {DPI_RANGE[0]} to {DPI_RANGE[-1]}"
    elif is_count:
        is_valid = is_valid and all(isinstance(item, Integral) and int(item) > 0 for item in items)
        expected = "a positive integer"
    elif is_coordinate:
        is_valid, expected = is_valid and len(items) == 2, "two finite numbers"
    else:
        is_valid, expected = is_valid and min(items) >= 0, "a finite, non-negative number"
    if not is_valid:
        suffix = " or a list of them" if allows_list and not is_coordinate else ""
        raise UserError(f"{name} must be {expected}{suffix}, not {value!r}.")
    items = tuple(map(int if is_count else float, items))
    return items if is_list else items[0]


def _wrap_scalar(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
