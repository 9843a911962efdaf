"""One process's unit of work: some seeds of one variant, from their checkpoints to their records."""

import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from minmax import files
from minmax.engine.stepper import Engine
from minmax.errors import UserError
from minmax.experiments.base import AnalyticExperiment, Experiment, Training
from minmax.experiments.data import STAND_IN, hash_tensor
from minmax.locks import hold_lock
from minmax.runs import checkpoints, records
from minmax.runs.checksums import hash_json
from minmax.runs.fingerprint import compute_fingerprint
from minmax.runs.loop import Loop
from minmax.runs.spec import Run, load_data

ProgressCallback = Callable[[Run, float], None]  # receives a run and its completed fraction


def get_work_directory(output_directory: Path) -> Path:
    """Return the directory of checkpoints, locks and Slurm logs."""
    return output_directory / ".work"


def _load_planned_data(config: Experiment, source: str, data_hash: str | None) -> torch.Tensor:
    data = load_data(config, stand_in=source == STAND_IN)
    if data_hash and (data.source, hash_tensor(data.rows)) != (source, data_hash):
        raise UserError(
            f"{type(config).__name__}.load returned other data than when the command started. If a data "
            "file changed, run the command again. Otherwise, make load return the same tensor on each call."
        )
    return data.rows


@lru_cache(maxsize=1)
def _create_loop(config: Training, source: str, data_hash: str | None, device: str, engine: Engine) -> Loop:
    return Loop(config, _load_planned_data(config, source, data_hash).to(device), engine)


