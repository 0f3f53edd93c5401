"""Other ways to fit a probe, each with the penalty that source validation chooses.

    OMP_NUM_THREADS=1 python -m benchmarks.probe_variants CACHE

The cache is of a ViT, with `--tune-last 3`. Each penalty's test accuracy is an oracle: it explains,
and chooses nothing.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch

from benchmarks.figures import keep
from featcache.cache.freshness import network_of
from featcache.cache.outputs import dequantized
from featcache.cache.reader import Cache, open_cache
from featcache.device.runtime import Runtime
from trainer.data.splits import LEAVE_ONE_OUT, Split, Splits
from trainer.engine.linear import PENALTIES, Embeddings, Examples, Regression

FEW = 800  # training images of each source
BATCH = 16


@torch.no_grad()
def wide_embeddings(cache: Cache, runtime: Runtime) -> np.ndarray:
    """ERM++'s: the class tokens of the last blocks and of the one below, and the mean patch."""
    network, pieces = network_of(cache, None).network, []
    for start in range(0, len(cache), BATCH):
        rows = np.arange(start, min(start + BATCH, len(cache)))
        tokens = dequantized(*map(torch.from_numpy, cache.tokens(rows)))
        parts = [network.norm(tokens[:, 0])]
        for block in network.blocks[-cache.identity.tune_last :]:
            with runtime.autocast():
                tokens = block(tokens)
            parts.append(network.norm(tokens[:, 0]))
        parts.append(network.norm(tokens[:, network.num_prefix_tokens :]).mean(dim=1))
        pieces.append(torch.cat(parts, dim=1).numpy())
    return np.concatenate(pieces)


def by_penalty(examples: Examples, split: Split, variant: str) -> list[tuple[float, float]]:
    """The validation and the test accuracy, in percent."""
    groups = [group[:FEW] for group in split.train] if variant == "few" else split.train
    weights = None
    if variant == "equal_sources":
        shares = [np.full(len(group), 1 / len(group) / len(groups)) for group in groups]
        weights = np.concatenate(shares).astype(np.float32)[:, None]
    centred = variant != "not_centred"
    regression = Regression(examples, np.concatenate(groups), centred=centred, weights=weights)
    standardised, scores = regression.zeros(len(examples.index.classes)), []
    for penalty in PENALTIES:
        regression.fit(standardised, penalty, tolerance_change=1e-6, history_size=10)
        classifier = regression.zeros(standardised.out_features)
        classifier.load_state_dict(standardised.state_dict())
        regression.unstandardise(classifier)
        *validation, test = (
            100 * examples.score(classifier, rows).accuracy
            for rows in (*split.validation, split.test)
        )
        scores.append((statistics.fmean(validation), test))
    return scores


def measure(cache: Cache, embeddings: Embeddings, variant: str) -> dict[str, object]:
    examples = Examples(embeddings, cache.index, torch.device("cpu"))
    splits = Splits(cache.index, LEAVE_ONE_OUT, seed=0)
    scores = np.array(
        [by_penalty(examples, splits.holding_out(name), variant) for name in cache.index.domains]
    )
    best = scores[:, :, 0].argmax(axis=1)
    validation, test = scores[np.arange(len(best)), best].mean(axis=0).tolist()
    return {
        "validation": validation,
        "test": test,
        "chosen_penalties": [PENALTIES[place] for place in best],
        "validation_by_penalty": scores[:, :, 0].mean(axis=0).tolist(),
        "oracle_test_by_penalty": scores[:, :, 1].mean(axis=0).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    cache, runtime = open_cache(parser.parse_args().cache), Runtime.choose("cpu")
    variants = ("ours", "not_centred", "equal_sources", "few")
    figures = {variant: measure(cache, cache.embeddings, variant) for variant in variants}
    wide = wide_embeddings(cache, runtime)
    figures["wide"] = measure(cache, lambda rows: wide[rows], "wide")
    keep("probe_variants", {"penalties": PENALTIES, "variants": figures}, runtime)


if __name__ == "__main__":
    main()
