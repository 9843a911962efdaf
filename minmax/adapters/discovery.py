"""Finding the modules that a user's function refers to without receiving them as players."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from minmax.adapters.patching import ThreadValue, patch_attribute
from minmax.torch_internals import MODULE_CALL_ATTRIBUTE, call_module, is_functorch_active

MAX_MEMBERS = 100  # how many items of a container are searched: it may be a data set

_observer = ThreadValue[Callable[[nn.Module], None]]()


def _call_observed_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not (torch.compiler.is_compiling() or is_functorch_active()) and _observer.value:
        _observer.value(module)
    return call_module(module, *args, **kwargs)


@contextmanager
def observe_module_calls(observer: Callable[[nn.Module], None]) -> Iterator[None]:
    """Pass every module that this thread calls to `observer` first.

    A global forward hook would do the same, but each new hook makes `torch.compile` recompile.
    """
    with (
        _observer.override_value(observer),
        patch_attribute(nn.Module, MODULE_CALL_ATTRIBUTE, _call_observed_module),
    ):
        yield


def suspend_observer() -> AbstractContextManager[None]:
    """Hide this thread's module calls from `observe_module_calls` inside the block."""
    return _observer.override_value(None)


def find_referenced_modules(functions: Iterable[Any]) -> list[nn.Module]:
    """Find the modules in the closures, globals, defaults, bound methods and partials of `functions`.

    `observe_module_calls` finds any module that is called. This also finds those whose state an objective
    changes otherwise. A function that another names is searched too, if it is defined in the same file.
    """
    modules, visited_ids, pending = [], set(), list(functions)
    while pending:
        value = pending.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, nn.Module):
            modules.append(value)
        elif isinstance(value, MethodType):
            pending += [value.__self__, value.__func__]
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            pending += _list_references(value)
        elif not isinstance(value, type | ModuleType):
            members = islice(_list_members(value), MAX_MEMBERS)
            pending += [member for member in members if isinstance(member, nn.Module)]
    return modules


def _list_members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


def _list_references(function: FunctionType) -> list[Any]:
    references = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not yet assigned
            references.append(cell.cell_contents)
    namespace = function.__globals__
    for value in map(namespace.get, function.__code__.co_names):
        if not isinstance(value, FunctionType) or value.__globals__ is namespace:
            references.append(value)
    return references
