"""`dccl sweep`: many runs on shared caches."""

import shlex
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from cli.options import SetOption, given, with_options, with_short_forms
from cli.service import DetachFlag, SchedulerOption, WorkersOption, show_submitted
from cli.terminal import JsonFlag, print_json, print_table, prints_aside, say
from featcache.errors import one_line
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings, with_assignments
from trainer.sweeps.definition import CACHE_KEYS, PRESETS, read_sweep

_AXES = ("dataset", "algorithm", "backbone", "seed")


def _axis(what: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=f"{what} Repeat it for each of several.", metavar=metavar)


@with_short_forms
@with_options(BuildSettings, only=CACHE_KEYS)
@with_options(TrainSettings, only=[name for name in TrainSettings.flags() if name not in _AXES])
def sweep(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE_OR_PRESET",
            help=f"A TOML file, or one of {', '.join(PRESETS)}.",
            show_default=False,
        ),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the jobs and the caches, and start nothing.")
    ] = False,
    rows: Annotated[
        list[str] | None,
        typer.Option(
            help="Train only these rows, in this order. Repeat it, or use commas.", metavar="ROW"
        ),
    ] = None,
    dataset: Annotated[list[str] | None, _axis("A benchmark's name, or a folder.")] = None,
    algorithm: Annotated[
        list[str] | None, _axis("One of `dccl methods`, or FILE.py, for every variant.")
    ] = None,
    backbone: Annotated[list[str] | None, _axis("A timm model.")] = None,
    seed: Annotated[list[int] | None, _axis("Of the split, batches and draws.", "N")] = None,
    draws: Annotated[
        int | None, typer.Option(help="DomainBed's random search; it takes 20.", metavar="N")
    ] = None,
    choose: Annotated[
        str | None,
        typer.Option(help="Its rule: training-domain, leave-one-out or oracle.", metavar="RULE"),
    ] = None,
    teacher_backbone: Annotated[
        str | None, typer.Option(help="Build this network's cache, and take it as --teacher.")
    ] = None,
    assignments: SetOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Train a grid of runs, building the caches that they need. Flags override the file."""
    from trainer.jobs.workers import ClusterOptions

    cluster = ClusterOptions(scheduler=scheduler, workers=workers, detach=detach, dry_run=dry_run)
    flags |= {"dataset": dataset, "algorithm": algorithm, "backbone": backbone, "seed": seed}
    flags |= {"draws": draws, "teacher_backbone": teacher_backbone}
    flags["choose"] = choose == "true" if choose in ("true", "false") else choose
    definition = read_sweep(source, with_assignments(given(flags), assignments or []), rows or ())
    from trainer.reports.formats import text
    from trainer.sweeps import results, runner

    with prints_aside():
        plan = runner.run_sweep(definition, cluster)
    if dry_run:
        (print_json if as_json else _show_listing)(results.listing(plan))
        return
    if as_json:
        print_json(results.summary(plan))
    elif detach and plan.unfinished_runs():
        show_submitted(results.summary(plan))
    else:
        typer.echo(f"\n{text.render(results.report(plan))}".encode())
        say(f"Curves and other formats: dccl report {shlex.quote(str(plan.out))}")
    if not detach:
        results.refuse_if_unfinished(plan)


def _show_listing(listing: dict[str, Any]) -> None:
    jobs = listing["jobs"]
    rows = []
    for job in jobs:
        state = "finished" if job["finished"] else ""
        rows.append([job["label"], job["test_domain"], job["name"], state, job["seed"]])
    print_table(["row", "held out", "run", "", "seed"], rows, text_columns=4)
    for cache in listing["caches"]:
        kind = f"{cache['augment']} jitter" if cache["views"] else "no views"
        say(
            f"Cache to {'use' if cache['existed'] else 'build'}: {one_line(cache['path'])} "
            f"({kind}, {decimal(cache['bytes'])})"
        )
    finished = sum(job["finished"] for job in jobs)
    say(f"Runs in {listing['out']}: {len(jobs) - finished:,} to do, {finished:,} finished.")
