"""Every kind of model that a release wrote still opens, and answers as it did.

`samples` was recorded with the release at commit 92e322e, on the pinned images and weights.
`first_export` and `first_soup` were made by the one at 6c33e83. The probe was made to name its
weights by a relative path. Never record them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.models import sample_network  # noqa: F401
from tests.models.loading import load
from trainer import TrainSettings
from trainer.config.resolver import resolve
from trainer.models.model import Seen

SAMPLES = Path(__file__).with_name("samples")
PINNED = Path(__file__).parents[1] / "training" / "samples" / "pinned"
ANSWERS = json.loads((SAMPLES / "answers.json").read_text())


@pytest.fixture(autouse=True)
def _project(_own_folder):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    shutil.copytree(PINNED / "shapes", "shapes")
    shutil.copy(PINNED / "weights.safetensors", ".")


def close_to(recorded):
    """Another processor rounds otherwise."""
    if isinstance(recorded, dict):
        return {key: close_to(value) for key, value in recorded.items()}
    if isinstance(recorded, list):
        return [close_to(value) for value in recorded]
    return pytest.approx(recorded, rel=1e-3, abs=1e-4) if isinstance(recorded, float) else recorded


def with_keys_of(recorded, found):
    """Later releases add keys."""
    if isinstance(recorded, dict):
        return {key: with_keys_of(value, found[key]) for key, value in recorded.items()}
    return found


@pytest.mark.parametrize("name", ANSWERS)
def test_it_predicts_as_it_did(dccl, name):
    predictions = dccl("predict", name, "shapes/red", "--json", device="cpu").json
    assert predictions == close_to(ANSWERS[name]["predict"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERS)
def test_it_scores_as_it_did(dccl, name):
    flags = {} if name == "first_export" else {"unknown": 0.5}  # which needs a calibration
    scores = dccl("evaluate", name, "--json", dataset="shapes", device="cpu", **flags).json
    recorded = ANSWERS[name]["evaluate"]
    assert with_keys_of(recorded, scores) == close_to(recorded)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name != "ensemble"])
def test_a_warm_start_from_it_keeps_its_name(name):
    flags = {"dataset": "shapes", "test_domain": "red", "algorithm": "erm", "steps": 1}
    flags |= {"batch_size": 2, "device": "cpu", "precision": "fp32", "split": "domainbed"}
    (spec,) = resolve(TrainSettings(init=Path(name), **flags))
    assert spec.folder.path.name == ANSWERS[name]["warm_start"]


def test_what_the_first_release_did_not_store_is_left_unsaid(dccl):
    soup, export = load("first_soup"), load("first_export")
    assert (soup.calibration, soup.seen) == (None, Seen(None, {"blue", "green"}))
    assert (export.calibration, export.seen) == (None, Seen(None, set()))
    assert "Name its run" in dccl("predict", "first_export", "shapes", unknown=0.1, fails=True).err
    dccl("export", "first_soup", "again")
    assert load("again").seen == soup.seen
