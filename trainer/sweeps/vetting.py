"""What each run checks before its first step, checked for all of them before any is queued.

A job's own warnings go to its log, where nobody would see them in time.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from trainer.config import checks as preflight
from trainer.config.spec import Experiment
from trainer.data import splits


def vet(experiments: Iterable[Experiment]) -> None:
    vetted = set()
    with _each_warning_once(preflight.log, splits.log):
        for experiment in experiments:
            index, recipe = experiment.index, experiment.objective.recipe
            # Another seed draws other images, but as many.
            kind = (
                (index.fingerprint, experiment.protocol, *experiment.test_domains),
                (recipe.label_ratio, recipe.positives, recipe.steps * recipe.batch_size),
                (experiment.cache, experiment.objective.needs.reuse_limit),
            )
            if kind in vetted:
                continue
            vetted.add(kind)
            for domain in experiment.test_domains:
                split = splits.make_split(
                    index, experiment.protocol, domain, recipe.seed, recipe.label_ratio
                )
                preflight.check_split(experiment, split)
                preflight.warn_of_heavy_reuse(experiment, split)


@contextmanager
def _each_warning_once(*loggers: logging.Logger) -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    for logger in loggers:
        logger.addFilter(is_new)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_new)
