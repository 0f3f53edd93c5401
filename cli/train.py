"""`dccl train`: stage two."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import Answer, SetOption, given, with_json, with_options
from cli.service import DetachFlag, SchedulerOption, WorkersOption, show_submitted
from cli.terminal import print_table, say
from trainer.config.settings import TrainSettings, read_config, with_assignments
from trainer.jobs.placement import Placement
from trainer.reports.table import by_domain, domain_columns
from trainer.runs.folder import RunFolder
from trainer.runs.run import Run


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
        placement = Placement(workers=workers, scheduler=scheduler, detach=detach)
        from trainer.sweeps import results, runner

        plan = runner.run_training(settings, placement)
        if detach:
            yield (summary := results.summary(plan))
            show_submitted(summary)
            return
        results.refuse_if_unfinished(plan)
        finished = results.finished_results(plan)
    yield finished
    show_results(finished)


def show_results(results: list[dict[str, Any]]) -> None:
    first = results[0]
    say(
        f"\n{first['algorithm']} on {first['dataset']}, {first['protocol']}, "
        f"seed {first['seed']}, anchors: {first['anchors']}",
        "bold",
    )
    runs = [Run.read(RunFolder(Path(result["path"]))) for result in results]
    titles = {"val_accuracy": "validation %", "test_accuracy": "test %"}
    if first["metric"] == "macro_f1":
        titles["test_macro_f1"] = "test macro F1"
    if first["test_worst_domain_accuracy"] != first["test_accuracy"]:  # it tests on several
        titles["test_worst_domain_accuracy"] = "worst domain %"
    scores = {title: cells for key, title in titles.items() if (cells := by_domain(runs, key))}
    speeds = {result["test_domain"]: f"{result['seconds_per_step']:.3g}" for result in results}
    lines = [
        [
            column.title,
            *(f"{100 * cells[column].mean:.1f}" for cells in scores.values()),
            speeds[column.title] if column.is_domain else "",
        ]
        for column in domain_columns(runs[0])
        if column in scores["validation %"]
    ]
    print_table(["held out", *scores, "s/step"], lines)
    for result in results:
        say(f"Run: {result['path']}")
