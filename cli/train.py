"""`dccl train`: stage two."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.options import given, with_options
from cli.terminal import JsonFlag, print_json, print_table, say
from trainer.settings import TrainSettings, read_toml
from trainer.summary import closing_table


@with_options(TrainSettings)
def train(
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of these settings; flags override it.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Stage two: fine-tune with each domain held out in turn. Run again, it resumes."""
    settings = TrainSettings.from_mapping((read_toml(config) if config else {}) | given(flags))
    from trainer import training

    results = training.train(settings)
    if as_json:
        print_json(results)
    else:
        show_results(results)


def show_results(results: list[dict[str, Any]]) -> None:
    first = results[0]
    say(
        f"\n{first['algorithm']} on {first['dataset']}, {first['protocol']}, "
        f"seed {first['seed']}, anchors: {first['anchors']}",
        "bold",
    )
    print_table(*closing_table(results))
    for result in results:
        say(f"Run: {result['path']}")
