"""What a run records as it starts: all that `dccl rerun` needs to train it again."""

import logging
from contextlib import suppress

from featcache.datasets.sources import absolute
from featcache.durable import write_whole
from featcache.errors import one_line
from featcache.text import counted
from trainer.config.spec import RunSpec
from trainer.data.stored_split import write_split
from trainer.runs.copies import keep_method
from trainer.runs.folder import Record, RunError
from trainer.runs.git import GitState, git_state
from trainer.runs.inputs import absolute_paths

log = logging.getLogger(__name__)


def record_start(spec: RunSpec) -> None:
    """Writes the copies, and then `settings.json`. The caller holds the folder's lock."""
    folder, resumed = spec.folder, Record()
    with suppress(RunError):  # a new run has none, and a damaged one is replaced
        resumed = folder.read_settings()
    original = spec.original.read_settings() if spec.original else {}
    settings = spec.record() | {"given": spec.given}
    is_other_split = resumed and resumed.get("split_hash") != settings.get("split_hash")
    if is_other_split and folder.checkpoint.is_file():
        raise RunError(
            f"{folder.path} began with other validation or test images than it would have now, so "
            "it cannot resume. Remove it to train it again."
        )
    settings |= {
        "absolute_paths": absolute_paths(settings),
        "method": _keep_method(spec, resumed, original),
        "sweep": _keep_sweep(spec, resumed, original),
        "rerun_of": str(absolute(spec.original.path)) if spec.original else resumed.get("rerun_of"),
    }
    if spec.is_own_data:
        write_split(folder.path, spec.index, spec.split)
    folder.write_settings(settings)
    if len(left_out := spec.split.left_out):
        scored = "test or validation" if spec.split.has_own_validation else "test"
        example = one_line(spec.index.paths[left_out[0]])
        log.info(
            f"Left out of training: {counted(len(left_out), 'image')} among the copies of {scored} "
            f"images and the others of their groups, such as {example}."
        )


def _keep_method(spec: RunSpec, resumed: Record, original: Record) -> Record | None:
    files = spec.objective.files
    if files is None:
        return None
    keep_method(spec.folder, files.copy)
    git = git_state(files.folder, files.contents)._asdict()
    # The same bytes may now come from a run's copy, whose folder says nothing of their origin.
    for earlier in (original, resumed):
        if earlier.get("method") and earlier.get("method_hash") == files.hash:
            git = {key: earlier["method"].get(key) for key in GitState._fields}
    hashes = (resumed.get("method") or {}).get("earlier_hashes", [])
    was_edited = resumed.get("method_hash") not in (None, files.hash)  # under one results_version
    if was_edited and spec.folder.checkpoint.is_file():
        hashes = [*hashes, resumed["method_hash"]]
    return {"files": list(files.copy), **git, "earlier_hashes": hashes}


def _keep_sweep(spec: RunSpec, resumed: Record, original: Record) -> Record | None:
    if spec.sweep_file:
        return spec.sweep_file.keep_in(spec.folder)
    if spec.original and original.get("sweep"):
        copy = spec.original.sweep_file
        if copy.is_file() and not copy.is_symlink():  # which could lead to any file of the user's
            write_whole(spec.folder.sweep_file, copy.read_bytes())
            return dict(original["sweep"])
    return resumed.get("sweep")
