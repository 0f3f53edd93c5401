"""The model of a finished run, a soup or an export, ready to classify canvases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.backbones.backbone import Frozen
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Decoding
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.models.passes import PlainPasses
from trainer.models.settings import UseSettings
from trainer.methods.base import hook
from trainer.models.calibration import Calibration
from trainer.runs.export_folder import is_export
from trainer.runs.folder import Record, RunError
from trainer.models.loader import read_models
from trainer.runs.saved_model import SavedModel

Domains = NDArray[np.integer]


class Answers(NamedTuple):
    logits: Tensor
    largest_logits: Tensor  # low for what is like none of the classes; an ensemble's is a mean


@dataclass(frozen=True)
class TrainedModel:
    path: Path
    record: Record  # the run's result, the soup's, or what an export says of its training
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

    @property
    def decoding(self) -> Decoding:
        """Of new files. DomainBed's way is for its benchmarks alone."""
        trained_with = self.members[0].decoding
        return "viewer" if trained_with == "plain" else trained_with

    @property
    def calibration(self) -> Calibration | None:
        """An ensemble keeps it with its first member. The first release's models have none."""
        return self.members[0].calibration

    @property
    def predicts_in_context(self) -> bool:
        return any(one.method and one.method.predicts_in_context for one in self.members)

    @property
    def unlabelled(self) -> str | None:
        """The class folder or label that its run took for no label."""
        name: str | None = self._settings.get("unlabelled")
        return name

    @property
    def is_model_labelled(self) -> bool:
        """Whether some images that it trained on had their labels from a teacher."""
        return bool(self._settings.get("model_labelled"))

    @property
    def _settings(self) -> Record:
        """A soup or an export has no recipe, and keeps these two beside its other keys."""
        settings: Record = self.record.get("recipe", self.record)
        return settings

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

    @cached_property
    def _passes(self) -> PlainPasses:
        in_context = self.predicts_in_context
        return PlainPasses(self.image_size, self.runtime, loader_threads(), in_context=in_context)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Answers:
        logits = [
            hook(member.method, "predict_logits")(frozen, images)
            if member.method
            else member.classifier(frozen(images).embedding)
            for member, frozen in zip(self.members, self._frozen, strict=True)
        ]
        return pooled([Answers(one, one.amax(dim=1)) for one in logits])

    def answers(self, pixels: ReadOnDevice, rows: Rows, domains: Domains) -> Answers:
        """In the batches that training evaluates in. `domains` has one for each of the rows."""
        return Answers(*self._over(self, pixels, rows, domains))

    def embeddings(self, pixels: ReadOnDevice, rows: Rows, domains: Domains) -> Tensor:
        """An ensemble's are its members', side by side."""
        each = self._over(
            lambda images: [frozen(images).embedding for frozen in self._frozen],
            pixels,
            rows,
            domains,
        )
        return torch.cat(each, dim=1)

    def _over(
        self,
        compute: Callable[[Tensor], Sequence[Tensor]],
        pixels: ReadOnDevice,
        rows: Rows,
        domains: Domains,
    ) -> list[Tensor]:
        with track("Classifying", len(rows), "images") as advance:

            def counted(images: Tensor) -> Sequence[Tensor]:
                results = compute(images)
                advance(len(images))
                return results

            return self._passes.outputs(counted, pixels, rows, domains)


def pooled(members: list[Answers]) -> Answers:
    """Its logits are the logarithm of the members' mean probabilities."""
    if len(members) == 1:
        return members[0]
    logits, largest = map(torch.stack, zip(*members, strict=True))
    total = logits.log_softmax(dim=2).logsumexp(dim=0)
    return Answers(total - math.log(len(members)), largest.mean(dim=0))


def open_model(path: Path, settings: UseSettings) -> TrainedModel:
    runtime = Runtime.choose(settings.device, settings.precision)
    record, members = read_models(path, runtime.device, settings.algorithm)
    # An export answers as it does in timm and ONNX.
    own = "fp32" if is_export(path) else record["precision"]
    if settings.precision == "auto" and (own == "fp32" or (own == "fp16" and runtime.is_cuda)):
        runtime = Runtime(runtime.device, own)
    return TrainedModel(path, record, members, runtime)
