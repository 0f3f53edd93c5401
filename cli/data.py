"""`dccl data`: the catalogue of benchmarks, fetching one, and checking any dataset."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.audit import audit
from cli.options import Answer, given, with_json, with_options
from cli.terminal import JsonFlag, print_json, print_table, say
from featcache.datasets.catalogue import CATALOGUE, DIGITS, Benchmark, bare, benchmark_named
from featcache.errors import DatasetError, SettingsError, one_line
from featcache.settings import SharedSettings
from featcache.text import counted, some

if TYPE_CHECKING:
    from featcache.datasets.audit import Checkup
    from featcache.datasets.index import Listing

app = typer.Typer(help="List, download and check datasets.", no_args_is_help=True)
app.command()(audit)

_WIDEST_TABLE = 8  # domains
_LINES_SHOWN = 20


@app.command("list")
@with_options(SharedSettings, only=["data_dir"])
@with_json
def list_benchmarks(**flags: Any) -> Answer:
    """Show the known benchmarks, and which of them are present."""
    from featcache.datasets.sources import find_dataset

    data_dir = SharedSettings(**given(flags)).data_dir
    places = {name: find_dataset(name, data_dir) for name in CATALOGUE}
    yield [_entry(known, places[name]) for name, known in CATALOGUE.items()]
    print_table(
        ["name", "found at", "licence", "domains", "classes", "images"],
        [
            [name, places[name] or "-", it.licence, it.domains, it.classes, f"{it.images:,}"]
            for name, it in CATALOGUE.items()
        ],
        text_columns=3,
    )
    for name, known in CATALOGUE.items():
        say(name, "bold")
        say(f"  layout: {'; or '.join(known.layouts)}")
        say(f"  source: {known.source}")
        changed = [f"{setting} {value:g}" for setting, value in _settings(known).items()]
        say(f"  settings: {', '.join(changed) or 'the defaults'}")
    say(
        f"\n{DIGITS} is built in. Any folder of <domain>/<class>/<image>, or CSV of "
        "path,domain,label, is a dataset too."
    )


@app.command()
@with_options(SharedSettings, only=["data_dir"])
@with_json
def download(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(CATALOGUE)}.")],
    url: Annotated[
        list[str] | None,
        typer.Option(
            help="Fetch this tar, zip or parquet file in place of the usual source. "
            "Repeat it for several; end one in #sha256=HEX to have it checked."
        ),
    ] = None,
    **flags: Any,
) -> Answer:
    """Fetch a benchmark. After an interruption, the same command resumes where it stopped."""
    from featcache.datasets import downloads
    from featcache.datasets.sources import find_dataset, list_dataset

    data_dir = SharedSettings(**given(flags)).data_dir
    if benchmark := benchmark_named(name):
        listing, fetched = downloads.download(benchmark, data_dir, url or ())
    elif bare(name) == bare(DIGITS):
        fetched = find_dataset(DIGITS, data_dir) is None
        listing = list_dataset(DIGITS, data_dir)
    else:
        raise DatasetError(f"No benchmark is named {name!r}. Choose from {', '.join(CATALOGUE)}.")
    yield _summary(listing) | {"fetched": fetched}
    state = "now" if fetched else "already"
    say(f"{listing.name} is {state} in {listing.source}: {_size(listing)}.")


@app.command()
@with_options(SharedSettings, only=["dataset", "data_dir", "skip_unreadable"])
def check(
    named: Annotated[
        str | None, typer.Argument(metavar="DATASET", help="The same as --dataset.")
    ] = None,
    contact_sheet: Annotated[
        Path | None, typer.Option(help="Draw samples of each domain and class to this .png.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Decode every image; report counts, gaps, faulty files, copies and conflicting labels."""
    from featcache.datasets.audit import check_dataset
    from featcache.datasets.contact_sheet import sheet_format, write_contact_sheet
    from featcache.datasets.indexer import emptied_domains, unreadable_error
    from featcache.datasets.listings import Use
    from featcache.datasets.sources import list_dataset

    settings = SharedSettings(**given(flags))
    name = settings.dataset or named
    if not name or (settings.dataset and named):
        raise SettingsError("Name one dataset to check: dccl data check --dataset NAME_OR_FOLDER")
    if contact_sheet:
        sheet_format(contact_sheet)  # refuse now, not after the decoding
    checkup = check_dataset(list_dataset(name, settings.data_dir, use=Use.DEPLOY))
    if as_json:
        print_json(_summary(checkup.readable) | _findings(checkup))
    else:
        _print_counts(checkup.readable)
        _print_findings(checkup)
    if contact_sheet:
        write_contact_sheet(checkup.readable, contact_sheet)
    if checkup.unreadable and (not settings.skip_unreadable or emptied_domains(checkup.readable)):
        raise unreadable_error(checkup.readable, checkup.unreadable)


