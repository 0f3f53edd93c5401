"""What the pictures share."""

import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from featcache.durable import replacing
from featcache.errors import SettingsError, one_line

log = logging.getLogger(__name__)

_SUFFIXES = (".png", ".pdf", ".svg")
# A name with dollar signs is no formula, and journals want fonts that are not outlines.
_STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}


def check_suffix(out: Path) -> None:
    if out.suffix.lower() not in _SUFFIXES:
        raise SettingsError(f"--out must end in one of {', '.join(_SUFFIXES)}, and is {out}.")


def wrapped(text: str, width: int) -> str:
    """A long name would run into its neighbour."""
    return "\n".join(textwrap.fill(one_line(line), width) for line in text.splitlines())


@contextmanager
def drawing(out: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, saved once it is drawn."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        with replacing(out) as partial, warnings.catch_warnings(record=True) as raised:
            warnings.filterwarnings("always", category=UserWarning)
            figure.savefig(partial, format=out.suffix[1:].lower(), dpi=200, bbox_inches="tight")
    for message in dict.fromkeys(_shortened(str(warning.message)) for warning in raised):
        log.warning(message)


def _shortened(message: str) -> str:
    """matplotlib complains once for each character."""
    if "missing from font" in message:
        return "The font lacks characters of some names. Set font.family in your matplotlibrc."
    return message
