"""Telling a known benchmark by what it holds. A folder's name is no evidence."""

from collections.abc import Collection

from featcache.datasets.catalogue import CATALOGUE, DIGITS_DOMAINS, Benchmark, bare
from featcache.datasets.index import Listing
from featcache.errors import one_line
from featcache.text import counted


def usual_domain_name(benchmark: Benchmark, name: str) -> str | None:
    spellings = {**{domain: domain for domain in benchmark.counts}, **benchmark.domain_aliases}
    return next((usual for seen, usual in spellings.items() if bare(seen) == bare(name)), None)


def are_domains_of(benchmark: Benchmark, names: Collection[str]) -> bool:
    """Whether two or more of these names are the benchmark's domains."""
    return len({usual_domain_name(benchmark, name) for name in names} - {None}) >= 2


def recognise(domains: Collection[str], classes: Collection[str]) -> Benchmark | None:
    """The benchmark with all these domains and classes; a copy may lack some of either kind."""
    for benchmark in CATALOGUE.values():
        usual = {usual_domain_name(benchmark, name) for name in domains}
        if None in usual or len(usual) < len(domains) or len(classes) > benchmark.classes:
            continue
        if benchmark.class_names and not set(map(bare, classes)) <= set(benchmark.class_names):
            continue
        if len(domains) == benchmark.domains or len(classes) == benchmark.classes:
            return benchmark
    return None


def is_known(listing: Listing) -> bool:
    """Whether it is a benchmark or the built-in Digits, and so none of the user's own."""
    is_digits = listing.domains == DIGITS_DOMAINS and listing.classes == tuple("0123456789")
    return is_digits or listing.benchmark is not None


def edition(listing: Listing) -> str | None:
    """Which whole copy of its benchmark this is; None for other counts, or for no benchmark."""
    if listing.benchmark is None:
        return None
    benchmark = CATALOGUE[listing.benchmark]
    counts = listing.domain_counts()
    if len(listing) == benchmark.images and (not benchmark.counts or counts == benchmark.counts):
        return "published"
    return "later" if len(listing) == benchmark.later_images else None


def has_whole_domains(benchmark: Benchmark, listing: Listing) -> bool:
    return listing.domain_counts().items() <= benchmark.counts.items()


def count_report(benchmark: Benchmark, listing: Listing) -> str:
    counts = listing.domain_counts()
    lines = [
        f"{one_line(listing.source)} is not the whole {benchmark.name}, so results will not "
        "compare with published ones:",
        *(
            f"  {domain}: expected {expected:,}, found {counts.get(domain, 0):,}"
            for domain, expected in benchmark.counts.items()
        ),
        f"  in all: expected {benchmark.images:,} images of {benchmark.classes} classes in "
        f"{benchmark.domains} domains, found {len(listing):,} of "
        f"{counted(len(listing.classes), 'class')} in {len(counts)}",
    ]
    if len(listing) > benchmark.images and benchmark.surplus_hint:
        lines.append(benchmark.surplus_hint)
    return "\n".join(lines)
