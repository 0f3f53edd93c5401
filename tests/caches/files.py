"""Looking at a cache's files, and harming them."""

import json
import shlex
from pathlib import Path

from featcache.cache.reader import open_cache
from featcache.hashing import digest

SHARD = "tables/sketches_1.zarr/c.0.0.0"


def stamps(folder, pattern="*"):
    """Equal only while no file is added, removed or written."""
    files = (path for path in Path(folder).rglob(pattern) if path.is_file())
    return {
        str(path.relative_to(folder)): (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in files
        if path.name != ".lock"
    }


def shard_stamps(folder):
    return stamps(folder, "c.*")


def values(folder):
    cache = open_cache(folder)
    rows = range(len(cache))
    return {name: cache.table(name).read(rows).tobytes() for name in cache.manifest.tables}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def edit_manifest(folder, change):
    """Change a manifest and renew its checksum, as another program might."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["checksum"]
    change(body)
    (folder / "manifest.json").write_text(json.dumps(body | {"checksum": digest(body)}))


def remedy(outcome):
    """The arguments of the command that an error ends with."""
    program, *words = shlex.split(outcome.err.splitlines()[-1])
    assert program == "dccl"
    return words


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
