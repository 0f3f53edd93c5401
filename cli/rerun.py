"""`dccl rerun`: a run, trained again from its record."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import Answer, given, with_json
from cli.results import marked_test_score, score_titles
from cli.terminal import print_table, say
from featcache.text import percent
from trainer.config.settings import TrainSettings
from trainer.reports.table import SEEN_NOTE


def _moved(what: str, metavar: str = "PATH") -> Any:
    return typer.Option(help=what, metavar=metavar, rich_help_panel="In place of the run's")


@with_json
def rerun(
    run: Annotated[Path, typer.Argument(help="A run's folder. It is only read.")],
    algorithm: Annotated[
        str | None,
        typer.Option(help="For a method of your own: its copy in RUN/method.", metavar="FILE.py"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Where the new run's folder goes.", show_default="reruns, reruns/2, ..."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what differs, and train nothing.")
    ] = False,
    dataset: Annotated[str | None, _moved("The images.", "TEXT")] = None,
    data_dir: Annotated[Path | None, _moved("Where named datasets lie.")] = None,
    cache: Annotated[Path | None, _moved("The cache.")] = None,
    cache_dir: Annotated[Path | None, _moved("Where to look, if its cache is gone.")] = None,
    weights: Annotated[Path | None, _moved("The file of pre-trained weights.")] = None,
    anchor_weights: Annotated[Path | None, _moved("The weights of --anchor-backbone.")] = None,
    init: Annotated[Path | None, _moved("The model of its warm start.")] = None,
    teacher: Annotated[Path | None, _moved("The teacher's cache.")] = None,
    device: Annotated[str | None, _moved("auto, cpu, cuda or cuda:N.", "TEXT")] = None,
    precision: Annotated[str | None, _moved("auto, fp32, bf16 or fp16.", "TEXT")] = None,
) -> Answer:
    """Train a run again from its record, and say what differs in data, weights or versions."""
    flags: dict[str, Any] = {"algorithm": algorithm, "out": out}
    flags |= {"dataset": dataset, "data_dir": data_dir, "cache": cache, "cache_dir": cache_dir}
    flags |= {"weights": weights, "anchor_weights": anchor_weights, "init": init}
    flags |= {"teacher": teacher, "device": device, "precision": precision}
    flags = {name: TrainSettings.checked(name, value) for name, value in given(flags).items()}
    from trainer.engine.rerun import rerun

    yield (answer := rerun(run, flags, dry_run=dry_run))
    _show_differences(answer)
    if dry_run:
        say(f"It would be trained in {answer['path']}")
        return
    _show_scores(answer["original"], answer["result"])
    if answer["same_weights"] is not None:
        say(f"The trained weights {'are identical' if answer['same_weights'] else 'differ'}.")
    say(f"Run: {answer['path']}")


def _show_differences(answer: dict[str, Any]) -> None:
    has_versions = "versions" in answer["original"]
    if answer["differences"]:
        rows = [
            ["-" if value is None else value for value in difference.values()]
            for difference in answer["differences"]
        ]
        print_table(["what differs", "then", "now"], rows, text_columns=3)
    else:
        last = ", settings or versions" if has_versions else " or settings"
        say(f"Nothing differs in data, weights{last}.")
    if not has_versions:
        say("The run has not recorded its versions, as only a finished one does.")


def _show_scores(original: dict[str, Any], result: dict[str, Any]) -> None:
    rows = []
    for name, record in (("original", original), ("rerun", result)):
        score = record.get(f"val_{result['metric']}")
        rows.append([name, "-" if score is None else percent(score), marked_test_score(record)])
    print_table(["", *score_titles(result)], rows)
    if original.get("seen_test_domains") or result.get("seen_test_domains"):
        say(SEEN_NOTE)
