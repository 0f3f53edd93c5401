"""The pre-trained networks of a run, each loaded once, when it is first needed."""

import copy
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import torch

from featcache.backbones.backbone import Backbone, backbone_with, load_backbone
from featcache.backbones.cut import find_cut
from featcache.backbones.description import CORRECTED
from featcache.backbones.sources import stored_name
from featcache.backbones.weights import untrained_network
from featcache.cache.freshness import network_of
from featcache.cache.reader import Cache
from featcache.errors import SettingsError
from featcache.hashing import digest
from featcache.text import some


@dataclass(frozen=True)
class Networks:
    cache: Cache | None  # of the anchor backbone, if there is one
    backbone: str
    weights: Path | None
    anchor_backbone: str | None
    anchor_weights: Path | None
    image_size: int
    start: Backbone | None = None  # that of --init
    needs_pretrained: bool = True
    tune_last: int | None = None

    @cached_property
    def tuned(self) -> Backbone:
        """The network that runs tune a copy of."""
        return self._cut(self._whole)

    @cached_property
    def _whole(self) -> Backbone:
        if self.start is None:
            return self.pretrained
        return backbone_with(self.start.name, self.image_size, self.start.network.state_dict())

    @cached_property
    def pretrained(self) -> Backbone:
        if self.start and not (self.cache or self.needs_pretrained):
            return self._whole  # the weights that it once came from play no part
        if self.cache and not self.anchor_backbone:
            return network_of(self.cache, self.weights)
        return load_backbone(stored_name(self.backbone), self.image_size, self.weights)

    @cached_property
    def frozen(self) -> Backbone:
        """The network that the anchors are of."""
        if not self.anchor_backbone:
            return self.pretrained
        if self.cache:
            return network_of(self.cache, self.anchor_weights)
        return load_backbone(
            stored_name(self.anchor_backbone), self.image_size, self.anchor_weights
        )

    @cached_property
    def for_checks(self) -> Backbone:
        """A machine that submits jobs on a cache need not download what the workers have."""
        if self.cache and not (self.anchor_backbone or self.files["weights_file"]):
            name = self.cache.identity.backbone
            network = untrained_network(name, self.image_size)
            return self._cut(Backbone(name, network, self.image_size))
        return self._cut(self.pretrained) if self.start else self.tuned

    @property
    def reads_tokens(self) -> bool:
        """Whether the cache holds what the tuned network's frozen blocks give."""
        if not (self.cache and self.tune_last):
            return False
        return self.cache.identity.tune_last == self.tune_last and self.shares_frozen_blocks

    @property
    def stored_views(self) -> int | None:
        """How many views' tokens a run draws from. None where it reads no tokens."""
        return self.cache.identity.views if self.cache and self.reads_tokens else None

    @cached_property
    def shares_frozen_blocks(self) -> bool:
        """With the network of the cache and the anchors. A warm start may have trained them."""
        if self.anchor_backbone or not self.tune_last:
            return False
        if self.start is None:
            return True
        cut, pretrained = self.tuned.cut, self.pretrained.network.state_dict()
        assert cut is not None
        return all(
            cut.is_above(name) or torch.equal(tensor, pretrained[name])
            for name, tensor in self.tuned.network.state_dict().items()
            if tensor.is_floating_point()
        )

    def _cut(self, backbone: Backbone) -> Backbone:
        if self.tune_last:
            cut, backbone = find_cut(backbone, self.tune_last), copy.deepcopy(backbone)
            backbone.start_at(cut)
        return backbone

    @cached_property
    def identity(self) -> tuple[str, str, str | None]:
        """The tuned network's name and weights' hash, and the hash of another that anchors."""
        cached = self.cache and self.cache.identity
        if cached and not self.anchor_backbone:
            return cached.backbone, cached.weights, None
        other = None
        if self.anchor_backbone:
            name = cached.backbone if cached else self.frozen.name
            other = cached.weights if cached else self.frozen.pretrained_hash
            if name.endswith(CORRECTED):  # the recipe has only the name as it was given
                other = digest([other, CORRECTED])
        return self.pretrained.name, self.pretrained.pretrained_hash, other

    @property
    def files(self) -> dict[str, str | None]:
        """None stands for the backbone's published weights."""
        given = {"weights_file": self.weights, "anchor_weights_file": self.anchor_weights}
        files = {name: str(path) if path else None for name, path in given.items()}
        if self.cache:
            cached = "anchor_weights_file" if self.anchor_backbone else "weights_file"
            files[cached] = files[cached] or self.cache.manifest.origin.weights_file
        return files


def tune_only(backbone: Backbone, patterns: str) -> None:
    """For --train-only. A pattern matches whole parts of a name: `blocks.1` is not `blocks.10`."""
    names, tuned = [name for name, _ in backbone.network.named_parameters()], set()
    owner = backbone.name
    if cut := backbone.cut:
        names, owner = list(filter(cut.is_above, names)), "the blocks that --tune-last trains"
    for pattern in map(str.strip, re.split("[,|]", patterns)):
        if not (matching := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            examples = some(names[:: max(1, len(names) // 3)][:3])
            raise SettingsError(
                f"--train-only {pattern!r} matches no parameter of {owner}. Give whole "
                f"parts of names such as {examples}, with * for any letters."
            )
        tuned |= matching
    backbone.tune_only(tuned)
