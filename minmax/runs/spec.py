"""The identity of a run: an experiment's variant, a seed, overridden settings, the data and the code."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from minmax.errors import UserError
from minmax.experiments import get_full_seeds, get_variant, resolve_variants
from minmax.experiments.base import Experiment
from minmax.experiments.data import Data, hash_tensor
from minmax.experiments.user_files import FileReference
from minmax.runs.checksums import hash_json
from minmax.runs.fingerprint import compute_fingerprint, hash_user_modules
from minmax.runs.settings import apply_overrides, serialize_settings


@dataclass(frozen=True)
class Run:
    experiment: str  # as records store it, like `variant_name`
    variant_name: str
    seed: int
    overrides: Mapping[str, Any] = field(default_factory=dict)
    source: str = "none"  # the name of the data
    data_hash: str | None = None  # of the tensor that `Experiment.load` returns
    # Only for a user's experiment or method: the result of `resolve_variants`, and the hash of its files.
    user_variant: tuple[str, str] | None = None
    user_code_hash: str | None = None

    @property
    def variant_key(self) -> tuple[str, str]:
        """The experiment and the variant, as the user named them and as the registry takes them."""
        return self.user_variant or (self.experiment, self.variant_name)

    @cached_property
    def variant_config(self) -> Experiment:
        if _hash_user_files(*self.variant_key) != self.user_code_hash:
            raise UserError(f"The code of {self} changed after the command started. Run it again.")
        return apply_overrides(get_variant(*self.variant_key), self.overrides)

    @property
    def stored_settings(self) -> dict[str, Any]:
        return serialize_settings(self.variant_config)

    @property
    def is_protocol(self) -> bool:
        """True if the run has the variant's own settings and data, and no code of a user."""
        if self.user_variant:
            return False
        variant = get_variant(self.experiment, self.variant_name)
        return variant.is_protocol_source(self.source) and self.stored_settings == serialize_settings(variant)

    @cached_property
    def code_hash(self) -> str:
        return compute_fingerprint(self.variant_config)

    @cached_property
    def run_id(self) -> str:
        """Equal for two runs exactly when the record of one can be reused for the other."""
        inputs = [self.stored_settings, self.source, self.data_hash, self.code_hash]
        inputs += [self.user_code_hash] if self.user_variant else []
        return hash_json([self.experiment, self.variant_name, self.seed, *inputs])

    def __str__(self) -> str:
        return f"{' '.join(self.variant_key)} seed {self.seed}"

    def __getstate__(self) -> dict[str, Any]:
        """Omit a user's objects, which another process creates by importing the files."""
        if not self.user_variant:
            return vars(self)
        state = vars(self) | {"code_hash": self.code_hash, "run_id": self.run_id}
        del state["variant_config"]
        return state


def _hash_user_files(*names: str) -> str | None:
    """Import and hash the files among `names`, if any. Their code need not be reachable from a variant."""
    modules = [name.import_module() for name in names if isinstance(name, FileReference)]
    return hash_user_modules(module.__name__ for module in modules) if modules else None


def load_data(config: Experiment, stand_in: bool = False) -> Data:
    """Call `config.load` on one thread and with a fixed seed, so that every process gets the same tensor."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return config.load(stand_in)
    finally:
        torch.set_num_threads(thread_count)


def override_variant(experiment: str, variant_name: str, overrides: Mapping[str, Any]) -> Experiment:
    """Return a variant with `overrides`, or raise a `UserError` if they are invalid."""
    try:
        config = apply_overrides(get_variant(experiment, variant_name), overrides)
        _validate_settings(config)
    except (ValueError, TypeError, AttributeError) as error:  # an experiment may need a method's setting
        raise UserError(f"Bad setting for {experiment} {variant_name}: {error}.") from error
    return config


def _validate_settings(config: Experiment) -> None:
    """Raise a `ValueError` unless records can store `config`, and its fields identify it."""
    for instance in config, config.method:
        owner = next(base for base in type(instance).__mro__ if "__init__" in vars(base))
        if "__dataclass_fields__" not in vars(owner):
            raise ValueError(
                f"{owner.__name__} defines __init__. Declare its settings as fields, "
                "under @dataclass(frozen=True, kw_only=True)"
            )
    try:
        hash(config)
        hash_json(serialize_settings(config))
    except TypeError as error:
        raise ValueError(
            f"settings must be numbers, strings, None, functions, tuples or frozen dataclasses ({error})"
        ) from error


def plan_runs(
    experiment: str,
    variant_names: str | Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    stand_in: bool = False,
) -> list[Run]:
    """List one run for each variant and seed, and check their settings and data before any training.

    `experiment` and `variant_names` are as in `resolve_variants`. The default `seeds` are those of a full
    run. `overrides` are keyed by `--set` name. `stand_in` allows a smaller data set to replace a missing one.
    """
    experiment, names = resolve_variants(experiment, variant_names, "method")
    seeds, runs = None if seeds is None else list(seeds), []
    for name in names:
        data = load_data(override_variant(experiment, name, overrides or {}), stand_in)
        user_code_hash = _hash_user_files(experiment, name)
        template = Run(
            experiment=getattr(experiment, "stored_name", experiment),
            variant_name=getattr(name, "stored_name", name),
            seed=0,
            overrides=dict(overrides or {}),
            source=data.source,
            data_hash=hash_tensor(data.rows),
            user_variant=(experiment, name) if user_code_hash else None,
            user_code_hash=user_code_hash,
        )
        variant_seeds = get_full_seeds(experiment, name) if seeds is None else seeds
        runs += [replace(template, seed=seed) for seed in variant_seeds]
    return runs


def remove_duplicate_runs(runs: list[Run]) -> list[Run]:
    """Keep one of the `runs` of each id. Two paths can name one file, or identical copies of it."""
    return list({run.run_id: run for run in runs}.values())
