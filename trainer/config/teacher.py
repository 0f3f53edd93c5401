"""A teacher: the cached embeddings of another network, matched to a run's images by content."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featcache.cache.reader import Cache
from featcache.datasets.index import Index
from featcache.errors import CacheError
from featcache.hashing import digest
from featcache.stores.table import Rows
from featcache.text import counted, some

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
            paths, manifest = [self.index.paths[row] for row in missing], self.cache.manifest
            origin = replace(manifest.origin, source=str(self.index.source))
            command = replace(manifest, origin=origin).build_command(self.cache.path)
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
