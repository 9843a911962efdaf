"""Records and checkpoints of earlier versions, rewritten JSON, and stored names."""

import json
import shutil
import subprocess
from dataclasses import dataclass, field, fields, make_dataclass, replace
from pathlib import Path

import pytest
import torch

from minmax import GDA, experiments, shipped
from minmax.claims import ledger
from minmax.claims.selection import is_eligible_record
from minmax.errors import UserError
from minmax.runs import audit, checkpoints, records
from minmax.runs.checksums import hash_json
from minmax.runs.job import Job
from minmax.runs.provenance import restore_run
from minmax.runs.replay import compute_relative_error, replay_record
from minmax.runs.settings import apply_overrides, serialize_settings
from minmax.runs.spec import Run, plan_runs

RELEASE = Path(__file__).parent / "fixtures" / "release-0.2.0"
RELEASE_FILES = sorted(RELEASE.glob("records/**/*.json"))
# One of each variant.
SHIPPED_FILES = sorted(shipped.RECORDS.rglob("*-seed000-*.json"))


@pytest.fixture
def small_game(monkeypatch):
    monkeypatch.setattr(experiments, "__path__", [*experiments.__path__, str(RELEASE)])
    monkeypatch.setitem(experiments.EXPERIMENTS, "small-game", 1)


@pytest.mark.parametrize("checkpoint", sorted(RELEASE.glob("*.pt")), ids=lambda file: file.stem)
def test_release_checkpoint_resumes_to_release_record(small_game, tmp_path, checkpoint, monkeypatch):
    (run,) = plan_runs("small-game", [checkpoint.stem])
    (progress,) = checkpoints.load_checkpoint(checkpoint, torch.device("cpu")).values()
    assert progress.step_count == 3
    job = Job((run,), tmp_path)
    checkpoints.save_checkpoint(job.checkpoint_path, {run.run_id: progress})
    monkeypatch.setattr(type(run.variant_config), "weights", lambda *_: pytest.fail("the run restarted"))
    job()
    (actual,) = records.load_records(tmp_path).values()
    expected = records.read_record(
        next(RELEASE.glob(f"records/small-game/{run.variant_name}-seed000-*.json"))
    )
    assert (actual["status"], actual["settings"]) == (
        "finished",
        serialize_settings(restore_run(expected).variant_config),
    )
    for name in "metrics", "curves", "opening":
        assert compute_relative_error(expected[name], actual[name]) < 1e-5


def test_release_records_load_and_replay(small_game):
    stored = list(records.load_records(RELEASE / "records").values())
    assert len(stored) == len(RELEASE_FILES) == 10
    for record in stored:
        assert not audit.validate_record(record)
        if record["experiment"] == "small-game" and record["status"] != "crashed":
            _, error, tolerance = replay_record(record)
            assert error <= tolerance


def test_new_record_has_release_checksum(tmp_path):
    record = records.create_record(Run("toys", "gda", 0), {"metrics": {"x": 1.0}}, {})
    parsed = json.loads(records.save_record(tmp_path, record).read_text())
    assert (parsed["format"], parsed.pop("checksum")) == (1, hash_json(parsed))


def rewrite_like_javascript(text):
    def parse_float(token):
        return int(float(token)) if float(token).is_integer() and abs(float(token)) < 1e21 else float(token)

    return json.dumps(json.loads(text, parse_float=parse_float)).replace("e-07", "e-7").encode()


