"""Suites: the variants that a notebook shows. By default, the paper's variants of one experiment."""

from minmax.experiments import get_paper_variants, get_variants, ring
from minmax.experiments.mixture import ABLATION_METHODS

MIXTURE_VARIANTS = ("recommended", "released", "gda-k6", "gda-tuned")
SUITES: dict[str, dict[str, tuple[str, ...]]] = {
    "ablation": {
        "mixture": ("released", *ABLATION_METHODS, "stated", "gda-k6", "gda-tuned"),
        "mnist": ("released", "coin", "gda"),
    },
    "recommended": {
        "mixture": MIXTURE_VARIANTS,
        "ring": (*MIXTURE_VARIANTS, *ring.EXTRA_VARIANTS),
        "grid": MIXTURE_VARIANTS,
        "mnist": ("recommended", "released", "released-tuned", "gda", "gda-tuned"),
    },
}
EXPERIMENT_BY_NOTEBOOK = {"equilibrium": "toys"}  # where their names differ
NOTEBOOKS_WITH_EXTRA_VARIANTS = ("cesp-gan",)


def list_variant_names(experiment: str) -> list[str]:
    """List the variants that the experiment's own notebook shows."""
    has_extra_variants = experiment in NOTEBOOKS_WITH_EXTRA_VARIANTS
    return list(get_variants(experiment) if has_extra_variants else get_paper_variants(experiment))


def list_suite_variants(name: str) -> list[tuple[str, str]]:
    """List the (experiment, variant) pairs of the notebook or experiment `name`."""
    name = EXPERIMENT_BY_NOTEBOOK.get(name, name)
    suite = SUITES.get(name) or {name: tuple(list_variant_names(name))}
    return [(experiment, variant) for experiment, variants in suite.items() for variant in variants]
