"""The entry point. Commands import what is heavy only when they run, so that help is instant."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from cli import analyze, cache, data, demo, methods, models, report, rerun, service, sweep, train
from cli.remedies import message_of
from cli.repeats import RepeatsChecked
from cli.terminal import MessageHandler, messages, progress_bar, say, tell
from featcache import __version__
from featcache.device import memory
from featcache.device.allocator import keep_freed_memory
from featcache.device.waiting import choose_waiting
from featcache.errors import DcclError, explained
from featcache.progress import logged, shown_by

app = typer.Typer(
    cls=RepeatsChecked,
    help="Train image classifiers that hold up in unseen domains, from a cache of features.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(train.probe)
app.command()(train.train)
app.command()(rerun.rerun)
app.command()(methods.methods)
app.command()(sweep.sweep)
app.command()(service.serve)
app.command()(service.status)
app.command()(service.cancel)
app.command()(report.report)
app.command()(models.evaluate)
app.command()(models.predict)
app.command()(models.export)
app.command()(models.soup)
app.add_typer(cache.app, name="cache")
app.add_typer(data.app, name="data")
app.add_typer(analyze.app, name="analyze")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"dccl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    choose_waiting()


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    try:
        with _messages_on_screen(), shown_by(progress_bar if messages.is_terminal else logged):
            app(arguments, prog_name="dccl")
    except DcclError as error:
        tell(f"Error: {message_of(error, arguments or sys.argv[1:])}", "red")
        sys.exit(error.exit_code)
    except OSError as error:
        tell(f"Error: {explained(error)}", "red")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        tell(f"Error: Memory ran out. {memory.REMEDY}", "red")
        sys.exit(1)


@contextmanager
def _messages_on_screen() -> Iterator[None]:
    # What Pillow warns of in a file, the dataset's own messages say more plainly.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    handler = MessageHandler()
    loggers = [logging.getLogger(package) for package in ("featcache", "trainer")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
