"""Each loss against the authors' figures, and against a slow and obvious version."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from featcache.anchors.interface import Anchors
from tests.training.authors import VALUES
from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.generative import GenerativeLoss
from trainer.losses.info_nce import info_nce, random_classmates
from trainer.losses.proxy import positive_alignment, proxy_contrast
from trainer.losses.transformation import Variances, gaussian_transformation

LABELS = torch.tensor([0, 1, 0, 2, 1, 0, 3])
DOMAINS = torch.tensor([0, 0, 0, 1, 1, 1, 1])
CONTRAST = VALUES["supervised_contrast"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def unit_rows(count=7, width=5):
    return F.normalize(torch.randn(count, width), dim=1)


def dot(a, b):
    return float(F.cosine_similarity(a, b, dim=0))


@pytest.mark.parametrize(("temperature", "expected"), CONTRAST["loss_by_temperature"].items())
def test_contrast_is_the_authors(temperature, expected):
    a, b, labels = (torch.tensor(CONTRAST[name]) for name in ("a", "b", "labels"))
    loss = supervised_contrast(a, b, same(labels), float(temperature))
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_self_contrast_is_the_authors():
    a, b = torch.tensor(CONTRAST["a"]), torch.tensor(CONTRAST["b"])
    loss = supervised_contrast(a, b, same(torch.arange(6)), 0.1)
    assert loss.item() == pytest.approx(CONTRAST["self_contrast_loss_at_0_1"], abs=1e-5)


@pytest.mark.parametrize(
    "related", [same(LABELS), same(LABELS) & same(DOMAINS), same(LABELS) & ~same(DOMAINS)]
)
def test_contrast_is_the_obvious_one(related):
    a, b = torch.randn(2, 7, 5)
    rows, by_row = [*a, *b], []
    for i in range(14):
        odds = {j: math.exp(dot(rows[i], rows[j]) / 0.2) for j in range(14) if j != i}
        logs = [math.log(odds[j] / sum(odds.values())) for j in odds if related[i % 7, j % 7]]
        if logs:
            by_row.append(-sum(logs) / len(logs))
    expected = sum(by_row) / len(by_row)
    assert supervised_contrast(a, b, related, 0.2).item() == pytest.approx(expected, rel=1e-5)


def test_contrast_without_positives_is_zero_with_a_finite_gradient():
    a = torch.randn(3, 4, requires_grad=True)
    loss = supervised_contrast(a, torch.randn(3, 4), torch.zeros(3, 3, dtype=torch.bool), 0.1)
    loss.backward()
    assert loss == 0
    assert (a.grad == 0).all()


def test_gt_is_the_authors():
    case = VALUES["gaussian_gt_one_layer_at_initial_variance"]
    tuned, frozen = (torch.tensor(case[name]).flatten(2).mT for name in ("student", "frozen"))
    squares = Anchors(torch.empty(0), [frozen]).squared_differences([tuned])
    loss = gaussian_transformation(squares, Variances([3])())
    assert loss.item() == pytest.approx(case["loss"], abs=1e-4)


@torch.no_grad()
def test_gt_is_the_obvious_one():
    tuned, frozen = ([torch.randn(2, 9, 3), torch.randn(2, 4, 5)] for _ in range(2))
    variances = Variances([3, 5])
    variances.bias.normal_()
    expected = 0
    for ours, theirs, biases in zip(tuned, frozen, variances.bias.split([3, 5]), strict=True):
        for image, position, channel in itertools.product(*map(range, ours.shape)):
            v = math.log1p(math.exp(biases[channel])) + 1e-5
            gap = float(ours[image, position, channel] - theirs[image, position, channel])
            expected += (gap**2 / v + math.log(v)) / 2 / ours.numel()
    squares = Anchors(torch.empty(0), frozen).squared_differences(tuned)
    assert gaussian_transformation(squares, variances()).item() == pytest.approx(expected, rel=1e-5)


def test_info_nce_is_the_obvious_one():
    queries, positives = torch.randn(2, 7, 5)
    expected = 0
    for i, query in enumerate(queries):
        positive = math.exp(dot(query, positives[i]) / 0.1)
        negatives = sum(math.exp(dot(query, queries[j]) / 0.1) for j in range(7) if j != i)
        expected -= math.log(positive / (positive + negatives)) / 7
    assert info_nce(queries, positives, 0.1).item() == pytest.approx(expected, rel=1e-5)


def test_classmates_are_drawn_evenly_from_the_class():
    draws = torch.stack([random_classmates(LABELS) for _ in range(900)])
    assert (LABELS[draws] == LABELS).all()
    assert draws[:, 0].bincount()[[0, 2, 5]].tolist() == pytest.approx([300] * 3, abs=50)


@torch.no_grad()
def test_the_generative_loss_is_the_obvious_one():
    stem, tuned, frozen = torch.randn(2, 9, 2), torch.randn(2, 4, 3), torch.randn(2, 4, 3)
    loss = GenerativeLoss([3])
    for parameter in loss.parameters():
        parameter.normal_()
    torch.manual_seed(1)
    actual = loss([tuned], Anchors(torch.empty(0), [stem, frozen]))

    torch.manual_seed(1)
    noise, deviation = torch.randn(2, 4, 3), loss.variances()[0].sqrt()
    expected = 0
    for at in itertools.product(range(2), range(4)):
        decoded = loss.decoders[0] @ (tuned[at] + deviation * noise[at])
        posterior = torch.distributions.Normal(tuned[at], deviation)
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        expected += float(((frozen[at] - decoded) ** 2 + divergence).sum()) / tuned.numel()
    assert actual.item() == pytest.approx(expected, rel=1e-5)


def test_proxy_contrast_is_the_obvious_one():
    samples, proxies = unit_rows(), unit_rows(4)
    expected = 0
    for sample, label in zip(samples, LABELS, strict=True):
        against = [dot(sample, proxy) for proxy in proxies]
        against += [dot(sample, one) for one in samples[label != LABELS] if dot(sample, one) > 0]
        total = sum(math.exp(12 * similarity) for similarity in against)
        expected -= math.log(math.exp(12 * dot(sample, proxies[label])) / total) / 7
    assert proxy_contrast(samples, proxies, LABELS).item() == pytest.approx(expected, rel=1e-5)


def test_positive_alignment_is_the_obvious_one():
    samples = unit_rows()
    pairs = [(i, j) for i, j in itertools.combinations(range(7), 2) if LABELS[i] == LABELS[j]]
    expected = math.log(1 + sum(math.exp(-12 * dot(samples[i], samples[j])) for i, j in pairs)) / 12
    assert positive_alignment(samples, LABELS).item() == pytest.approx(expected, rel=1e-5)
