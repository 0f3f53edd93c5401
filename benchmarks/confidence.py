"""Calibration and unknowns on PACS, with sketch held out and its first class left out of training.

python -m benchmarks.confidence --dataset PACS_FOLDER --work FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from benchmarks.figures import keep
from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from trainer import TrainSettings, train
from trainer.data.splits import LEAVE_ONE_OUT, Splits
from trainer.models.calibration import calibration_errors
from trainer.models.images import images_for
from trainer.models.loader import load_model
from trainer.models.predict import with_threshold
from trainer.models.settings import UseSettings

HELD_OUT, LEFT_OUT, RATE = "sketch", "dog", 0.05
NETWORK = {"backbone": "resnet18", "image_size": 112}
SMALL_RECIPE = {"algorithm": "swad", "batch_size": 16, "steps": 300, "eval_every": 25}
NEIGHBOURS = (1, 10, 50)


def without_the_class(dataset, work):
    folder = work / f"PACS-without-{LEFT_OUT}"
    for place in dataset.resolve().glob("*/*/"):
        link = folder / place.parent.name / place.name
        if place.name != LEFT_OUT and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(place)
    return folder


def auroc(known, unknown):
    return roc_auc_score([1] * len(known) + [0] * len(unknown), torch.cat([known, unknown]))


@torch.no_grad()
def measure(run, dataset):
    settings = UseSettings(device="cpu")
    model, threshold = with_threshold(load_model(Path(run["path"]), settings), settings, RATE)
    calibration = model.calibration
    own, whole = images_for(model, settings), images_for(model, UseSettings(dataset=str(dataset)))
    # The left-out class is divided as it would have been, had it been there.
    split = Splits(whole.index, LEAVE_ONE_OUT, run["seed"]).holding_out(HELD_OUT)
    left_out = np.flatnonzero(whole.index.labels == whole.index.classes.index(LEFT_OUT))

    def embed(images, rows):
        return model.embeddings(images.pixels, rows, images.index.domain_ids[rows])

    figures = {"temperature": calibration.temperature}
    for part in ("validation", "test"):
        rows = np.sort(np.hstack(getattr(own.split, part)))
        others = np.intersect1d(np.hstack(getattr(split, part)), left_out)
        embeddings = embed(own, rows), embed(whole, others)
        logits, unknown_logits = map(model.network.classifier, embeddings)
        labels = torch.from_numpy(own.index.labels[rows]).long()
        known, unknown = logits.amax(dim=1), unknown_logits.amax(dim=1)
        figures[part] = {
            "known_images": len(rows),
            "unknown_images": len(others),
            "accuracy": (logits.argmax(dim=1) == labels).double().mean().item(),
            **calibration_errors(calibration, logits, labels),
            "auroc": auroc(known, unknown),
            "known_rejected": (known < threshold).double().mean().item(),
            "unknown_rejected": (unknown < threshold).double().mean().item(),
        }
        if part == "validation":  # the two scores are never compared on the held-out domain
            trained = F.normalize(embed(own, np.sort(np.hstack(own.split.train))))
            nearest = [
                (F.normalize(group) @ trained.T).topk(max(NEIGHBOURS))[0] for group in embeddings
            ]
            figures[part]["auroc_by_distance_to_neighbour"] = {
                k: auroc(*(cosines[:, k - 1] for cosines in nearest)) for k in NEIGHBOURS
            }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="for its cache and runs")
    given = parser.parse_args()
    data = NETWORK | {"dataset": str(without_the_class(given.dataset, given.work)), "device": "cpu"}
    cache = build_cache(BuildSettings(**data, views=0, cache_dir=given.work / "caches")).path
    shared = data | {"test_domain": HELD_OUT, "out": given.work / "runs"}
    kinds = {"probe": {"algorithm": "probe", "cache": cache}, "swad": SMALL_RECIPE}
    runs = {name: train(TrainSettings(**shared, **own))[0] for name, own in kinds.items()}
    figures = {name: measure(run, given.dataset) for name, run in runs.items()}
    keep(
        "confidence", NETWORK | {"held_out": HELD_OUT, "left_out": LEFT_OUT, "rate": RATE} | figures
    )


if __name__ == "__main__":
    main()
