"""Datasets of a few noise images, in every layout. Each maker returns the dataset's source."""

import csv
import io
import json
import struct
import zlib
from itertools import product

import numpy as np
from PIL import Image

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.sources import list_dataset

PACS, VLCS, OFFICE_HOME, TERRA, DOMAIN_NET = list(CATALOGUE.values())[:5]


def noise(name, size=(12, 10)):
    random = np.random.RandomState(zlib.crc32(ascii(name).encode()))
    return Image.fromarray(random.randint(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def jpeg_claiming(width, height):
    """Its first blocks are a real picture's; the decoder fills in the rest."""
    content = encoded(noise("phone", (64, 64)).convert("L"), "JPEG")
    size = content.index(b"\xff\xc0") + 5
    return content[:size] + struct.pack(">HH", height, width) + content[size + 4 :]


def png_chunk(kind, body, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)


def put(root, path, content=None):
    """Write a file; by default an image that depends on `path` alone."""
    file = root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(encoded(noise(path)) if content is None else content)
    return file


def folders(root, domains=("field", "studio"), classes=("cat", "dog"), images=3):
    for domain, label, number in product(domains, classes, range(images)):
        put(root, f"{domain}/{label}/{number}.png")
    return root


def rows_of(listing):
    return [
        (path, listing.domains[domain], listing.classes[label])
        for path, domain, label in zip(
            listing.paths, listing.domain_ids, listing.labels, strict=True
        )
    ]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def spreadsheet(root):
    rows = [("path", "domain", "label")]
    for domain, label, number in product(("field", "studio"), ("cat", "dog"), range(3)):
        rows.append((f"pictures/{domain}-{label}-{number}.png", domain, label))
        put(root, rows[-1][0])
    return write_csv(root / "pets.csv", rows)


def pacs(root):
    return folders(root, PACS.counts, ("dog", "horse"))


def pacs_wrapped(root):
    pacs(root / "images")
    put(root, "splits/photo_train_kfold.txt", b"photo/dog/0.png 1\n")
    return root


def vlcs_numbered(root):
    for domain, label in product(("CALTECH", "LABELME", "PASCAL", "SUN"), (0, 3)):
        for split, numbers in {"train": [0], "crossval": [1], "full": [0, 1], "test": [2]}.items():
            for number in numbers:
                put(root, f"{domain}/{split}/{label}/{number}.jpg")
    return root


def office_home_split(root):
    domains = ("art", "clipart", "product", "real_world")
    for domain, label in product(domains, ("Alarm_Clock", "Bed")):
        for number, split in enumerate(("train", "train", "val")):
            put(root, f"{domain}/{split}/{label}/{number}.jpg")
    return root


def camera_traps(root):
    categories = {1: "bobcat", 5: "rabbit", 33: "car"}
    sightings = list(product((38, 43, 46, 100, 7), categories, range(3)))
    for part, name in enumerate(("train", "cis_val", "cis_test", "trans_val", "trans_test")):
        images, annotations = [], []
        for location, category, number in sightings[part::5]:
            key = f"{location}-{category}-{number}"
            put(root, f"eccv_18_all_images_sm/{key}.jpg")
            images.append({"id": key, "file_name": f"{key}.jpg", "location": location})
            annotations += [{"image_id": key, "category_id": category}] * 2  # two boxes
            if key == "38-1-0":
                annotations.append({"image_id": key, "category_id": 5})
        names = [{"id": number, "name": name} for number, name in categories.items()]
        content = {"images": images, "annotations": annotations, "categories": names}
        put(root, f"eccv_18_annotation_files/{name}_annotations.json", json.dumps(content).encode())
    return root


def domain_net(root, lists="."):
    """Image 3 of every class is a duplicate, and the lists' labels are not in sorted order."""
    classes = ("zebra", "train")
    folders(root, DOMAIN_NET.counts, classes, images=4)
    for domain in DOMAIN_NET.counts:
        for split, numbers in {"train": (0, 1), "test": (2,)}.items():
            lines = [
                f"{domain}/{name}/{number}.png {label}\n"
                for label, name in enumerate(classes)
                for number in numbers
            ]
            put(root, f"{lists}/{domain}_{split}.txt", "".join(lines).encode())
    return root


def camelyon17(root):
    rows = [("", "patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split")]
    for center, tumor, x in product(range(5), (0, 1), range(3)):
        patient = f"{20 * center + 4:03}"
        slide = f"patient_{patient}_node_4"
        put(root, f"patches/{slide}/patch_{slide}_x_{x}_y_{tumor}.png")
        rows.append((len(rows), patient, 4, x, tumor, tumor, center, center, int(x == 2)))
    write_csv(root / "metadata.csv", rows)
    return root


def iwildcam(root):
    cameras = {"train": (0, 2, 10), "id_val": (0,), "id_test": (2,), "val": (5,), "test": (7, 8)}
    rows = [("", "split", "location_remapped", "location", "y", "category_id", "filename")]
    for split, locations in cameras.items():
        for location, label, number in product(locations, (0, 2, 10), range(2)):
            name = f"{split}-{location}-{label}-{number}.jpg"
            put(root, f"train/{name}")
            rows.append((len(rows), split, location, 400 + location, label, 50 + label, name))
    write_csv(root / "metadata.csv", rows)
    return root


# Each layout's maker, with the benchmark and the number of images that it should be read as.
LAYOUTS = {
    folders: (None, 12),
    spreadsheet: (None, 12),
    pacs_wrapped: ("PACS", 24),
    vlcs_numbered: ("VLCS", 24),
    office_home_split: ("OfficeHome", 24),
    camera_traps: ("TerraIncognita", 25),
    domain_net: ("DomainNet", 36),
    camelyon17: ("Camelyon17", 30),
    iwildcam: ("iWildCam", 48),
}


def listed(source, **options):
    return list_dataset(str(source), source / "no-data-dir", **options)
