"""The model of a finished run or of a soup, ready to classify canvases."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from featcache.backbones.backbone import Frozen
from featcache.datasets.images import canvas_size
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.engine.validation import plain_batches
from trainer.inference.settings import UseSettings
from trainer.methods.base import hook
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.model_file import SavedModel, load_model


class Outputs(NamedTuple):
    logits: Tensor
    embeddings: Tensor  # an ensemble's are its members', side by side


@dataclass(frozen=True)
class TrainedModel:
    path: Path
    record: Record  # the run's result, or the soup's
    members: list[SavedModel]  # several for an ensemble
    runtime: Runtime

    @property
    def classes(self) -> list[str]:
        return self.members[0].classes

    @property
    def image_size(self) -> int:
        return self.members[0].backbone.image_size

    @property
    def canvas_size(self) -> int:
        return canvas_size(self.image_size)

    def only_member(self, purpose: str) -> SavedModel:
        if len(self.members) > 1:
            raise RunError(f"{self.path} is an ensemble, and {purpose} takes one network.")
        if self.members[0].method:
            raise RunError(
                f"{self.path} predicts in its own way, and {purpose} takes a plain model."
            )
        return self.members[0]

    @cached_property
    def _frozen(self) -> list[Frozen]:
        return [Frozen(member.backbone, self.runtime) for member in self.members]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Outputs:
        embeddings = [frozen(images).embedding for frozen in self._frozen]
        logits = [
            hook(member.method, "predict_logits")(frozen, images)
            if member.method
            else member.classifier(embedding)
            for member, frozen, embedding in zip(
                self.members, self._frozen, embeddings, strict=True
            )
        ]
        return Outputs(logits[0] if len(logits) == 1 else pooled(logits), torch.cat(embeddings, 1))

    def over(self, pixels: ReadOnDevice, rows: Rows) -> Iterator[Outputs]:
        """A batch at a time, in the batches that training evaluates in."""
        with track("Classifying", len(rows), "images") as advance:
            for images in plain_batches(
                pixels, rows, self.image_size, self.runtime, loader_threads()
            ):
                yield self(images)
                advance(len(images))

    def logits(self, pixels: ReadOnDevice, rows: Rows) -> Tensor:
        return torch.cat([outputs.logits for outputs in self.over(pixels, rows)]).cpu()


def pooled(logits: list[Tensor]) -> Tensor:
    """The logarithm of the members' mean probabilities."""
    return torch.stack(logits).log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


def open_model(path: Path, settings: UseSettings) -> TrainedModel:
    folder = RunFolder(path)
    if folder.is_finished:
        record, files = folder.read_result(), [folder.model]
    elif folder.is_soup:
        record = folder.read_soup()
        files = folder.soup_models(record["networks"])
    else:
        raise RunError(_why_no_model(path))
    runtime = Runtime.choose(settings.device, settings.precision)
    is_at_hand = record["precision"] == "fp32" or (
        record["precision"] == "fp16" and runtime.is_cuda
    )
    if settings.precision == "auto" and is_at_hand:
        runtime = Runtime(runtime.device, record["precision"])
    return TrainedModel(
        path,
        record,
        [load_model(file, runtime.device, settings.algorithm) for file in files],
        runtime,
    )


def _why_no_model(path: Path) -> str:
    if not path.exists():
        return f"There is no folder {path}."
    if (path / "settings.json").is_file():
        return f"The run {path} is unfinished. Repeat its `dccl train` command to finish it."
    if inside := sorted(path.glob("*/result.json")):
        return f"{path} holds runs. Name one of them, such as {inside[0].parent}."
    if any(path.glob("*/settings.json")):
        return f"None of the runs in {path} is finished."
    return f"{path} is not the folder of a run or a soup."
