"""The optimizer, its decay and schedule, and the selection, for methods that own their update."""

import math
from pathlib import Path

import pytest
import safetensors.torch
import torch

from trainer import Recipe
from trainer.methods.schedule import rate_factor

# Two numbers with a gradient of -1, which so go up by their learning rates.
COUNTING = """\
import torch
from trainer import Erm
class Counting(Erm):
    def build_optimizers(self, backbone):
        self.first, self.second = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
        plain, halving = torch.optim.SGD([self.first], 1), torch.optim.SGD([self.second], 8)
        self.halving = torch.optim.lr_scheduler.StepLR(halving, 1, 0.5)
        return {"plain": plain, "halving": halving}
    def train_step(self, encode, batch, optimizers):
        optimizers.descend(-self.first - self.second)
        self.halving.step()
        return {"first": self.first + 0, "second": self.second + 0}
"""
FREEZING = """\
from trainer import Swad
class Freezing(Swad):
    def edit_backbone(self, backbone):
        backbone.network.layer2.requires_grad_(False)
"""


@pytest.fixture
def pretrained(tiny):
    return safetensors.torch.load_file(tiny["weights"])


def moved(run, pretrained):
    ours = {name: run.weights.get(f"backbone.{name}", one) for name, one in pretrained.items()}
    return {name for name, one in pretrained.items() if not torch.equal(ours[name], one)}


@pytest.mark.parametrize(
    ("schedule", "after"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_the_rate_rises_and_then_follows_its_schedule(schedule, after):
    recipe = Recipe(steps=5, warmup=2, schedule=schedule)
    assert [rate_factor(recipe, step) for step in range(5)] == pytest.approx([0.5, 1, *after])


def test_the_recipe_reaches_optimizers_that_a_method_makes_itself(train):
    Path("counting.py").write_text(COUNTING)
    flags = {"algorithm": "counting.py", "steps": 4, "eval_every": 1}
    run = train(**flags, schedule="linear", warmup=2, weight_decay=0.1)
    first = second = 0
    for step, factor in enumerate([0.5, 1, 1, 0.5]):
        first += factor * (1 - 0.1 * first)
        second += factor * 8 / 2**step * (1 - 0.1 * second)
        assert run.metrics[step]["losses"] == pytest.approx({"first": first, "second": second})
    assert "Optimizers.new" in train(**flags, optimizer="adamw", fails=True)


def test_a_warm_up_keeps_the_rate_factors(train):
    warming, slow = train(steps=1, lr=0.004, warmup=4), train(steps=1, lr=0.001)
    torch.testing.assert_close(warming.weights, slow.weights, atol=1e-7, rtol=0)
    assert "--warmup 4 outlasts the run's 1 step" in warming.messages


def test_frozen_parameters_stay_to_the_bit_through_decay_and_averaging(train, pretrained):
    Path("freezing.py").write_text(FREEZING)
    run = train(algorithm="freezing.py", steps=3, eval_every=3, weight_decay=0.1)
    parts = {name.partition(".")[0] for name in moved(run, pretrained)}
    assert parts == {"conv1", "bn1", "layer1", "layer3", "layer4"}


def test_erm_plus_plus_moves_only_statistics_in_its_warm_start(train, pretrained):
    warm, later = (train(algorithm="erm++", set=f"warm_start={n}", steps=2) for n in (2, 1))
    kinds = {name.rpartition(".")[2] for name in moved(warm, pretrained)}
    assert kinds == {"running_mean", "running_var", "num_batches_tracked"}
    assert "conv1.0.weight" in moved(later, pretrained)


def test_the_running_mean_covers_live_statistics(train):
    one, two = (train(algorithm="erm++", selection="last", steps=n).weights for n in (1, 2))
    mean = train(algorithm="erm++", steps=2).weights
    for name in ("backbone.bn1.running_var", "backbone.bn1.weight", "classifier.weight"):
        assert not torch.equal(one[name], two[name])
        torch.testing.assert_close(mean[name], (one[name] + two[name]) / 2, atol=1e-7, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["erm++", "arm"])
def test_the_model_that_is_kept_is_the_one_that_validated(train, algorithm):
    run = train(algorithm=algorithm, eval_every=1, batch_size=2, grad_checkpointing=True)
    step = run.result["selected_steps"][1]
    assert step < 4
    assert run.result["val_loss"] == pytest.approx(run.metrics[step - 1]["val_loss"], rel=1e-6)
    assert "checkpointing stays off" in run.messages


def test_a_term_is_averaged_over_the_steps_that_gave_it(train):
    run = train(algorithm="dann", set="turns=2", steps=6, eval_every=6)
    assert run.metrics[0]["losses"]["ce"] == pytest.approx(math.log(3), rel=0.25)


def test_a_batch_that_a_method_cannot_use_is_refused(train):
    assert "--batch-size of 2" in train(fails=True, algorithm="irm", batch_size=1)
