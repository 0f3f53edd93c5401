"""The one model type, which stands for a run, a probe, a soup or an export."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, Frozen
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Decoding, Index
from featcache.datasets.levels import with_min_is_white
from featcache.datasets.negatives import negative_images
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.device.transfer import ReadOnDevice
from featcache.errors import SettingsError
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.data.splits import Split
from trainer.methods.base import Method, Sizes, overrides
from trainer.methods.pcl import PclClassifier
from trainer.models.calibration import Calibration
from trainer.models.passes import PlainPasses
from trainer.runs.folder import Record, RunError

_ROUNDING = 0.01  # a GPU's against a CPU's, with much to spare

Domains = NDArray[np.integer]
ModelKind = Literal["run", "soup", "export"]


class Answers(NamedTuple):
    logits: Tensor
    largest_logits: Tensor  # low for what is like none of the classes; an ensemble's is a mean


@dataclass(frozen=True)
class Seen:
    """What a model trained on, so that it is never unwittingly scored on the same."""

    hashes: frozenset[bytes] | None  # of the files' bytes; None if they were not recorded
    domains: frozenset[str]
    # Whether TIFFs with white as zero may have reached it as negatives, as in earlier releases.
    negatives: bool = True

    @classmethod
    def of(cls, index: Index, split: Split) -> Self:
        rows = np.concatenate(split.train)
        domains = (index.domains[number] for number in np.unique(index.domain_ids[rows]))
        hashes = frozenset(map(bytes, index.files["hash"][rows]))
        return cls(hashes, frozenset(domains), bool(negative_images(index)))

    def __or__(self, other: "Seen") -> "Seen":
        """All that either is known to have trained on."""
        hashes = (self.hashes or frozenset()) | (other.hashes or frozenset())
        return Seen(hashes, self.domains | other.domains, self.negatives or other.negatives)


@dataclass(frozen=True)
class Network:
    """The layers of a model: a backbone and its classifier."""

    backbone: Backbone
    classifier: nn.Module
    algorithm: str
    # Only where prediction takes the method's own code: the method, and what it is built from.
    method: Method | None = None
    sizes: Sizes | None = None

    @classmethod
    def of(cls, backbone: Backbone, method: Method, sizes: Sizes) -> Self:
        """What a run keeps: a plain network, if that predicts as the method does."""
        plain = cls(backbone, method.classifier, method.recipe.algorithm)
        needs_method = (
            plain.classifier_kind == "other"
            or overrides(type(method), "predict_logits")
            or method.predicts_in_context
            or (overrides(type(method), "edit_backbone") and _is_edited(backbone, method))
        )
        if needs_method:
            return cls(backbone, method.classifier, plain.algorithm, method, sizes)
        return plain

    @property
    def classifier_kind(self) -> str:
        """Tensors alone cannot tell: a cosine head has those of a linear one."""
        if self.method:
            return "other"
        if type(self.classifier) is nn.Linear:
            return "linear"
        return "pcl" if type(self.classifier) is PclClassifier else "other"

    def modules(self) -> nn.Module:
        modules = nn.ModuleDict({"backbone": self.backbone.network, "classifier": self.classifier})
        if self.method:
            modules["method"] = self.method
        return modules

    def logits(self, encode: Frozen, images: Tensor) -> Tensor:
        if self.method:
            return self.method.predict_logits(encode, images)
        logits: Tensor = self.classifier(encode(images).embedding)
        return logits


@dataclass(frozen=True, kw_only=True)
class Model:
    path: Path  # its folder
    kind: ModelKind  # a probe is a run
    record: Record  # the run's result, the soup's, or what an export says of its training
    networks: list[Network]  # several for an ensemble
    classes: list[str]
    decoding: Decoding  # of the images that it trained on
    calibration: Calibration | None
    seen: Seen
    runtime: Runtime

    @property
    def network(self) -> Network:
        """The only one, or an ensemble's first."""
        return self.networks[0]

    @property
    def image_size(self) -> int:
        return self.network.backbone.image_size

    @property
    def canvas_size(self) -> int:
        return canvas_size(self.image_size)

    @property
    def photo_decoding(self) -> Decoding:
        """Of new files. DomainBed's way is for its benchmarks alone."""
        if self.decoding == "plain":
            return with_min_is_white("viewer")
        return self.decoding if self.seen.negatives else with_min_is_white(self.decoding)

    @property
    def predicts_in_context(self) -> bool:
        methods = (network.method for network in self.networks)
        return any(method and method.predicts_in_context for method in methods)

    @property
    def unlabelled(self) -> str | None:
        """The class folder or label that its run took for no label."""
        name: str | None = self._recipe.get("unlabelled")
        return name

    @property
    def is_model_labelled(self) -> bool:
        """Whether some images that it trained on had their labels from a teacher."""
        return bool(self._recipe.get("model_labelled"))

    @property
    def _recipe(self) -> Record:
        """A soup or an export has none, and keeps the two values above beside its other keys."""
        recipe: Record = self.record.get("recipe", self.record)
        return recipe

    def only_network(self, purpose: str) -> Network:
        if len(self.networks) > 1:
            raise RunError(
                f"{self.path} is an ensemble, and {purpose} takes one network. Name one of its "
                "runs."
            )
        return self.network

    def plain_network(self, purpose: str) -> Network:
        network = self.only_network(purpose)
        if network.method:
            raise RunError(
                f"{self.path} predicts in its own way, and {purpose} takes a plain model."
            )
        return network

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Answers:
        answers = []
        for network, encode in zip(self.networks, self._encoders, strict=True):
            logits = network.logits(encode, images)
            answers.append(Answers(logits, logits.amax(dim=1)))
        return pooled(answers)

    def answers(self, pixels: ReadOnDevice, rows: Rows, domains: Domains) -> Answers:
        """In the batches that training evaluates in. `domains` has one for each of the rows."""
        return Answers(*self._outputs(self, pixels, rows, domains))

    def embeddings(self, pixels: ReadOnDevice, rows: Rows, domains: Domains) -> Tensor:
        """An ensemble's are those of its networks, side by side."""

        def embed(images: Tensor) -> list[Tensor]:
            return [encode(images).embedding for encode in self._encoders]

        return torch.cat(self._outputs(embed, pixels, rows, domains), dim=1)

    @cached_property
    def _encoders(self) -> list[Frozen]:
        return [Frozen(network.backbone, self.runtime) for network in self.networks]

    @cached_property
    def _passes(self) -> PlainPasses:
        in_context = self.predicts_in_context
        return PlainPasses(self.image_size, self.runtime, loader_threads(), in_context=in_context)

    def _outputs(
        self,
        compute: Callable[[Tensor], Sequence[Tensor]],
        pixels: ReadOnDevice,
        rows: Rows,
        domains: Domains,
    ) -> list[Tensor]:
        with track("Classifying", len(rows), "images") as advance:

            def with_progress(images: Tensor) -> Sequence[Tensor]:
                results = compute(images)
                advance(len(images))
                return results

            return self._passes.outputs(with_progress, pixels, rows, domains)


def pooled(answers: list[Answers]) -> Answers:
    """An ensemble's. Its logits are the logarithm of the mean probabilities."""
    if len(answers) == 1:
        return answers[0]
    logits, largest = map(torch.stack, zip(*answers, strict=True))
    total = logits.log_softmax(dim=2).logsumexp(dim=0)
    return Answers(total - math.log(len(answers)), largest.mean(dim=0))


@torch.no_grad()
def _is_edited(backbone: Backbone, method: Method) -> bool:
    """An edit that acts only in training, as MixStyle's does, leaves a plain network."""
    method.eval()
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    try:
        expected = backbone.unfolded()(images).embedding
    except SettingsError:  # it has other tensors
        return True
    actual = backbone(images.to(backbone.mean.device)).embedding.cpu()
    if actual.shape != expected.shape:
        return True
    return bool((actual - expected).norm() > _ROUNDING * expected.norm())
