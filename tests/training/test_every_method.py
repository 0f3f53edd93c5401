"""What holds for each built-in method, shown by two runs of a very narrow network."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

import tests.training.sample_network  # noqa: F401
from tests.pictures import write_dataset
from tests.training.conftest import Run
from tests.training.method_cases import CASES
from trainer import TrainSettings, train
from trainer.engine.signals import StoppedError
from trainer.models.evaluate import evaluate
from trainer.models.images import images_for
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings

# Spread over the methods, so that each kind of optimizer and selection is resumed too.
RECIPES = {
    "swad": {"optimizer": "sgd", "weight_decay": 0.01},
    "pcl": {"selection": "best-average"},
    "coral": {"selection": "swad", "dropout": 0.5},
    "mmd": {"selection": "last", "optimizer": "adamw", "weight_decay": 0.1},
    "sagnet": {"optimizer": "sgd"},
    "arm": {"selection": "swad"},
    "dson": {"selection": "swad"},
    "comen": {"selection": "best-average"},
    "metareg": {"precision": "fp16"},
    "dann": {"precision": "fp16"},
    "mldg": {"precision": "fp16"},
}
TERMS = {
    "dccl": "ce cdc pma gt",
    "dccl-paper": "ce contrast gen",
    "erm": "ce",
    "miro": "ce gt",
    "self-contrast": "ce cdc",
    "metareg": "ce meta penalty",
    "comen": "ce entropy graph contrast",
    "hfvae": "ce cdc pma gt",
}
STEM = "conv1.0.weight"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two datasets whose images differ in red alone."""
    folder = tmp_path_factory.mktemp("twins")
    one, other = (write_dataset(folder / str(seed) / "shapes", 4, seed) for seed in range(2))
    for domain in ("blue", "green"):
        shutil.copytree(one / domain, other / domain, dirs_exist_ok=True)
    return one, other


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_resumes_exactly_ignores_the_held_out_domain_and_predicts_as_it_reported(
    twins, tiny, random_weights, at_step, name
):
    flags = tiny | {"backbone": "pinned_resnet", "weights": random_weights("pinned_resnet")}
    flags |= {"algorithm": name, "options": CASES[name], "test_domain": "red", "lr": 0.01}
    flags |= {"steps": 4, "eval_every": 4, "batch_size": 2, "schedule": "cosine", "warmup": 2}
    flags |= {"loader_threads": 1, "resident": True} | RECIPES.get(name, {})
    one, other = (TrainSettings(dataset=dataset, **flags) for dataset in twins)

    unbroken = Run(*train(one))
    at_step(2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(StoppedError):
        train(other)
    resumed = Run(*train(other))
    assert resumed.result["resumed_from"] == 2
    assert resumed.result["images_hash"] != unbroken.result["images_hash"]
    assert (resumed.learnt, resumed.metrics) == (unbroken.learnt, unbroken.metrics)
    if name in TERMS:
        assert list(unbroken.metrics[0]["losses"]) == TERMS[name].split()
    pretrained = safetensors.torch.load_file(flags["weights"])
    assert not torch.equal(unbroken.weights[f"backbone.{STEM}"], pretrained[STEM])

    path = Path(unbroken.result["path"])
    use = UseSettings(device="cpu", algorithm=name, precision=one.precision)
    assert evaluate(path, use)["accuracy"] == unbroken.result["test_accuracy"]
    # So few images leave accuracy blunt, and the loss is not.
    model = load_model(path, use)
    images = images_for(model, use)
    labels = torch.from_numpy(images.index.labels.astype(np.int64))
    losses = [
        F.cross_entropy(images.answers(model, rows).logits, labels[rows])
        for rows in images.split.validation
    ]
    assert np.mean(losses) == pytest.approx(unbroken.result["val_loss"], rel=1e-5)
