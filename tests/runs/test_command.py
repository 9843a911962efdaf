"""The `minmax` command: argument errors, signals and concurrent processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from minmax import errors
from minmax.cli.parser import parse_arguments
from minmax.engine.stepper import ENGINES
from minmax.experiments import EXPERIMENTS
from minmax.runs import records
from minmax.runs.job import Job
from minmax.runs.spec import plan_runs

OVERRIDES = {"steps": 250, "batch": 8}
ARGV = ["run", "mixture", "--method", "released", "--steps", "250", "--set", "batch=8", "--engine", "eager"]


def load_results(output_directory):
    fields = ("status", "metrics", "curves", "samples")
    return {r["seed"]: [r[name] for name in fields] for r in records.load_records(output_directory).values()}


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("expected_results")
    for run in plan_runs("mixture", ["released"], [0, 1], OVERRIDES):
        Job((run,), output_directory)()
    return load_results(output_directory)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 200
    while not (result := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()[0]
        time.sleep(0.0005)
    return result


def test_killed_command_resumes_and_leaves_no_worker(tmp_path, spawn_command, expected_results):
    argv = [*ARGV, "--seeds", "0-1", "--out", tmp_path, "--workers", "1", "--checkpoint-seconds", "0"]
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGKILL:
        old_files, process = set(tmp_path.glob(".work/.*.part")), spawn_command(*argv)
        # A second partial file means that one checkpoint is complete and the next is being written.
        modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.glob(".work/*.pt")}
        wait_until(
            lambda s=modification_times: {f: f.stat().st_mtime_ns for f in tmp_path.glob(".work/*.pt")} != s,
            process,
        )
        wait_until(lambda old_files=old_files: set(tmp_path.glob(".work/.*.part")) - old_files, process)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        output = process.communicate()[0]  # returns only once the workers have closed the pipe too
        assert process.returncode == (-9 if signal_number == signal.SIGKILL else 130)
        assert "Traceback" not in output
        assert workers
        wait_until(lambda workers=workers: all(has_exited(worker) for worker in workers))
    assert spawn_command(*argv).wait() == 0
    assert load_results(tmp_path) == expected_results
    assert not list(tmp_path.glob(".work/*.pt*"))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_concurrent_commands_share_runs(tmp_path, spawn_command, expected_results):
    output_directory = tmp_path / "résultats du jour"
    processes = [
        spawn_command(*ARGV, "--seeds", "0,", "1", "--out", output_directory, "--workers", n) for n in (1, 2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert load_results(output_directory) == expected_results
    assert len(list(output_directory.rglob("*.json"))) == 2


def test_killed_worker_crashes_only_its_run(tmp_path, spawn_command, expected_results):
    process = spawn_command(
        *ARGV, "--seeds", "0-1", "--out", tmp_path, "--workers", "1", "--checkpoint-seconds", "0"
    )
    wait_until(lambda: list(tmp_path.glob(".work/*.pt")), process)
    psutil.Process(process.pid).children()[0].kill()
    assert "seed 0 crashed" in process.communicate()[0]
    assert process.returncode == 1
    assert (load_results(tmp_path)[0][0], load_results(tmp_path)[1]) == ("crashed", expected_results[1])


def test_training_needs_neither_jupyter_nor_matplotlib(tmp_path):
    for name in "papermill", "jupytext", "ipykernel", "IPython", "matplotlib", "scipy", "typst", "submitit":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "minmax", "run", "mixture", "--method=gda", "--seeds=0", "--steps=2"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    assert load_results(tmp_path / "runs")[0][0] == "finished"


def test_closed_pipe_prints_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "minmax", "run", "mixture", "--dry-run"]
    with os.fdopen(writer, "w") as pipe:
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert (process.returncode, process.stderr) == (141, "")


@pytest.mark.skipif("MINMAX_TEST_PARTITION" not in os.environ, reason="needs Slurm: see .ci/slurm")
def test_slurm_requeues_from_checkpoints(tmp_path, spawn_command, expected_results):
    output_directory = tmp_path / "it's ré"
    slurm_arguments = [
        "--slurm",
        "--partition",
        os.environ["MINMAX_TEST_PARTITION"],
        "--gpus",
        "0",
        "--time",
        "0:30:00",
    ]
    process = spawn_command(
        *ARGV, "--seeds", "0-1", "--out", output_directory, "--checkpoint-seconds", "0", *slurm_arguments
    )
    array = next(line for line in process.stdout if "Submitted" in line).partition("from ")[2].split("_")[0]
    first = Job(tuple(plan_runs("mixture", ["released"], [0], OVERRIDES)), output_directory)
    wait_until(first.checkpoint_path.exists, process)
    subprocess.run(["scancel", "--signal=USR2", f"{array}_0"], check=True)  # as pre-emption does
    assert process.wait() == 0, process.communicate()[0]
    assert "Requeued job" in "".join(log.read_text() for log in output_directory.rglob("*.out"))
    assert load_results(output_directory) == expected_results


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("figurs", "Did you mean 'figures'"),
        ("run mixtur", "Did you mean 'mixture'"),
        ("run mixture --method relased", "Did you mean 'released'"),
        ("run mixture --seeds 5-2", "rising ranges"),
        ("run mixture --seeds 1..4", "Cannot read '1..4'"),
        ("run mixture --seeds 0-99999999", "limit of 10,000 seeds"),
        *(
            (f"run mixture --seeds {seeds}", "is ambiguous")
            for seeds in ("0-1,000", "1,000-1,010", "0-2,500", "1,024", "10,000", "0-1 000", "0,1,000")
        ),
        *(
            (f"run toys --set {setting}", "is ambiguous")
            for setting in ("start=1,000", "dimensions=1,500", "dimensions=10,1,000", "steps=50,000")
        ),
        ("run mixture --set batch=50.000", "batch must be"),
        ("run mixture --set lr=0,001", "lr must be"),
        ("run mixture --set steps=5 --steps 6", "given twice"),
        *(
            (f"run mixture --steps {steps}", "not a positive integer")
            for steps in ("0,100", "1234,567", "1.000")
        ),
        ("run mixture --steps 0", "not a positive integer"),
        ("run mixture --steps 1e12", "limit of 10,000,000"),
        ("run mixture --set bach=3", "Did you mean 'batch'"),
        ("run mixture --set batch", "NAME=VALUE"),
        ("run mixture --set lr=-1", "lr must be"),
        ("run mixture --method stated --set omega=2", "omega must be"),
        ("run mixture --method stated --set eps=0.1", "eps"),
        ("run dimension --set delta=0", "delta"),
        ("run dimension --set omega=none", "omega"),
        ("run dimension --set dimensions=10,1e9", "limit of"),
        ("run toys --method deltas --set deltas=-1", "deltas must be"),
        ("run cesp-gan --set rule.initial=0.2", "no settings of its own"),
        ("run cesp-gan --method cesp --set solver.products=50", "basis"),
        ("run mixture --device tpu", "Unknown device"),
        ("run mixture --engine fast", "Unknown engine"),
        ("run mixture --partition gpu", "Add --slurm"),
        ("run mixture --slurm --time 1:2:3:4", "D-H:M:S"),
        ("run mixture --slurm --time 2:00", "at least 5 minutes"),
        ("run mixture --out /dev/null/runs", "Cannot write in"),
        ("run mnist", "train-images-idx3-ubyte.gz"),
        ("run cifar", "cifar-10-python.tar.gz"),
        ("figures --scale quik", "Did you mean 'quick'"),
        ("figures --scale full --only mixture mnist", "MNIST is not in"),
        ("claims --records nowhere", "not a directory"),
    ],
)
def test_bad_input_is_rejected_before_training(run_command, argv, message):
    status, output = run_command(*argv.split())
    assert status == 2
    assert message in output
    assert not list(Path().rglob("*.json"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_missing_cuda_is_reported(run_command):
    status, output = run_command("run", "mixture", "--device", "CUDA")
    assert status == 2
    assert "Use --device cpu" in output


def test_dry_run_parses_arguments_and_writes_nothing(run_command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    argv = [
        "Run",
        "MIXTURE",
        "--method",
        "GDA_K6,",
        "omd",
        "--seeds",
        "0-4,",
        "9",
        "--seeds=2",
        "--steps",
        "50,000",
    ]
    status, output = run_command(*argv, "--set", "LR=1e-3,1e-4", "--out", "~/my runs", "--dry-run")
    assert status == 0
    assert "mixture gda-k6: seeds 0-4,9, 50,000 steps" in output
    assert f"12 to run, 0 already in {tmp_path}/my runs" in output
    assert "Time: " in output and "Disk: " in output
    assert not list(tmp_path.iterdir())


def test_file_references_are_passed_as_typed():
    args = parse_arguments(["run", "My Dir/a_B.py", "--method", "../My Dir/b.c.py:Look_Ahead", "GDA"])
    assert (args.experiment, args.method) == ("My Dir/a_B.py", ["../My Dir/b.c.py:Look_Ahead", "GDA"])


@pytest.mark.parametrize(
    ("text", "minutes"),
    {
        "45": 45,
        "30:00": 30,
        "30:01": 31,
        "2:00:00": 120,
        "1-12": 2160,
        "1-12:30": 2190,
        "1-0:5:30": 1446,
    }.items(),
)
def test_time_has_the_forms_of_sbatch(text, minutes):
    assert parse_arguments(["run", "toys", "--slurm", "--time", text]).time == minutes


@pytest.mark.parametrize("argv", ["--help", "--version", "figures --help"])
def test_help_does_not_load_torch(tmp_path, argv):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "minmax", *argv.split()]
    assert subprocess.check_output(command, cwd=tmp_path)


def test_help_names_every_experiment_and_engine(run_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    status, output = run_command("Run", "--help")
    assert status == 0
    assert [name for name in (*EXPERIMENTS, *ENGINES) if name not in output] == []


def test_timeout_exit_status(run_command):
    status, output = run_command("run", "mixture", "--method", "gda", "--seeds", "0", "--minutes", "0")
    assert status == errors.UNFINISHED
    assert "1 of 1 runs are unfinished" in output
