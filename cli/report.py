"""`dccl report`: tables and curves from a folder of runs."""

from pathlib import Path
from typing import Annotated

import typer

from cli.terminal import JsonFlag, tell
from featcache.durable import write_whole
from featcache.errors import SettingsError
from trainer.reports.metrics import METRICS, metric_named


def report(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder with runs at any depth.")
    ] = Path("runs"),
    asked_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="table, markdown, csv, latex, html, json, or pdf for the curves.",
            show_default="by the suffix of --out, else table",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write to this file.", dir_okay=False, metavar="FILE")
    ] = None,
    rows: Annotated[
        list[str] | None,
        typer.Option(
            help="Only these rows, in this order. Repeat it, or use commas.", metavar="ROW"
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(help="Test each row's paired difference from this one.", metavar="ROW"),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(METRICS)}.", show_default="the benchmark's"),
    ] = None,
    oracle: Annotated[
        bool, typer.Option("--oracle", help="Add the held-out scores of a search's candidates.")
    ] = False,
    published: Annotated[
        bool, typer.Option("--published", help="Add the paper's rows for the benchmark, marked so.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Tabulate runs: methods by held-out domain, over seeds. As HTML or PDF, with their curves."""
    from trainer.reports.formats.registry import choose_format, rendered
    from trainer.reports.inventory import runs_under
    from trainer.reports.report import build_report

    name = choose_format(asked_format, out)
    if as_json and asked_format and name != "json" and not out:
        raise SettingsError("--json and --format both want standard output. Add --out FILE.")
    shown = None if metric is None else metric_named(metric)
    built = build_report(
        runs_under(directory),
        oracle=oracle,
        published=published,
        metric=shown,
        rows=rows or (),
        against=against,
    )
    if out:
        write_whole(out, rendered(built, name))
        tell(f"Wrote {out}")
    if as_json or not out:
        typer.echo(rendered(built, "json" if as_json else name), nl=False)
