"""Each experiment declares everything about itself in its own module."""

import re

import pytest

from minmax.claims.selection import is_eligible_record
from minmax.errors import UserError
from minmax.experiments import EXPERIMENTS, get_reduced_scale, get_variants
from minmax.experiments.user_files import STORED_PREFIX
from minmax.runs.fingerprint import PACKAGE
from minmax.runs.records import create_record
from minmax.runs.settings import apply_overrides
from minmax.runs.spec import Run

GENERIC_FILES = [
    *sorted(PACKAGE.glob("runs/*.py")),
    *(PACKAGE / name for name in ("claims/selection.py", "report/verify.py", "experiments/base.py")),
    *(PACKAGE / name for name in ("claims/comparison.py", "experiments/user_files.py")),
]


@pytest.mark.parametrize("file", GENERIC_FILES, ids=lambda file: file.name)
def test_generic_file_names_no_experiment(file):
    source = file.read_text(encoding="utf-8")
    names = "|".join(name.replace("-", "[-_]?") for name in EXPERIMENTS)
    assert re.findall(rf"\b(?:{names})\b", source, re.IGNORECASE) == []
    generic_modules = {"base", "controls", "data", "suites", "user_files"}
    assert set(re.findall(r"minmax\.experiments\.(\w+)", source)) <= generic_modules


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_shipped_names_lack_the_prefix_of_user_records(experiment):
    assert [name for name in (experiment, *get_variants(experiment)) if name.startswith(STORED_PREFIX)] == []


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("scale_name", ["quick", "tiny"])
def test_reduced_scale_names_existing_variants_and_settings(experiment, scale_name):
    scale, variants = get_reduced_scale(experiment, scale_name), get_variants(experiment)
    assert {*(scale.variant_names or ()), *scale.variant_overrides} <= variants.keys()
    for name, variant in variants.items():
        overrides = scale.overrides | scale.variant_overrides.get(name, {})
        reduced = apply_overrides(variant, overrides)
        assert {setting: getattr(reduced, setting) for setting in overrides} == overrides


@pytest.mark.parametrize(
    ("experiment", "name", "limit"),
    [("cifar", "images", 50_000), ("cifar", "steps", 10**7), ("cesp-toy", "side", 2000)],
)
def test_setting_limit(experiment, name, limit):
    variant = get_variants(experiment)["gda"]
    assert getattr(apply_overrides(variant, {name: limit}), name) == limit
    with pytest.raises(UserError, match="exceeds the limit"):
        apply_overrides(variant, {name: limit + 1})


def test_single_value_sets_variable_length_tuple():
    assert apply_overrides(get_variants("dimension")["gradient"], {"dimensions": 5}).dimensions == (5,)
    assert apply_overrides(get_variants("toys")["deltas"], {"deltas": 0.1}).deltas == (0.1,)
    assert apply_overrides(get_variants("toys")["gda"], {"start": 2.0}).start == 2.0


@pytest.mark.parametrize(
    ("experiment", "overrides", "expected"),
    [
        ("cifar", {"steps": 5000, "images": 5000}, True),
        ("cifar", {"images": 4999}, False),
        ("cifar", {"steps": 50_001}, False),
        ("cifar", {"steps": 5000, "lr": 1e-3}, False),
        ("mixture", {"steps": 1000}, False),
    ],
)
def test_eligibility_of_shortened_run(experiment, overrides, expected):
    assert is_eligible_record(create_record(Run(experiment, "gda", 0, overrides), {}, {})) == expected
