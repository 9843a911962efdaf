"""`minmax verify`, and the comparison of new runs with the shipped ones."""

import copy
import json

import pytest
import record_factories
import torch

from minmax.errors import UserError
from minmax.experiments import cifar, get_paper_variants, mixture, toys
from minmax.experiments.base import Observation
from minmax.experiments.cifar import Cifar
from minmax.experiments.data import Data
from minmax.keys import Key
from minmax.report import verify
from minmax.runs import audit, records
from minmax.runs.job import Job
from minmax.runs.provenance import restore_run
from minmax.runs.spec import plan_runs

SMALL_VARIANTS = {
    "mixture": ("stated", {"steps": 4, "batch": 16}),
    "toys": ("stated", {"proposals": 2}),
    "dimension": ("gradient", {"dimensions": (2, 3, 4, 5, 6)}),
    "cesp-toy": ("gda", {"steps": 20, "side": 3, "grid_steps": 20}),
}


def train_record(directory, experiment, method, overrides):
    Job(tuple(plan_runs(experiment, [method], [0], overrides)), directory, engine="traced")()
    (record,) = records.load_records(directory).values()
    return record


@pytest.fixture(scope="module")
def trained_records(tmp_path_factory):
    return {
        name: train_record(tmp_path_factory.mktemp(name), name, *variant)
        for name, variant in SMALL_VARIANTS.items()
    }


@pytest.fixture
def save_and_verify(tmp_path, capsys):
    """Save records with valid checksums, and return the exit status and the output of their verification."""

    def verify_saved(*stored):
        for record in stored:
            records.save_record(tmp_path, record_factories.add_checksum(record))
        return verify.verify_records(tmp_path), capsys.readouterr().out

    return verify_saved


def edit_record(record, path, value):
    record = container = copy.deepcopy(record)
    *parents, last = path
    for name in parents:
        container = container[name]
    container[last] = value(container[last]) if callable(value) else value
    return record


def test_records_of_other_code_pass(trained_records, save_and_verify):
    status, output = save_and_verify(
        *(record | {"code": "older", "id": "older"} for record in trained_records.values())
    )
    assert status == 0
    assert "4 of 4 variants were replayed" in output


def test_edited_file_fails(trained_records, tmp_path, capsys):
    file = records.save_record(tmp_path, trained_records["mixture"])
    file.write_text(json.dumps(edit_record(trained_records["mixture"], ["seconds"], 99)))
    assert verify.verify_records(tmp_path) == 1
    assert f"{file} is damaged or was edited" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("experiment", "path", "value", "message"),
    [
        ("mixture", ["metrics", "modes"], 4, "modes and its curve disagree"),
        ("mixture", ["metrics", "share_within", "0.25"], [0.25] * 4, "modes and share_within disagree"),
        ("mixture", ["metrics", "steps"], 1500, "its steps and its settings disagree"),
        ("mixture", ["metrics"], {}, "missing or malformed"),
        ("mixture", ["status"], "diverged", "its status and its metrics disagree"),
        ("mixture", ["seed"], 1, "the replay differs"),
        ("mixture", ["protocol"], True, "no longer the variant's (batch, steps)"),
        ("mixture", ["opening", "values", 2], lambda value: 1.01 * value, "the replay differs"),
        ("mixture", ["opening", "moves", 1], lambda value: 1.01 * value, "the replay differs"),
        ("toys", ["metrics", "F1", "distance"], 0, "the final point and F1_path disagree"),
        ("toys", ["metrics", "F3", "improved"], 2, "the replay differs"),
        ("dimension", ["metrics", "calls", 1], lambda calls: calls - 1, "the replay differs"),
        ("cesp-toy", ["metrics", "basins_ends", "z1"], 9, "basins_ends and the map disagree"),
        ("cesp-toy", ["metrics", "points", "z0", "gda_stable"], False, "the replay differs"),
    ],
)
def test_edit_with_new_checksum_fails(trained_records, save_and_verify, experiment, path, value, message):
    status, output = save_and_verify(edit_record(trained_records[experiment], path, value))
    assert status == 1
    assert message in output


def test_samples_detect_consistent_metric_edits(trained_records):
    record = edit_record(trained_records["mixture"], ["metrics", "share_within", "0.25"], [0.25] * 4)
    record["metrics"]["modes"] = record["curves"]["modes"][-1][1] = 4
    assert audit.validate_record(record) == ["share_within and the samples disagree"]


def test_both_digits_must_match_fraction_of_ones():
    def validate_metrics(ones, both):
        record = record_factories.make_record(
            "mnist", "gda", 0, {"ones": ones, "both_digits": both, "steps": 1000}
        )
        return audit.validate_record(record)

    assert not validate_metrics(0.95, True) and not validate_metrics(0.049, False)
    assert validate_metrics(0.951, True) == ["both_digits and ones disagree"]


def test_changed_code_fails(trained_records, save_and_verify, monkeypatch):
    generate = mixture.generate_samples
    monkeypatch.setattr(mixture, "generate_samples", lambda x, n, key: generate(x, n, key) + 0.5)
    monkeypatch.setitem(toys.FUNCTIONS, "F1", lambda x, y: 1.01 * toys.f1(x, y))
    status, output = save_and_verify(trained_records["mixture"], trained_records["toys"])
    assert status == 1
    assert output.count("the replay differs") == 2


