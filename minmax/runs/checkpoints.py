"""Checkpoints: the progress of runs that step together, by run id."""

import io
import zipfile
from pathlib import Path

import torch

from minmax import files
from minmax.methods.base import State
from minmax.runs.progress import Progress
from minmax.runs.records import require_known_format

FORMAT = 1
STATE_KEYS = ("x", "y", "memory_x", "memory_y", "carry", "t")  # the stored names of the fields of `State`


def save_checkpoint(file: Path, runs: dict[str, Progress]) -> None:
    """Write `runs` to `file` atomically."""
    buffer = io.BytesIO()
    contents = {
        run_id: {"state": dict(zip(STATE_KEYS, run.state, strict=True)), "results": run.results}
        for run_id, run in runs.items()
    }
    torch.save({"format": FORMAT, "runs": contents}, buffer)
    files.write_atomically(file, buffer.getvalue())


def read_run_ids(file: Path) -> set[str]:
    """Return the ids of the runs in `file` without reading its tensors, or no id if it is unreadable."""
    try:
        contents = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return set(contents["runs"]) if contents["format"] <= FORMAT else set()
    except Exception:
        return set()


def load_checkpoint(file: Path, device: torch.device) -> dict[str, Progress] | None:
    """Return the runs in `file`, or None if it is missing or corrupt. Restarted runs have the same result."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():
                return None
        contents = torch.load(file, map_location=device, weights_only=True)
    except Exception:
        return None
    require_known_format(contents["format"], FORMAT, file)
    return {
        run_id: Progress(State(*(run["state"][key] for key in STATE_KEYS)), run["results"])
        for run_id, run in contents["runs"].items()
    }
