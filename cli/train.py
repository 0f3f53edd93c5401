"""`dccl train`: stage two."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import Answer, SetOption, given, with_json, with_options, with_short_forms
from cli.results import show_results
from cli.service import DetachFlag, SchedulerOption, WorkersOption, show_submitted
from trainer.config.settings import TrainSettings, read_config, with_assignments
from trainer.method_table import PROBE

_OF_A_PROBE = (
    *("dataset", "data_dir", "cache_dir", "backbone", "weights", "image_size", "device"),
    *("use_cache", "cache", "out", "unlabelled", "test_domain", "train_domain", "protocol"),
    *("seed", "label_ratio", "split", "group_by"),
)


@with_short_forms
@with_options(TrainSettings)
@with_json
def train(
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of these settings; flags override it.")
    ] = None,
    assignments: SetOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    detach: DetachFlag = False,
    **flags: Any,
) -> Answer:
    """Stage two: fine-tune with each domain held out in turn. Run again, it resumes."""
    flags = with_assignments(given(flags), assignments or [])
    settings = TrainSettings.from_mapping((read_config(config) if config else {}) | flags)
    if not (workers or scheduler or detach):
        from trainer.engine import run

        finished = run.train(settings)
    else:
        from trainer.jobs.workers import ClusterOptions

        cluster = ClusterOptions(workers=workers, scheduler=scheduler, detach=detach)
        from trainer.sweeps import results, runner

        plan = runner.run_training(settings, cluster)
        if detach:
            yield (summary := results.summary(plan))
            show_submitted(summary)
            return
        results.refuse_if_unfinished(plan)
        finished = results.finished_results(plan)
    yield finished
    show_results(finished)


@with_options(TrainSettings, only=_OF_A_PROBE)
@with_json
def probe(**flags: Any) -> Answer:
    """Fit a linear classifier to a cache's embeddings, with each domain held out in turn."""
    settings = TrainSettings(algorithm=PROBE, **given(flags))
    from trainer.engine import run

    yield (finished := run.train(settings))
    show_results(finished)
