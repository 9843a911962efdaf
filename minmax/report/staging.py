"""Execute a build's notebooks in a temporary directory, where each sees only the records that it is given."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from minmax import shipped
from minmax.report.execute import NotebookError, NotebookJob, execute_notebooks
from minmax.report.parameters import Parameters, read_source_parameters
from minmax.results import read_requests
from minmax.runs import records
from minmax.runs.records import Record
from minmax.runs.scheduling import count_cores
from minmax.runs.spec import Run

MAX_KERNEL_COUNT = 4  # starting another takes longer than it saves


@dataclass(frozen=True)
class NotebookInputs:
    parameters: Parameters
    shipped_records: list[Record]  # what scale="shipped" loads
    trained_records: list[Record] = field(default_factory=list)  # what the other scales load
    note: str = ""  # added to each provenance footer


class StagedOutputs(NamedTuple):
    contents: dict[str, bytes]  # by file name
    errors: dict[str, NotebookError]  # by notebook
    missing_runs: dict[str, list[Run]]  # by notebook: those that it requested, and was not given


def stage_notebooks(inputs: dict[str, NotebookInputs]) -> StagedOutputs:
    """Execute the notebooks in `inputs` without training or writing outside a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="minmax-") as temporary:
        root = Path(temporary)
        jobs = [_prepare_job(name, inputs[name], root) for name in inputs]
        errors = execute_notebooks(jobs, root, min(count_cores(), MAX_KERNEL_COUNT))
        contents = {path.name: path.read_bytes() for path in sorted(root.iterdir()) if path.is_file()}
        requests = {name: read_requests(root / name / "requests") for name in inputs}
    return StagedOutputs(contents, errors, {name: runs for name, runs in requests.items() if runs})


def _prepare_job(name: str, inputs: NotebookInputs, root: Path) -> NotebookJob:
    directory = root / name
    directory.mkdir()
    for subdirectory, group in ("records", inputs.shipped_records), ("runs", inputs.trained_records):
        for record in group:
            records.save_record(directory / subdirectory, record)
    # Paths go through the environment, so that the executed notebook also runs outside the build.
    environment = {
        "MINMAX_OUTPUT": str(root),
        "MINMAX_RECORDS": str(directory / "records"),
        "MINMAX_RUNS": str(directory / "runs"),
        "MINMAX_REQUESTS": str(directory / "requests"),
        "MINMAX_NOTE": inputs.note,
    }
    source_values = read_source_parameters(name)
    injected = {key: value for key, value in inputs.parameters.items() if value != source_values[key]}
    return NotebookJob(shipped.NOTEBOOKS / f"{name}.py", injected, environment)