def test_changed_variant_fails(trained_records, save_and_verify, monkeypatch):
    record = trained_records["mixture"] | {"protocol": True}
    config = restore_run(trained_records["mixture"]).variant_config
    monkeypatch.setitem(get_paper_variants("mixture"), "stated", config)
    assert save_and_verify(record)[0] == 0
    monkeypatch.setitem(get_paper_variants("mixture"), "stated", type(config)(**vars(config) | {"std": 0.02}))
    status, output = save_and_verify(record)
    assert status == 1
    assert "no longer the variant's (std)" in output


def test_gpu_record_replays_on_cpu(trained_records, save_and_verify, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    gpu_record = edit_record(trained_records["mixture"], ["environment", "device"], "cuda")
    status, output = save_and_verify(gpu_record)
    assert status == 0 and "1 of 1 variants" in output
    assert save_and_verify(edit_record(gpu_record, ["opening", "moves", 0], 9))[0] == 1


@pytest.fixture
def train_cifar_record(monkeypatch, tmp_path_factory):
    """Train in one precision, and then simulate a processor that would select the other."""
    images = Data((255 * Key(0).uniform(4, 32, 32, 3, like=torch.empty(0))).to(torch.uint8), "noise")
    monkeypatch.setattr(Cifar, "load", lambda *_, **__: images)
    monkeypatch.setattr(Cifar, "observe", lambda *_: Observation())

    def train_in_precision(precision):
        monkeypatch.setattr(cifar, "has_native_bfloat16", lambda device: precision == "bfloat16")
        directory = tmp_path_factory.mktemp("cifar")
        Job(tuple(plan_runs("cifar", ["gda"], [0], {"steps": 1, "batch": 2})), directory)()
        (record,) = records.load_records(directory).values()
        assert record["environment"]["precision"] == precision
        monkeypatch.setattr(cifar, "has_native_bfloat16", lambda device: precision != "bfloat16")
        return record

    return train_in_precision


def test_float32_record_replays_in_float32(train_cifar_record, save_and_verify):
    status, output = save_and_verify(train_cifar_record("float32"))
    assert status == 0 and "(to step 1) is identical" in output


def test_bfloat16_record_replays_without_bfloat16(train_cifar_record, save_and_verify):
    record = train_cifar_record("bfloat16")
    status, output = save_and_verify(record)
    assert status == 0 and "(to step 1, in float32) differs by" in output and "1 of 1 variants" in output
    status, output = save_and_verify(edit_record(record, ["opening", "moves", 0], lambda move: 1.1 * move))
    assert status == 1 and "the replay differs" in output


def test_record_without_data_is_skipped(trained_records, save_and_verify):
    record = record_factories.mark_diverged(record_factories.make_record("mnist", "gda"))
    environment = trained_records["mixture"]["environment"]
    status, output = save_and_verify(record | {"data": "MNIST", "environment": environment})
    assert status == 0 and "missing data (MNIST)" in output and "0 of 1 variants" in output


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no records"):
        verify.verify_records(tmp_path)


def test_shorter_run_is_compared_by_initial_steps(trained_records):
    short_record = trained_records["mixture"]
    full_record = edit_record(short_record, ["settings", "steps"], 1500) | {"protocol": True}
    assert (
        "mixture: 1 of 1 runs match in their initial steps; a reduced run decides no claim."
        in verify.compare_with_shipped([short_record], [full_record])
    )
    assert "0 of 1 runs match in their initial steps" in verify.compare_with_shipped(
        [edit_record(short_record, ["opening", "moves", 0], 9)], [full_record]
    )
    assert "match" not in verify.compare_with_shipped(
        [edit_record(short_record, ["settings", "batch"], 8)], [full_record]
    )
    assert "mixture: none is shipped." in verify.compare_with_shipped([short_record], [])


def test_full_run_is_compared_by_verdicts():
    shipped_records = record_factories.make_mnist_records(released=20, gda=4)
    assert (
        "40 of 40 runs match in their final metrics; the verdicts are the same"
        in verify.compare_with_shipped(shipped_records, shipped_records)
    )
    comparison = verify.compare_with_shipped(
        record_factories.make_mnist_records(released=15, gda=4), shipped_records
    )
    assert (
        "35 of 40 runs match in their final metrics; mnist-released is now partly, and was replicated"
        in comparison
    )
    assert "decides no claim" in verify.compare_with_shipped(
        record_factories.make_mnist_records(n=2, released=0, gda=0), shipped_records
    )


def test_full_run_of_some_variants_is_not_called_reduced():
    shipped_records = record_factories.make_mnist_records(released=20, gda=4)
    subset = [record for record in shipped_records if record["method"] == "gda"]
    comparison = verify.compare_with_shipped(subset, shipped_records)
    assert comparison.endswith("mnist: 20 of 20 runs match in their final metrics.")


@pytest.mark.parametrize(
    ("variant_name", "error", "match_count"), [("omd", 0.005, 1), ("omd", 0.02, 0), ("gda", 0.005, 0)]
)
def test_tolerance_depends_on_variant(variant_name, error, match_count):
    initial_steps = {"values": [1.0, 2.0, 3.0], "moves": [1.0, 1.0]}
    old = record_factories.make_record("cifar", variant_name) | {"opening": initial_steps}
    new = edit_record(old, ["opening", "values", 2], lambda value: value * (1 + error))
    assert f"{match_count} of 1 runs match in their initial steps" in verify.compare_with_shipped(
        [new], [old]
    )
