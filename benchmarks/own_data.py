"""The defaults for one's own photos, on PACS: bursts, a rare class, wrong labels and a new site.

python -m benchmarks.own_data --dataset PACS_FOLDER --work FOLDER
"""

import argparse
import dataclasses
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.figures import as_json, keep
from featcache.cache.build.builder import build_cache
from featcache.cache.reader import open_cache
from featcache.datasets.groups import groups_of
from featcache.datasets.indexer import index_dataset, read_thumbnails
from featcache.datasets.own_split import marks_of
from featcache.datasets.sources import list_dataset
from featcache.settings import BuildSettings
from trainer import TrainSettings, train
from trainer.analyses.audit.copies import near_copies
from trainer.analyses.audit.findings import Findings
from trainer.analyses.audit.suspects import judge_labels
from trainer.data.grouped import GroupedSplits
from trainer.data.splits import ALL_DOMAINS, DOMAINBED, GROUPED, LEAVE_ONE_OUT, holdouts
from trainer.engine.linear import Examples
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings

LARGE = {"backbone": "vit_small_patch14_dinov2.lvd142m", "image_size": 224}
# The large network is nearly always right at a known site, which would hide a leak.
SMALL = {"backbone": "resnet18", "image_size": 112}
SCENES, FRESH, FRAMES = 4, 20, 4  # the first two of each class and domain
SHIFTS = (0.01, 0.03)  # between frames, at most, as a share of the side
NOISE, QUALITY = 3, 85  # grey levels; of a JPEG
ANIMALS, HOUSES = 180, 9
SAMPLE, PLANTED = 1000, 30
CPU = torch.device("cpu")


class Bench:
    def __init__(self, dataset, work, cache):
        self.work = work.resolve()
        self.index = index = open_cache(cache).index if cache else _indexed(dataset)
        self.files = [dataset.resolve() / path for path in index.paths]
        self.domains = np.array(index.domains)[index.domain_ids]
        self.labels = np.array(index.classes)[index.labels]
        self.dataset, self._whole = dataset, cache and open_cache(cache)
        # The fresh photos are the same for all seeds, and never train.
        self.fresh = self.of_each_cell(np.arange(len(index)), FRESH, np.random.default_rng(0))
        self.others = np.setdiff1d(np.arange(len(index)), self.fresh)

    @property
    def whole(self):
        """All of PACS by the large network. The caches of samples copy their rows from it."""
        self._whole = self._whole or self.cached(self.dataset, LARGE)
        link = self.work / "caches" / self._whole.path.name
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self._whole.path.resolve())
        return self._whole

    def of_each_cell(self, rows, count, rng):
        cells = (self.index.domain_ids * len(self.index.classes) + self.index.labels)[rows]
        drawn = [rng.choice(rows[cells == cell], count, replace=False) for cell in np.unique(cells)]
        return np.concatenate(drawn)

    def sample(self, rng):
        """Equally many of each domain."""
        domains = [np.flatnonzero(self.domains == name) for name in self.index.domains]
        each = SAMPLE // len(domains)
        return np.sort(np.concatenate([rng.choice(rows, each, replace=False) for rows in domains]))

    def linked(self, name, rows, labels):
        """A dataset of these images, each named by its row."""
        for row, label in zip(rows, labels, strict=True):
            link = self.work / name / self.domains[row] / label / f"{row}{self.files[row].suffix}"
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.files[row])
        return self.work / name

    def shot(self, name, rows, frames, shift, rng):
        """A dataset of so many frames of each image. Its sites are not named as PACS's are."""
        for row in rows:
            folder = self.work / name / f"site-{self.domains[row]}" / self.labels[row]
            folder.mkdir(parents=True, exist_ok=True)
            with Image.open(self.files[row]) as image:
                for number in range(frames):
                    _frame(image, shift, rng).save(folder / f"{row}-{number}.jpg", quality=QUALITY)
        return self.work / name

    def cached(self, dataset, network):
        place = {"dataset": str(dataset), "cache_dir": self.work / "caches", "device": "cpu"}
        return open_cache(build_cache(BuildSettings(**place, **network, views=0)).path)

    def probes(self, cache, **flags):
        """Each run's result, with its model."""
        runs = train(_probe(cache, out=self.work / "runs", **flags))
        return [(run, load_model(Path(run["path"]), UseSettings(device="cpu"))) for run in runs]


