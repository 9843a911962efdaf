"""The registry of experiments. docs/experiments.md lists what an experiment's module may declare.

An experiment or a variant is identified by its name, or by a `FileReference` to a user's file.
"""

# So that `minmax run --help` lists the experiments without loading torch.
__lazy_modules__ = ["minmax.experiments.base", "minmax.experiments.user_files"]

import importlib
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from types import ModuleType

from minmax.errors import UserError, resolve_name
from minmax.experiments.base import Experiment, Scale
from minmax.experiments.user_files import FileReference, split_reference

FILE_SEED_COUNT = 5  # the default for a user's experiment

# Each experiment's name and its default seed count. Its module has that name, with _ for -.
EXPERIMENTS = {
    "toys": 100,
    "mixture": 60,
    "mnist": 20,
    "cifar": 20,
    "cesp-toy": 1,
    "cesp-noise": 100,
    "cesp-one-step": 1,
    "cesp-robust": 20,
    "cesp-gan": 3,
    "cesp-two-loss": 3,
    "dimension": 3,
    "ring": 20,
    "grid": 20,
}


def _import_experiment(experiment: str) -> ModuleType:
    if isinstance(experiment, FileReference):
        return experiment.import_module()
    return importlib.import_module(f"{__name__}.{experiment.replace('-', '_')}")


def get_paper_variants(experiment: str) -> dict[str, Experiment]:
    """Return the variants that run by default, by name."""
    return _import_experiment(experiment).ROWS


def get_variants(experiment: str) -> dict[str, Experiment]:
    """Return all variants by name, including the extra ones, which run only on request."""
    return get_paper_variants(experiment) | getattr(_import_experiment(experiment), "EXTRA_VARIANTS", {})


def get_base_variant_name(experiment: str) -> str:
    """Return the name of the variant whose method a user's method replaces."""
    return next(iter(get_paper_variants(experiment)))


def get_variant(experiment: str, variant_name: str) -> Experiment:
    """Return the variant of that name, or the base variant with the user's method."""
    variants = get_variants(experiment)
    if isinstance(variant_name, FileReference):
        return replace(variants[get_base_variant_name(experiment)], method=variant_name.load_method())
    return variants[variant_name]


def get_full_seeds(experiment: str, variant_name: str) -> range:
    """Return the variant's seeds at the full scale."""
    seed_counts = getattr(_import_experiment(experiment), "SEEDS", {})
    return range(seed_counts.get(variant_name, EXPERIMENTS.get(experiment, FILE_SEED_COUNT)))


def get_reduced_scale(experiment: str, scale_name: str) -> Scale:
    """Return the experiment's "quick" or "tiny" scale. The default is one seed with unchanged settings."""
    return getattr(_import_experiment(experiment), "REDUCED_SCALES", {}).get(scale_name, Scale())


def get_summary_metrics(experiment: str) -> tuple[str, ...]:
    """Return the dotted names of the metrics that a comparison shows, if the experiment declares them."""
    return getattr(_import_experiment(experiment), "SUMMARY_METRICS", ())


def resolve_variants(
    experiment: str | os.PathLike[str], variant_names: str | Iterable[str] | None, kind: str
) -> tuple[str, list[str]]:
    """Check the names that a user gave, and import the current source of any files among them.

    Args:
        experiment: a name, or the path of a module with `ROWS`.
        variant_names: names and `FILE.py:NAME` references, as a list or as text with commas or spaces.
            The default is the variants in `ROWS`.
        kind: what error messages call a variant.

    Returns:
        The experiment and its distinct variants, as the other functions of this module take them.
    """
    request_id = uuid.uuid4().hex
    experiment = _resolve_reference("experiment", os.fspath(experiment), EXPERIMENTS, request_id)
    if isinstance(experiment, FileReference):
        _validate_experiment_file(experiment)
    variants = get_variants(experiment)
    if not isinstance(variant_names, Iterable | None):
        variant_names = [variant_names]
    elif isinstance(variant_names, str):
        variant_names = list(_split_variant_names(variant_names, variants))
    names = variant_names or get_paper_variants(experiment)
    return experiment, list(dict.fromkeys(_resolve_reference(kind, n, variants, request_id) for n in names))


def _resolve_reference(kind: str, text: str, known_names: Collection[str], request_id: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"A {kind} is a name or the text FILE.py:NAME, which workers import, not {text!r}.")
    if isinstance(text, FileReference) or text in known_names:
        return text
    if re.search(r"[:/]|\.py\s*$", text):
        return FileReference.parse_text(text, request_id)
    return resolve_name(kind, text, known_names)


def _split_variant_names(text: str, known_names: Collection[str]) -> Iterator[str]:
    """Split `text` at commas and spaces, except those within a file's path."""
    known_names = {name.lower().replace("_", "-") for name in known_names}
    while text := re.sub(r"^[,\s]+", "", text):
        name = re.split(r"[,\s]", text)[0]
        if match := re.match(r".*?\.py(:[^,\s]*)?(?=[,\s]|$)", text):
            path = os.path.expanduser(split_reference(match[0])[0])  # noqa: PTH111 (never raises)
            if os.path.isfile(path) or name.lower().replace("_", "-") not in known_names:  # noqa: PTH113
                name = match[0]
        yield name
        text = text.removeprefix(name)


def _validate_experiment_file(reference: FileReference) -> None:
    hint = "To run a method, use: minmax run EXPERIMENT --method FILE.py:NAME"
    if reference.attribute:
        raise UserError(f"An experiment is a name or a file, without :{reference.attribute}. {hint}")
    module = reference.import_module()
    variants, extra_variants = getattr(module, "ROWS", None), getattr(module, "EXTRA_VARIANTS", {})
    if not variants:
        raise UserError(f"{reference} defines no ROWS, the dictionary of an experiment's variants. {hint}")
    if not isinstance(variants, dict) or not isinstance(extra_variants, dict):
        raise UserError(f"ROWS and EXTRA_VARIANTS in {reference} must be dictionaries of variants by name.")
    for name, variant in (variants | extra_variants).items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+=-]*", name):  # it starts a file name
            raise UserError(
                f"The variant name {name!r} in {reference} must be a string of letters, digits and _.+=- "
                "that starts with a letter or a digit."
            )
        if not isinstance(variant, Experiment):
            raise UserError(
                f"The variant {name!r} in {reference} must be an instance of Training or "
                f"AnalyticExperiment, not {variant!r}."
            )
