"""What a run asks of a cache, and how one cache falls short of that."""

import dataclasses
import functools
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featcache.backbones.backbone import load_backbone
from featcache.backbones.description import full_name, may_mean
from featcache.cache.format.identity import Identity
from featcache.cache.format.manifest import Manifest
from featcache.datasets.index import Listing
from featcache.datasets.listings import Use
from featcache.datasets.sources import absolute, find_dataset, list_dataset
from featcache.errors import SettingsError
from featcache.settings import flag

NO_VIEWS = "it was made with --views 0"
# These say that mirroring or colour changes the label, which holds for every method.
RESTRAINTS: dict[str, Any] = {"augment": "none", "flip": False}


@dataclass(frozen=True, kw_only=True)
class CacheRequest:
    """What a cache must be. None takes whatever it has."""

    dataset: str | None = None
    data_dir: Path
    cache_dir: Path
    backbone: str | None = None
    weights: Path | None = None
    image_size: int | None = None
    augment: str | None = None  # None also says that the run takes no anchors
    flip: bool | None = None
    views: int | None = None  # at least; 0 asks for the plain embeddings, which every cache has
    tune_last: int | None = None  # a cache with these tokens is preferred, but not needed
    unsaid: tuple[str, ...] = ()  # those of `RESTRAINTS` and `tune_last` that the cache may impose
    # The jitter and flips that were given. Even without anchors, they choose among tokens.
    of_views: tuple[tuple[str, Any], ...] = ()
    needs_probes: bool = False  # GT does. Without, it is another loss, so the cache must be named

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are flags of a build too."""
        values = dataclasses.asdict(self)
        del values["unsaid"], values["of_views"], values["needs_probes"]
        if self.tune_last is None:  # jobs store a hash of these, which must stay
            del values["tune_last"]
        return values

    @functools.cached_property
    def listing(self) -> Listing | None:
        """The images asked for, where they are on this machine."""
        if self.dataset is None or find_dataset(self.dataset, self.data_dir) is None:
            return None
        return list_dataset(self.dataset, self.data_dir, use=Use.DEPLOY, quiet=True)

    @property
    def build_command(self) -> str:
        values = self.settings | {"dataset": self.dataset or "NAME_OR_FOLDER"}
        defaults = {
            "cache_dir": Path("caches"),
            "data_dir": Path("data"),
            "augment": "aggressive",
            "flip": True,
        }
        words = [
            word
            for name, value in values.items()
            if value not in (None, defaults.get(name))
            for word in ([flag(f"no_{name}")] if value is False else [flag(name), str(value)])
        ]
        return shlex.join(["dccl", "cache", "build", *words])


def imposed(identity: Identity, unsaid: Collection[str]) -> dict[str, Any]:
    """The settings that a run takes from this cache, of those that were not given."""
    taken = {
        name: value
        for name, value in RESTRAINTS.items()
        if name in unsaid and identity.views and getattr(identity, name) == value
    }
    if identity.tune_last and "tune_last" in unsaid:
        taken["tune_last"] = identity.tune_last
    return taken


def gives_tokens(identity: Identity, request: CacheRequest) -> bool:
    """Whether the run would train from this cache's tokens."""
    if request.views == 0:
        return False
    if request.tune_last:
        return identity.tune_last == request.tune_last
    return "tune_last" in imposed(identity, request.unsaid)


def is_of_dataset(manifest: Manifest, request: CacheRequest) -> bool:
    if request.dataset is None:
        return True
    origin, listing = manifest.origin, request.listing
    name = listing.name if listing else request.dataset
    source = listing.source if listing else absolute(request.dataset)
    return name.casefold() == origin.name.casefold() or str(source) == origin.source


def misfits_of(manifest: Manifest, request: CacheRequest) -> list[str]:
    identity = manifest.identity
    taken = imposed(identity, request.unsaid)
    is_named = request.backbone is None or may_mean(request.backbone, identity.backbone)
    wanted = {
        "backbone": None if is_named else full_name(str(request.backbone)),
        "image_size": request.image_size,
        "augment": request.augment if identity.views and "augment" not in taken else None,
    }
    problems = [
        f"it was made with {flag(name)} {getattr(identity, name)}, not {value}"
        for name, value in wanted.items()
        if value not in (None, getattr(identity, name))
    ]
    if request.augment and not identity.views:
        problems.append(f"{NO_VIEWS}, so it holds no anchors")
    elif request.flip not in (None, identity.flip) and identity.views and "flip" not in taken:
        has_it = "without --no-flip" if identity.flip else "with --no-flip"
        problems.append(f"it was made {has_it}")
    if identity.views < (request.views or 0):
        problems.append(f"it was made with --views {identity.views}, not {request.views}")
    if request.weights and not problems and not _has_weights(manifest, request.weights):
        problems.append(f"it was made with other weights than {request.weights}")
    return problems


def unlike(manifest: Manifest, stored: Mapping[str, Any]) -> list[str]:
    has = vars(manifest.identity) | vars(manifest.origin) | {"format": manifest.format}
    has["pixels"] = manifest.has_pixels and stored.get("pixels")  # unasked ones do no harm
    return [f"it has {name} {has[name]}" for name, value in stored.items() if has[name] != value]


def _has_weights(manifest: Manifest, weights: Path) -> bool:
    identity = manifest.identity
    try:
        backbone = load_backbone(identity.backbone, identity.image_size, weights, quiet=True)
    except SettingsError:
        if not weights.is_file():
            raise
        return False
    return backbone.pretrained_hash == identity.weights
