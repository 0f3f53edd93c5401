"""How far GT from stored sketches falls below the exact GT, as training reuses their signs.

    python -m benchmarks.sketch_reuse --dataset PACS

Trains DCCL from a cache on very few images, so that each sketch is used often. Now and then it
takes GT's squared-difference term over all their stored views in three ways: from the stored
sketches, from sketches with signs that training never saw, and from whole maps.
"""

import argparse
import copy
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.figures import keep
from featcache.anchors.interface import Anchors
from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from featcache.sketch import sketch
from featcache.views.renderer import render
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.engine.assembly import assemble
from trainer.engine.encoder import Encoder

IMAGES_A_DOMAIN = 35
BATCH_SIZE = 5
USES = (5, 10, 20, 30, 40)


@torch.no_grad()
def shares_of_exact(learner, frozen, batches):
    totals = torch.zeros(3)
    variances = learner.method.variances()
    for rows in batches.groups:
        fetched = batches.anchors.fetch(rows, np.zeros(len(rows), np.uint64))
        canvases = batches.pixels(rows)
        images = render(canvases, fetched.views, batches.image_size)
        exact, stored = Anchors(*frozen(images)), batches.anchors.anchors(fetched, images)
        seeds, probes = stored.sketch_seeds + 1, stored.taps[0].shape[2] - 1
        sketches = [sketch(maps, seeds, layer, probes) for layer, maps in enumerate(exact.taps)]
        unseen = Anchors(exact.embedding, sketches, seeds)

        tuned = learner.encode(images).maps
        for way, anchors in enumerate((stored, unseen, exact)):
            pairs = zip(anchors.squared_differences(tuned), variances, strict=True)
            totals[way] += sum((squares / variance).mean().item() for squares, variance in pairs)
    return dict(zip(("stored_signs", "unseen_signs"), (totals / totals[2]).tolist(), strict=False))


def measure(dataset, cache_dir):
    network = {"backbone": "resnet18", "image_size": 112}
    cache = build_cache(
        BuildSettings(dataset=dataset, cache_dir=cache_dir, views=1, **network)
    ).path
    spec = resolve(TrainSettings(cache=cache, batch_size=BATCH_SIZE, w_gt=0.05))[-1]
    few = [rows[:IMAGES_A_DOMAIN] for rows in spec.split.train]
    spec = dataclasses.replace(spec, split=dataclasses.replace(spec.split, train=few))
    learner, batches = assemble(spec)
    frozen = Encoder(copy.deepcopy(learner.backbone), learner.runtime)

    steps_a_use, by_uses = IMAGES_A_DOMAIN // BATCH_SIZE, {}
    for step, batch in enumerate(batches.stream(range(1, USES[-1] * steps_a_use + 1)), 1):
        learner.step(batch)
        if (uses := step / steps_a_use) in USES:
            by_uses[int(uses)] = shares_of_exact(learner, frozen, batches)
            print(f"{uses:.0f} uses: {by_uses[int(uses)]}", flush=True)

    runtime = spec.runtime
    figures = {"precision": runtime.precision, "dataset": spec.index.name, "by_uses": by_uses}
    keep("sketch_reuse", figures, runtime)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args().dataset, Path(folder))


if __name__ == "__main__":
    main()
