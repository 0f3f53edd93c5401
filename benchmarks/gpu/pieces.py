"""An archive cut into pieces that are small enough to send, and joined again with its checks."""

import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

LIST = "pieces.json"
PIECE_BYTES = 59_000_000
# Within the archive.
WHEELS, DATASET = "wheels", "data/PACS"


class PiecesError(Exception):
    pass


def weights_name(backbone: str) -> str:
    return f"weights/{backbone}.safetensors"


def cut(archive: IO[bytes], folder: Path, piece_bytes: int = PIECE_BYTES) -> list[str]:
    """Replaces the folder's pieces. Gives the names of the files to send."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("piece-[0-9]*"):
        stale.unlink()
    checksums = {}
    while content := archive.read(piece_bytes):
        name = f"piece-{len(checksums):02}"
        (folder / name).write_bytes(content)
        checksums[name] = hashlib.sha256(content).hexdigest()
    (folder / LIST).write_text(json.dumps(checksums, indent=2) + "\n")
    return [LIST, *checksums]


def were_sent(folder: Path) -> bool:
    return (folder / LIST).exists() or any(folder.glob("piece-[0-9]*"))


def joined(folder: Path, work: Path) -> Path:
    """The folder in `work` that holds the archive's files. It is unpacked once."""
    try:
        listed = (folder / LIST).read_bytes()
        checksums: dict[str, str] = json.loads(listed)
    except (OSError, ValueError) as error:
        raise PiecesError(f"{folder / LIST} is missing or damaged. Send it again.") from error
    unpacked = work / f"unpacked-{hashlib.sha256(listed).hexdigest()[:10]}"
    if unpacked.exists():
        return unpacked
    if wrong := [name for name in checksums if _checksum(folder / name) != checksums[name]]:
        raise PiecesError(f"Missing or damaged in {folder}: {', '.join(wrong)}. Send them again.")
    unfinished = work / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    with tempfile.TemporaryFile(dir=work) as whole:
        whole.writelines((folder / name).read_bytes() for name in checksums)
        whole.seek(0)
        with tarfile.open(fileobj=whole) as archive:
            archive.extractall(unfinished, filter="data")
    return unfinished.rename(unpacked)


def _checksum(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
