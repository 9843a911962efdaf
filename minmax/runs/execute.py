"""The execution of a list of runs: finished ones are reused, and the others are trained."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from minmax import files
from minmax.runs import checkpoints, pool, records
from minmax.runs.job import Job, get_work_directory
from minmax.runs.progress_bar import show_progress
from minmax.runs.records import Record
from minmax.runs.scheduling import Options, create_jobs, select_devices
from minmax.runs.spec import Run


def find_pending_runs(runs: list[Run], output_directory: Path) -> list[Run]:
    """Return those of `runs` that have no record in `output_directory`, or only that of a crash."""
    return _select_pending(runs, records.read_run_records(output_directory, runs))


def _select_pending(runs: list[Run], stored: dict[Path, Record]) -> list[Run]:
    finished_ids = _get_finished_ids(stored)
    return [run for run in runs if run.run_id not in finished_ids]


def _get_finished_ids(stored: dict[Path, Record]) -> set[str]:
    return {run_id for run_id, r in records.index_records(stored).items() if r["status"] != "crashed"}


def execute_runs(runs: list[Run], output_directory: Path, options: Options | None = None) -> list[Record]:
    """Train those of `runs` that have no result in `output_directory`, and return the records of `runs`.

    An unfinished run has no record in the list, even if it crashed in an earlier command.
    """
    options = options or Options()
    devices = [options.slurm.get_device()] if options.slurm else select_devices(options)
    stored = records.read_run_records(output_directory, runs)
    stale_checksums = frozenset(r["checksum"] for r in stored.values() if r["status"] == "crashed")
    jobs: list[Job] = []
    if pending_runs := _select_pending(runs, stored):
        _require_writable_directories(pending_runs, output_directory)
        jobs = create_jobs(runs, pending_runs, output_directory.absolute(), devices, options)
        jobs = _attach_records(jobs, stored)
        with show_progress([run for job in jobs for run in job.runs]) as report_progress:
            if options.slurm:
                options.slurm.run_jobs(jobs, report_progress)
            else:
                pool.run_jobs(jobs, devices, report_progress)
        stored = records.read_run_records(output_directory, runs)
    _remove_obsolete_checkpoints(runs, jobs, _get_finished_ids(stored), output_directory)
    records_by_id = records.index_records(stored)
    results = (records_by_id[run.run_id] for run in runs if run.run_id in records_by_id)
    return [record for record in results if record["checksum"] not in stale_checksums]


def _attach_records(jobs: list[Job], stored: dict[Path, Record]) -> list[Job]:
    """Give each job the files of its `stored` records, and the checksums of the crashes among them."""
    files_by_id, updated_jobs = defaultdict(list), []
    for file, record in stored.items():
        files_by_id[record["id"]].append(file)
    for job in jobs:
        paths = [file for run in job.runs for file in files_by_id[run.run_id]]
        crashes = frozenset(stored[file]["checksum"] for file in paths if stored[file]["status"] == "crashed")
        record_files = tuple(file.absolute() for file in paths)
        updated_jobs.append(replace(job, stale_checksums=crashes, record_files=record_files))
    return updated_jobs


def _remove_obsolete_checkpoints(
    runs: list[Run], jobs: list[Job], finished_ids: set[str], root: Path
) -> None:
    """Remove each checkpoint that involves `runs` and whose runs all have results, with its partial files.

    A job removes its own checkpoint. These remain if it was killed, or if its seeds finished in other groups.
    """
    directory, runs_by_id = get_work_directory(root), {run.run_id: run for run in runs}
    names = {job.checkpoint_path.name for job in jobs if all(run.run_id in finished_ids for run in job.runs)}
    for file in directory.glob("*.pt"):
        run_ids = checkpoints.read_run_ids(file)
        requested_ids = run_ids & runs_by_id.keys()
        if requested_ids and requested_ids <= finished_ids:
            prefix = f"{runs_by_id[min(requested_ids)].variant_name}-seed"
            stored = records.read_all_records(root, prefix) if run_ids - requested_ids else {}
            if run_ids - requested_ids <= _get_finished_ids(stored):
                names.add(file.name)
    for file in directory.glob("*.pt*"):
        if file.name.lstrip(".").partition(".")[0] + ".pt" in names:
            with contextlib.suppress(OSError):  # finished runs can be reused from a read-only directory
                file.unlink()


def _require_writable_directories(runs: list[Run], root: Path) -> None:
    directories = {records.get_experiment_directory(root, run.experiment, run.is_protocol) for run in runs}
    for directory in root, get_work_directory(root), *sorted(directories):
        files.require_writable(directory)
