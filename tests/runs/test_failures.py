"""What a command reports when a worker or a Slurm task fails."""

import os
import shutil

import pytest

from minmax.runs import records
from minmax.runs.execute import execute_runs
from minmax.runs.fingerprint import PACKAGE
from minmax.runs.job import Job
from minmax.runs.scheduling import Options
from minmax.runs.spec import plan_runs

# The variant's name selects how the process fails.
FAILING_EXPERIMENT = """
import os
import signal
import sys
from dataclasses import dataclass

from minmax import GDA
from minmax.errors import UserError
from minmax.experiments.base import AnalyticExperiment

def is_worker():
    return "MALLOC_MMAP_THRESHOLD_" in os.environ

@dataclass(frozen=True, kw_only=True)
class Failing(AnalyticExperiment):
    stage: str

    def __setstate__(self, state):
        if is_worker() and state["stage"] == "unpickle":
            raise ImportError("no such helper")
        vars(self).update(state)

    def seconds(self):
        return 1

    def run_seed(self, seed):
        match self.stage:
            case "run":
                raise ConnectionError("no such server")
            case "exit":
                sys.exit("no such licence")
            case "signal":
                os.kill(os.getpid(), signal.SIGKILL)
            case "data":
                raise UserError("no such data")
        return {"value": object() if self.stage == "save" else 1}

STAGES = ("unpickle", "run", "exit", "signal", "data", "save", "none")
ROWS = {stage: Failing(method=GDA(0.1), steps=1, stage=stage) for stage in STAGES}
"""
EXPECTED_ERRORS = {
    "unpickle": "ImportError: no such helper",
    "run": "ConnectionError: no such server",
    "exit": "no such licence",
    "save": "not JSON serializable",
}


@pytest.fixture
def run_failing_experiment(tmp_path, spawn_command, monkeypatch):
    """Add the experiment to a copy of the package, as docs/experiments.md describes."""
    directory = shutil.copytree(PACKAGE, tmp_path / "minmax") / "experiments"
    (directory / "failing.py").write_text(FAILING_EXPERIMENT)
    with (directory / "__init__.py").open("a") as file:
        file.write('\nEXPERIMENTS["failing"] = 1\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)

    def run_and_check(expected_errors, *arguments):
        methods = [*expected_errors, "none"]
        process = spawn_command(
            "run", "failing", "--method", *methods, *arguments, env={"PYTHONPATH": str(tmp_path)}
        )
        output = process.communicate()[0]
        assert process.returncode == 1, output
        by_method = {record["method"]: record for record in records.load_records(tmp_path / "runs").values()}
        assert by_method["none"]["status"] == "finished"
        for method, message in expected_errors.items():
            assert message in by_method[method]["error"] and message in output
        assert all("failing.py" in by_method[method]["traceback"] for method in ("unpickle", "run"))

    return run_and_check


def test_worker_failure_is_recorded_with_its_cause(run_failing_experiment):
    run_failing_experiment(EXPECTED_ERRORS | {"signal": "signal 9"}, "--workers", "1")


@pytest.mark.skipif("MINMAX_TEST_PARTITION" not in os.environ, reason="needs Slurm: see .ci/slurm")
def test_slurm_failure_is_recorded_with_its_cause(run_failing_experiment):
    arguments = ["--slurm", "--partition", os.environ["MINMAX_TEST_PARTITION"], "--gpus", "0"]
    run_failing_experiment(EXPECTED_ERRORS | {"signal": "Killed", "data": "no such data"}, *arguments)


def test_failure_to_lock_is_recorded_with_its_cause(tmp_path):
    (run,) = plan_runs("toys", ["gda"])
    (tmp_path / ".work" / f"{run.run_id}.lock").mkdir(parents=True)
    (record,) = execute_runs([run], tmp_path, Options("cpu"))
    assert "IsADirectoryError" in record["error"] and "hold_lock" in record["traceback"]


def test_earlier_crash_is_not_reported_for_unfinished_run(run_command, tmp_path):
    (run,) = plan_runs("mixture", ["gda"], [0])
    Job((run,), tmp_path / "runs").record_lost_runs("an earlier crash", "")
    status, output = run_command("run", "mixture", "--method", "gda", "--seeds", "0", "--minutes", "0")
    assert status == 3 and "crash" not in output


def test_lost_run_replaces_only_earlier_commands_crash(tmp_path):
    runs = tuple(plan_runs("toys", ["gda"]))
    Job(runs, tmp_path).record_lost_runs("first command", "")
    (stale,) = records.load_records(tmp_path).values()
    job = Job(runs, tmp_path, stale_checksums=frozenset([stale["checksum"]]))
    job.record_lost_runs("the exception", "")
    job.record_lost_runs("the process ended", "")
    assert [record["error"] for record in records.read_all_records(tmp_path).values()] == ["the exception"]