@dataclass(frozen=True)
class Job:
    runs: tuple[Run, ...]
    output_directory: Path
    engine: Engine = "eager"
    thread_count: int = 1
    checkpoint_seconds: float = 20
    deadline: float | None = None  # a time.time() at which to save and stop
    stale_checksums: frozenset[str] = frozenset()  # of the crash records that earlier commands wrote
    record_files: tuple[Path, ...] = ()  # of its runs, at any depth, when the command started

    def __call__(
        self, device: str = "cpu", report_progress: ProgressCallback = lambda run, fraction: None
    ) -> None:
        torch.set_num_threads(self.thread_count)
        torch.set_flush_denormal(True)  # denormal optimizer moments are slow on some processors
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        work_directory = get_work_directory(self.output_directory)
        with contextlib.ExitStack() as locks:
            for run in sorted(self.runs, key=lambda run: run.run_id):  # a fixed order prevents deadlocks
                locks.enter_context(hold_lock(work_directory / f"{run.run_id}.lock", str(run)))
            self._attempt_runs(device, report_progress)

    def check_code(self) -> None:
        """Raise a `UserError` if this process has other code than the one that planned the runs."""
        if compute_fingerprint(self.runs[0].variant_config) != self.runs[0].code_hash:
            raise UserError(f"The code of {self.runs[0]} changed after the command started. Run it again.")

    def is_past_deadline(self, grace_seconds: float = 0) -> bool:
        return self.deadline is not None and time.time() > self.deadline + grace_seconds

    def estimate_seconds(self) -> float:
        return sum(run.variant_config.seconds() for run in self.runs)

    def record_lost_runs(self, error: str, traceback_text: str) -> None:
        """Record a crash for each run that the job's process left without a record of its own."""
        for run in self.runs:
            if all(record["checksum"] in self.stale_checksums for record in self._read_records(run).values()):
                self._record_crash(run, error, traceback_text)

    def _attempt_runs(self, device: str, report_progress: ProgressCallback) -> None:
        runs = [run for run in self.runs if not self._is_finished(run)]
        try:
            if runs and isinstance(runs[0].variant_config, AnalyticExperiment):
                self._run_analytic(runs)
            elif runs:
                self._train_runs(runs, device, report_progress)
            return
        except UserError:
            raise
        except Exception as error:
            if len(self.runs) == 1:
                summary = "".join(traceback.format_exception_only(error)).strip()
                return self._record_crash(self.runs[0], summary, traceback.format_exc())
        # Out of memory, or one failing seed: continue with half as many at a time.
        _create_loop.cache_clear()
        torch.cuda.empty_cache()
        middle = len(self.runs) // 2
        for half in self.runs[:middle], self.runs[middle:]:
            replace(self, runs=half)._attempt_runs(device, report_progress)

    def _run_analytic(self, runs: list[Run]) -> None:
        for run in runs:
            assert isinstance(run.variant_config, AnalyticExperiment)
            _load_planned_data(run.variant_config, run.source, run.data_hash)
            start_time, outputs = time.process_time(), run.variant_config.run_seed(run.seed)
            samples = {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
            metrics = {name: value for name, value in outputs.items() if name not in samples}
            results = {"metrics": metrics, "samples": samples, "seconds": time.process_time() - start_time}
            self._save_record(run, results, records.describe_environment(torch.device("cpu")))

    def _train_runs(self, runs: list[Run], device_name: str, report_progress: ProgressCallback) -> None:
        config, device = runs[0].variant_config, torch.device(device_name)
        assert isinstance(config, Training)
        loop = _create_loop(config, runs[0].source, runs[0].data_hash, device_name, self.engine)
        progress = checkpoints.load_checkpoint(self.checkpoint_path, device)
        progress = progress or {run.run_id: loop.start_run(run.seed) for run in runs}
        # Rounding may depend on how many seeds step together, so a checkpoint's group is never split.
        group, save_time = [run for run in self.runs if run.run_id in progress], time.monotonic()
        for t in loop.advance_runs([run.seed for run in group], [progress[run.run_id] for run in group]):
            for run in list(runs):
                if progress[run.run_id].has_ended:
                    environment = records.describe_environment(
                        device, engine=loop.engine, precision=loop.get_precision(), seeds_at_once=len(group)
                    )
                    self._save_record(run, progress[run.run_id].results, environment)
                    runs.remove(run)
                report_progress(run, t / config.steps)
            is_past_deadline = self.is_past_deadline()
            if runs and (is_past_deadline or time.monotonic() - save_time > self.checkpoint_seconds):
                checkpoints.save_checkpoint(self.checkpoint_path, progress)
                save_time = time.monotonic()
                if is_past_deadline:
                    return
        self.checkpoint_path.unlink(missing_ok=True)

    @property
    def checkpoint_path(self) -> Path:
        group_hash = hash_json([run.run_id for run in self.runs])
        return get_work_directory(self.output_directory) / f"{group_hash}.pt"

    def _get_pointer_path(self, run: Run) -> Path:
        """Return the file that names the run's latest record, so that no job has to list a directory."""
        return get_work_directory(self.output_directory) / f"{run.run_id}.record"

    def _read_records(self, run: Run) -> dict[Path, records.Record]:
        paths = set(self.record_files)
        with contextlib.suppress(FileNotFoundError):
            paths.add(self.output_directory / self._get_pointer_path(run).read_text("utf-8"))
        candidates = {file: records.read_candidate(file) for file in paths}
        return {file: record for file, record in candidates.items() if record and record["id"] == run.run_id}

    def _is_finished(self, run: Run) -> bool:
        """Read the records again: another command may have finished `run` while holding the lock."""
        return any(record["status"] != "crashed" for record in self._read_records(run).values())

    def _save_record(self, run: Run, results: dict[str, Any], environment: dict[str, Any]) -> None:
        crash_files = [file for file, old in self._read_records(run).items() if old["status"] == "crashed"]
        results = results | {"seconds": round(results.get("seconds", 0), 2)}
        record = records.create_record(run, results, environment)
        # The pointer comes first, so that an interruption leaves no record without one.
        files.write_atomically(self._get_pointer_path(run), str(records.get_record_path(Path(), record)))
        records.save_record(self.output_directory, record)
        for file in crash_files:
            file.unlink(missing_ok=True)

    def _record_crash(self, run: Run, error: str, traceback_text: str) -> None:
        if not self._is_finished(run):
            self._save_record(run, {"status": "crashed", "error": error, "traceback": traceback_text}, {})
