"""What a model trained on, so that it is never unwittingly scored on the same."""

import base64
from dataclasses import dataclass
from typing import Self

import numpy as np

from featcache.datasets.index import FILE_FACTS, Index
from trainer.data.splits import Split
from trainer.runs.folder import Record


@dataclass(frozen=True)
class Seen:
    hashes: frozenset[bytes]  # of the files' bytes
    domains: frozenset[str]

    @classmethod
    def of(cls, index: Index, split: Split) -> Self:
        rows = np.concatenate(split.train)
        domains = (index.domains[number] for number in np.unique(index.domain_ids[rows]))
        return cls(frozenset(map(bytes, index.files["hash"][rows])), frozenset(domains))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        hashes = np.frombuffer(base64.b64decode(record["hashes"]), FILE_FACTS["hash"])
        return cls(frozenset(map(bytes, hashes)), frozenset(record["domains"]))

    def as_record(self) -> Record:
        hashes = base64.b64encode(b"".join(sorted(self.hashes))).decode()
        return {"hashes": hashes, "domains": sorted(self.domains)}

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.hashes | other.hashes, self.domains | other.domains)


def trained_domains(seen: Seen | None, record: Record) -> frozenset[str] | None:
    """The first release's models do not say, but its runs trained on all that they could."""
    if seen:
        return seen.domains
    return frozenset(record["domains"]) - {record["test_domain"]} if "domains" in record else None
