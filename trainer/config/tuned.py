"""Which of a backbone's parameters --train-only leaves to be tuned."""

import re
from fnmatch import fnmatchcase

from featcache.backbones.backbone import Backbone
from featcache.errors import SettingsError
from featcache.text import some


def tune_only(backbone: Backbone, patterns: str) -> None:
    """A pattern matches whole parts of a name, so `blocks.1` leaves out `blocks.10`."""
    names, tuned = [name for name, _ in backbone.network.named_parameters()], set()
    for pattern in map(str.strip, re.split("[,|]", patterns)):
        if not (matching := {one for one in names if fnmatchcase(f".{one}.", f"*.{pattern}.*")}):
            examples = some(names[:: max(1, len(names) // 3)][:3])
            raise SettingsError(
                f"--train-only {pattern!r} matches no parameter of {backbone.name}. Give whole "
                f"parts of names such as {examples}, with * for any letters."
            )
        tuned |= matching
    backbone.tune_only(tuned)
