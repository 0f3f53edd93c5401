"""The weights that a run started from, found again and checked against its record."""

from pathlib import Path

from torch import nn

from featcache.backbones.backbone import backbone_with, load_backbone
from featcache.backbones.weights import weights_hash
from featcache.errors import SettingsError
from featcache.hashing import digest
from trainer.method_table import PROBE
from trainer.models.files import Tensors
from trainer.models.loader import load_start
from trainer.models.model import Model
from trainer.models.settings import UseSettings
from trainer.runs.folder import RunError, RunFolder
from trainer.runs.inputs import RunInputs


def start_hash(start: Model) -> str:
    """Of a warm start. It enters the names of runs."""
    return digest([weights_hash(start.network.modules()), start.classes])[:16]


def starting_state(run: Model, *, weights: Path | None, init: Path | None) -> Tensors:
    """Named as in the run's model. A classifier that began at random has no start to return to.

    `weights` or `init` is the start's new place, if it has moved.
    """
    inputs = RunInputs.read(RunFolder(run.path))
    if "init" in run.record["recipe"]:
        if weights and not run.network.pretrained:
            raise SettingsError(f"{run.path} was warm-started. Name that model with --init.")
        return _warm_start(run, init or inputs.require("init", "--init"), weights)
    if init:
        raise SettingsError(f"{run.path} was not warm-started. Leave --init out.")
    if weights is None and inputs.recorded("weights"):
        weights = inputs.require("weights", "--weights")
    name = run.network.backbone.name
    backbone = load_backbone(name, run.image_size, weights, quiet=True)
    if backbone.pretrained_hash != run.record["weights_hash"]:
        raise RunError(
            f"{run.path} started from other weights than {weights or name} has now. Name the file "
            "that has them with --weights."
        )
    return dict(backbone.network.state_dict(prefix="backbone."))


def _warm_start(run: Model, path: Path, weights: Path | None) -> Tensors:
    start = load_start(path, UseSettings(device="cpu", weights=weights))
    if start_hash(start) != run.record["recipe"]["init"]:
        raise RunError(
            f"{run.path} started from another model than {path} is now. Name that one with --init."
        )
    network = start.only_network("--init")
    # At the run's image size, for which a transformer's positions are resampled.
    resized = backbone_with(
        network.backbone.name, run.image_size, network.backbone.network.state_dict()
    )
    state = dict(resized.network.state_dict(prefix="backbone."))
    # On own data a probe has seen the validation images, so the run fitted a classifier anew.
    is_refitted = network.algorithm == PROBE and run.record["recipe"].get("split") == "grouped"
    is_taken = start.classes == run.classes and not is_refitted
    if is_taken and isinstance(network.classifier, nn.Linear):
        state |= network.classifier.state_dict(prefix="classifier.")
    return state
