"""What a run makes sure of before it trusts a cache."""

import copy
import logging
import math

import numpy as np

from featcache.cache.freshness import check_anchors
from trainer.experiment import Experiment
from trainer.splits import Split

log = logging.getLogger(__name__)

# Up to this size every byte is checked at the start. Past it, rows are checked as they are read.
_CHECK_WHOLE_UP_TO = 4 * 10**9
_ANCHORS_RECOMPUTED = 4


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
        log.warning(
            f"This run uses some stored views {uses:,.0f} times each, and past {limit} "
            f"{recipe.algorithm} begins to fit them. Build the cache with "
            f"--views {math.ceil(draws / limit)}, or train without --use-cache."
        )