def rewrite_with_floats(text):
    parsed = json.loads(text, parse_int=float)
    return json.dumps(parsed, indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")


def rewrite_with_program(*command):
    def rewrite_text(text):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout

    return rewrite_text


REWRITERS = {
    "integers": rewrite_like_javascript,
    "floats": rewrite_with_floats,
    "utf-16": lambda text: text.encode("utf-16"),
    "jq": rewrite_with_program("jq", "-S", 'walk(if type == "number" then . + 0 else . end)'),
    "node": rewrite_with_program("node", "-p", "JSON.stringify(JSON.parse(fs.readFileSync(0, 'utf8')))"),
}


@pytest.mark.parametrize("rewriter", REWRITERS)
def test_rewritten_record_is_restored_exactly(tmp_path, rewriter):
    metrics = {"mixed": [1, 1.0, 0, 0.0, -0.0, 2, 2.0], "sizes": [1e-7, 1e16, 1.2345e20, 1e21, 1.5e300]}
    new_file = records.save_record(
        tmp_path, records.create_record(Run("toys", "gda", 0), {"metrics": metrics}, {})
    )
    for file in [new_file, *RELEASE_FILES, *([] if rewriter in ("jq", "node") else SHIPPED_FILES)]:
        (tmp_path / "copy.json").write_bytes(REWRITERS[rewriter](file.read_text()))
        assert hash_json(records.read_record(tmp_path / "copy.json")) == hash_json(
            json.loads(file.read_text())
        ), file


def test_sorted_keys_change_no_audit_and_no_claim(tmp_path):
    for file in SHIPPED_FILES:
        (tmp_path / file.name).write_bytes(rewrite_with_floats(file.read_text()))
    originals = [records.read_record(file) for file in SHIPPED_FILES]
    rewritten = [records.read_record(tmp_path / file.name) for file in SHIPPED_FILES]
    assert [audit.validate_record(record) for record in rewritten] == [[]] * len(originals)
    assert ledger.evaluate_claims(rewritten) == ledger.evaluate_claims(originals)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [("count", 4), ("count", 3.0000001), ("unit", True), ("unit", "1"), ("zero", None), ("huge", 10**400)],
)
def test_edited_record_is_rejected_after_rewriting(tmp_path, is_new, name, value):
    (file,) = RELEASE.glob("records/small-game/gda-*.json")
    if is_new:
        results = {"metrics": records.read_record(file)["metrics"]}
        file = records.save_record(tmp_path, records.create_record(Run("toys", "gda", 0), results, {}))
    parsed = json.loads(rewrite_like_javascript(file.read_text()))
    parsed["metrics"][name] = value
    (tmp_path / "copy.json").write_text(json.dumps(parsed))
    with pytest.raises(UserError, match="damaged or was edited"):
        records.read_record(tmp_path / "copy.json")


def test_stored_names_survive_python_renames():
    def compute_schedule(step):
        return 0.1

    @dataclass(frozen=True)
    class Renamed(GDA):
        stored_name = "Original"
        decay_rate: float = field(default=0.5, metadata={"stored_name": "decay"})

    class Subclass(Renamed):
        pass

    compute_schedule.stored_name = "schedule"
    config = replace(experiments.get_paper_variants("toys")["gda"], method=Renamed(compute_schedule))
    settings = serialize_settings(config)["method"]
    assert (settings["name"], settings["lr"], settings["decay"]) == ("Original", "schedule", 0.5)
    assert "decay_rate" not in settings
    assert apply_overrides(config, {"decay": 0.25}).method.decay_rate == 0.25
    assert serialize_settings(Subclass(0.1))["name"] == "Subclass"


def add_setting(config, value):
    new_fields = [("new_setting", int, field(default=0))]
    namespace = {"stored_name": serialize_settings(config)["name"]}
    extended = make_dataclass("Extended", new_fields, bases=(type(config),), namespace=namespace, frozen=True)
    return extended(**{f.name: getattr(config, f.name) for f in fields(config)}, new_setting=value)


@pytest.mark.parametrize("experiment", ["mixture", "cifar"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_new_setting_with_default_keeps_records_valid(monkeypatch, experiment, is_nested):
    record = records.read_record(next(shipped.RECORDS.rglob(f"{experiment}/gda-seed000-*.json")))
    config = experiments.get_paper_variants(experiment)["gda"]

    def install_variant(value):
        method = replace(config.method, rule=add_setting(config.method.rule, value))
        variant = replace(config, method=method) if is_nested else add_setting(config, value)
        monkeypatch.setitem(experiments.get_paper_variants(experiment), "gda", variant)

    install_variant(0)
    assert is_eligible_record(record)
    assert restore_run(record).is_protocol == record["protocol"]
    install_variant(1)
    if record["protocol"]:
        with pytest.raises(UserError, match="new_setting"):
            restore_run(record)
    else:
        assert not is_eligible_record(record)
