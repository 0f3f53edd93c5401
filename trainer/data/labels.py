"""Images without a label: those of the class folder or label that --unlabelled names."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from featcache.datasets.index import Listing
from featcache.errors import SettingsError, one_line
from featcache.settings import nearest
from featcache.text import some

NO_LABEL = -1

Images = TypeVar("Images", bound=Listing)


def without_label(images: Images, name: str | None) -> Images:
    """The same rows, with that class gone and its images at `NO_LABEL`."""
    if name is None:
        return images
    if name not in images.classes:
        raise SettingsError(
            f"--unlabelled must be a class folder or label of {one_line(images.name)} "
            f"({some(images.classes)}), not {name!r}.{nearest(name, images.classes)}"
        )
    if len(images.classes) < 3:
        raise SettingsError(f"Without {name}, {images.name} has under two classes to tell apart.")
    gone, labels = images.classes.index(name), images.labels
    renumbered = np.where(labels == gone, NO_LABEL, labels - (labels > gone)).astype(np.int32)
    return replace(images, classes=tuple(c for c in images.classes if c != name), labels=renumbered)


def labelled_domains(images: Listing) -> tuple[str, ...]:
    """Those that can be tested on."""
    numbers = np.unique(images.domain_ids[images.labels != NO_LABEL])
    return tuple(images.domains[number] for number in numbers)
