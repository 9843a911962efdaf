"""Summarize the hyperparameter search for the recommended setting and the baselines' learning rates.

search.csv has one row per run. `method` is the update: one of GDA's two orders, optimism, extragradient, or
accept/reject with the acceptance test of the authors' code, with that test on one batch (`paired`), or
comparing two `response`s. `decay` is the weight decay of y per iteration. It halves every `half_life`
iterations unless that is 0, as do the learning rates of the players in `cooled`. The metrics are `modes` and
`on_target` on the mixture, and `ones` on MNIST. The columns that start with `mean_` have the same metrics for
an exponential moving average of x, with decay 0.99.
"""

import csv
from collections import defaultdict
from typing import NamedTuple

from minmax import shipped

LOG_PATH = shipped.ROOT / "figures" / "logs" / "search.csv"
SETTING_COLUMNS = ("method", "k", "beta1", "beta2", "lr_x", "lr_y", "decay", "half_life", "cooled")
FAMILY_LABELS = {"additions": "Recommended", "gda": "GDA, tuned", "released": "Released, tuned"}
Trial = dict[str, str]


class SearchTable(NamedTuple):
    """The size of the search by problem and family."""

    header: list[str]
    rows: list[list[str | int]]
    note: str


def load_trials() -> list[Trial]:
    """Return the rows of search.csv, each keyed by column name."""
    with LOG_PATH.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def _count_settings(trials: list[Trial]) -> int:
    return len({(trial["experiment"], *(trial[name] for name in SETTING_COLUMNS)) for trial in trials})


def count_settings_by_family() -> dict[str, int]:
    """Return the number of settings that were tried, by key of `FAMILY_LABELS`."""
    trials = load_trials()
    return {name: _count_settings([t for t in trials if t["family"] == name]) for name in FAMILY_LABELS}


def build_search_table() -> SearchTable:
    """Return the settings, runs and core-minutes of the search, by problem and family and in total."""
    trials, groups = load_trials(), defaultdict(list)
    for trial in trials:
        groups[trial["experiment"], FAMILY_LABELS[trial["family"]]].append(trial)
    rows: list[list[str | int]] = []
    for labels, group in (*sorted(groups.items()), (("all", ""), trials)):
        minutes = round(sum(float(trial["seconds"]) for trial in group) / 60)
        rows.append([*labels, _count_settings(group), len(group), minutes])
    seeds = [int(trial["seed"]) for trial in trials]
    note = (
        f"The search used seeds {min(seeds)} to {max(seeds)}. Most runs were screens, shorter or on a "
        "quarter of the batch. The baselines' searches vary their two rates, and on the mixture k. An "
        "earlier exploration, whose log was not kept, suggested weight decay on y; it is not counted. Nor is "
        "a first pass of the baselines' last round on the mixture, whose log was lost, and which preferred "
        "the paper's rates for both."
    )
    return SearchTable(["Problem", "Search for", "Settings", "Runs", "Core-minutes"], rows, note)
