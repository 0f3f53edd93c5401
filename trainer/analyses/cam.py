"""Class activation maps: where in an image a model finds the class that it predicts."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from featcache.errors import SettingsError
from featcache.stores.table import Rows
from featcache.views.parameters import plain_views
from featcache.views.renderer import render
from trainer.analyses.figures import check_suffix, drawing, wrapped
from trainer.inference.evaluation import chosen_rows, class_number
from trainer.inference.images import images_for
from trainer.inference.model import open_model
from trainer.inference.settings import UseSettings
from trainer.runs.folder import Record
from trainer.runs.model_file import SavedModel

_COLUMNS = 8
_NAME_WIDTH = 14
_FEWEST_POSITIONS = 3 * 3


@torch.no_grad()
def mapped_tap(backbone: Backbone, images: Tensor) -> str:
    """The last layer with enough positions to point at a place: small images leave few."""
    maps: list[Tensor] = backbone(images[:1]).maps
    positions = {
        name: layer.shape[1] for name, layer in zip(backbone.shapes.taps, maps, strict=True)
    }
    # After a ViT's last block only the class token is read, so its patches have no gradient.
    if getattr(backbone.network, "global_pool", None) == "token":
        positions.popitem()
    fewest = min(_FEWEST_POSITIONS, max(positions.values()))
    return next(name for name in reversed(positions) if positions[name] >= fewest)


def activation_maps(model: SavedModel, images: Tensor) -> tuple[Tensor, Tensor]:
    """The predicted classes, and their maps (B, side, side) over a layer's positions.

    Channels are weighted by the class's mean gradient (Selvaraju et al. 2017). On the last layer,
    with a pooled embedding and a linear classifier, that is its own weights (Zhou et al. 2016).
    """
    outputs: list[Tensor] = []
    backbone = model.backbone
    module = backbone.network.get_submodule(mapped_tap(backbone, images))
    with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
        scores, predictions = model.classifier(backbone(images).embedding).max(dim=1)
    (maps,) = outputs
    (gradients,) = torch.autograd.grad(scores.sum(), maps)
    if maps.ndim == 4:
        maps, gradients = maps.flatten(2).mT, gradients.flatten(2).mT
    prefix = getattr(backbone.network, "num_prefix_tokens", 0)
    heat = (maps[:, prefix:] * gradients[:, prefix:].mean(dim=1, keepdim=True)).sum(dim=2)
    side = math.isqrt(heat.shape[1])
    if side**2 != heat.shape[1]:
        raise SettingsError(f"The positions of {backbone.name} form no grid to draw a map on.")
    return predictions, heat.detach().relu().view(-1, side, side)


def draw_cam(run: Path, out: Path, settings: UseSettings, domain: str | None, count: int) -> Record:
    check_suffix(out)
    model = open_model(run, settings)
    member, found = model.only_member("a class activation map"), images_for(model, settings)
    index = found.index
    rows = _across_classes(chosen_rows(found, domain)[1], index.labels, count)
    columns = min(_COLUMNS, len(rows))
    lines, shown = math.ceil(len(rows) / columns), []
    with drawing(out, 1.25 * columns, 2.75 * lines) as figure:
        for place, row in enumerate(rows.tolist()):
            canvas = found.pixels(np.array([row]))
            image = render(canvas, plain_views(1, model.canvas_size), model.image_size)
            prediction, heat = activation_maps(member, image)
            heat = F.interpolate(heat[:, None], model.canvas_size, mode="bicubic")[0, 0]
            truth, label = index.classes[index.labels[row]], model.classes[int(prediction)]
            is_right = class_number(truth, model.classes) == prediction
            cell = place + columns * (place // columns) + 1
            above, below = (
                figure.add_subplot(2 * lines, columns, at, xticks=[], yticks=[])
                for at in (cell, cell + columns)
            )
            above.set_title(wrapped(truth, _NAME_WIDTH), size="medium")
            below.set_xlabel(
                f"→ {wrapped(label, _NAME_WIDTH)}", color="black" if is_right else "firebrick"
            )
            for axes in (above, below):
                axes.imshow(canvas[0].cpu().numpy())
            below.imshow(heat.cpu().numpy(), cmap="inferno", alpha=0.6, vmin=0)
            shown.append({"path": index.paths[row], "class": truth, "label": label})
    return {"path": str(out), "images": shown, "tap": mapped_tap(member.backbone, image)}


def _across_classes(rows: Rows, labels: np.ndarray, count: int) -> Rows:
    """Random images, of each class in turn. Never picked by how the model does on them."""
    rows = np.random.RandomState(0).permutation(rows)
    turns = np.zeros(len(rows), np.int64)
    for label in np.unique(labels[rows]):
        is_own = labels[rows] == label
        turns[is_own] = np.arange(is_own.sum())
    return rows[np.lexsort((labels[rows], turns))[:count]]
