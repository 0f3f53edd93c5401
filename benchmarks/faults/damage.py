"""What can befall a file that was written whole."""

from collections.abc import Callable
from pathlib import Path
from random import Random


def flip_a_bit(path: Path, rng: Random) -> None:
    content = bytearray(path.read_bytes())
    # A file's two ends hold its structure, which a uniform draw would seldom hit.
    reach = rng.choice([len(content), min(len(content), 4096)])
    content[rng.choice([1, -1]) * rng.randrange(reach)] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def truncate(path: Path, rng: Random) -> None:
    content = path.read_bytes()
    path.write_bytes(content[: rng.randrange(1, len(content))])


def empty(path: Path, rng: Random) -> None:
    path.write_bytes(b"")


def fill_with_zeros(path: Path, rng: Random) -> None:
    path.write_bytes(bytes(path.stat().st_size))


def delete(path: Path, rng: Random) -> None:
    path.unlink()


DAMAGE: dict[str, Callable[[Path, Random], None]] = {
    harm.__name__: harm for harm in (flip_a_bit, truncate, empty, fill_with_zeros, delete)
}
