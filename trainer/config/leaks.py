"""No score after a leak: what a run's origins trained on neither tests nor validates."""

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from featcache.datasets.groups import content_keys
from featcache.datasets.index import Index
from featcache.errors import SettingsError, one_line
from featcache.stores.table import Rows
from featcache.text import counted, some
from trainer.config.origins import Origin
from trainer.data.splits import Holdout, Split
from trainer.models.model import Seen


@dataclass(frozen=True, eq=False)
class Leaks:
    origins: list[Origin]
    index: Index

    @functools.cached_property
    def never_validate(self) -> frozenset[bytes]:
        """A probe's images may, since a run keeps its classifier only if none of them does."""
        return frozenset().union(*(origin.in_backbone for origin in self.origins))

    @property
    def warnings(self) -> list[str]:
        return [
            f"{origin.name} does not say which images it trained on. Some may now validate."
            for origin in self.origins
            if origin.seen.hashes is None
        ]

    def refuse_tests(self, splits: dict[Holdout, Split]) -> None:
        for origin in self.origins:
            rows = np.unique(np.concatenate([self._leaked(origin, one) for one in splits.values()]))
            if len(rows):
                raise SettingsError(
                    f"{origin.name} trained on {self._described(origin, rows)}, so the test score "
                    f"would be false. {self._remedy(splits)}"
                )

    def _described(self, origin: Origin, rows: Rows) -> str:
        numbers = np.unique(self.index.domain_ids[rows])
        domains = one_line(", ".join(self.index.domains[number] for number in numbers))
        images = f"{counted(len(rows), 'test image')}, of {domains}"
        by_group = rows[~self._among(origin.seen.hashes or frozenset())[rows]]
        if not len(by_group):
            return images
        paths = some([self.index.paths[row] for row in by_group], 3)
        return f"{images}, or on copies, near-identical frames or the same patients ({paths})"

    def _remedy(self, splits: dict[Holdout, Split]) -> str:
        safe = [
            holdout.name
            for holdout, split in splits.items()
            if not any(len(self._leaked(origin, split)) for origin in self.origins)
        ]
        if safe:
            return f"With --test-domain, it is safe to hold out {one_line(' or '.join(safe))}."
        return "Test on images that it never saw, or start from a model that saw none of these."

    def with_honest_validation(self, split: Split) -> Split:
        """The grouped split has moved such images to training. Any other goes without them."""
        if not self.never_validate:
            return split
        is_known = self._among(self.never_validate) & ~self._copies(split, split.train)
        groups = [rows[~is_known[rows]] for rows in split.validation]
        if not any(map(len, groups)):
            name = next(one.name for one in self.origins if one.in_backbone)
            raise SettingsError(
                f"{name} trained on all the images that could validate. Add some that it never "
                "saw, or start from another model."
            )
        return replace(split, validation=[rows for rows in groups if len(rows)])

    def doubtful_tests(self, holdout: Holdout, split: Split) -> tuple[str, ...]:
        """The test domains that an origin may have trained on, for all that is known."""
        if len(split.test) and any(origin.seen.hashes is None for origin in self.origins):
            return tuple(split.held_out) or (holdout.name,)
        names = {name.casefold() for origin in self.origins for name in origin.seen.domains}
        return tuple(name for name in split.held_out if name.casefold() in names)

    def probe_saw_validation(self, split: Split) -> bool:
        probes = [origin.seen.hashes for origin in self.origins if origin.is_probe]
        if not probes:
            return False
        rows = np.concatenate(split.validation)
        rows = rows[~self._copies(split, split.train)[rows]]
        return any(hashes is None or self._among(hashes)[rows].any() for hashes in probes)

    def inherited(self, split: Split) -> Seen | None:
        """What the run's model will have seen through its origins."""
        if not self.origins:
            return None
        seen = functools.reduce(operator.or_, (origin.seen for origin in self.origins))
        validating = map(bytes, self.index.files["hash"][np.concatenate(split.validation)])
        hashes = (seen.hashes or frozenset()).difference(validating)
        return replace(seen, hashes=hashes, inherited=self.never_validate)

    def _leaked(self, origin: Origin, split: Split) -> Rows:
        tests: Rows = np.concatenate([split.test, split.source_test])
        is_seen = self._among(origin.seen.hashes or frozenset())
        if split.groups is not None:
            return tests[np.isin(split.groups[tests], split.groups[is_seen])]
        is_copy = self._copies(split, [*split.train, *split.validation])
        return tests[is_seen[tests] & ~is_copy[tests]]

    def _copies(self, split: Split, parts: list[Rows]) -> NDArray[np.bool_]:
        """For each row, whether it is a copy of one of these, which DomainBed's split tolerates."""
        if split.is_grouped:
            return np.zeros(len(self.index), bool)
        contents = content_keys(self.index)
        return np.isin(contents, contents[np.concatenate(parts)])

    def _among(self, hashes: frozenset[bytes]) -> NDArray[np.bool_]:
        """For each row of the index."""
        if hashes not in self._masks:
            contents = map(bytes, self.index.files["hash"])
            self._masks[hashes] = np.array([content in hashes for content in contents])
        return self._masks[hashes]

    @functools.cached_property
    def _masks(self) -> dict[frozenset[bytes], NDArray[np.bool_]]:
        return {}
