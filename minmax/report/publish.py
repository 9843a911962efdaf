"""Protect the shipped results, and move a build's files into its output directory by atomic renames."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from minmax import files, shipped
from minmax.errors import UserError
from minmax.runs import records
from minmax.runs.provenance import hash_configuration
from minmax.runs.records import Record

STAGING_DIRECTORY = ".incoming"
FIGURES = Path("figures")


def holds_results(directory: Path) -> bool:
    """Return whether `directory` is reserved for results at the papers' settings."""
    reserved = shipped.RECORDS.parent.resolve(), FIGURES.resolve()
    return (directory / "records").exists() or directory.resolve() in reserved


def validate_output_directory(directory: Path, kind: str) -> None:
    """Raise a `UserError` if a build of this `kind` (a scale or "custom") could overwrite shipped results."""
    protected_paths = [shipped.RECORDS.parent, FIGURES] if kind == "tiny" else [shipped.RECORDS]
    if _is_within(directory, *protected_paths) or (kind != "full" and holds_results(directory)):
        raise UserError(
            f"{directory} is reserved for shipped results, which this {kind} build may not overwrite. "
            "Choose another directory with --out."
        )


def validate_runs_directory(directory: Path, output_directory: Path) -> None:
    """Raise a `UserError` if training in `directory` would reuse or modify published records."""
    # Either tree can contain links into the other.
    shipped_targets = {path.resolve() for path, _ in files.walk_directories(shipped.RECORDS)}
    is_linked = any(path.resolve() in shipped_targets for path, _ in files.walk_directories(directory))
    is_inside = _is_within(directory, shipped.RECORDS, output_directory / "records")
    if is_linked or is_inside or _is_within(shipped.RECORDS, directory):
        raise UserError(
            f"{directory} overlaps the shipped records, which never replace training. "
            "Choose another directory with --runs, or redraw them with --shipped."
        )


def _is_within(path: Path, *directories: Path) -> bool:
    return any(path.resolve().is_relative_to(directory.resolve()) for directory in directories)


def find_replaced_files(
    stored: dict[Path, Record], new_records: Iterable[Record], directory: Path
) -> dict[Path, list[Path]]:
    """Return, for the path of each new record in `directory`, the `stored` files that it replaces.

    A copy that the user renamed or moved is preserved, unless it conflicts with the new record.
    """
    candidates: dict[tuple[str, int], list[Path]] = {}
    for file, record in stored.items():
        candidates.setdefault((hash_configuration(record), record["seed"]), []).append(file)
    replaced_files = {}
    for record in new_records:
        path = records.get_record_path(directory, record)
        replaced_files[path] = [
            file
            for file in candidates.get((hash_configuration(record), record["seed"]), [])
            if (file.parent.resolve() == path.parent.resolve() and records.FILE_NAME.fullmatch(file.name))
            or records.are_in_conflict(stored[file], record)
        ]
    return replaced_files


def publish_files(contents: dict[Path, bytes], replaced_files: dict[Path, list[Path]]) -> None:
    """Write `contents` so that a full disk changes nothing, and a kill leaves one record of each run.

    The caller holds the output directory's lock. `replaced_files` is from `find_replaced_files`.
    """
    if directories := [path for path in contents if path.is_dir()]:
        raise UserError(f"Cannot write {directories[0]}: it is a directory. Move it, and run again.")
    # Any directory can be a link to another file system, so each has its own staging directory.
    staging_directories = {path.parent / STAGING_DIRECTORY for path in contents}
    try:
        for path, content in contents.items():
            files.write_atomically(path.parent / STAGING_DIRECTORY / path.name, content)
        for path in contents:
            _rename_staged_file(path, replaced_files.get(path, []))
    except OSError as error:
        raise UserError(f"Cannot publish the results: {error}. The same command tries again.") from error
    finally:
        for directory in staging_directories:
            shutil.rmtree(directory, ignore_errors=True)


def _rename_staged_file(path: Path, replaced_files: list[Path]) -> None:
    staged = path.parent / STAGING_DIRECTORY / path.name
    if not replaced_files:
        staged.replace(path)
        return
    # Two different records of one run are an error, so the new one overwrites an old one and is then renamed.
    *duplicates, previous = sorted(replaced_files, key=lambda file: file.parent.samefile(path.parent))
    for file in duplicates:
        file.unlink(missing_ok=True)
    if previous.parent.samefile(path.parent):
        staged.replace(previous)
        previous.replace(path)
    else:  # possibly on another file system
        files.write_atomically(previous, staged.read_bytes())
        staged.replace(path)
        previous.unlink()
