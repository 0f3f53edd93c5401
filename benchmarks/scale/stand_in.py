"""DomainNet's folders, names and lists, with a few pixels of noise in each file."""

from pathlib import Path

import numpy as np
from PIL import Image

from featcache.datasets.catalogue import CATALOGUE

DOMAINNET = CATALOGUE["DomainNet"]
SPLITS = ("train", "test")
SIDE = 16  # indexing shrinks a smaller JPEG to one pixel, finds it flat and decodes it again

Names = dict[str, list[str]]  # paths, by domain


def listed_names(lists: Path) -> Names:
    """What the folder's `<domain>_<train|test>.txt` name. Any of them may be absent."""
    names: Names = {}
    for domain in DOMAINNET.counts:
        paths = set()
        for split in SPLITS:
            file = lists / f"{domain}_{split}.txt"
            if file.is_file():
                lines = file.read_text().splitlines()
                paths.update(line.rsplit(maxsplit=1)[0] for line in lines if line.strip())
        names[domain] = sorted(paths)
    return names


def classes_of(names: Names) -> list[str]:
    return sorted({path.split("/")[1] for paths in names.values() for path in paths})


def filled_in(names: Names) -> Names:
    """Made-up names, dealt out over the classes, bring each domain to its count."""
    classes, whole = classes_of(names), {}
    for domain, paths in names.items():
        suffix = ".png" if domain == "quickdraw" else ".jpg"
        made_up = [
            f"{domain}/{classes[number % len(classes)]}/made_up_{number:07}{suffix}"
            for number in range(DOMAINNET.counts[domain] - len(paths))
        ]
        whole[domain] = sorted(paths + made_up)
    return whole


def write_stand_in(root: Path, names: Names) -> None:
    """Each picture differs, or training would warn that its test images are copies."""
    rng = np.random.default_rng(0)
    labels = {name: label for label, name in enumerate(classes_of(names))}
    for domain, paths in names.items():
        for folder in {path.rpartition("/")[0] for path in paths}:
            (root / folder).mkdir(parents=True)
        for path in paths:
            Image.frombytes("RGB", (SIDE, SIDE), rng.bytes(3 * SIDE**2)).save(root / path)
        # With both lists beside it, a domain is read as a real copy's is. Runs pool the two.
        lines = [f"{path} {labels[path.split('/')[1]]}\n" for path in paths]
        for number, split in enumerate(SPLITS):
            (root / f"{domain}_{split}.txt").write_text("".join(lines[number :: len(SPLITS)]))
