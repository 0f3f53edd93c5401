"""The last blocks against the probe, on the 360 photos of the manual's page for one's own.

    OMP_NUM_THREADS=1 python -m benchmarks.few_photos CACHE --work FOLDER

The cache is of all PACS, with `--tune-last`. The photos are drawn from its images, and get a cache
like it. A site has only 90 photos, so each model is also scored on fresh ones, from stored tokens.
"""

import argparse
import random
import shutil
import statistics
from pathlib import Path

import numpy as np

from benchmarks.figures import keep
from featcache.cache.build.builder import build_cache
from featcache.cache.reader import Cache, open_cache
from featcache.device.runtime import Runtime
from featcache.device.transfer import TablePlacement
from featcache.settings import BuildSettings
from featcache.stores.table import Rows
from trainer import TrainSettings, train
from trainer.data.token_batches import StoredTokens
from trainer.engine.linear import Examples
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record

SITES = {
    "photo": "camera",
    "cartoon": "cartoons",
    "art_painting": "paintings",
    "sketch": "sketches",
}
CLASSES = ("elephant", "giraffe", "guitar", "horse", "house", "person")  # dogs stay unknown
OWN, FRESH = 15, 60  # of each class at each site


def draw(whole: Cache, photos: Path) -> dict[str, Rows]:
    """Fills the folder, and gives the rows of each site's fresh photos."""
    index, own_draw, fresh_draw = whole.index, random.Random(0), random.Random(1)
    fresh: dict[str, list[int]] = {site: [] for site in SITES.values()}
    for domain, site in SITES.items():
        in_domain = index.domain_ids == index.domains.index(domain)
        for name in CLASSES:
            rows = np.flatnonzero(in_domain & (index.labels == index.classes.index(name))).tolist()
            own = own_draw.sample(rows, OWN)
            (photos / site / name).mkdir(parents=True, exist_ok=True)
            for row in own:
                shutil.copy(index.root / index.paths[row], photos / site / name)
            fresh[site] += fresh_draw.sample([row for row in rows if row not in own], FRESH)
    return {site: np.sort(rows) for site, rows in fresh.items()}


def scores(run: Record, whole: Cache, fresh: dict[str, Rows]) -> dict[str, float]:
    model, index = load_model(Path(run["path"]), UseSettings(device="cpu")), whole.index
    tokens = StoredTokens(whole, TablePlacement(model.runtime.device))
    examples = Examples(whole.embeddings, index, model.runtime.device)

    def accuracy(rows: Rows) -> float:
        if model.tokens:
            logits = model.from_tokens.answers(tokens.plain, rows, index.domain_ids[rows]).logits
        else:
            logits = examples.logits(model.network.classifier, rows)
        answers = np.array(model.classes)[logits.argmax(dim=1)]
        return float(np.mean(answers == np.array(index.classes)[index.labels[rows]]))

    by_site = {site: accuracy(rows) for site, rows in fresh.items()}
    return {
        "validation": run["val_accuracy"],
        "test": run["test_accuracy"],
        "fresh_held_out": by_site.pop(run["test_domain"]),
        "fresh_sources": statistics.fmean(by_site.values()),
        "seconds": run["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="for photos, caches and runs")
    given = parser.parse_args()
    whole, photos = open_cache(given.cache), given.work / "photos"
    fresh = draw(whole, photos)
    like = {name: getattr(whole.identity, name) for name in ("backbone", "image_size", "tune_last")}
    place = {"dataset": str(photos), "cache_dir": given.work / "caches", "device": "cpu"}
    weights = whole.manifest.origin.weights_file
    cache = build_cache(BuildSettings(**place, **like, weights=weights, views=0)).path
    figures: Record = dict(like)
    for algorithm in ("probe", "swad"):
        runs = train(
            TrainSettings(algorithm=algorithm, cache=cache, out=given.work / "runs", device="cpu")
        )
        by_site = {run["test_domain"]: scores(run, whole, fresh) for run in runs}
        lines = list(by_site.values())
        mean = {name: statistics.fmean(line[name] for line in lines) for name in lines[0]}
        figures[algorithm] = by_site | {"mean": mean}
    keep("few_photos", figures, Runtime.choose("cpu"))


if __name__ == "__main__":
    main()