def _indexed(dataset):
    return index_dataset(list_dataset(str(dataset), Path()))


def _probe(cache, **flags):
    return TrainSettings(algorithm="probe", cache=cache.path, device="cpu", **flags)


def _frame(image, shift, rng):
    margins = np.array(image.size) * max(SHIFTS)
    left, top = rng.uniform(0, shift, 2) * image.size
    width, height = (image.size - np.ceil(margins)).astype(int).tolist()
    box = (left, top, left + width, top + height)
    pixels = np.asarray(image.convert("RGB").resize((width, height), box=box))
    noisy = pixels + NOISE * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def _logits(model, cache, rows):
    return Examples(cache.embeddings, cache.index, CPU).logits(model.network.classifier, rows)


def _accuracy(model, cache, rows, labels):
    answers = np.array(model.classes)[_logits(model, cache, rows).argmax(dim=1)]
    return float(np.mean(answers == labels))


def _with_means(lines):
    means = {name: statistics.fmean(line[name] for line in lines) for name in lines[0]}
    return means | {"by_seed": {name: [line[name] for line in lines] for name in lines[0]}}


def _fresh(bench):
    """Their cache, and the name of each one's class."""
    photos = bench.shot("fresh", bench.fresh, 1, max(SHIFTS), np.random.default_rng(0))
    cache = bench.cached(photos, SMALL)
    return cache, np.array(cache.index.classes)[cache.index.labels]


