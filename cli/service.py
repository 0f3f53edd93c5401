"""`dccl serve`, `status` and `cancel`: the training service and its jobs."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import Answer, with_json
from cli.terminal import JsonFlag, print_json, print_table, say
from featcache.credentials import SERVICE_FOLDER, SERVICE_VARIABLE
from featcache.errors import one_line
from trainer.reports.table import SEEN_MARK, SEEN_NOTE

if TYPE_CHECKING:
    from trainer.jobs.service import Service
    from trainer.jobs.status import JobStatus

SchedulerOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS_OR_FILE", help="Run on `dccl serve`, or on any other Dask cluster."
    ),
]
DetachFlag = Annotated[
    bool,
    typer.Option("--detach", help="Queue the jobs and return. Alone, it takes your `dccl serve`."),
]
WorkersOption = Annotated[
    int | None,
    typer.Option(min=1, max=256, metavar="N", help="Jobs at a time, spread over the GPUs."),
]
RunsFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of runs, or one run.")]


def serve(
    workers: WorkersOption = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    host: Annotated[
        str, typer.Option(help="The address of this machine to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Default: the last one, or any free."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            help="Where it keeps its credentials and its queue. "
            f"Default: ${SERVICE_VARIABLE}, else {SERVICE_FOLDER}.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Keep a scheduler and a worker a device running. Started again, it resumes its jobs."""
    from trainer.jobs import service

    def announce(service: "Service") -> None:
        if as_json:
            print_json(dataclasses.asdict(service))
            typer.echo(nl=False)  # flushes, for whoever waits at the end of a pipe
            return
        file = shlex.quote(str(service.scheduler_file))
        say(f"Serving at {service.address}, over TLS. Workers: {service.workers}.", "bold")
        if service.resumed_jobs:
            say(f"Jobs taken up again: {service.resumed_jobs:,}.")
        say(f"Submit with:\n  dccl sweep FILE_OR_PRESET --scheduler {file} --detach")
        say("That file holds the credentials. Whoever reads it can run code as you.")

    service.serve(announce, folder=folder, host=host, port=port, workers=workers, device=device)


@with_json
def status(folder: RunsFolder = Path("runs")) -> Answer:
    """Show which runs are queued, running, finished, failed, cancelled or interrupted."""
    from trainer.jobs.status import survey, tally

    jobs = survey(folder)
    counts = tally(job.state for job in jobs if job.kind == "run")
    yield {"counts": counts, "jobs": [dataclasses.asdict(job) for job in jobs]}
    if not jobs:
        say(f"There is no run in {folder}.")
        return
    print_table(["job", "state", "step", "val %", "test %"], map(_row, jobs), text_columns=2)
    for job in jobs:
        if job.state == "failed":
            say(f"{one_line(job.name)} failed: {job.detail}", "red")
            if job.log:
                say(f"  Its log: {job.log}")
    for detail in dict.fromkeys(job.detail for job in jobs if job.state != "failed"):
        if detail:
            states = dict.fromkeys(job.state for job in jobs if job.detail == detail)
            say(f"{' or '.join(states).capitalize()}: {detail}")
    if any(map(_is_marked, jobs)):
        say(SEEN_NOTE)
    if any(job.candidate for job in jobs):
        say("A search's candidates show no test score. `dccl report` gives that of its winners.")
    say("Runs: " + ", ".join(f"{count:,} {state}" for state, count in counts.items() if count))


@with_json
def cancel(
    folder: RunsFolder,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Parts of jobs' names. Default: every job."),
    ] = None,
) -> Answer:
    """Cancel queued and running jobs. A running one saves first, and can be resumed."""
    from trainer.jobs import cancellation

    cancelled = cancellation.cancel(folder, names or [])
    yield {"cancelled": cancelled}
    lines = [f"Cancelled {one_line(name)}" for name in cancelled]
    say("\n".join(lines) or "There was no job to cancel.")


def show_submitted(summary: dict[str, Any]) -> None:
    left = len(summary["jobs"]) - summary["counts"]["finished"]
    say(f"Runs submitted: {left:,}. Follow them with: dccl status {shlex.quote(summary['out'])}")


def _row(job: "JobStatus") -> list[str]:
    name = job.name if job.kind == "run" else f"cache {job.name}"
    step = f"{job.step or 0:,}/{job.steps:,}" if job.steps else ""
    scores = (job.val_accuracy, job.test_accuracy)
    validation, test = ("" if score is None else f"{100 * score:.1f}" for score in scores)
    return [name, job.state, step, validation, test + (SEEN_MARK if _is_marked(job) else "")]


def _is_marked(job: "JobStatus") -> bool:
    return job.seen_test_domain and job.test_accuracy is not None
