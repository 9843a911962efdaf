"""The library's documentation and tutorials, executed."""

import re
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import pytest
import torch

import minmax
from minmax.experiments.user_files import FileReference

ROOT = Path(__file__).parents[2]
LIBRARY_PAGES = [
    page.stem for page in sorted(ROOT.glob("docs/*.md")) if "\nimport minmax\n" in page.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    torch.manual_seed(0)
    yield
    plt.close("all")


def run_tutorial(name, **parameters):
    namespace = {"__name__": "__main__"}
    for cell in jupytext.read(ROOT / "tutorials" / f"{name}.py").cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", ()):
            namespace |= parameters
    return namespace


@pytest.mark.parametrize("page", LIBRARY_PAGES)
def test_documentation_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_dcgan_tutorial():
    namespace = run_tutorial("dcgan", epochs=1)
    assert namespace["G"][1].num_batches_tracked == sum(info["accepted"] for info in namespace["log"]) > 1


def test_reweighting_tutorial():
    namespace = run_tutorial("reweighting")
    assert namespace["gap"] < 1e-3
    assert namespace["report"].is_local_saddle


def test_lookahead_tutorial_equals_its_definition():
    reference = FileReference.parse_text(f"{ROOT}/tutorials/lookahead.py:METHOD", "test")
    method = type(reference.load_method())(lr=0.3, period=4, alpha=0.4)
    x = y = snapshot_x = snapshot_y = 1.0
    for t in range(1, 15):
        x, y = x - 0.3 * y, y + 0.3 * x
        if t % 4 == 0:
            x = snapshot_x = snapshot_x + 0.4 * (x - snapshot_x)
            y = snapshot_y = snapshot_y + 0.4 * (y - snapshot_y)
    result = minmax.solve(lambda x, y: x * y, 1.0, 1.0, method, steps=14)
    assert (float(result.x), float(result.y)) == pytest.approx((x, y))
    assert len(reference.file.read_text().splitlines()) < 40


@pytest.mark.parametrize("name", ["dcgan", "reweighting"])
def test_executed_tutorials_match_their_sources(name):
    source, executed = (jupytext.read(ROOT / "tutorials" / f"{name}.{kind}") for kind in ("py", "ipynb"))
    assert [cell.source for cell in executed.cells] == [cell.source for cell in source.cells]
    assert executed.cells[-1].get("outputs") or executed.cells[-2].get("outputs")
