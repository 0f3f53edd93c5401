"""`dccl methods`: what `--algorithm` and `--set` take."""

from typing import Annotated

import typer

from cli.options import Answer, with_json
from cli.terminal import print_table, say


@with_json
def methods(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME_OR_FILE]...", help="Default: every built-in method."),
    ] = None,
) -> Answer:
    """List the methods with their options."""
    from trainer.config.objective import describe_methods

    described = describe_methods(names or [])
    yield described
    for method in described:
        title = f" ({method['title']})" if method["title"] else ""
        say(f"{method['name']}{title}: {method['summary']}".removesuffix(": "), "bold")
        if method["options"]:
            rows = [[row["name"], row["default"], row["help"]] for row in method["options"]]
            print_table(["option", "default", "meaning"], rows, text_columns=3)
