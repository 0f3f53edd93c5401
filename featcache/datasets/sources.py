"""From what a user types after `--dataset` to the listing of its images."""

import logging
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from featcache.datasets import layouts
from featcache.datasets.catalogue import CATALOGUE, DIGITS, bare, benchmark_named
from featcache.datasets.editions import are_domains_of, count_report, edition, has_whole_domains
from featcache.datasets.folders import subfolders
from featcache.datasets.index import Listing
from featcache.datasets.layouts.class_folders import OtherLayoutError
from featcache.datasets.layouts.wilds import METADATA
from featcache.datasets.listings import Use, tabulate
from featcache.durable import is_vacant
from featcache.errors import DatasetError, explained, one_line
from featcache.text import some

log = logging.getLogger(__name__)

_WRAPPERS = {"images"} | {
    bare(name) for benchmark in CATALOGUE.values() for name in (benchmark.name, *benchmark.folders)
}


def find_dataset(name_or_path: str, data_dir: Path) -> Path | None:
    """The dataset's folder or CSV, as an absolute path. Names ignore case."""
    if not name_or_path:
        return None
    benchmark = benchmark_named(name_or_path)
    names = (*benchmark.folders, benchmark.name) if benchmark else (name_or_path,)
    try:
        folders = subfolders(absolute(data_dir))
        folders.sort(key=lambda folder: folder.name != name_or_path)
        named = [folder for name in names for folder in folders if bare(folder.name) == bare(name)]
        typed = [absolute(name_or_path)]
        if not name_or_path.startswith("."):
            typed.append(absolute(data_dir) / name_or_path)
        is_known = benchmark or bare(name_or_path) == bare(DIGITS)
        places = named + typed if is_known else typed + named
        if is_known:  # an empty folder is only the place for a download
            places = [place for place in places if not is_vacant(place)]
        return next((place for place in places if place.exists()), None)
    except OSError as error:
        raise DatasetError(f"Cannot look at {explained(error)}") from error


def list_dataset(
    name_or_path: str, data_dir: Path, *, use: Use = Use.HOLD_OUT, quiet: bool = False
) -> Listing:
    """List a dataset's images with their domains and labels, decoding none of them."""
    try:
        source = find_dataset(name_or_path, data_dir) or _make_or_refuse(name_or_path, data_dir)
        listing, warnings = _read(source, use)
    except OSError as error:
        raise DatasetError(f"Cannot use {explained(error, name_or_path)}") from error

    if (typed := absolute(name_or_path)).is_dir() and not typed.samefile(source):
        warnings.append(f"{name_or_path} is taken to be {source}. For {typed}, give that path.")
    asked = benchmark_named(name_or_path)
    if asked and asked.name != listing.benchmark:
        warnings.append(
            f"{source} does not hold {asked.name}'s domains and classes, so it does not get "
            f"{asked.name}'s settings. Its domains are {some(listing.domains)}, and its classes "
            f"{some(listing.classes)}."
        )
    warnings = [one_line(warning) for warning in warnings]
    if listing.benchmark:
        benchmark = CATALOGUE[listing.benchmark]
        if not edition(listing):
            if not (use is Use.SCORE and has_whole_domains(benchmark, listing)):
                warnings.append(count_report(benchmark, listing))
        elif benchmark.later_images and not quiet:
            log.info("This is the %s edition of %s.", edition(listing), benchmark.name)
        if edition(listing) or asked is benchmark:
            listing = replace(listing, name=benchmark.name)
    # Where the split is official, a domain is not expected to have every class.
    if listing.parts is None and (gaps := listing.gaps()):
        lacks = [
            f"{one_line(domain)} has no {some(classes, 4)}" for domain, classes in gaps.items()
        ]
        warnings.append(f"Not every domain has every class: {'; '.join(lacks[:8])}.")
    if not quiet:
        for warning in warnings:
            log.warning("%s", warning)
    return listing


def absolute(path: str | Path) -> Path:
    """Links are kept, since a link's name is the one that the user chose."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _read(source: Path, use: Use) -> tuple[Listing, list[str]]:
    try:
        return _tabulated(source, use)
    except OtherLayoutError as error:
        raise DatasetError(one_line(f"{error} {_remedy(error.guesses, use)}")) from error
    except DatasetError as error:
        raise DatasetError(one_line(error)) from error


def _tabulated(source: Path, use: Use) -> tuple[Listing, list[str]]:
    found = layouts.read(_unwrapped(source), may_be_a_domain=use in (Use.DEPLOY, Use.SCORE))
    return tabulate(source, found, use)


def _remedy(guesses: Iterable[Path], use: Use) -> str:
    """A place is suggested only once it has been read, and with what it turned out to hold."""
    for guess in guesses:
        with suppress(DatasetError, OSError):
            listing, _ = _tabulated(guess, use)
            held = "folders" if guess.is_dir() else "ones"
            return (
                f"If the domains are the {held} in {guess} ({some(listing.domains, 4)}), with the "
                f"classes {some(listing.classes, 4)}, give --dataset {shlex.quote(str(guess))}. "
                "A CSV of path,domain,label fits any other layout."
            )
    return "Arrange them so, or list them in a CSV of path,domain,label, which fits any layout."


def _unwrapped(source: Path) -> Path:
    """Step into the wrapping of a benchmark, such as `pacs/images` or `PACS/kfold`."""
    folder = source
    for _ in range(3):
        inside = subfolders(folder)
        names = [inner.name for inner in inside]
        if any(are_domains_of(benchmark, names) for benchmark in CATALOGUE.values()):
            return folder
        if (folder / METADATA).is_file() and {"patches", "train"}.intersection(names):
            return folder
        wrappers = [inner for inner in inside if bare(inner.name) in _WRAPPERS]
        if len(wrappers) != 1:
            break
        folder = wrappers[0]
    return source


def _make_or_refuse(name: str, data_dir: Path) -> Path:
    home = absolute(data_dir)
    if bare(name) == bare(DIGITS):
        from featcache.datasets.digits import make_digits  # scikit-learn is slow to import

        make_digits(home / DIGITS)
        return home / DIGITS
    if benchmark := benchmark_named(name):
        command = shlex.join(["dccl", "data", "download", benchmark.name, "--data-dir", str(home)])
        raise DatasetError(
            f"{benchmark.name} is not in {home}: looked for a folder named "
            f"{' or '.join(benchmark.folders)}, in any letter case. Give your copy's place as "
            f"--dataset or --data-dir, or fetch it:\n  {command}"
        )
    raise DatasetError(
        f"There is no dataset {name!r}: looked for {one_line(absolute(name))}, and in {home}. "
        f"Give a folder, a CSV, or one of {', '.join([*CATALOGUE, DIGITS])}."
    )
