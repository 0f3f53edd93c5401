"""The one model type, which stands for a run, a probe, a soup or an export."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, Frozen
from featcache.backbones.cut import find_cut
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Decoding, Index
from featcache.datasets.levels import with_min_is_white
from featcache.datasets.negatives import negative_images
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.errors import SettingsError
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.data.splits import Split
from trainer.data.token_batches import as_view
from trainer.methods.base import Method, Sizes, overrides
from trainer.methods.pcl import PclClassifier
from trainer.models.adaptation import MethodPasses
from trainer.models.calibration import Calibration
from trainer.models.passes import Domains, PlainPasses, Prepare, Read
from trainer.models.pretrained import Pretrained
from trainer.models.snapshot import Snapshot
from trainer.runs.folder import Record, RunError

_ROUNDING = 0.01  # a GPU's against a CPU's, with much to spare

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
    # The hashes of its validation and test images. Both are empty for earlier releases.
    validated: frozenset[bytes] = frozenset()
    tested: frozenset[bytes] = frozenset()
    # Those that trained the networks it builds on. A probe's backbone has seen no others.
    inherited: frozenset[bytes] = frozenset()

    @classmethod
    def of(cls, index: Index, split: Split) -> Self:
        rows = np.concatenate(split.train)
        domains = (index.domains[number] for number in np.unique(index.domain_ids[rows]))
        tests = np.concatenate([split.test, split.source_test])
        hashes, validated, tested = (
            frozenset(map(bytes, index.files["hash"][part]))
            for part in (rows, np.concatenate(split.validation), tests)
        )
        return cls(hashes, frozenset(domains), bool(negative_images(index)), validated, tested)

    def __or__(self, other: "Seen") -> "Seen":
        """All that either is known to have trained or validated on, with this one's test."""
        hashes = (self.hashes or frozenset()) | (other.hashes or frozenset())
        domains, negatives = self.domains | other.domains, self.negatives or other.negatives
        validated, inherited = self.validated | other.validated, self.inherited | other.inherited
        return Seen(hashes, domains, negatives, validated, self.tested, inherited)


