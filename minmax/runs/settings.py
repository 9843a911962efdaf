"""Settings as records store them and as `--set` names them.

A stored name defaults to the Python name. To rename something in Python, declare its stored name:

    class NewName(Training):
        stored_name = "OldName"                                                    # not inherited
        batch_size: int = field(default=512, metadata={"stored_name": "batch"})

    compute_skip_probability.stored_name = "annealed"                              # a function
"""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from typing import Any, get_args

from minmax.errors import UserError, resolve_name
from minmax.experiments.base import Experiment


def get_stored_name(definition: Any) -> str:
    """Return the name under which records store a class or a function."""
    default = getattr(definition, "__name__", type(definition).__name__)  # a `partial` has no name
    return getattr(definition, "__dict__", {}).get("stored_name") or default


def _get_stored_fields(config: Any) -> dict[str, Field[Any]]:
    if not is_dataclass(config):
        return {}
    return {field.metadata.get("stored_name", field.name): field for field in fields(config)}


def serialize_settings(value: Any) -> Any:
    """Serialize an experiment, a method or one of their settings to JSON types, under the stored names."""
    if is_dataclass(value):
        stored_fields = _get_stored_fields(value)
        settings = {
            name: serialize_settings(getattr(value, field.name)) for name, field in stored_fields.items()
        }
        return {"name": get_stored_name(type(value))} | settings
    if isinstance(value, tuple | list):
        return [serialize_settings(item) for item in value]
    return get_stored_name(value) if callable(value) else value


def fill_defaults(stored: Any, config: Any) -> Any:
    """Return the `stored` settings, with the default of each field that `config` has gained since."""
    if isinstance(stored, list) and isinstance(config, tuple | list) and len(stored) == len(config):
        return [fill_defaults(*pair) for pair in zip(stored, config, strict=True)]
    if not isinstance(stored, dict):
        return stored
    filled = dict(stored)
    for name, field in _get_stored_fields(config).items():
        if name in stored:
            filled[name] = fill_defaults(stored[name], getattr(config, field.name))
        elif field.default is not MISSING:
            filled[name] = serialize_settings(field.default)
        elif field.default_factory is not MISSING:
            filled[name] = serialize_settings(field.default_factory())
    return filled


def find_overrides(stored: dict[str, Any], defaults: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the `--set` names and values that turn the serialized settings `defaults` into `stored`."""
    for name in sorted(stored.keys() | defaults.keys()):
        value, default = stored.get(name), defaults.get(name)
        if isinstance(value, dict) and isinstance(default, dict):
            prefix = "" if name == "method" else f"{name}."
            yield from ((prefix + inner_name, item) for inner_name, item in find_overrides(value, default))
        elif value != default:
            yield name, tuple(value) if isinstance(value, list) else value


def apply_overrides(config: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """Copy `config` with `overrides` of it or its method, by stored name, such as `solver.products`."""
    for name, value in overrides.items():
        own_fields = _get_stored_fields(config)
        del own_fields["method"]
        head, *tail = name.split(".")
        kind = f"{get_stored_name(type(config.method))} setting"
        head = resolve_name(kind, head, [*own_fields, *_get_stored_fields(config.method)])
        items = value if isinstance(value, tuple) else (value,)
        if head in own_fields and get_args(own_fields[head].type)[1:] == (...,):  # a tuple of any length
            value = items
        for item in items:
            if isinstance(item, int) and item > config.setting_limits.get(head, item):
                raise UserError(f"{head} = {item:,} exceeds the limit of {config.setting_limits[head]:,}.")
        path = [head, *tail] if head in own_fields else ["method", head, *tail]
        config = _replace_nested(config, path, value)
    return config


def _replace_nested(config: Any, path: list[str], value: Any) -> Any:
    stored_fields = _get_stored_fields(config)
    if not stored_fields:
        raise UserError(f"Cannot set {path[0]!r} inside {config!r}, which has no settings of its own.")
    attribute = stored_fields[resolve_name("setting", path[0], stored_fields)].name
    if path[1:]:
        value = _replace_nested(getattr(config, attribute), path[1:], value)
    return replace(config, **{attribute: value})
