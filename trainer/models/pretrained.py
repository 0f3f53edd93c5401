"""The pre-trained weights that a model's file names, in place of holding them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import Tensor

from featcache.backbones.backbone import Backbone, load_backbone
from trainer.runs.checkpoint import checksum
from trainer.runs.folder import Record, RunError


@dataclass(frozen=True)
class Pretrained:
    hash: str
    file: str | None  # None for the backbone's published weights
    image_size: int  # at which the hash holds: a transformer's positions are resampled
    checksums: dict[str, str] = field(compare=False)  # of each tensor, by its key in a model

    @classmethod
    def of(cls, backbone: Backbone, file: str | Path | None) -> Self:
        """`backbone` is as it was loaded."""
        state = backbone.network.state_dict(prefix="backbone.")
        checksums = {name: _checksum(tensor) for name, tensor in state.items()}
        place = str(Path(file).resolve()) if file else None
        return cls(backbone.pretrained_hash, place, backbone.image_size, checksums)

    def to_record(self) -> Record:
        return {"hash": self.hash, "file": self.file, "image_size": self.image_size}

    def changed(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """By value, so this holds all that any warm start, soup or batch statistic has moved."""
        return {
            name: tensor
            for name, tensor in state.items()
            if self.checksums.get(name) != _checksum(tensor)
        }


def load_pretrained(
    model_file: Path, description: Record, weights: Path | None
) -> tuple[Backbone, Pretrained]:
    """The network that a model's description names. `weights` is its file, if that has moved."""
    name, named = description["backbone"], description["frozen"]
    is_probe = description["algorithm"] == "probe"
    subject = f"{model_file} {'is a probe' if is_probe else 'holds only what was trained'} on"
    if weights is None and named["file"]:
        weights = Path(named["file"])
        if not weights.is_file():
            raise RunError(
                f"{subject} the weights in {weights}, which is gone. Name that file's new place "
                "with --weights. `dccl export` then makes a model that holds them."
            )
    image_size = named.get("image_size", description["preprocessing"]["image_size"])
    backbone = load_backbone(name, image_size, weights, quiet=not is_probe)
    if backbone.pretrained_hash != named["hash"]:
        raise RunError(
            f"{subject} other weights than {weights or name} has now. Name a file of the old ones "
            f"with --weights, or {'build the cache and fit the probe' if is_probe else 'train it'} "
            "again."
        )
    return backbone, Pretrained.of(backbone, weights)


def _checksum(tensor: Tensor) -> str:
    return checksum("", {"": tensor.cpu().contiguous()})