@dataclass(frozen=True)
class Network:
    """The layers of a model: a backbone and its classifier."""

    backbone: Backbone
    classifier: nn.Module
    algorithm: str
    # Only where prediction takes the method's own code: the method, and what it is built from.
    method: Method | None = None
    sizes: Sizes | None = None
    pretrained: Pretrained | None = None  # if its file names those weights, and holds the rest

    @classmethod
    def of(cls, backbone: Backbone, method: Method, sizes: Sizes, *, adapts: bool) -> Self:
        """What a run keeps: a plain network, if that predicts as the method does."""
        plain = cls(backbone, method.classifier, method.recipe.algorithm)
        needs_method = (
            adapts
            or plain.classifier_kind == "other"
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

    def with_cut(self, count: int) -> Self:
        """Its backbone takes the tokens that enter so many last blocks."""
        if self.backbone.cut:  # that of a method's own prediction is loaded so
            return self
        backbone = copy.deepcopy(self.backbone).cpu()
        backbone.start_at(find_cut(backbone, count))
        return replace(self, backbone=backbone.to(self.backbone.mean.device))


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
    prepare: Prepare | None = None  # makes its input of what is read, where that is no canvas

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
    def adapts(self) -> bool:
        """Whether it learns from the images that it is given."""
        is_seen_to = any(passes.adapts for passes in self._method_passes.values())
        return is_seen_to or bool(self.record.get("adapts"))

    @property
    def predicts_in_context(self) -> bool:
        """Whether an image's answer depends on the others."""
        methods = (network.method for network in self.networks)
        return self.adapts or any(method and method.predicts_in_context for method in methods)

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
    def kept(self) -> Record:
        """The flips and jitter that were chosen for it, which a warm start keeps."""
        chosen = self.record.get("departures", {}) | self.record.get("kept", {})
        return {name: chosen[name] for name in ("augment", "flip") if name in chosen}

    @property
    def tokens(self) -> Record | None:
        """If it trained from stored tokens, the parts of a cache's identity that decide those."""
        if "stored_views" not in self._recipe:
            return self.record.get("tokens")  # a soup's
        return {
            "backbone": self.record["backbone"],
            "weights": self.record["weights_hash"],
            "image_size": self.image_size,
            "tune_last": self._recipe["tune_last"],
        }

    @cached_property
    def from_tokens(self) -> Self:
        """The same model, for such a cache's tokens in place of canvases."""
        assert self.tokens is not None
        networks = [network.with_cut(self.tokens["tune_last"]) for network in self.networks]
        return replace(self, networks=networks, prepare=as_view)

    @property
    def _recipe(self) -> Record:
        """A soup or an export has none, and keeps such values beside its other keys."""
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
        return _pooled_logits([self._of_batch(n, images) for n in range(len(self.networks))])

    def answers(self, pixels: Read, rows: Rows, domains: Domains) -> Answers:
        """In the batches that training evaluates in. `domains` has one for each of the rows."""
        if not self._method_passes:
            return Answers(*self._outputs(self, pixels, rows, domains))
        # One after another, so that each member of an ensemble answers as it does alone.
        numbers = range(len(self.networks))
        return _pooled_logits([self._of_rows(number, pixels, rows, domains) for number in numbers])

    def embeddings(self, pixels: Read, rows: Rows, domains: Domains) -> Tensor:
        """An ensemble's are those of its networks, side by side."""

        def embed(images: Tensor) -> list[Tensor]:
            return [encode(images).embedding for encode in self._encoders]

        # A method's hooks in the backbone run here too, and may change it.
        trained = Snapshot(*(network.modules() for network in self.networks if network.method))
        try:
            return torch.cat(self._outputs(embed, pixels, rows, domains), dim=1)
        finally:
            trained.restore()

    def _of_batch(self, number: int, images: Tensor) -> Tensor:
        """The logits of one network."""
        if number in self._method_passes:
            return self._method_passes[number].of_batch(images)
        logits: Tensor = self.networks[number].classifier(self._encoders[number](images).embedding)
        return logits

    @torch.no_grad()
    def _of_rows(self, number: int, pixels: Read, rows: Rows, domains: Domains) -> Tensor:
        if number in self._method_passes:
            with track("Classifying", len(rows), "images") as advance:
                return self._method_passes[number].logits(pixels, rows, domains, advance)
        return self._outputs(lambda x: [self._of_batch(number, x)], pixels, rows, domains)[0]

    @cached_property
    def _method_passes(self) -> dict[int, MethodPasses]:
        """Of the networks that predict with their method's code, by their places."""
        runtime, threads = self.runtime, loader_threads()
        return {
            number: MethodPasses(network.backbone, network.method, runtime, threads, self.prepare)
            for number, network in enumerate(self.networks)
            if network.method
        }

    @cached_property
    def _encoders(self) -> list[Frozen]:
        return [Frozen(network.backbone, self.runtime) for network in self.networks]

    @cached_property
    def _passes(self) -> PlainPasses:
        return PlainPasses(
            self.image_size,
            self.runtime,
            loader_threads(),
            in_context=self.predicts_in_context,
            prepare=self.prepare,
        )

    def _outputs(
        self,
        compute: Callable[[Tensor], Sequence[Tensor]],
        pixels: Read,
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


def _pooled_logits(by_network: list[Tensor]) -> Answers:
    return pooled([Answers(logits, logits.amax(dim=1)) for logits in by_network])


@torch.no_grad()
def _is_edited(backbone: Backbone, method: Method) -> bool:
    """An edit that acts only in training, as MixStyle's does, leaves a plain network."""
    method.eval()
    images = torch.rand(2, 3, backbone.image_size, backbone.image_size)
    try:
        expected = backbone.unfolded()(images).embedding
    except SettingsError:  # it has other tensors
        return True
    trained = Snapshot(backbone, method)
    actual = backbone(images.to(backbone.mean.device)).embedding.cpu()
    trained.restore()
    if actual.shape != expected.shape:
        return True
    return bool((actual - expected).norm() > _ROUNDING * expected.norm())
