"""The progress bar's estimate of the remaining time, on a simulated clock."""

import pytest

from minmax.runs.progress_bar import show_progress
from minmax.runs.spec import plan_runs


@pytest.mark.parametrize(
    ("initial_fraction", "expected"),
    [(0.02, "12%|01:00 elapsed, 08:48 remaining"), (0.62, "72%|01:00 elapsed, 02:48 remaining")],
)
def test_remaining_time_excludes_checkpointed_iterations(monkeypatch, capsys, initial_fraction, expected):
    seconds = 0.0
    monkeypatch.setattr("tqdm.std.time", lambda: seconds)
    (run,) = plan_runs("mixture", ["gda-k6"], [0])
    with show_progress([run]) as report_progress:
        report_progress(run, initial_fraction)
        seconds = 60.0
        report_progress(run, initial_fraction + 0.1)
        prefix, _, suffix = capsys.readouterr().err.split("\r")[-1].split("|")
    assert f"{prefix.split()[-1]}|{suffix.strip()}" == expected
