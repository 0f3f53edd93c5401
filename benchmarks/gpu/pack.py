"""Packs the wheels, PACS and the weights into pieces of under 60 MB, for `benchmarks/gpu.sh`.

python -m benchmarks.gpu.pack --dataset PACS
"""

import argparse
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch

from benchmarks.gpu import pieces, wheels
from benchmarks.gpu.options import PIECES
from featcache.backbones.weights import pretrained_network
from featcache.datasets.sources import list_dataset
from featcache.errors import DcclError
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, SharedSettings


def pack(options: argparse.Namespace, scratch: Path) -> list[str]:
    listing = list_dataset(options.dataset, SharedSettings().data_dir)
    files = {f"{pieces.DATASET}/{path}": listing.root / path for path in listing.paths}

    network = pretrained_network(options.backbone, options.weights, DEFAULT_IMAGE_SIZE)
    safetensors.torch.save_file(network.state_dict(), scratch / "weights")
    files[pieces.weights_name(options.backbone)] = scratch / "weights"

    if options.wheels:
        wheels.gather(scratch, options.python_version, options.processor)
        files |= {f"{pieces.WHEELS}/{wheel.name}": wheel for wheel in scratch.glob("*.whl")}

    with tempfile.TemporaryFile(dir=scratch) as whole:
        with tarfile.open(fileobj=whole, mode="w:gz", compresslevel=1, dereference=True) as archive:
            for name, path in files.items():
                archive.add(path, name)
        whole.seek(0)
        return pieces.cut(whole, options.pieces, options.piece_bytes)


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dataset", default="PACS", help="its name in the data folder, or its own folder")
    add("--backbone", default=DEFAULT_BACKBONE)
    add("--weights", type=Path, help="a file, in place of the backbone's download")
    add("--no-wheels", dest="wheels", action="store_false", help="the machine has the packages")
    add("--pieces", type=Path, default=PIECES, help="the folder to fill")
    add("--piece-bytes", type=int, default=pieces.PIECE_BYTES)
    wheels.add_target(parser)
    options = parser.parse_args(words)
    if options.piece_bytes < 1:
        parser.error("--piece-bytes must be above 0.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            names = pack(options, Path(scratch))
    except DcclError as error:
        sys.exit(str(error))
    print(f"Send these from {options.pieces}: {', '.join(names)}")


if __name__ == "__main__":
    main(sys.argv[1:])
