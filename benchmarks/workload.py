"""Images and weights to time with, which need no download."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from featcache.datasets.sources import list_dataset

# As in PACS.
DOMAINS, CLASSES, PHOTO_SIZE = 4, 7, 227
NEVER_STOP_EARLY = 1e9  # as --tolerance


def write_synthetic_images(root: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = root / f"domain{number % DOMAINS}" / f"class{number % CLASSES}" / f"{number:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        blotches.resize((PHOTO_SIZE, PHOTO_SIZE), Image.Resampling.BILINEAR).save(path)
    return root


def copy_sample(dataset: Path, root: Path, count: int) -> Path:
    """`count` images, evenly spread over a dataset."""
    listing = list_dataset(str(dataset), Path())
    for row in np.linspace(0, len(listing) - 1, count).astype(int):
        (root / listing.paths[row]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(listing.root / listing.paths[row], root / listing.paths[row])
    return root


def write_random_weights(backbone: str, path: Path) -> Path:
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(backbone).state_dict(), path)
    return path


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function, *arguments):
    """So that its peak memory and its allocator are its own."""
    with new_process() as process:
        return process.submit(function, *arguments).result()
