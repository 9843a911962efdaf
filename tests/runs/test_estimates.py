"""Which records an estimate of time and disk space rests on."""

import pytest

from minmax import shipped
from minmax.experiments import cifar
from minmax.runs import records, scheduling
from minmax.runs.estimates import estimate_run, format_dry_run
from minmax.runs.scheduling import Options
from minmax.runs.spec import Run

RUN = Run("mixture", "gda", 50)


@pytest.fixture
def add_record(tmp_path, monkeypatch):
    """Start without shipped records, on the processor "Local (AVX2)"."""
    monkeypatch.setattr(shipped, "RECORDS", tmp_path / "shipped")
    monkeypatch.setattr(records, "get_hardware_name", lambda device: "Local (AVX2)")

    def save_timed_record(
        seconds, hardware="Local (AVX2)", run=RUN, directory="runs", status="finished", **fields
    ):
        environment = {"device": "cpu", "hardware": hardware, "engine": "compiled", "precision": "float32"}
        other_seed = Run(run.experiment, run.variant_name, seconds, run.overrides)
        record = records.create_record(
            other_seed, {"seconds": seconds, "status": status}, environment | fields
        )
        records.save_record(tmp_path / directory, record)

    return save_timed_record


def test_estimate_prefers_most_similar_records(add_record, tmp_path):
    def estimate_seconds():
        return estimate_run(RUN, tmp_path / "runs", Options(), "cpu").seconds

    add_record(1, status="diverged")
    add_record(2, "H100", device="cuda")
    add_record(3, precision="bfloat16")
    add_record(4, run=Run("mnist", "gda", 0))
    add_record(5, run=Run("mixture", "gda", 0, {"steps": 3}))
    assert estimate_seconds() == RUN.variant_config.seconds()
    add_record(7, run=Run("mixture", "gda", 0, {"steps": RUN.variant_config.steps // 10}))
    assert estimate_seconds() == pytest.approx(70)
    add_record(10, "Other (AVX512)", directory="shipped")
    assert estimate_seconds() == 10
    add_record(20, "Other (AVX2)", directory="shipped")
    assert estimate_seconds() == 20
    add_record(30, engine="eager")
    assert estimate_seconds() == 30
    add_record(40), add_record(42), add_record(400)
    assert estimate_seconds() == 42


def test_total_is_at_least_the_longest_run(add_record, tmp_path):
    add_record(1200)
    output = format_dry_run([RUN, Run("mixture", "omd", 0)], tmp_path / "runs", Options("cpu", workers=8))
    assert "20 min each, from records of Local (AVX2)" in output and "each, without a record" in output
    assert "about 20 min with 2 at a time" in output and "for 1 runs without a record" in output


def test_gpu_time_needs_a_record_from_a_gpu(add_record, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "probe_gpus", lambda: {"cuda:0": ""})
    add_record(1200)
    assert "Time: 20 min on one CPU core" in format_dry_run([RUN], tmp_path / "runs", Options())
    add_record(12, "H100", device="cuda")
    assert "Time: about 12 s with 1 at a time" in format_dry_run([RUN], tmp_path / "runs", Options())


@pytest.mark.parametrize(("has_bfloat16", "duration"), [(True, "33 min"), (False, "2.2 h")])
def test_cifar_formula_depends_on_bfloat16(add_record, has_bfloat16, duration, monkeypatch, tmp_path):
    monkeypatch.setattr(cifar, "has_native_bfloat16", lambda device: has_bfloat16)
    runs = [Run("cifar", "gda", 0, {"steps": 5000, "images": 5000})]
    output = format_dry_run(runs, tmp_path, Options("cpu"))
    assert f"{duration} each" in output and f"about {duration} with 1" in output