def _settings(benchmark: Benchmark) -> dict[str, Any]:
    from trainer.config.objective import paper_settings

    views, probes = benchmark.cached
    cached = {} if benchmark.cached == Benchmark.cached else {"views": views, "probes": probes}
    return paper_settings(benchmark.name) | cached


def _entry(benchmark: Benchmark, place: Path | None) -> dict[str, object]:
    return {
        "name": benchmark.name,
        "present": place is not None,
        "path": place,
        "images": benchmark.images,
        "domains": benchmark.domains,
        "classes": benchmark.classes,
        "counts": benchmark.counts,
        "folders": benchmark.folders,
        "layouts": benchmark.layouts,
        "metric": benchmark.metric,
        "settings": _settings(benchmark),
        "licence": benchmark.licence,
        "source": str(benchmark.source),
    }


def _summary(listing: "Listing") -> dict[str, object]:
    from featcache.datasets.editions import edition

    return {
        "name": listing.name,
        "benchmark": listing.benchmark,
        "edition": edition(listing),
        "path": listing.source,
        "images": len(listing),
        "domains": listing.domain_counts(),
        "classes": listing.classes,
        "splits": _part_counts(listing),
    }


def _part_counts(listing: "Listing") -> dict[str, int]:
    from featcache.datasets.editions import is_known
    from featcache.datasets.own_split import marked_counts

    return listing.part_counts() if is_known(listing) else marked_counts(listing)


def _findings(checkup: "Checkup") -> dict[str, object]:
    listing = checkup.readable
    return {
        "counts": dict(zip(listing.domains, listing.class_counts().tolist(), strict=True)),
        "gaps": listing.gaps(),
        "unreadable": list(checkup.unreadable),
        "reasons": checkup.unreadable,
        "cut_short": checkup.cut_short,
        "left_out": listing.left_out,
        "decoding": listing.decoding,
        **{flaw.name.lower(): paths for flaw, paths in checkup.flawed.items()},
        "leaks": checkup.leaks,
        "conflicts": checkup.conflicts,
        "copies": checkup.copies,
    }


def _size(listing: "Listing") -> str:
    domains, classes = len(listing.domains), len(listing.classes)
    return f"{counted(len(listing), 'image')} of {classes} classes in {counted(domains, 'domain')}"


def _print_counts(listing: "Listing") -> None:
    say(one_line(f"{listing.name}: {_size(listing)}"), "bold")
    counts = listing.class_counts()
    if len(listing.domains) <= _WIDEST_TABLE:
        rows = [*zip(listing.classes, counts.T, strict=True), ("in all", counts.sum(axis=1))]
        print_table(
            ["class", *listing.domains, "in all"],
            [[name, *(f"{count:,}" for count in (*row, row.sum()))] for name, row in rows],
        )
    else:
        print_table(
            ["domain", "classes", "images"],
            [
                [domain, (row > 0).sum(), f"{row.sum():,}"]
                for domain, row in zip(listing.domains, counts, strict=True)
            ],
        )
    if parts := _part_counts(listing):
        sizes = ", ".join(f"{part} {count:,}" for part, count in parts.items())
        say(f"{'Your own' if listing.parts is None else 'Official'} split: {sizes}")


def _print_findings(checkup: "Checkup") -> None:
    from featcache.datasets.editions import is_known
    from featcache.datasets.levels import is_partial_range

    gaps = checkup.readable.gaps()
    left_out = [f"{path}: {reason}" for path, reason in sorted(checkup.readable.left_out.items())]
    faults = [f"{path}: {reason}" for path, reason in checkup.unreadable.items()]
    _print_finding("Domains that lack a class", [f"{d}: {some(c)}" for d, c in gaps.items()])
    _print_finding("Files left out", left_out)
    _print_finding("Unreadable files", faults)
    _print_finding("Cut short, and decoded as far as the data goes", checkup.cut_short)
    for flaw, paths in checkup.flawed.items():
        what, remedy = flaw.value
        _print_finding(f"Images {what}", paths, remedy)
    for title, groups, leak in (
        ("in several domains", checkup.leaks, "the test domain"),
        ("with conflicting labels", checkup.conflicts, None),
        ("within a domain", checkup.copies, "validation"),
    ):
        remedy = "Keep one of each."
        if leak and is_known(checkup.readable):
            title += f", a leak into {leak}"
        elif leak:
            remedy = "The grouped split keeps those of one class on one side."
        _print_finding(f"Identical images {title}", [" = ".join(one) for one in groups], remedy)
    decoding = checkup.readable.decoding
    if is_partial_range(decoding):
        say(f"The 16-bit images use part of their range, so they are decoded as {decoding}.")


def _print_finding(title: str, lines: list[str], remedy: str = "") -> None:
    say(f"{title}: {len(lines) or 'none'}", "yellow" if lines else "")
    for line in lines[:_LINES_SHOWN]:
        say(f"  {one_line(line)}")
    if len(lines) > _LINES_SHOWN:
        say(f"  and {len(lines) - _LINES_SHOWN:,} more, which --json lists")
    if lines and remedy:
        say(f"  {remedy}")
