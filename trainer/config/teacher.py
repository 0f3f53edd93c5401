"""A teacher: the cached embeddings of another network, matched to a run's images by content."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featcache.backbones.description import full_name, may_mean, short_name, split_source, timm_name
from featcache.backbones.sources import blueprint
from featcache.cache.format.manifest import Manifest
from featcache.cache.library import readable_manifests
from featcache.cache.reader import Cache, open_cache
from featcache.cache.request import CacheRequest
from featcache.cache.select import SeveralCachesError, select_cache
from featcache.datasets.index import Index
from featcache.errors import CacheError, SettingsError, first_few
from featcache.hashing import digest
from featcache.stores.table import Rows
from featcache.text import counted, some
from trainer.config.settings import TrainSettings

_MISSING = -1


@dataclass(frozen=True)
class Teacher:
    cache: Cache
    index: Index  # the run's
    weight: float

    @property
    def facts(self) -> dict[str, Any]:
        """Any cache with the same embeddings is the same teacher."""
        of = self.cache.identity
        kind = digest([of.backbone, of.weights, of.image_size, of.precision, of.decoding])
        return {"teacher": of.backbone, "teacher_hash": kind[:16], "w_teacher": self.weight}

    def embeddings(self, rows: Rows) -> NDArray[np.float16]:
        return self.cache.embeddings(self._own_rows[rows])

    def refuse_unless_it_has(self, rows: Rows) -> None:
        if len(missing := np.sort(rows[self._own_rows[rows] == _MISSING])):
            paths = [self.index.paths[row] for row in missing]
            command = _build_command(self.cache.manifest, self.cache.path, self.index)
            raise CacheError(
                f"The teacher {self.cache.path} is a cache of other images: it lacks "
                f"{counted(len(missing), 'source image')} of {self.index.name} ({some(paths)}). "
                f"Build one of these:\n  {command}"
            )

    @cached_property
    def _own_rows(self) -> Rows:
        places = {bytes(content): row for row, content in enumerate(self.cache.index.files["hash"])}
        return np.array(
            [places.get(bytes(content), _MISSING) for content in self.index.files["hash"]]
        )


def is_backbone_name(teacher: Path) -> bool:
    """A folder that is there is never taken for one."""
    source, _ = split_source(str(teacher))
    return (source is not None or len(teacher.parts) == 1) and not teacher.exists()


def teacher_cache(settings: TrainSettings, images: Index) -> Cache:
    """The cache that --teacher names, or the current one of these images by that network."""
    assert settings.teacher is not None
    if not is_backbone_name(settings.teacher):
        return open_cache(settings.teacher)
    name = str(settings.teacher)
    of_network = {
        folder: manifest
        for folder, manifest in readable_manifests(settings.cache_dir).items()
        if may_mean(name, manifest.identity.backbone)
        or name == short_name(manifest.identity.backbone)
    }
    current = {
        folder: manifest
        for folder, manifest in of_network.items()
        if manifest.identity.images == images.fingerprint
    }
    request = CacheRequest(
        dataset=str(images.source),
        data_dir=settings.data_dir,
        cache_dir=settings.cache_dir,
        backbone=name,
        views=0,
    )
    if not current:
        raise _no_teacher(request, of_network, images)
    # A short name may fit several networks, and then no one backbone narrows the choice.
    networks = {timm_name(manifest.identity.backbone) for manifest in current.values()}
    if len(networks) == 1:
        exact = name if timm_name(name) != name else networks.pop()
        with suppress(SeveralCachesError):
            request = replace(request, backbone=exact)
            return select_cache(request, stored={"images": images.fingerprint})
    lines = [
        f"{folder}: {manifest.identity.backbone} at {manifest.identity.image_size} px"
        for folder, manifest in current.items()
    ]
    raise CacheError(
        f"Several caches fit --teacher {name}:\n{first_few(lines)}\nName one of these folders."
    )


def _no_teacher(
    request: CacheRequest, of_network: dict[Path, Manifest], images: Index
) -> CacheError:
    """An older cache of this dataset tells how to build the one that is missing."""
    older = [folder for folder, one in of_network.items() if one.origin.name == images.name]
    if older:
        folder = max(older, key=lambda folder: folder.stat().st_mtime)
        command = _build_command(of_network[folder], folder, images)
    else:
        try:
            blueprint(full_name(str(request.backbone)))
        except SettingsError as error:
            return CacheError(
                f"--teacher {request.backbone} is neither a cache's folder nor a network. {error}"
            )
        command = request.build_command
    return CacheError(
        f"{request.cache_dir} has no cache of {request.backbone} for {images.name} as it is now. "
        f"Build the teacher:\n  {command}"
    )


def _build_command(manifest: Manifest, folder: Path, images: Index) -> str:
    origin = replace(manifest.origin, source=str(images.source))
    return replace(manifest, origin=origin).build_command(folder)
