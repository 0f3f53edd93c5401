"""Cached anchors in a training loop of your own: nothing of `trainer`, and no frozen network.

dccl cache build --dataset Digits --backbone resnet18 --image-size 32
python examples/own_loop.py caches/Digits-resnet18-32px-*
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

from featcache import CachedDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cache", help="a cache's folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=48)
parser.add_argument("--lr", type=float, default=1e-4)
options = parser.parse_args()

torch.manual_seed(0)
rng = np.random.default_rng(0)

data = CachedDataset(options.cache)
*sources, held_out = data.domains
training_rows = np.concatenate([data.rows(domain) for domain in sources])

network = data.backbone()
classifier = torch.nn.Linear(data.embedding_width, len(data.classes), device=data.device)
optimizer = torch.optim.Adam([*network.parameters(), *classifier.parameters()], options.lr)

for step in range(1, options.steps + 1):
    batch = data.batch(rng.choice(training_rows, options.batch_size))
    embedding, maps = network(batch.images)

    fit = F.cross_entropy(classifier(embedding), batch.labels)
    # The anchors say how far the embedding, and each stage's maps, have left the pre-trained ones.
    turn = 1 - F.cosine_similarity(embedding, batch.anchors.embedding).mean()
    drift = torch.cat(batch.anchors.squared_differences(maps)).mean()

    optimizer.zero_grad()
    (fit + 0.1 * turn + 0.1 * drift).backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: cross-entropy {fit.item():.3f}, drift {drift.item():.4f}")

test_rows = data.rows(held_out)
correct = 0
with torch.no_grad():
    for rows in torch.tensor(test_rows).split(options.batch_size):
        images, labels = data.plain(rows)
        correct += int((classifier(network(images).embedding).argmax(dim=1) == labels).sum())
print(f"accuracy on {held_out}, held out: {correct / len(test_rows):.1%}")
