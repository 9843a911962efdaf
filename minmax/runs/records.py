"""Records: one small JSON file per run, the only input of figures and verdicts."""

import base64
import json
import math
import platform
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

import minmax
from minmax import files
from minmax.errors import UserError
from minmax.experiments import EXPERIMENTS, get_variants
from minmax.runs.checksums import add_checksum, restore_record
from minmax.runs.spec import Run

FORMAT = 1
Record = dict[str, Any]
RESULT_FIELDS = ("status", "metrics", "curves")
FILE_NAME = re.compile(r"(?P<variant>.+)-seed(?P<seed>\d{3,})-[0-9a-f]{8}\.json")


def create_record(run: Run, results: dict[str, Any], environment: dict[str, Any]) -> Record:
    """Create the record of `run`. `results` replaces the empty defaults of the result fields."""
    header = {"format": FORMAT, "experiment": run.experiment, "method": run.variant_name, "seed": run.seed}
    inputs = {"protocol": run.is_protocol, "settings": run.stored_settings, "data": run.source}
    hashes = {"data_hash": run.data_hash, "code": run.code_hash, "id": run.run_id}
    origin = {"created": datetime.now(UTC).isoformat(timespec="microseconds"), "environment": environment}
    defaults = {"status": "finished", "metrics": {}, "calls": {}, "seconds": 0, "curves": {}, "samples": {}}
    return add_checksum(_convert_to_json(header | inputs | hashes | origin | defaults | results))


def describe_environment(device: torch.device, **extra_fields: Any) -> dict[str, Any]:
    """Return a record's `environment` field for a run on `device`."""
    return {
        "device": device.type,
        "hardware": get_hardware_name(device),
        "threads": torch.get_num_threads(),
        **extra_fields,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "minmax": minmax.__version__,
    }


def get_hardware_name(device: torch.device) -> str:
    """Return the model of a GPU, or that of the processor with its instruction set in parentheses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _convert_to_json(value: Any) -> Any:
    """Convert to JSON types, with null for numbers that are not finite."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, torch.Tensor):
        array = value.detach().cpu().numpy()
        packed = base64.b64encode(zlib.compress(array.tobytes())).decode()
        return {"dtype": array.dtype.name, "shape": list(array.shape), "zlib_base64": packed}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def array(packed: dict[str, Any]) -> np.ndarray:
    """Decode a stored array.

    Args:
        packed: one of a record's `samples`.

    Returns:
        The array, which is read-only.
    """
    content = zlib.decompress(base64.b64decode(packed["zlib_base64"]))
    return np.frombuffer(content, packed["dtype"]).reshape(packed["shape"])


def get_run_key(record: Record) -> tuple[str, str, int]:
    """Return the record's experiment, variant and seed."""
    return record["experiment"], record["method"], record["seed"]


def get_samples(record: Record, name: str | int = "") -> np.ndarray | None:
    """Return the samples of that `name` or iteration (by default the last), or None if the run has none."""
    packed = record["samples"].get(str(record["settings"]["steps"] if name == "" else name))
    return array(packed) if packed else None


def get_curve(record: Record, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the iterations at which `name` was observed, and its values there."""
    steps, values = np.array(record["curves"].get(name, []), dtype=float).reshape(-1, 2).T
    return steps, values


def get_record_path(directory: Path, record: Record) -> Path:
    """Return a record's file. Its name has the checksum, so that merging directories overwrites nothing."""
    name = f"{record['method']}-seed{record['seed']:03d}-{record['checksum'][:8]}.json"
    return get_experiment_directory(directory, record["experiment"], record["protocol"]) / name


def get_experiment_directory(directory: Path, experiment: str, protocol: bool) -> Path:
    """Return the subdirectory of `directory` for an experiment's protocol runs or its custom runs."""
    return directory / experiment if protocol else directory / "custom" / experiment


def encode_record(record: Record) -> bytes:
    """Return the contents of a record's file: strict JSON, with one field on each line."""
    lines = (
        f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'), allow_nan=False)}"
        for key, value in record.items()
    )
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def save_record(directory: Path, record: Record) -> Path:
    """Write a record under `directory`, and return its file."""
    files.write_atomically(get_record_path(directory, record), encode_record(record))
    return get_record_path(directory, record)


def require_known_format(version: Any, latest_version: int, file: Path) -> None:
    """Raise a `UserError` if the format `version` of `file` is newer than `latest_version`."""
    if version > latest_version:
        raise UserError(
            f"{file} has format version {version}; this minmax reads up to {latest_version}. Upgrade minmax."
        )


def read_record(file: Path) -> Record:
    """Return the record in `file`, or raise a `UserError` if it does not match its checksum."""
    try:
        parsed = json.loads(file.read_bytes())
        require_known_format(parsed["format"], FORMAT, file)
        record = restore_record(parsed)
        # Sorting the keys of a file puts iteration 1200 before iteration 300.
        if all(key.isdecimal() for key in record["samples"]):
            record["samples"] = {key: record["samples"][key] for key in sorted(record["samples"], key=int)}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, zlib.error) as error:
        raise UserError(
            f"The record {file} is damaged or was edited. Restore it, or delete it to train it again."
        ) from error
    return record


