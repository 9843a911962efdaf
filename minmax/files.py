"""Atomic file writes, and directory traversal that follows symbolic links."""

import os
from collections.abc import Container, Iterator
from pathlib import Path

from minmax.errors import UserError


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the old file intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another directory, "
            "then run the same command, which reuses finished work."
        ) from error


def require_writable(directory: Path, hint: str = "Choose another directory with --out.") -> None:
    """Create `directory`, and raise a `UserError` that ends with `hint` if it cannot hold a new file."""
    probe_path = directory / f".probe-{os.getpid()}"
    try:
        write_atomically(probe_path, b"\n")
    except UserError as error:
        cause = error.__cause__
        reason = getattr(cause, "strerror", error)
        if isinstance(cause, FileExistsError):
            reason = f"{cause.filename} is a file or a broken link, not a directory"
        raise UserError(f"Cannot write in {directory}: {reason}. {hint}") from error
    probe_path.unlink(missing_ok=True)


def walk_directories(root: Path, own_names: Container[str] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` once, with its file names. Follow links, and skip hidden names.

    Where a link leads to an ancestor of `root`, only the subdirectories in `own_names` are entered.
    """
    ancestors, visited = set(Path(os.path.realpath(root)).parents), set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        target = Path(directory).resolve()
        if target in visited:
            subdirectories.clear()
            continue
        visited.add(target)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and (target not in ancestors or name in own_names)
        )
        yield Path(directory), [name for name in names if not name.startswith(".")]
