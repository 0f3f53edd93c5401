"""What a cross-validated probe said of each source image while that image was held out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.datasets.index import Index
from featcache.stores.table import Rows
from trainer.models.files import read_file, write_file
from trainer.models.model import Answers, Model
from trainer.runs.folder import FORMAT_VERSION, RunFolder

_FILE = "out_of_fold.safetensors"


@dataclass(frozen=True)
class OutOfFold:
    """The saved probe has trained on these images, so only these answers score it fairly there."""

    hashes: NDArray[np.uint8]  # of each image's bytes
    stored: Answers

    @classmethod
    def of(cls, model: Model) -> Self | None:
        if model.kind == "export" or not model.record.get("folds"):
            return None
        _, tensors = read_file(model.path / _FILE)
        return cls(tensors.pop("hashes").numpy(), Answers(**tensors))

    def save(self, folder: RunFolder) -> None:
        tensors = {"hashes": torch.from_numpy(self.hashes.copy()), **self.stored._asdict()}
        write_file(folder.path / _FILE, tensors, {"format_version": FORMAT_VERSION})

    def has(self, index: Index) -> NDArray[np.bool_]:
        """For each of its rows."""
        return np.array([bytes(content) in self._places for content in index.files["hash"]])

    def answers(self, index: Index, rows: Rows) -> Answers:
        places = [self._places[bytes(content)] for content in index.files["hash"][rows]]
        return Answers(*(tensor[places] for tensor in self.stored))

    @cached_property
    def _places(self) -> dict[bytes, int]:
        return {bytes(content): place for place, content in enumerate(self.hashes)}
