"""Self-consistency checks of a record: its metrics must follow from its other parts."""

from minmax.experiments.base import Checks
from minmax.runs import records
from minmax.runs.provenance import find_variant
from minmax.runs.records import Record
from minmax.runs.replay import compute_relative_error


def validate_record(record: Record) -> list[str]:
    """Return a message for each inconsistency in `record`."""
    try:
        return [f"{parts} disagree" for parts, is_consistent in _run_checks(record) if not is_consistent]
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        return [f"a part is missing or malformed ({error})"]


def _run_checks(record: Record) -> Checks:
    metrics = record["metrics"]
    if record["status"] == "diverged":
        yield "its status and its metrics", metrics.keys() <= {"steps", "accepted"}
    if record["status"] != "finished":
        return
    if "every" in record["settings"]:
        steps = record["settings"]["steps"]
        yield "its steps and its settings", metrics["steps"] == steps
        for name, curve in record["curves"].items():
            error = compute_relative_error(curve[-1], [steps, metrics[name]], floor=1e-30)
            yield f"{name} and its curve", error <= 1e-5
    if variant := find_variant(record):
        samples = {name: records.array(packed) for name, packed in record["samples"].items()}
        yield from variant.check_record(record | {"samples": samples})
