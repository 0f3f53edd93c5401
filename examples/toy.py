"""The DCCL paper's toy: an embedding can be perfect for contrastive learning, yet never transfer.

Points have a label y of -1 or 1. In the first domain x1 is y times a number in (0, 1), and x2 is
y times one in (1, 2). In the second domain the two are swapped.

    python examples/toy.py
"""

import numpy as np
from sklearn.linear_model import LogisticRegression

rng = np.random.default_rng(0)


def draw(swapped, count=2000):
    labels = rng.choice([-1, 1], count)
    points = labels[:, None] * rng.uniform([0, 1], [1, 2], (count, 2))
    return (points[:, ::-1] if swapped else points), labels


def on_circle(points, labels):
    """The first domain covers the circle evenly, each class on a half of its own."""
    angles = (points[:, 0] - labels) * np.pi
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def unchanged(points, labels):
    return points


first, second = draw(swapped=False), draw(swapped=True)
for name, embed in (("on the circle", on_circle), ("in the plane", unchanged)):
    # Nearly unregularised, so that the boundary lies in the narrow gap between the classes.
    classifier = LogisticRegression(C=1e9, tol=1e-10, fit_intercept=False)
    classifier.fit(embed(*first), first[1])
    seen, unseen = (classifier.score(embed(*domain), domain[1]) for domain in (first, second))
    print(f"{name}: {seen:.0%} right on the first domain, {unseen:.0%} on the second")
