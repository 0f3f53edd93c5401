"""Which rows a user means by `--rows` or `--against`, alike in a report and in a sweep."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from featcache.errors import SettingsError, first_few
from featcache.settings import nearest


class Called(NamedTuple):
    """What a row answers to."""

    label: str
    names: tuple[str, ...]  # such as its variant's
    methods: tuple[str, ...]  # its method's title, name and file


def method_names(algorithm: str) -> tuple[str, ...]:
    """A user's method goes by its file too."""
    stem = PurePath(algorithm).name.removesuffix(".py").partition("@")[0]
    return algorithm, stem, f"{stem}.py"


def matching(name: str, rows: Sequence[Called]) -> list[int]:
    """The places of the rows with that label, else that name, else that method or first words."""
    folded = name.casefold()

    def distance(row: Called) -> int | None:
        fits = [
            name == row.label,
            name in row.names,
            folded in map(str.casefold, (row.label, *row.names)),
            folded in map(str.casefold, row.methods)
            or row.label.casefold().startswith(f"{folded}, "),
        ]
        return fits.index(True) if any(fits) else None

    distances = list(map(distance, rows))
    least = min((found for found in distances if found is not None), default=-1)
    return [place for place, found in enumerate(distances) if found == least]


def picked(names: Sequence[str], rows: Sequence[Called]) -> list[int]:
    """In the order of the names."""
    return list(dict.fromkeys(place for name in names for place in matching(name, rows)))


def names_in(given: Sequence[str], rows: Sequence[Called]) -> list[str]:
    """The values of `--rows`, split at their commas. Each name is that of some row."""
    return [name for value in given for name in _split(value.split(","), rows)]


def _split(parts: list[str], rows: Sequence[Called]) -> Iterator[str]:
    """Labels hold commas too, so the longest name counts."""
    while parts:
        for length in range(len(parts), 0, -1):
            name = ",".join(parts[:length]).strip()
            if matching(name, rows):
                break
        else:
            raise no_such_row("--rows", name, rows)
        yield name
        parts = parts[length:]


def no_such_row(flag: str, name: str, rows: Sequence[Called]) -> SettingsError:
    labels = list(dict.fromkeys(row.label for row in rows))
    return SettingsError(
        f"{flag}: no row is called {name!r}.{nearest(name, labels)} The rows are:\n"
        + first_few(labels, 40)
    )
