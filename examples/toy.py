"""The DCCL paper's toy: an embedding can be perfect for contrastive learning, yet never transfer.

Points have a label y of -1 or 1. In the first domain x1 is y times a number in (0, 1), and x2 is
y times one in (1, 2). In the second domain the two are swapped.

    python examples/toy.py    # prints the accuracies, and draws toy.png
"""

import numpy as np
from matplotlib.figure import Figure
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


def plot(axes, points, labels, classifier, reach):
    """Points in their class's colour, on the colour of the class that is predicted there."""
    x, y = np.meshgrid(*[np.linspace(-reach, reach, 50)] * 2)
    scores = classifier.decision_function(np.stack([x.ravel(), y.ravel()], axis=1))
    colours = np.array(["tab:blue", "tab:orange"])
    axes.contourf(x, y, scores.reshape(x.shape), [-1e9, 0, 1e9], colors=colours, alpha=0.12)
    for label, colour in zip((-1, 1), colours, strict=True):
        axes.scatter(*points[labels == label][:150].T, s=8, color=colour, label=f"y = {label}")
    axes.set(aspect=1, xticks=[], yticks=[])


domains = {"first": draw(swapped=False), "second": draw(swapped=True)}
embeddings = {"on the circle": (on_circle, 1.3), "in the plane": (unchanged, 2.3)}
figure = Figure((6.4, 5.8), layout="constrained")
for row, (name, (embed, reach)) in zip(figure.subplots(2, 2), embeddings.items(), strict=True):
    # Nearly unregularised, so that the boundary lies in the narrow gap between the classes.
    classifier = LogisticRegression(C=1e9, tol=1e-10, fit_intercept=False)
    classifier.fit(embed(*domains["first"]), domains["first"][1])
    right = {}
    for axes, (domain, (points, labels)) in zip(row, domains.items(), strict=True):
        right[domain] = f"{classifier.score(embed(points, labels), labels):.0%}"
        plot(axes, embed(points, labels), labels, classifier, reach)
        axes.set_title(f"{domain} domain: {right[domain]} right", size="medium")
    row[0].set_ylabel(name)
    print(f"{name}: {right['first']} right on the first domain, {right['second']} on the second")
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig("toy.png", dpi=110)