def find_candidate_files(directory: Path, prefix: str = "") -> Iterator[Path]:
    """Yield the files at any depth in `directory` that may be records and whose names start with `prefix`."""
    for subdirectory, names in files.walk_directories(directory, {*EXPERIMENTS, "custom"}):
        for name in names:
            if name.startswith(prefix) and name.endswith(".json") and "-seed" in name:
                yield subdirectory / name


def read_candidate(file: Path) -> Record | None:
    """Return the record in `file`, or None if it is some other file. A damaged record is a `UserError`."""
    name_match = FILE_NAME.fullmatch(file.name)
    try:
        return read_record(file) if file.is_file() else None
    except FileNotFoundError:  # another command has just replaced it
        return None
    except OSError as error:
        if name_match:
            raise UserError(f"Cannot read the record {file}: {error.strerror}.") from error
    except UserError:
        if name_match and not _is_other_json(file, name_match["variant"]):
            raise
    return None


def _is_other_json(file: Path, variant_name: str) -> bool:
    """Return whether a file that is named like a record has neither its location nor its fields."""
    if file.parent.name in EXPERIMENTS and variant_name in get_variants(file.parent.name):
        return False
    try:
        parsed = json.loads(file.read_bytes())
    except ValueError:
        return False
    return not isinstance(parsed, dict) or not ("checksum" in parsed or {"format", "id"} <= parsed.keys())


def read_all_records(directory: Path, prefix: str = "") -> dict[Path, Record]:
    """Return the records at any depth in `directory`, by file. `prefix` filters the file names."""
    candidates = sorted(find_candidate_files(directory, prefix))
    return {file: record for file in candidates if (record := read_candidate(file))}


def read_run_records(directory: Path, runs: list[Run]) -> dict[Path, Record]:
    """Return the records of `runs` in `directory`, by file. Files of other variants or seeds are not read."""
    run_ids, seeds = {run.run_id for run in runs}, {run.seed for run in runs}
    variant_names, stored = {run.variant_name for run in runs}, {}
    for file in find_candidate_files(directory):
        name_match = FILE_NAME.fullmatch(file.name)
        if name_match and not (
            int(name_match["seed"]) in seeds and any(name in file.name for name in variant_names)
        ):
            continue
        if (record := read_candidate(file)) and record["id"] in run_ids:
            stored[file] = record
    return dict(sorted(stored.items()))


def are_in_conflict(a: Record, b: Record) -> bool:
    """Return whether two records give different results for the same run."""
    is_same_run = a["id"] == b["id"] and "crashed" not in (a["status"], b["status"])
    return is_same_run and any(a[field] != b[field] for field in RESULT_FIELDS)


def load_records(directory: Path) -> dict[str, Record]:
    """Return the records at any depth in `directory`, by id. A result takes precedence over a crash."""
    return index_records(read_all_records(directory))


def index_records(stored: dict[Path, Record]) -> dict[str, Record]:
    """Key the `stored` records by id, or raise a `UserError` if two of them are in conflict."""
    files_by_id: dict[str, Path] = {}
    for file in sorted(stored, key=lambda file: stored[file].get("created", "")):
        record = stored[file]
        other_file = files_by_id.setdefault(record["id"], file)
        if stored[other_file]["status"] == "crashed":
            files_by_id[record["id"]] = file
        elif are_in_conflict(stored[other_file], record):
            raise UserError(f"{other_file} and {file} are different records of the same run. Remove one.")
    return {run_id: stored[file] for run_id, file in files_by_id.items()}


def select_records(
    records: Iterable[Record], experiment: str, variant_name: str | None = None
) -> list[Record]:
    """Return the records of an experiment, or of one of its variants, sorted by variant and seed."""
    selected = [r for r in records if r["experiment"] == experiment and variant_name in (None, r["method"])]
    return sorted(selected, key=get_run_key)
