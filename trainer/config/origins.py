"""The models of ours that a run builds on, and what each of them trained on."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from featcache.backbones.description import LOCAL, full_name, split_source, timm_name
from featcache.backbones.metadata import weights_metadata
from featcache.cache.reader import Cache
from featcache.datasets.index import Index
from featcache.errors import SettingsError
from trainer.config.networks import Networks
from trainer.config.start import first_weights
from trainer.config.teacher import Teacher
from trainer.data.splits import recorded_split, recorded_tests
from trainer.method_table import PROBE
from trainer.models.files import EXPORT_CONFIG, seen_from_record
from trainer.models.model import Model, Seen
from trainer.runs.folder import Record, RunError, RunFolder


@dataclass(frozen=True)
class Origin:
    name: str  # as the subject of a sentence
    seen: Seen
    is_probe: bool = False

    @property
    def in_backbone(self) -> frozenset[bytes]:
        """The hashes of the images that trained more than a probe's classifier."""
        return self.seen.inherited if self.is_probe else self.seen.hashes or frozenset()


def origins_of(
    start: Model | None, networks: Networks, teacher: Teacher | None, images: Index
) -> list[Origin]:
    """`images` may tell what a model of the first release trained on, since it does not say."""
    origins = []
    if start:
        seen = start.seen if start.seen.hashes is not None else _unrecorded(start.record, images)
        is_probe = start.record.get("algorithm") == PROBE
        origins.append(Origin("The model of --init", seen, is_probe))
    for name, backbone, weights, kept in _networks(start, networks, teacher):
        metadata = kept or weights_metadata(backbone, weights)
        record = _record_beside(backbone, weights)
        if metadata is None and record is None:
            continue
        seen = _recorded(name, metadata) or _unrecorded(record or {}, images)
        seen = replace(seen, negatives=False)  # only a warm start passes on how it read TIFFs
        origins.append(Origin(name, seen, (record or {}).get("algorithm") == PROBE))
    return origins


def _networks(
    start: Model | None, networks: Networks, teacher: Teacher | None
) -> Iterator[tuple[str, str, Path | None, str | None]]:
    """What to call each network that plays a part, its name, its file, and what a cache kept."""

    def of_file(flag: str, backbone: str, file: Path | None) -> tuple[str, str, Path | None, None]:
        return f"The model of {f'{flag} {file}' if file else backbone}", backbone, file, None

    def of_cache(role: str, cache: Cache) -> tuple[str, str, Path | None, str | None]:
        manifest = cache.manifest
        file = Path(manifest.origin.weights_file) if manifest.origin.weights_file else None
        name = f"The model behind the {role} {cache.path}"
        return name, manifest.identity.backbone, file, manifest.weights_metadata

    cache, anchor = networks.cache, networks.anchor_backbone
    if networks.weights or anchor or not cache:
        yield of_file("--weights", networks.backbone, networks.weights)
    if anchor and (networks.anchor_weights or not cache):
        yield of_file("--anchor-weights", anchor, networks.anchor_weights)
    began_from = start.record.get("weights_hash") if start else None
    # Any other cache gives a warm start only its pixels.
    if cache and (networks.needs_pretrained or cache.identity.weights == began_from):
        yield of_cache("cache", cache)
    if teacher:
        yield of_cache("teacher", teacher.cache)
    if start and (file := first_weights(start)):
        yield "The model that --init began from", start.network.backbone.name, file, None


def _recorded(name: str, metadata: str | None) -> Seen | None:
    try:
        record = json.loads(metadata or "{}").get("seen")
        return seen_from_record(record) if record else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingsError(
            f"{name} has a damaged list of the images that it trained on. Copy its file again."
        ) from error


def _record_beside(backbone: str, weights: Path | None) -> Record | None:
    """That of the run or the export whose own weights these are."""
    source, place = split_source(timm_name(full_name(backbone)))
    folder = RunFolder(weights.parent if weights else Path(place))
    if weights != folder.model and (weights or source != LOCAL):
        return None
    with suppress(RunError, OSError, ValueError, KeyError, TypeError, AttributeError):
        if folder.is_finished:
            return folder.read_result()
        ours = json.loads((folder.path / EXPORT_CONFIG).read_bytes())["dccl"]
        return dict(ours.get("training", {}))
    return None


def _unrecorded(record: Record, images: Index) -> Seen:
    if "recipe" in record and record.get("images_hash") == images.fingerprint:
        return Seen.of(images, recorded_split(images, record))
    return Seen(None, frozenset(record.get("domains", ())) - set(recorded_tests(record)))
