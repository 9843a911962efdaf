"""Importing a user's file, which defines an experiment or a method.

The file's directory becomes a package with a unique name, and `import helper` in it means that package's
`helper`. So `sys.path` is unchanged, no file shadows a library, two directories may hold modules of the same
name, and a long-lived process imports the current source for each request.
"""

import builtins
import hashlib
import importlib.util
import os
import re
import sys
import traceback
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from minmax.errors import UserError
from minmax.methods.base import Method

STORED_PREFIX = "user-"  # of the experiment or the variant in a record. No shipped name has it.
PACKAGE_PREFIX = "minmax_user_"
LIBRARIES = {"torch", "torchvision", "numpy", *sys.stdlib_module_names}
_files_being_imported: set[Path] = set()


class FileReference(str):
    """The text `FILE.py` or `FILE.py:NAME` as the user typed it, with the file's absolute path.

    Only this type is ever imported from a path. Records hold plain strings, so they cannot execute a file.
    """

    file: Path
    attribute: str  # NAME, or "" if there is none
    package: str

    @classmethod
    def parse_text(cls, text: str, request_id: str) -> Self:
        """Parse `text`. References with the same `request_id` share their imported modules."""
        reference = cls(text.strip())
        path, reference.attribute = split_reference(reference)
        reference.file = file = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (never raises)
        if not os.path.exists(file):  # noqa: PTH110 (never raises)
            raise UserError(f"There is no file {file}. Give the path of a Python file, with its suffix .py.")
        if file.suffix != ".py" or not file.is_file():
            raise UserError(f"{file} is not a Python file with the suffix .py.")
        directory_hash = hashlib.sha256(request_id.encode() + bytes(file.parent)).hexdigest()[:16]
        reference.package = PACKAGE_PREFIX + directory_hash
        return reference

    @property
    def stored_name(self) -> str:
        """The name in records. It omits the directory, so that moving the file retrains nothing."""
        name = "-".join(filter(None, [self.file.stem, self.attribute]))
        return STORED_PREFIX + re.sub(r"[^\w.-]", "_", name)

    @property
    def module_name(self) -> str:
        return f"{self.package}.{self.file.stem.replace('.', '%2E')}"

    def import_module(self) -> ModuleType:
        """Execute the file on the first call. An exception in it becomes a `UserError`."""
        if self.module_name in sys.modules:
            return sys.modules[self.module_name]
        if self.file in _files_being_imported:
            raise UserError(f'{self.file} runs itself. Put that call under `if __name__ == "__main__":`.')
        _create_package(self.package, self.file.parent)
        loader = _Loader(self.module_name, str(self.file))
        spec = ModuleSpec(self.module_name, loader, origin=str(self.file))
        spec.has_location = True  # sets the module's __file__
        sys.modules[self.module_name] = module = importlib.util.module_from_spec(spec)
        _files_being_imported.add(self.file)
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[self.module_name]
            raise UserError(f"Importing {self.file} failed:\n{_format_traceback(error)}") from error
        finally:
            _files_being_imported.remove(self.file)
        return module

    def load_method(self) -> Method:
        """Return the instance of `Method` that the reference names."""
        namespace = vars(self.import_module())
        value = namespace.get(self.attribute)
        if isinstance(value, Method):
            return value
        if isinstance(value, type) and issubclass(value, Method):
            raise UserError(
                f"{self} is a class, not an instance. Add a line such as "
                f"`METHOD = {self.attribute}(lr=0.001)` to the file, and name METHOD."
            )
        if self.attribute in namespace:
            problem = f"{self} has the type {type(value).__name__}, not minmax.Method"
        elif self.attribute:
            problem = f"{self.file} defines no {self.attribute!r}"
        else:
            problem = f"{self} names no method: the form is FILE.py:NAME"
        names = [name for name, candidate in namespace.items() if isinstance(candidate, Method)]
        raise UserError(f"{problem}. The file's instances of minmax.Method: {', '.join(names) or 'none'}.")


def split_reference(text: str) -> tuple[str, str]:
    """Split `FILE:NAME` or `FILE` into the path and the name, which may be empty."""
    path, colon, attribute = text.rpartition(":")
    return (path, attribute) if colon and not attribute.endswith(".py") else (text, "")


def qualify_import(importer: str, name: str) -> str:
    """Return the absolute name of the module that `import name` means in the module `importer`."""
    package, top_name = importer.partition(".")[0], name.partition(".")[0]
    if not package.startswith(PACKAGE_PREFIX) or top_name in LIBRARIES or top_name == "minmax":
        return name
    spec = PathFinder.find_spec(top_name, sys.modules[package].__path__)
    if spec is None:
        return name
    # As in Python, a directory without __init__.py does not shadow an installed package.
    is_shadowed = spec.origin is None and getattr(importlib.util.find_spec(top_name), "origin", None)
    return name if is_shadowed else f"{package}.{name}"


def _import_for_module(
    importer: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """Replace `__import__` in the user's module `importer`."""
    if level == 0 and qualify_import(importer, name) != name:
        globals, level = {"__package__": importer.partition(".")[0]}, 1
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        namespace["__builtins__"] = vars(builtins) | {"__import__": partial(_import_for_module, self.name)}
        # Cached bytecode would miss an edit that keeps the file's size, within one second.
        exec(compile(self.get_data(self.path), self.path, "exec"), namespace)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(PACKAGE_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _create_package(name: str, directory: Path) -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    importlib.invalidate_caches()  # a helper may be newer than the cached listing of `directory`
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = [str(directory)]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))


def _format_traceback(error: BaseException) -> str:
    """Format `error` without the frames of the import system."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith((__file__, "<frozen importlib"))
    ]
    return "".join(report.format()).rstrip()
