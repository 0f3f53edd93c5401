"""Images without a label: those of the class folder or label that --unlabelled names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from featcache.datasets.index import Listing, says_unlabelled
from featcache.errors import SettingsError, one_line
from featcache.settings import nearest
from featcache.text import some

NO_LABEL = -1

Images = TypeVar("Images", bound=Listing)


def unlabelled_name(classes: Sequence[str]) -> str | None:
    """The class whose name says that it is none, if there is one."""
    return next(filter(says_unlabelled, classes), None)


def unlabelled_classes(classes: Sequence[str], name: str) -> list[str]:
    """Those that --unlabelled means. One spelling of the word itself stands for all."""
    if says_unlabelled(name):
        return list(filter(says_unlabelled, classes))
    return [other for other in classes if other == name]


def without_label(images: Images, name: str | None) -> Images:
    """The same rows, with that class gone and its images at `NO_LABEL`."""
    if name is None:
        return images
    gone = unlabelled_classes(images.classes, name)
    if not gone:
        raise SettingsError(
            f"--unlabelled must be a class folder or label of {one_line(images.name)} "
            f"({some(images.classes)}), not {name!r}.{nearest(name, images.classes)}"
        )
    classes = tuple(other for other in images.classes if other not in gone)
    if len(classes) < 2:
        raise SettingsError(f"Without {name}, {images.name} has under two classes to tell apart.")
    places = {other: place for place, other in enumerate(classes)}
    numbers = np.array([places.get(other, NO_LABEL) for other in images.classes], np.int32)
    return replace(images, classes=classes, labels=numbers[images.labels])


def labelled_domains(images: Listing) -> tuple[str, ...]:
    """Those that can be tested on."""
    numbers = np.unique(images.domain_ids[images.labels != NO_LABEL])
    return tuple(images.domains[number] for number in numbers)
