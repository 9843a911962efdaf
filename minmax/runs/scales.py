"""The scales of the figures: the same code and networks, with more or fewer seeds and steps."""

from collections.abc import Mapping
from typing import Any

from minmax.engine.stepper import Engine
from minmax.errors import resolve_name
from minmax.experiments import get_full_seeds, get_reduced_scale, get_variants
from minmax.experiments.suites import list_suite_variants
from minmax.runs.spec import Run, plan_runs

SCALES = ("full", "quick", "tiny")

# At a reduced scale a run is too short for compilation to save time.
ENGINE: dict[str, Engine | None] = {"full": None, "quick": "traced", "tiny": "eager"}


def plan_at_scale(
    scale: str,
    experiment: str,
    variant: str,
    seeds: list[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Run]:
    """List a variant's runs, if `scale` includes it. `seeds` and `overrides` override the scale's."""
    if scale == "full":
        return plan_runs(experiment, [variant], seeds, overrides)
    reduced = get_reduced_scale(experiment, scale)
    if reduced.variant_names is not None and variant not in reduced.variant_names:
        return []
    reductions = reduced.overrides | reduced.variant_overrides.get(variant, {})
    if reduced.reference_steps:
        full_steps = get_variants(experiment)[variant].steps
        reductions["steps"] = reductions["steps"] * full_steps // reduced.reference_steps
    seeds = list(get_full_seeds(experiment, variant)[: reduced.seed_count]) if seeds is None else seeds
    return plan_runs(experiment, [variant], seeds, reductions | dict(overrides or {}), stand_in=True)


def plan_suite(scale: str, name: str) -> list[Run]:
    """List a suite's runs at a scale. Raises `MissingData` if they cannot run."""
    scale = resolve_name("scale", scale, SCALES)
    return [run for variant_key in list_suite_variants(name) for run in plan_at_scale(scale, *variant_key)]
