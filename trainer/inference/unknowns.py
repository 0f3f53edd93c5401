"""When a model answers that an image is of none of its classes."""

import dataclasses
import logging

import numpy as np
import torch

from featcache.errors import CacheError, DatasetError
from trainer.models.images import images_for
from trainer.models.model import TrainedModel
from trainer.models.settings import UseSettings
from trainer.models.calibration import Calibration
from trainer.runs.export_folder import is_export
from trainer.runs.folder import RunError

log = logging.getLogger(__name__)

UNKNOWN = "unknown"


def with_threshold(model: TrainedModel, settings: UseSettings) -> tuple[TrainedModel, Calibration]:
    """A model of the first release is calibrated here and now, as its run would have done."""
    if UNKNOWN in model.classes:
        log.warning(f'{model.path} has a class "{UNKNOWN}", which a rejected image will look like.')
    if model.calibration:
        return model, model.calibration
    lack = f"{model.path} was saved without the calibration that --unknown needs"
    if is_export(model.path):
        raise RunError(f"{lack}. Name its run instead, or export a run that was trained since.")
    log.info(f"{lack}, so it is measured on the run's validation images now.")
    try:
        images = images_for(model, dataclasses.replace(settings, dataset=None, cache=None))
    except (CacheError, DatasetError) as error:
        raise RunError(
            f"{lack}, and the images that it trained on are gone or changed. Put them back, or "
            "train again with another --out."
        ) from error
    assert images.split is not None
    rows = np.sort(np.concatenate(images.split.validation))
    logits, largest = images.answers(model, rows)
    calibration = Calibration.fitted(
        logits, torch.tensor(images.index.labels[rows]).long(), largest
    )
    first = dataclasses.replace(model.members[0], calibration=calibration)
    return dataclasses.replace(model, members=[first, *model.members[1:]]), calibration