def bursts(bench, seeds):
    fresh, labels = _fresh(bench)
    figures = {"scenes": len(bench.fresh) // FRESH * SCENES, "fresh_photos": len(labels)}
    for shift in SHIFTS:
        lines = {GROUPED: [], DOMAINBED: []}
        for seed in seeds:
            rng = np.random.default_rng(seed)
            scenes = bench.of_each_cell(bench.others, SCENES, rng)
            photos = bench.shot(f"bursts-{shift}-{seed}", scenes, FRAMES, shift, rng)
            cache = bench.cached(photos, SMALL)
            for split, of_split in lines.items():
                [(run, model)] = bench.probes(cache, protocol=ALL_DOMAINS, split=split, seed=seed)
                true = _accuracy(model, fresh, np.arange(len(labels)), labels)
                stated = run["val_accuracy"]
                of_split.append({"validation": stated, "fresh": true, "gap": stated - true})
            lines[GROUPED][-1]["groups"] = len(groups_of(cache.index).keys)
        figures[f"shift_{shift}"] = {split: _with_means(own) for split, own in lines.items()}
    return SMALL | figures


def rare_class(bench, seeds):
    fresh, labels = _fresh(bench)
    houses = np.flatnonzero(labels == "house")
    is_animal = np.isin(labels, kinds := ["dog", "elephant", "giraffe", "horse"])
    lines = {GROUPED: [], DOMAINBED: []}
    for seed in seeds:
        rng, others = np.random.default_rng(seed), bench.others
        rows = [
            *rng.choice(others[np.isin(bench.labels[others], kinds)], ANIMALS, replace=False),
            *rng.choice(others[bench.labels[others] == "house"], HOUSES, replace=False),
        ]
        photos = bench.linked(f"rare-{seed}", rows, ["animal"] * ANIMALS + ["house"] * HOUSES)
        cache = bench.cached(photos, SMALL)
        for split, of_split in lines.items():
            [(_, model)] = bench.probes(cache, protocol=ALL_DOMAINS, split=split, seed=seed)
            of_split.append(
                {
                    "houses_found": _accuracy(model, fresh, houses, "house"),
                    "animals_found": _accuracy(model, fresh, np.flatnonzero(is_animal), "animal"),
                }
            )
    counts = {"fresh_houses": len(houses), "fresh_animals": int(is_animal.sum())}
    return SMALL | counts | {split: _with_means(own) for split, own in lines.items()}


def wrong_labels(bench, seeds):
    classes, lines = np.array(bench.whole.index.classes), []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        rows = bench.sample(rng)
        labels, planted = bench.index.labels[rows], rng.choice(SAMPLE, PLANTED, replace=False)
        labels[planted] = (labels[planted] + rng.integers(1, len(classes), PLANTED)) % len(classes)
        cache = bench.cached(bench.linked(f"planted-{seed}", rows, classes[labels]), LARGE)
        suspects = Findings.of(_probe(cache)).record["suspects"]
        is_planted = np.isin([int(Path(found["path"]).stem) for found in suspects], rows[planted])
        lines.append(
            {
                "suspects": len(suspects),
                "among_as_many": is_planted[:PLANTED].sum() / PLANTED,
                "among_twice_as_many": is_planted[: 2 * PLANTED].sum() / PLANTED,
            }
        )
    return LARGE | {"images": SAMPLE, "planted": PLANTED} | _with_means(lines)


def new_site(bench, seeds):
    """A probe learns from three domains of a sample, and is estimated on all of the fourth."""
    whole, lines = bench.whole, {domain: [] for domain in bench.index.domains}
    for seed in seeds:
        rows = bench.sample(np.random.default_rng(seed))
        cache = bench.cached(bench.linked(f"sample-{seed}", rows, bench.labels[rows]), LARGE)
        for run, model in bench.probes(cache, split=GROUPED, seed=seed):
            site = np.flatnonzero(bench.domains == run["test_domain"])
            true = _accuracy(model, whole, site, bench.labels[site])
            estimate = model.calibration.estimated_accuracy(_logits(model, whole, site))
            lines[run["test_domain"]].append(
                {
                    "validation": run["val_accuracy"],
                    "estimate": estimate,
                    "true": true,
                    "validation_error": abs(run["val_accuracy"] - true),
                    "estimate_error": abs(estimate - true),
                }
            )
    by_domain = {domain: _with_means(own) for domain, own in lines.items()}
    errors = {
        name: statistics.fmean(means[name] for means in by_domain.values())
        for name in ("validation_error", "estimate_error")
    }
    return LARGE | {"images": SAMPLE} | errors | {"by_domain": by_domain}


def scaling(bench, seeds):
    """Without decoding, which is linear: a cache of one's own photos holds the thumbnails."""
    whole = bench.whole
    index = dataclasses.replace(whole.index, root=bench.dataset.resolve())
    index = dataclasses.replace(index, thumbnails=read_thumbnails(index))
    lines = []
    for seed in seeds:
        rows = bench.sample(np.random.default_rng(seed))
        cache = bench.cached(bench.linked(f"sample-{seed}", rows, bench.labels[rows]), LARGE)
        order = [int(Path(path).stem) for path in cache.index.paths]
        sample = dataclasses.replace(cache.index, thumbnails=index.thumbnails[order])
        if not lines:
            _split_and_audit(sample, cache, seed)  # which pays for the imports
        small, large = _split_and_audit(sample, cache, seed), _split_and_audit(index, whole, seed)
        lines.append({"sample_seconds": small, "whole_seconds": large, "ratio": large / small})
    return LARGE | {"images": [SAMPLE, len(index)]} | _with_means(lines)


def _split_and_audit(index, cache, seed):
    """Its CPU time."""
    started = time.process_time()
    groups = groups_of(index)
    splits = GroupedSplits(index, groups, marks_of(index), seed)
    for holdout in holdouts(index, LEAVE_ONE_OUT, (), ()):
        splits.of(holdout)
    near_copies(index, cache.embeddings)
    judge_labels(Examples(cache.embeddings, index, CPU), groups.numbers)
    return time.process_time() - started


PARTS = {part.__name__: part for part in (bursts, rare_class, wrong_labels, new_site, scaling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="for datasets, caches and runs")
    parser.add_argument("--cache", type=Path, help=f"a finished one of all PACS, with {LARGE}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--only", choices=PARTS, nargs="+", help="print these, and keep nothing")
    given = parser.parse_args()
    bench = Bench(given.dataset, given.work, given.cache)
    figures = {name: PARTS[name](bench, given.seeds) for name in given.only or PARTS}
    if given.only:
        sys.stdout.write(as_json(figures))
    else:
        keep("own_data", {"seeds": given.seeds} | figures)


if __name__ == "__main__":
    main()
