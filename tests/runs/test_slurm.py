"""What is submitted to the Slurm of .ci/slurm. Its partition "down" keeps tasks pending."""

import os
import subprocess

import pytest

from minmax.errors import UserError
from minmax.runs import records, slurm
from minmax.runs.execute import execute_runs
from minmax.runs.scheduling import Options
from minmax.runs.slurm import Slurm
from minmax.runs.spec import plan_runs

pytestmark = pytest.mark.skipif(
    os.environ.get("MINMAX_TEST_PARTITION") != "main", reason="needs Slurm: see .ci/slurm"
)


def query_tasks(directory):
    """Return the fields of each queued task that writes under `directory`."""
    output = subprocess.check_output(["scontrol", "show", "jobs", "--oneliner"], text=True)
    lines = [line for line in output.splitlines() if f"{directory}/" in line]
    return [dict(field.partition("=")[::2] for field in line.split()) for line in lines]


@pytest.fixture
def submit_and_interrupt(tmp_path, monkeypatch):
    """Interrupt the command once it reports pending tasks, and return its messages and the arrays."""

    def submit_runs(runs, options):
        messages, arrays = [], []

        def interrupt_when_pending(message):
            messages.append(message)
            if message.startswith("Pending"):
                arrays.extend(query_tasks(tmp_path))
                raise KeyboardInterrupt

        monkeypatch.setattr(slurm, "_print_line", interrupt_when_pending)
        with pytest.raises(KeyboardInterrupt):
            execute_runs(runs, tmp_path, Options(slurm=options))
        assert {array["JobState"] for array in query_tasks(tmp_path)} == {"CANCELLED"}
        assert not records.load_records(tmp_path)
        return messages, arrays

    return submit_runs


def test_options_override_environment_and_arrays_fit_limit(submit_and_interrupt, monkeypatch):
    environment = {"SBATCH_PARTITION": "main", "SBATCH_TIMELIMIT": "7", "SBATCH_NO_REQUEUE": "1"}
    environment |= {"SBATCH_GPUS": "1", "SQUEUE_STATES": "RUNNING", "SCANCEL_STATE": "RUNNING"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # The cluster has no GPU, and would reject a request for one.
    messages, arrays = submit_and_interrupt(
        plan_runs("toys", ["stated"], range(6)), Slurm("down", 30, gpus=1)
    )
    assert sorted(array["ArrayTaskId"].partition("%")[0] for array in arrays) == ["0-1", "0-3"]
    for array in arrays:
        fields = [array[name] for name in ("Partition", "TimeLimit", "Requeue", "MinMemoryNode")]
        assert fields == ["down", "00:30:00", "1", "4G"]
    assert "PartitionDown" in messages[-1]
    assert environment.items() <= os.environ.items()


def test_environment_supplies_omitted_options(submit_and_interrupt, monkeypatch):
    for name, value in {"PARTITION": "down", "TIMELIMIT": "7", "MEM_PER_CPU": "3G"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    _, (task,) = submit_and_interrupt(plan_runs("toys", ["gda"]), Slurm())
    assert [task[name] for name in ("Partition", "TimeLimit", "MinMemoryCPU")] == ["down", "00:07:00", "3G"]


def test_rejected_cpu_tasks_go_to_default_partition(submit_and_interrupt, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "down")
    _, (task,) = submit_and_interrupt(plan_runs("toys", ["gda"]), Slurm("small"))
    assert task["Partition"] == "down"


def test_network_tasks_request_gpu(tmp_path):
    with pytest.raises(UserError, match=r"(?is)Slurm rejected.*(gres|node configuration)"):
        execute_runs(plan_runs("mixture", ["gda"], [0]), tmp_path, Options(slurm=Slurm("down")))


def test_misspelt_partition_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"(?i)invalid partition"):
        execute_runs(plan_runs("toys", ["gda"]), tmp_path, Options(slurm=Slurm("mian")))
