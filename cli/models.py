"""`dccl evaluate`, `predict`, `export` and `soup`: using a trained model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import Answer, given, with_json, with_options
from cli.results import marked_test_score, score_titles, show_soup_scores
from cli.terminal import JsonFlag, fits_on_a_line, print_json, print_table, prints_aside, say
from featcache.errors import SettingsError
from featcache.text import percent, some
from trainer.models.settings import AnswerSettings, UseSettings

RunArgument = Annotated[
    Path, typer.Argument(help="A finished run, a soup, an export, or a folder of runs: its newest.")
]
DomainOption = Annotated[
    str | None, typer.Option(help="Only this domain. Default: the run's test images.")
]

_WIDEST_MATRIX = 12
_MISTAKES_SHOWN = 15


class PredictionFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


@with_options(UseSettings)
@with_options(AnswerSettings, only=["unknown"])
@with_json
def evaluate(
    run: RunArgument,
    domain: DomainOption = None,
    all_images: Annotated[
        bool, typer.Option("--all-images", help="Every image, also those that it trained on.")
    ] = False,
    predictions: Annotated[
        Path | None, typer.Option(help="A .csv file, with a line for each image.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="An .html page, with the mistakes as pictures.")
    ] = None,
    sample: Annotated[
        Path | None, typer.Option(help="For images without labels: a .csv file of some to label.")
    ] = None,
    **flags: Any,
) -> Answer:
    """Score a trained model by domain, class and file, or estimate its accuracy without labels."""
    asked = AnswerSettings(unknown=flags.pop("unknown"))
    settings = UseSettings.from_mapping(given(flags))
    from trainer.models.evaluate import evaluate

    evaluation = evaluate(
        run,
        settings,
        domain,
        all_images=all_images,
        unknown=asked.unknown,
        predictions=predictions,
        page=out,
        sample=sample,
    )
    yield evaluation
    _print_evaluation(evaluation)
    written = [str(path) for path in (predictions, out, sample) if path]
    if written:
        say(f"Wrote {some(written)}")


@with_options(UseSettings, only=["algorithm", "weights", "skip_unreadable", "device", "precision"])
@with_options(AnswerSettings)
def predict(
    run: RunArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    form: Annotated[
        PredictionFormat, typer.Option("--format", case_sensitive=False)
    ] = PredictionFormat.TABLE,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Label images with a trained model."""
    asked = AnswerSettings(top=flags.pop("top"), unknown=flags.pop("unknown"))
    settings = UseSettings.from_mapping(given(flags))
    from trainer.models.predict import as_csv, cells, predict

    with prints_aside():
        predictions = predict(run, images, settings, asked)
    if as_json or form is PredictionFormat.JSON:
        print_json(predictions)
    elif form is PredictionFormat.CSV:
        print(as_csv(predictions), end="")
    else:
        rows = [cells(line, digits=3) for line in predictions]
        print_table(list(predictions[0]), rows, text_columns=2)


@with_options(UseSettings, only=["weights"])
@with_json
def export(
    run: RunArgument,
    dest: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Write model.onnx too.")] = False,
    **flags: Any,
) -> Answer:
    """Write a folder that timm loads without dccl."""
    from trainer.models.export import export

    written = export(run, dest, onnx=onnx, weights=flags["weights"])
    yield written
    say(f"Wrote {', '.join(written['files'])} in {written['path']}. In Python:")
    say(f"  timm.create_model({'local-dir:' + written['path']!r}, pretrained=True).eval()")
    if "head.safetensors" in written["files"]:
        say("That gives the embedding. head.safetensors holds the classifier.")


@with_options(UseSettings)
@with_json
def soup(
    runs: Annotated[list[Path], typer.Argument(help="Runs with one held-out domain and seed.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")] = Path("soup"),
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Average the predictions, not the weights.")
    ] = False,
    uniform: Annotated[
        bool, typer.Option("--uniform", help="Take every run, whether or not it helps.")
    ] = False,
    towards_start: Annotated[
        bool,
        typer.Option("--towards-start", help="Mix one run with the weights it began at (WiSE-FT)."),
    ] = False,
    init: Annotated[
        Path | None, typer.Option(help="For --towards-start: its warm start, if moved.")
    ] = None,
    **flags: Any,
) -> Answer:
    """Combine runs into one model, keeping those that help on source validation."""
    settings = UseSettings.from_mapping(given(flags))
    if towards_start and (len(runs) > 1 or ensemble or uniform):
        raise SettingsError("--towards-start takes one run, and neither --uniform nor --ensemble.")
    if init and not towards_start:
        raise SettingsError("--init has no effect without --towards-start.")
    from trainer.models import soup

    if towards_start:
        made = soup.towards_start(runs[0], out, settings, init=init)
    else:
        made = soup.make_soup(runs, out, settings, ensemble=ensemble, uniform=uniform)
    yield made
    (_print_shares if towards_start else _print_members)(made)
    show_soup_scores(made)
    say(f"Wrote {out}. Give it to `dccl evaluate` or `dccl predict`, as you would a run.")


def _print_shares(made: dict[str, Any]) -> None:
    metric, rows = made["metric"], []
    for tried in made["shares"]:
        loss = tried.get("val_balanced_loss", tried["val_loss"])  # which breaks a tie
        chosen = ["yes", marked_test_score(made)]
        rows.append(
            [f"{tried['share']:.1f}", percent(tried[f"val_{metric}"]), f"{loss:.3f}"]
            + (chosen if tried["share"] == made["share"] else ["", ""])
        )
    validation, test = score_titles(made)
    print_table(["share of the start", validation, "loss", "chosen", test], rows)


def _print_members(made: dict[str, Any]) -> None:
    score = f"val_{made['metric']}"
    rows = [
        [run["path"], percent(run[score]), "yes" if run["chosen"] else "", ""]
        for run in made["runs"]
    ]
    whole = [made["algorithm"], percent(made[score]), "", marked_test_score(made)]
    validation, test = score_titles(made)
    print_table(["", validation, "chosen", test], [*rows, whole])


def _print_evaluation(evaluation: dict[str, Any]) -> None:
    from trainer.models import wording

    say(f"\n{wording.headline(evaluation)}", "bold")
    for sentence in wording.summary(evaluation):
        say(sentence)
    for table in wording.tables(evaluation):
        print_table(table.header, table.rows)
    if evaluation["images"]:
        _print_mistakes(evaluation)
    for sentence in wording.remarks(evaluation):
        say(sentence)


def _print_mistakes(evaluation: dict[str, Any]) -> None:
    from trainer.models.wording import commonest_mistakes

    if len(evaluation["classes"]) <= _WIDEST_MATRIX:
        _print_confusion(evaluation["classes"], evaluation["confusion"])
    else:
        mistakes = commonest_mistakes(evaluation, _MISTAKES_SHOWN)
        print_table(["true", "taken for", "images"], mistakes, text_columns=2)
        say("These are the commonest mistakes. --json gives the whole confusion matrix.")


def _print_confusion(classes: list[str], confusion: list[list[int]]) -> None:
    corner, columns = "true \\ predicted", classes
    if not fits_on_a_line([max(corner, *classes, key=len), *classes]):
        columns = [str(number) for number in range(1, len(classes) + 1)]
        classes = [f"{number:>2} {name}" for number, name in zip(columns, classes, strict=True)]
    rows = [[name, *counts] for name, counts in zip(classes, confusion, strict=True)]
    print_table([corner, *columns], rows)
