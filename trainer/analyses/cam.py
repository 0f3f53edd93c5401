"""Class activation maps: where in an image a model finds the class that it predicts."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from featcache.errors import DatasetError, SettingsError, one_line
from featcache.stores.table import Rows
from featcache.text import some
from trainer.analyses.figures import check_suffix, drawing, wrapped
from trainer.models.images import class_number, images_for
from trainer.models.loader import load_model
from trainer.models.model import Model, Network
from trainer.models.passes import plain_images
from trainer.models.photos import Photos, image_files
from trainer.models.settings import UseSettings
from trainer.models.unseen import select
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

MOST_IMAGES = 64
_COLUMNS = 8
_NAME_WIDTH = 14
_PATH_WIDTH, _PATH_LINES = 24, 3
_FEWEST_POSITIONS = 3 * 3


class _Example(NamedTuple):
    path: str
    true_class: str | None
    canvas: Tensor
    predicted: Tensor | None = None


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


def activation_maps(
    network: Network, images: Tensor, classes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The classes, by default those predicted, and their maps (B, side, side) on a layer.

    Channels are weighted by the class's mean gradient (Selvaraju et al. 2017). On the last layer,
    with a pooled embedding and a linear classifier, that is its own weights (Zhou et al. 2016).
    """
    outputs: list[Tensor] = []
    backbone = network.backbone
    module = backbone.network.get_submodule(mapped_tap(backbone, images))
    with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
        logits = network.classifier(backbone(images).embedding)
    predictions = logits.argmax(dim=1) if classes is None else classes.to(logits.device)
    (maps,) = outputs
    (gradients,) = torch.autograd.grad(logits.gather(1, predictions[:, None]).sum(), maps)
    if maps.ndim == 4 and getattr(backbone.network, "output_fmt", None) == "NHWC":
        maps, gradients = maps.flatten(1, 2), gradients.flatten(1, 2)
    elif maps.ndim == 4:
        maps, gradients = maps.flatten(2).mT, gradients.flatten(2).mT
    prefix = getattr(backbone.network, "num_prefix_tokens", 0)
    heat = (maps[:, prefix:] * gradients[:, prefix:].mean(dim=1, keepdim=True)).sum(dim=2)
    side = math.isqrt(heat.shape[1])
    if side**2 != heat.shape[1]:
        raise SettingsError(f"The positions of {backbone.name} form no grid to draw a map on.")
    return predictions, heat.detach().relu().view(-1, side, side)


def draw_cam(
    run: Path,
    out: Path,
    settings: UseSettings,
    domain: str | None,
    count: int | None,
    places: Sequence[Path] = (),
    *,
    mistakes: bool = False,
) -> Record:
    check_suffix(out)
    if places and (mistakes or domain or settings.dataset or settings.cache):
        raise SettingsError(
            "Name either files, or images of a dataset with --mistakes, --domain, --dataset and "
            "--cache."
        )
    model = load_model(run, settings)
    network = model.plain_network("a class activation map")
    network.backbone.require_layers()
    if places:
        examples = _of_files(model, places, count or MOST_IMAGES, settings.skip_unreadable)
    else:
        examples = _of_dataset(model, settings, domain, count or _COLUMNS, mistakes)
    if not examples:
        return {"path": None, "images": [], "tap": None}
    columns = min(_COLUMNS, len(examples))
    lines, shown = math.ceil(len(examples) / columns), []
    with model.runtime.selected(), drawing(out, 1.35 * columns, 3.3 * lines) as figure:
        for place, (path, true_class, canvas, predicted) in enumerate(examples):
            image = plain_images(canvas[None], model.image_size)
            prediction, heat = activation_maps(network, image, predicted)
            heat = F.interpolate(heat[:, None], model.canvas_size, mode="bicubic")[0, 0]
            label = model.classes[int(prediction)]
            true_label = class_number(true_class, model.classes) if true_class else None
            is_wrong = true_label not in (None, int(prediction))
            cell = place + columns * (place // columns) + 1
            above, below = (
                figure.add_subplot(2 * lines, columns, position, xticks=[], yticks=[])
                for position in (cell, cell + columns)
            )
            above.set_title(wrapped(true_class or "", _NAME_WIDTH), size="medium")
            above.set_xlabel(_caption(path), size="x-small", color="dimgrey")
            below.set_xlabel(
                f"→ {wrapped(label, _NAME_WIDTH)}", color="firebrick" if is_wrong else "black"
            )
            for axes in (above, below):
                axes.imshow(canvas.cpu().numpy())
            below.imshow(heat.cpu().numpy(), cmap="inferno", alpha=0.6, vmin=0)
            shown.append({"path": path, "class": true_class, "label": label})
    return {"path": str(out), "images": shown, "tap": mapped_tap(network.backbone, image)}


def _of_files(
    model: Model, places: Sequence[Path], count: int, skip_unreadable: bool
) -> list[_Example]:
    files = image_files(places)
    if len(files) > count:
        log.warning(f"Only the first {count} of {len(files):,} images are drawn.")
    photos = Photos(files[:count], model, skip_unreadable)
    canvases = photos.pixels(np.arange(len(photos.given)))
    return [_Example(str(files[row]), None, canvases[row]) for row in photos.readable()]


def _of_dataset(
    model: Model, settings: UseSettings, domain: str | None, count: int, mistakes: bool
) -> list[_Example]:
    images = images_for(model, settings)
    index = images.index
    selection = select(model, images, domain, all_images=not images.is_own)
    if not selection.has_labels:
        raise DatasetError("None of these images has a label. Name their files to draw them.")
    rows = selection.rows
    predicted: list[Tensor | None]
    if mistakes:
        labelled = selection.answered(model, images, settings)
        if not labelled.is_known.any():
            raise DatasetError(
                f"None of these images is of the model's classes, {some(model.classes)}, so none "
                "counts as a mistake. Drop --mistakes to draw them."
            )
        places = labelled.by_confidence(labelled.is_mistake)[:count]
        # As `evaluate` predicted, which in another precision may differ for a close call.
        predicted = list(labelled.answers.logits[places].argmax(1, keepdim=True))
        rows = rows[places]
    else:
        rows = _across_classes(rows, index.labels, count)
        predicted = [None] * len(rows)
    return [
        _Example(
            index.paths[row], index.classes[index.labels[row]], images.pixels(row[None])[0], label
        )
        for row, label in zip(rows, predicted, strict=True)
    ]


def _caption(path: str) -> str:
    """The end of a long path tells most."""
    limit = _PATH_WIDTH * _PATH_LINES
    name = one_line(path)
    name = name if len(name) <= limit else f"…{name[1 - limit :]}"
    folder, slash, file = name.rpartition("/")
    return wrapped(f"{folder}{slash}\n{file}".strip(), _PATH_WIDTH)


def _across_classes(rows: Rows, labels: np.ndarray, count: int) -> Rows:
    """Random images, of each class in turn. Never picked by how the model does on them."""
    rows = np.random.RandomState(0).permutation(rows)
    turns = np.zeros(len(rows), np.int64)
    for label in np.unique(labels[rows]):
        is_of_class = labels[rows] == label
        turns[is_of_class] = np.arange(is_of_class.sum())
    return rows[np.lexsort((labels[rows], turns))[:count]]
