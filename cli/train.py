"""`dccl train`: stage two."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import Answer, SetOption, given, with_json, with_options, with_short_forms
from cli.service import DetachFlag, SchedulerOption, WorkersOption, show_submitted
from cli.terminal import print_table, say
from featcache.errors import one_line
from trainer.config.settings import TrainSettings, read_config, with_assignments
from trainer.method_table import PROBE
from trainer.reports.table import by_domain, domain_columns
from trainer.runs.folder import RunFolder
from trainer.runs.run import Run

_OF_A_PROBE = (
    *("dataset", "data_dir", "cache_dir", "backbone", "weights", "image_size", "device"),
    *("use_cache", "cache", "out", "unlabelled", "test_domain", "train_domain", "protocol"),
    *("seed", "label_ratio"),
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


def show_results(results: list[dict[str, Any]]) -> None:
    runs = [Run.read(RunFolder(Path(result["path"]))) for result in results]
    first = results[0]
    is_probe, recipe = first["algorithm"] == PROBE, first["recipe"]
    notes = [f"frozen {first['backbone']}" if is_probe else f"anchors: {first['anchors']}"]
    notes += [f"teacher: {recipe['teacher']}"] if "teacher" in recipe else []
    notes += ["with unlabelled, model-labelled images"] if "model_labelled" in recipe else []
    say(
        f"\n{first['algorithm']} on {one_line(first['dataset'])}, {first['protocol']}, "
        f"seed {first['seed']}, {', '.join(notes)}",
        "bold",
    )
    if "test_by_domain" in first:
        _show_chosen_domains(first)
    else:
        _show_each_in_turn(
            runs, *(("s", "seconds") if is_probe else ("s/step", "seconds_per_step"))
        )
    for result in results:
        say(f"Run: {result['path']}")


def _show_each_in_turn(runs: list[Run], time_title: str, time_key: str) -> None:
    first = runs[0].record
    titles = {"val_accuracy": "validation %", "test_accuracy": "test %"}
    if first["metric"] == "macro_f1":
        titles["test_macro_f1"] = "test macro F1"
    if first.get("test_worst_domain_accuracy") != first.get("test_accuracy"):  # it tests on several
        titles["test_worst_domain_accuracy"] = "worst domain %"
    scores = {title: cells for key, title in titles.items() if (cells := by_domain(runs, key))}
    times = {run.test_domain: run.record.get(time_key) for run in runs}
    lines = [
        [
            column.title,
            *(f"{100 * cells[column].mean:.1f}" for cells in scores.values()),
            f"{time:.3g}" if column.is_domain and (time := times[column.title]) else "",
        ]
        for column in domain_columns(runs[0])
        if column in scores["validation %"]
    ]
    print_table(["held out", *scores, time_title], lines)


def _show_chosen_domains(result: dict[str, Any]) -> None:
    sources = one_line(", ".join(result["train_domains"]))
    say(f"Trained on {sources}: {result['val_accuracy']:.1%} validation")
    scores = [(name, score["accuracy"]) for name, score in result["test_by_domain"].items()]
    scores += [("mean", result["test_accuracy"])] if len(scores) > 1 else []
    print_table(["held out", "test %"], [(name, f"{100 * score:.1f}") for name, score in scores])
