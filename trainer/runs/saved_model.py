"""What a run keeps of its training: a plain network where that predicts as the method does."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from featcache.backbones.backbone import Backbone
from featcache.cache.format.manifest import Manifest
from featcache.datasets.index import Decoding, Index
from featcache.errors import SettingsError
from trainer.methods.base import Method, Sizes, overrides
from trainer.methods.pcl import PclClassifier
from trainer.models.calibration import Calibration
from trainer.runs.seen import Seen

_ROUNDING = 0.01  # TF32 on a GPU, against fp32 on a CPU


@dataclass(frozen=True)
class SavedModel:
    backbone: Backbone
    classifier: nn.Module
    classes: list[str]
    decoding: Decoding
    algorithm: str
    # Where prediction takes the method's own code: the method, and what it is made from.
    method: Method | None = None
    sizes: Sizes | None = None
    # The first release's files have neither.
    calibration: Calibration | None = None
    seen: Seen | None = None

    def modules(self) -> nn.Module:
        modules = {"backbone": self.backbone.network, "classifier": self.classifier}
        return nn.ModuleDict(modules | ({"method": self.method} if self.method else {}))


@dataclass(frozen=True)
class SavedProbe:
    """Its file names the frozen network and does not hold it. It loads as a `SavedModel`."""

    cached: Manifest
    classifier: nn.Linear
    classes: list[str]
    calibration: Calibration | None = None
    seen: Seen | None = None


def trained_model(backbone: Backbone, method: Method, sizes: Sizes, index: Index) -> SavedModel:
    name = method.recipe.algorithm
    plain = SavedModel(backbone, method.classifier, list(index.classes), index.decoding, name)
    is_plain = (
        classifier_kind(plain) != "other"
        and not overrides(type(method), "predict_logits")
        and not method.predicts_in_context
        and not (overrides(type(method), "edit_backbone") and _is_edited(backbone, method))
    )
    return plain if is_plain else replace(plain, method=method, sizes=sizes)


@torch.no_grad()
def _is_edited(backbone: Backbone, method: Method) -> bool:
    """An edit that acts only in training, as MixStyle's does, leaves a plain network."""
    method.eval()
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    try:
        expected = backbone.unfolded()(images).embedding
    except SettingsError:  # it has other tensors
        return True
    found = backbone(images.to(backbone.mean.device)).embedding.cpu()
    return found.shape != expected.shape or bool(
        (found - expected).norm() > _ROUNDING * expected.norm()
    )


def classifier_kind(model: SavedModel) -> str:
    """Tensors alone cannot tell: a cosine head has those of a linear one."""
    if model.method:
        return "other"
    if type(model.classifier) is nn.Linear:
        return "linear"
    return "pcl" if type(model.classifier) is PclClassifier else "other"
