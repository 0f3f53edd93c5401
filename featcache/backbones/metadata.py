"""What a file of weights says of itself, if dccl wrote it."""

from pathlib import Path

import safetensors

from featcache.backbones.description import LOCAL, full_name, split_source, timm_name


def weights_metadata(backbone: str, weights: Path | None) -> str | None:
    """The `dccl` entry of the file behind `--weights` or a `local-dir:` name, as its text."""
    file = weights or _local_file(backbone)
    if file is None:
        return None
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            text: str | None = (opened.metadata() or {}).get("dccl")
    except (safetensors.SafetensorError, OSError):  # another format, or a file that is gone
        return None
    return text


def _local_file(backbone: str) -> Path | None:
    """The safetensors file that timm takes from a folder."""
    source, place = split_source(timm_name(full_name(backbone)))
    if source != LOCAL:
        return None
    usual = Path(place, "model.safetensors")
    return usual if usual.is_file() else min(Path(place).glob("*.safetensors"), default=None)
