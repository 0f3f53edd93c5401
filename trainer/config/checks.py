"""What a run makes sure of before its first step."""

import copy
import logging
import math

import numpy as np

from featcache.cache.freshness import check_anchors
from featcache.errors import SettingsError
from featcache.settings import MAX_VIEWS
from featcache.text import counted, some
from trainer.config.spec import Experiment
from trainer.data.splits import Split

log = logging.getLogger(__name__)

# Up to this size every byte is checked at the start. Past it, rows are checked as they are read.
_CHECK_WHOLE_UP_TO = 4 * 10**9
_ANCHORS_RECOMPUTED = 4


def check_split(experiment: Experiment, split: Split) -> None:
    index, positives = experiment.index, experiment.objective.recipe.positives
    training = np.concatenate(split.train)
    if positives != "any" and len(np.unique(index.domain_ids[training])) == 1:
        raise SettingsError(f"--positives {positives} needs two source domains, and there is one.")
    if unseen := np.setdiff1d(index.labels[split.test], index.labels[training]).tolist():
        names = [index.classes[label] for label in unseen]
        log.warning(f"No training image is of {some(names)}, so those test images will be wrong.")
    hashes = np.ascontiguousarray(index.files["hash"]).view("V16").ravel()
    if leaks := int(np.isin(hashes[split.test], hashes[training]).sum()):
        log.warning(
            f"The training images include copies of {counted(leaks, 'test image')}, which flatters "
            "the test accuracy. `dccl data check` names them."
        )


def check_cache(experiment: Experiment, split: Split) -> None:
    cache = experiment.cache
    if cache is None:
        return
    log.info(f"Training from the cache {cache.path}")
    if cache.manifest.size <= _CHECK_WHOLE_UP_TO:
        cache.refuse_if_any(cache.wrong_checksums())
    if experiment.objective.needs.anchors:
        rows = np.concatenate([group[:_ANCHORS_RECOMPUTED] for group in split.train])
        frozen = copy.deepcopy(experiment.frozen).to(experiment.runtime.device)
        check_anchors(cache, frozen, experiment.runtime, rows[:: len(split.train)])


def warn_of_heavy_reuse(experiment: Experiment, split: Split) -> None:
    limit, recipe = experiment.objective.needs.reuse_limit, experiment.objective.recipe
    if experiment.cache is None or limit is None:
        return
    draws = recipe.steps * recipe.batch_size / min(map(len, split.train))
    uses = draws / experiment.cache.identity.views
    if uses > limit:
        views = math.ceil(draws / limit)
        remedy = f"Build the cache with --views {views}" if views <= MAX_VIEWS else "Lower --steps"
        log.warning(
            f"This run uses some stored views {uses:,.0f} times each, and past {limit} "
            f"{recipe.algorithm} begins to fit them. {remedy}, or train without --use-cache."
        )
