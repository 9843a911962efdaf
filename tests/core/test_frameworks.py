"""The recipes of docs/frameworks.md, against `Trainer` on the joined batches."""

import re
from pathlib import Path

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from minmax import GDA, OMD, AcceptReject, Trainer

# Five batches of 4, so that accumulating two leaves a last step with one.
DATA = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))
METHODS = [GDA(k=5, simultaneous=False), OMD(), AcceptReject(k=2, compare="accepted")]
every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(scope="module")
def recipes():
    page, namespace = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), namespace)
    return namespace


@pytest.fixture
def create_accelerator():
    yield lambda: Accelerator(cpu=True, gradient_accumulation_steps=2)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def create_networks(seed):
    torch.manual_seed(seed)
    return nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1, bias=False))


def compute_value(G, D, real):
    return D(real).mean() - D(G(real.flip(1))).mean()


def assert_trained_for(step_count, method, trainer):
    players = create_networks(0)
    optimizers = [torch.optim.Adam(player.parameters(), 2e-4) for player in players]
    reference = Trainer(*players, compute_value, method, optimizers=optimizers)
    for index in range(step_count):
        reference.step(DATA.split(8)[index % 3])
    actual, expected = (
        [t.x.state_dict(), t.y.state_dict(), *(o.state_dict()["state"] for o in t.optimizers)]
        for t in (trainer, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    assert trainer.steps == step_count


def fit_model(model, directory, max_steps, checkpoint_path=None, **options):
    callback = ModelCheckpoint(directory, "{step}", every_n_train_steps=3, save_top_k=-1)
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=max_steps, callbacks=callback, **options)
    trainer.fit(model, DataLoader(DATA, 4), ckpt_path=checkpoint_path)
    return trainer


@every_method
def test_lightning_counts_accumulates_and_resumes(recipes, tmp_path, method):
    for seed, max_steps, checkpoint_path in (0, 5, None), (1, 7, tmp_path / "step=3.ckpt"):
        model = recipes["GAN"](*create_networks(seed), compute_value, method, accumulation_steps=2)
        trainer = fit_model(model, tmp_path, max_steps, checkpoint_path)
        assert trainer.global_step == max_steps and "value" in trainer.callback_metrics
        assert_trained_for(max_steps, method, model.minmax_trainer)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step=3.ckpt", "step=6.ckpt"]


def test_lightning_applies_bfloat16(recipes, tmp_path):
    def compute_in_bfloat16(G, D, real):
        assert G(real).dtype == torch.bfloat16
        return compute_value(G, D, real)

    model = recipes["GAN"](*create_networks(0), compute_in_bfloat16, GDA())
    assert fit_model(model, tmp_path, 2, precision="bf16-mixed").global_step == 2


@every_method
def test_accelerate_counts_accumulates_and_resumes(recipes, create_accelerator, tmp_path, method):
    for seed, step_count, load_directory in (0, 3, None), (1, 6, tmp_path):
        arguments = *create_networks(seed), compute_value, method, DataLoader(DATA, 4)
        trainer = recipes["train_gan"](create_accelerator(), *arguments, 1, tmp_path, load_directory)
        assert_trained_for(step_count, method, trainer)


def test_optimizer_wrappers_are_rejected(create_accelerator):
    players = create_networks(0)
    optimizers = [torch.optim.Adam(player.parameters()) for player in players]
    for wrap in create_accelerator().prepare, lightning.pytorch.core.optimizer.LightningOptimizer:
        with pytest.raises(ValueError, match=r"wrapper \w+: pass its \.optimizer"):
            Trainer(*players, compute_value, GDA(), optimizers=list(map(wrap, optimizers)))
