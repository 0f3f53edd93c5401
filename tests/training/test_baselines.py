"""Each baseline and variant against worked values, and against a slow and obvious version.

Where the backbone does not matter, the "images" are the embeddings themselves.
"""

import copy
import itertools
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Features, load_backbone
from featcache.backbones.description import Shapes
from featcache.device.runtime import Runtime
from featcache.errors import SettingsError
from tests.training.method_cases import CASES
from trainer import Batch, Optimizers, Sizes, TrainSettings
from trainer.config.objective import resolve_objective
from trainer.engine.encoder import Encoder
from trainer.losses.generative import divergence
from trainer.method_table import METHODS
from trainer.methods import sampling
from trainer.methods.base import built, optimizers_of
from trainer.methods.baselines import (
    comen,
    dmg,
    eisnet,
    er,
    mixstyle,
    mixup,
    padain,
    sagnet,
    selfreg,
)
from trainer.methods.baselines.coral import Coral
from trainer.methods.baselines.mmd import Mmd
from trainer.methods.registry import find_method
from trainer.methods.spaces import drawn
from trainer.methods.variants import hfvae, introvae, swav

SOURCES, EACH, WIDTH, CLASSES = 3, 4, 8, 3
LABELS = torch.tensor([0, 1, 0, 2, 1, 1, 0, 1, 2, 0, 2, 2])
OF_SOURCE = [slice(EACH * source, EACH * (source + 1)) for source in range(SOURCES)]
PAIRS = list(itertools.combinations(range(SOURCES), 2))
STAGES = ("maxpool", "layer1", "layer2", "layer3", "layer4")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def near(found, expected):
    found, expected = (torch.as_tensor(one).detach().float() for one in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def recipe_of(name, **values):
    return resolve_objective(TrainSettings(dataset="any", algorithm=name, options=values)).recipe


def made(name, *, width=WIDTH, classes=CLASSES, sources=SOURCES, **values):
    shapes = Shapes(dict.fromkeys(STAGES, 2), width, True)
    sizes = Sizes(classes, shapes, shapes, tuple("abcd"[:sources]))
    return find_method(name).method(recipe_of(name, **values), sizes)


class Flat(nn.Linear):
    """A backbone of one matrix, which starts as the identity, and its own `encode`."""

    def __init__(self, width=WIDTH):
        super().__init__(width, width, bias=False)
        nn.init.eye_(self.weight)

    backbone = property(lambda self: self)
    autocast = nullcontext

    def forward(self, rows):
        return Features(super().forward(rows), [])

    def each(self, views):
        return [self(rows) for rows in views]


def batch_of(*views, labels=LABELS, sources=SOURCES, step=0):
    labels = torch.as_tensor(labels)
    return Batch(labels, labels, [torch.as_tensor(one) for one in views], None, step, sources)


def rows():
    return torch.randn(SOURCES * EACH, WIDTH)


def stepper(method, encode):
    by_name = optimizers_of(method, encode.backbone)
    optimizers = Optimizers(by_name, torch.GradScaler("cpu", enabled=False))
    return lambda batch: method.train_step(encode, batch, optimizers), optimizers


def steps_taken(optimizer):
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def risks_of(logits):
    return [F.cross_entropy(logits[own], LABELS[own]) for own in OF_SOURCE]


def with_risks(name, **values):
    """A method, and a batch on which its three sources' losses are 1, 2 and 3."""
    method = made(name, width=2, classes=2, **values)
    method.classifier = nn.Identity()
    logits = [[0.0, math.log(math.expm1(risk))] for risk in (1, 2, 3)]
    return method, lambda step=0: batch_of(logits, labels=[0, 0, 0], step=step)


def test_irm():
    method = made("irm")
    logits = torch.tensor([[2.0, 0], [0, 1]])
    near(method.penalty(logits, batch_of(labels=[0, 0], sources=1)), -0.174289)

    def slope(logits, labels):
        scale = torch.ones((), requires_grad=True)
        return torch.autograd.grad(F.cross_entropy(scale * logits, labels), scale)[0]

    logits = method.classifier(images := rows())
    halves = [[slope(logits[s][half::2], LABELS[s][half::2]) for half in (0, 1)] for s in OF_SOURCE]
    near(method(Flat(), batch_of(images))["penalty"], sum(a * b for a, b in halves) / SOURCES)


def test_vrex_and_its_annealing_which_irm_shares():
    method, batch = with_risks("vrex", anneal_steps=1)
    for step, expected in enumerate([2.666667, 8.666667]):
        seen = SimpleNamespace(reset=lambda: None, descend=lambda loss: losses.append(loss))  # noqa: B023
        losses = []
        method.train_step(Flat(2), batch(step), seen)
        near(*losses, expected)

    take_step, optimizers = stepper(made("irm", anneal_steps=3), Flat())
    for step in range(5):
        take_step(batch_of(rows(), step=step))
    assert steps_taken(optimizers["adam"]) == 2


def test_groupdro():
    method, batch = with_risks("groupdro", eta=0.1)
    near(method(Flat(2), batch())["ce"], 2.066556)
    near(method.log_shares.exp(), [0.300610, 0.332225, 0.367165])

    method, shares = made("groupdro", eta=0.5), torch.ones(SOURCES) / SOURCES
    for images in (rows(), rows()):
        risks = torch.stack(risks_of(method.classifier(images)))
        shares = F.normalize(shares * (0.5 * risks).exp(), p=1, dim=0)
        near(method(Flat(), batch_of(images))["ce"], shares @ risks)


def test_mixup(monkeypatch):
    def encode(images):
        return Features(images.flatten(1), [])

    method, images, shares = made("mixup"), rows(), [0.2, 0.5, 0.9]
    monkeypatch.setattr(mixup, "beta", lambda *_: torch.tensor(shares))
    monkeypatch.setattr(mixup, "ring", lambda _: [(2, 1), (1, 0), (0, 2)])
    expected = 0
    for a, b in mixup.ring(3):
        share, a, b = shares[a], OF_SOURCE[a], OF_SOURCE[b]
        logits = method.classifier(share * images[a] + (1 - share) * images[b])
        expected += share * F.cross_entropy(logits, LABELS[a]) / 3
        expected += (1 - share) * F.cross_entropy(logits, LABELS[b]) / 3
    near(method(encode, batch_of(images[..., None, None]))["ce"], expected)

    # The second source's blend is the first's, seen from the other side.
    shares, method.classifier = [0.3, 0.7], nn.Identity()
    monkeypatch.setattr(mixup, "ring", lambda _: [(0, 1), (1, 0)])
    logits = torch.tensor([[2.0, 0]] * 2)[..., None, None]
    near(method(encode, batch_of(logits, labels=[0, 1], sources=2))["ce"], 1.526928)


def test_the_ring_and_the_beta_draws():
    rings = {frozenset(sampling.ring(4)) for _ in range(100)}
    assert len(rings) == 6  # the cycles through four sources
    assert all(sorted(side) == [0, 1, 2, 3] for ring in rings for side in zip(*ring, strict=True))
    shares = sampling.beta(0.2, (20_000,), torch.device("cpu"))
    assert [shares.mean(), shares.var()] == pytest.approx([0.5, 1 / (4 * 1.4)], abs=0.01)


def on_two_parabolas(name, monkeypatch, **values):
    """One weight at 0, whose losses on two sources are (W - 1)² / 2 and (W + 2)²."""
    method, encode = made(name, width=1, sources=2, lr=0.1, **values), Flat(1)
    method.classifier = nn.Identity()
    nn.init.zeros_(encode.weight)
    losses = [lambda w: (w - 1) ** 2 / 2, lambda w: (w + 2) ** 2]
    monkeypatch.setattr(F, "cross_entropy", lambda w, source: losses[source](w).sum())
    plain = Optimizers({"": torch.optim.SGD([encode.weight], 0.1)}, torch.GradScaler(enabled=False))
    method.train_step(encode, batch_of([[1.0], [1.0]], labels=[0, 1], sources=2), plain)
    return encode.weight.item()


def test_mldg_and_fish_on_two_parabolas(monkeypatch):
    near(on_two_parabolas("mldg", monkeypatch), -0.1 * 3.05)
    near(on_two_parabolas("mldg", monkeypatch, beta=0), -0.1 * (-1 + 4) / 2)
    near(on_two_parabolas("fish", monkeypatch), -0.16)


def risk_on(network, images, source):
    encode, classifier = network
    own = OF_SOURCE[source]
    return F.cross_entropy(classifier(encode(images[own]).embedding), LABELS[own])


@pytest.mark.parametrize("is_scaled", [False, True])
def test_mldg(is_scaled):
    method, encode, images = made("mldg", lr=0.1, weight_decay=0.3, beta=2), Flat(), rows()
    network = nn.ModuleList([encode, method.classifier])
    expected = [one.detach().clone() for one in network.parameters()]
    torch.manual_seed(1)
    for a, b in sampling.ring(SOURCES):
        trial = copy.deepcopy(network)
        first = torch.autograd.grad(risk_on(trial, images, a), trial.parameters())
        for weight, gradient in zip(trial.parameters(), first, strict=True):
            pull = gradient + 0.3 * weight.data
            weight.data -= 0.1 * pull / (pull.abs() + 1e-8)
        second = torch.autograd.grad(risk_on(trial, images, b), trial.parameters())
        for weight, one, other in zip(expected, first, second, strict=True):
            weight -= (one + 2 * other) / SOURCES
    torch.manual_seed(1)
    scaler = torch.GradScaler("cpu", enabled=is_scaled)
    plain = Optimizers({"": torch.optim.SGD(network.parameters(), lr=1)}, scaler)
    method.train_step(encode, batch_of(images), plain)
    torch.testing.assert_close(list(network.parameters()), expected)


def test_fish():
    method, encode = made("fish", lr=0.1, meta_lr=0.25), Flat()
    outer = copy.deepcopy(network := nn.ModuleList([encode, method.classifier]))
    inner = copy.deepcopy(network)
    adam, (take_step, _) = torch.optim.Adam(inner.parameters(), 0.1), stepper(method, encode)
    for images in (rows(), rows()):
        inner.load_state_dict(outer.state_dict())
        for source in range(SOURCES):
            adam.zero_grad()
            risk_on(inner, images, source).backward()
            adam.step()
        for weight, reached in zip(outer.parameters(), inner.parameters(), strict=True):
            weight.data += 0.25 * (reached - weight)
        take_step(batch_of(images))
    torch.testing.assert_close(network.state_dict(), outer.state_dict())


def test_coral():
    near(Coral.gap(torch.tensor([[[0.0, 0], [2, 0]], [[0, 0], [0, 4]]])), 19.5)
    sets = (images := rows()).view(SOURCES, EACH, WIDTH)
    gaps = [
        F.mse_loss(sets[a].mean(0), sets[b].mean(0)) + F.mse_loss(sets[a].T.cov(), sets[b].T.cov())
        for a, b in PAIRS
    ]
    method = made("coral", gamma=3)
    near(method(Flat(), batch_of(images))["gap"], sum(gaps) / 3)
    assert method.weights == {"gap": 3}


def test_mmd():
    near(Mmd.gap(torch.tensor([[[0.0]], [[1.0]]])), 7.476375)
    near(Mmd.gap(30 * torch.rand(5, 512).expand(2, -1, -1)), 0)

    def kernel(a, b):
        distances = [float((u - v).square().sum()) for u in a for v in b]
        return sum(math.exp(-(10**power) * d) for power in range(-3, 4) for d in distances) / 16

    sets = (images := 0.3 * rows()).view(SOURCES, EACH, WIDTH)
    pairs = [(sets[a], sets[b]) for a, b in PAIRS]
    expected = sum(kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs) / 3
    near(made("mmd")(Flat(), batch_of(images))["gap"], expected)


@pytest.mark.parametrize("name", ["dann", "cdann"])
def test_the_discriminators_loss(name):
    method, images, expected = made(name, gradient_penalty=500), rows(), 0
    for place, (row, label) in enumerate(zip(images, LABELS, strict=True)):
        shown, share = row.clone().requires_grad_(), 1 / 12
        if name == "cdann":
            shown = shown + method.class_embeddings.weight[label]
            share = 1 / (CLASSES * (label == LABELS).sum())
        error = -method.discriminator(shown).log_softmax(0)[place // EACH]
        expected += share * error + 500 * torch.autograd.grad(error, shown)[0].square().sum() / 12
    near(method.domain_loss(images, batch_of()), expected)

    for parameter in method.discriminator[-1].parameters():
        nn.init.zeros_(parameter)
    near(method.domain_loss(images, batch_of()), math.log(SOURCES))


def test_cdann_counts_classes_up_to_the_largest_label():
    near(made("cdann").shown(rows()[:3], torch.tensor([0, 0, 2]))[1], [1 / 6, 1 / 6, 1 / 3])


@pytest.mark.parametrize(("turns", "sides"), [(1, "fdfd"), (2, "dfddf")])
def test_danns_sides_take_turns(turns, sides):
    method, encode = made("cdann", turns=turns, d_lr=0.5), Flat()
    take_step, optimizers = stepper(method, encode)
    weights = {"f": encode.weight, "d": method.class_embeddings.weight}
    for step, side in enumerate(sides):
        before = copy.deepcopy(weights)
        take_step(batch_of(rows(), step=step))
        assert [one for one in weights if not torch.equal(weights[one], before[one])] == [side]
    assert steps_taken(optimizers["network"]) == sides.count("f")
    groups = [optimizers[side].param_groups[0] for side in ("network", "discriminator")]
    assert [(one["lr"], one["betas"]) for one in groups] == [(5e-5, (0.5, 0.9)), (0.5, (0.5, 0.9))]


def test_danns_network_works_against_the_discriminator():
    method, encode, images = made("dann", optimizer="sgd", lr=1, adversity=7), Flat(), rows()
    embeddings = encode(images).embedding
    ce = F.cross_entropy(method.classifier(embeddings), LABELS)
    domain = F.cross_entropy(method.discriminator(embeddings), torch.arange(12) // EACH)
    (gradient,) = torch.autograd.grad(ce - 7 * domain, encode.weight)
    stepper(method, encode)[0](batch_of(images))
    near(encode.weight, torch.eye(WIDTH) - gradient)


def test_mtl():
    method = made("mtl", ema=0.9)
    for mean, expected in ((1.0, 0.9), (2.0, 1.89)):
        method(Flat(), batch_of(torch.full((12, WIDTH), mean)))
        near(method.means, torch.full((SOURCES, WIDTH), expected))

    def logits_of(rows, summary):
        weight = torch.cat([method.classifier.weight, method.of_domain.weight], dim=1)
        joined = torch.cat([rows, summary.expand_as(rows)], dim=1)
        return F.linear(joined, weight, method.classifier.bias)

    images = rows().requires_grad_()
    logits = torch.cat([logits_of(images[s], 0.9 * images[s].mean(0) + 0.189) for s in OF_SOURCE])
    found, expected = method(Flat(), batch_of(images))["ce"], sum(risks_of(logits))
    near(found, expected)
    near(*(torch.autograd.grad(loss, images)[0] for loss in (found, expected)))
    near(method.predict_logits(Flat(), images), logits_of(images, images.mean(0)))


def test_mtls_noise_hides_the_batch_and_repeats():
    method, images = made("mtl", noise=True), rows()
    changed = torch.cat([images[:1], rows()[1:]])
    near(*(method.predict_logits(Flat(), one)[0] for one in (images, changed)))
    first, second = (method(Flat(), batch_of(images))["ce"] for _ in range(2))
    assert abs(first - second) > 0.01


def test_sagnets_styles(monkeypatch):
    monkeypatch.setattr(sagnet, "shuffled", lambda values: values.flip(0))
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.full(shape, 0.5))
    pair = torch.tensor([[0.0, 2], [10, 16]])
    near(sagnet.with_mixed_style(pair)[0], [4.763936, 9.236064])
    method = made("sagnet", width=2, classes=2, lr=1e-12)
    method.style_head.load_state_dict({"weight": torch.zeros(2, 2), "bias": torch.tensor([2, 0])})
    terms = stepper(method, Flat(2))[0](batch_of(pair, labels=[0, 1], sources=1))
    near(terms["confusion"], 1.126928)


def test_sagnets_three_updates(monkeypatch):
    monkeypatch.setattr(sagnet, "shuffled", lambda values: values.flip(0))
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.full(shape, 0.25))
    method, encode, images = made("sagnet", lr=0.1, adversity=0.5, optimizer="sgd"), Flat(), rows()
    ours = nn.ModuleList([encode, method.classifier, method.style_head])
    f, c, s = theirs = copy.deepcopy(ours)
    optimizers = {part: torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in theirs}

    def parts():
        z = f(images).embedding
        mean, variance = z.mean(1, keepdim=True), z.var(1, keepdim=True)
        return (z - mean) / (variance + 1e-5).sqrt(), mean, variance

    def descend(loss, *parts):
        theirs.zero_grad()
        loss.backward()
        for part in parts:
            optimizers[part].step()

    def restyled():
        content, mean, variance = parts()
        return content.flip(0).detach() * (variance + 1e-5).sqrt() + mean

    content, *style = parts()
    mean, variance = (0.25 * one + 0.75 * one.flip(0) for one in style)
    descend(F.cross_entropy(c(content * (variance + 1e-5).sqrt() + mean), LABELS), f, c)
    descend(F.cross_entropy(s(restyled()), LABELS), s)
    descend(-0.5 * s(restyled()).log_softmax(1).mean(), f)
    stepper(method, encode)[0](batch_of(images))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_rsc():
    method = made("rsc", width=6, classes=2)
    method.classifier.weight.data[0] = torch.arange(1.0, 7)
    assert method.kept(torch.ones(1, 6), LABELS[:1]).tolist() == [[True] * 4 + [False] * 2]
    hidden = (~made("rsc", width=2048).kept(torch.randn(96, 2048), LABELS.repeat(8))).sum(dim=1)
    assert sorted(hidden.tolist()) == [0] * 64 + [683] * 32

    method, images = made("rsc", feature_drop=0.4, image_drop=0.25), rows().requires_grad_()
    true = range(12), LABELS
    (slopes,) = torch.autograd.grad(method.classifier(images)[true].sum(), images)
    masked = images * (slopes < slopes.quantile(0.6, dim=1, keepdim=True))
    whole, partial = (method.classifier(one).softmax(1)[true] for one in (images, masked))
    is_hit = whole - partial >= (whole - partial).quantile(0.75)
    logits = method.classifier(torch.where(is_hit[:, None], masked, images))
    near(method(Flat(), batch_of(images))["ce"], F.cross_entropy(logits, LABELS))


def test_selfreg(monkeypatch):
    orders = torch.stack([selfreg.within_classes(LABELS) for _ in range(50)])
    assert (LABELS[orders] == LABELS).all()
    assert (orders.sort().values == torch.arange(12)).all()
    assert orders[:, 0].unique().tolist() == [0, 2, 6, 9]

    method, z = made("selfreg", classes=12), rows()
    u, logits = method.head(z), method.classifier(z)
    terms = method(Flat(), batch_of(z, labels=range(12)))
    near(terms["selfreg"], 0.3 * min(terms["ce"], 1) * F.mse_loss(z, u))

    method.classifier.bias.data[:CLASSES] += 10
    method.classifier.weight.data[:CLASSES] = (
        9 * torch.linalg.lstsq(z, F.one_hot(LABELS) * 1.0)[0].T
    )
    p, r, logits = *orders[:2], method.classifier(z)
    monkeypatch.setattr(selfreg, "within_classes", lambda _, drawn=[r, p]: drawn.pop())
    monkeypatch.setattr(selfreg, "beta", lambda *_: torch.tensor(0.2))
    plain = F.mse_loss(logits, logits[p]) + 0.3 * F.mse_loss(z, u[p])
    blended = F.mse_loss(logits, 0.2 * logits[p] + 0.8 * logits[r])
    blended += 0.3 * F.mse_loss(z, 0.2 * u[p] + 0.8 * u[r])
    terms = method(Flat(), batch_of(z))
    assert terms["ce"] < 1
    near(terms["selfreg"], terms["ce"] * (0.2 * plain + 0.8 * blended))


TWO_MAPS = torch.tensor([[0.0, 2], [10, 16]]).view(2, 1, 1, 2)


def reversal(count, device):
    return torch.arange(count).flip(0)


def agree_with_gradients(edit, obvious):
    maps, upstream = torch.randn(4, 3, 2, 5, requires_grad=True), torch.randn(4, 3, 2, 5)
    found = edit(maps)
    by_channel = [obvious(maps[i, c], maps[3 - i, c]) for i in range(4) for c in range(3)]
    expected = torch.stack(by_channel).view_as(maps)
    near(found, expected)
    near(*(torch.autograd.grad(one, maps, upstream)[0] for one in (found, expected)))


def test_mixstyle(monkeypatch):
    monkeypatch.setattr(mixstyle, "permutation", reversal)
    monkeypatch.setattr(mixstyle, "beta", lambda _, shape, __: torch.full(shape, share))
    method, share = made("mixstyle"), 0.5
    near(method.mixed(TWO_MAPS)[0].flatten(), [5, 9])
    share = 1.0
    near(method.mixed(TWO_MAPS), TWO_MAPS)

    def obvious(own, other):
        means = [one.mean().item() for one in (own, other)]
        sigmas = [math.sqrt(one.var().item() + 1e-6) for one in (own, other)]
        mean, sigma = (0.3 * first + 0.7 * second for first, second in (means, sigmas))
        return (own - means[0]) / sigmas[0] * sigma + mean

    share = 0.3
    agree_with_gradients(method.mixed, obvious)


@pytest.mark.parametrize("each", [4, 5])
def test_mixstyle_across_domains_takes_each_partner_from_another_source(each):
    passes = mixstyle._half_and_half(torch.arange(3 * each).view(3, each))
    assert passes.flatten().sort().values.tolist() == list(range(3 * each))
    sources = passes // each
    assert (sources[:, mixstyle._across_halves(each, passes.device)] != sources).all()


def test_padain(monkeypatch):
    monkeypatch.setattr(padain, "permutation", reversal)
    torch.testing.assert_close(
        padain.swapped(TWO_MAPS)[0].flatten(),
        torch.tensor([10.000028, 15.999972]),
        atol=1e-5,
        rtol=0,
    )

    def obvious(own, other):
        scale = math.sqrt(other.var().item() + 1e-5) / ((own.var() + 1e-5).sqrt() + 1e-5)
        return (own - own.mean()) * scale + other.mean().item()

    agree_with_gradients(padain.swapped, obvious)
    method = made("padain")
    for name, sites in (("resnet50", 49), ("resnet18", 17)):
        with torch.device("meta"):
            method.edit_backbone(SimpleNamespace(network=timm.create_model(name)))
        assert len(method.sites) == sites


@pytest.fixture
def on_a_resnet(random_weights):
    def build(name, **values):
        backbone = load_backbone("test_resnet", 48, random_weights("test_resnet"))
        sizes = Sizes(CLASSES, backbone.shapes, backbone.shapes, ("a", "b", "c"))
        method, backbone = built(
            find_method(name).method, recipe_of(name, **values), sizes, backbone
        )
        return method, Encoder(backbone, Runtime.choose("cpu", "fp32")), torch.rand(12, 3, 48, 48)

    return build


@pytest.mark.parametrize(
    ("name", "options"), [("mixstyle", {}), ("mixstyle", {"across_domains": True}), ("padain", {})]
)
@torch.no_grad()
def test_styles_change_in_training_alone_and_by_chance(on_a_resnet, name, options):
    for probability in (0, 1):
        method, encode, images = on_a_resnet(name, probability=probability, **options)
        images *= torch.rand(12, 3, 1, 1)
        usual = method.predict_logits(encode, images)
        loss = method(encode, batch_of(images))["ce"]
        assert (abs(loss - F.cross_entropy(usual, LABELS)) > 1e-6) == probability
        assert torch.equal(method.predict_logits(encode, images), usual)


@pytest.mark.parametrize("name", ["mixstyle", "padain", "arm", "dmg", "comen"])
def test_those_that_edit_stages_refuse_a_transformer(name):
    shapes = Shapes(dict.fromkeys(("patch_embed", "blocks.0", "blocks.1"), 2), 2, False)
    with pytest.raises(SettingsError, match="ResNet or a RegNet"):
        find_method(name).method(recipe_of(name), Sizes(2, shapes, shapes, ("a", "b")))


@torch.no_grad()
def test_arm(on_a_resnet):
    assert recipe_of("arm").batch_size == 8
    method, encode, images = on_a_resnet("arm", batch_size=EACH)
    method.eval()
    logits = method.predict_logits(encode, images)

    plain = encode.backbone.unfolded()
    first = plain.network.conv1[0]
    first.weight = nn.Parameter(torch.cat([first.weight, first.weight[:, :1]], dim=1))

    def obvious(group):
        group = (group - plain.mean) / plain.deviation
        context = method.context(group).mean(dim=0).expand(len(group), -1, -1, -1)
        return method.classifier(plain.network(torch.cat([group, context], dim=1)))

    near(logits, torch.cat([obvious(images[own]) for own in OF_SOURCE]))
    near(method.predict_logits(encode, images[:6]), obvious(images[:6]))
    images[0] = 0
    has_moved = (method.predict_logits(encode, images) != logits).any(dim=1)
    assert has_moved.tolist() == [True] * 4 + [False] * 8


def test_er():
    logits = torch.tensor([[0.0, math.log(math.expm1(loss))] for loss in (1, 3, 5)])
    logits[2] = logits[2].flip(0)
    near(er.balanced_ce(logits, torch.tensor([0, 0, 1])), 3.5)

    def balanced(head, own):
        losses = F.cross_entropy(head(z[own]), LABELS[own], reduction="none")
        return torch.stack([losses[LABELS[own] == k].mean() for k in LABELS[own].unique()]).mean()

    factors = {"domain_factor": 2, "entropy_factor": 3, "transfer_factor": 5}
    method, z = made("er", **factors).eval(), rows().requires_grad_()
    for parameter in method.parameters():
        nn.init.normal_(parameter, std=0.05)
    sources = torch.arange(12) // EACH
    expected = {
        "ce": F.cross_entropy(method.classifier(z), LABELS),
        "domain": F.cross_entropy(method.discriminator(z), sources),
        "experts": sum(balanced(method.experts[m], sources == m) for m in range(3)) / 3,
        "entropy": sum(balanced(method.adversaries[m], sources == m) for m in range(3)) / 3,
        "transfer": sum(balanced(method.experts[m], sources != m) for m in range(3)) / 3,
    }
    terms = method(Flat(), batch_of(z))
    torch.testing.assert_close(terms, expected)
    sum(terms.values()).backward()
    ce, domain, experts, entropy, transfer = expected.values()
    for weight, loss in [
        (z, ce - 2 * domain - 3 * entropy + 5 * transfer),
        (method.experts[0][0].weight, experts),
        (method.adversaries[0][0].weight, entropy),
        (method.discriminator[0].weight, domain),
    ]:
        near(weight.grad, torch.autograd.grad(loss, weight, retain_graph=True)[0])


def test_eisnets_triplets():
    one = torch.tensor([[0.5]]), torch.tensor([[True]])
    near(eisnet.semi_hard_triplets(*one, torch.tensor([[0.3, 1, 2, 3]])), 1)
    near(eisnet.semi_hard_triplets(*one, torch.tensor([[0.3, 3]])), 0)

    positives, negatives = 4 * torch.rand(4, 4), (4 * torch.rand(4, 700)).requires_grad_()
    total = draws = 0
    for i, j in itertools.combinations(range(4), 2):
        gaps = negatives[i] - positives[i, j]
        if len(losses := 2 - gaps[(gaps > 0) & (gaps < 2)]):
            total, draws = (
                total + min(256, len(losses)) * losses.mean(),
                draws + min(256, len(losses)),
            )
    found = eisnet.semi_hard_triplets(positives, torch.ones(4, 4).triu(1).bool(), negatives)
    near(found, total / draws)
    near(*(torch.autograd.grad(loss, negatives)[0] for loss in (found, total / draws)))


def test_eisnets_jigsaws():
    orders = torch.tensor(eisnet.tile_orders())
    assert orders[0].tolist() == list(range(9))
    assert min((a != b).sum() for a, b in itertools.combinations(orders, 2)) >= 6
    images = torch.rand(2, 3, 7, 7)
    expected = images.clone()
    for image, place in itertools.product(range(2), range(9)):
        (y, x), (v, u) = divmod(place, 3), divmod(int(orders[image, place]), 3)
        tile = images[image, :, 2 * v : 2 * v + 2, 2 * u : 2 * u + 2]
        expected[image, :, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2] = tile
    assert torch.equal(eisnet.jigsaws(images, orders[:2]), expected)


@torch.no_grad()
def test_eisnet_ranks_its_queries_against_the_queue(on_a_resnet):
    method, encode, images = on_a_resnet("eisnet", whole=1, queue=20)
    method.slow.head.weight.normal_()
    embeddings = encode(images).embedding
    queries, keys = (F.normalize(head(embeddings)) for head in (method.head, method.slow.head))
    distances = torch.cdist(queries, keys).square()
    losses = [
        distances[i, j] - distances[i, k] + 2
        for i, j in itertools.combinations(range(12), 2)
        for k in range(12)
        if LABELS[i] == LABELS[j] != LABELS[k] and 0 < distances[i, k] - distances[i, j] < 2
    ]
    terms = method(encode, batch_of(images))
    near(terms["triplet"], sum(losses) / len(losses))
    near(terms["jigsaw"], -method.jigsaw_head(embeddings).log_softmax(1)[:, 0].mean())
    assert method.key_labels.tolist() == [*LABELS.tolist(), *[-1] * 8]


def test_dmg(on_a_resnet):
    near(dmg.overlap(torch.full((3, 9), 0.5)), 1 / 3)
    p = torch.rand(3, 9)
    ratios = [(p[a] * p[b]).sum() / (p[a] + p[b] - p[a] * p[b]).sum() for a, b in PAIRS]
    near(dmg.overlap(p), sum(ratios) / 3)

    method, encode, images = on_a_resnet("dmg")
    backbone, net = encode.backbone, encode.backbone.network

    def obvious(images, second, third, last):
        maps = net.act1(net.bn1(net.conv1((images - backbone.mean) / backbone.deviation)))
        maps = net.layer2(net.layer1(net.maxpool(maps))) * second[..., None, None]
        maps = net.layer4(net.layer3(maps) * third[..., None, None])
        return method.classifier(maps.mean(dim=(2, 3)) * last)

    chances = [logits.sigmoid() for logits in method.mask_logits]
    by_source = [obvious(images, *(one[source] for one in chances)) for source in range(3)]
    near(method.predict_logits(encode, images), sum(by_source) / 3)

    torch.manual_seed(1)
    own = [one.repeat_interleave(EACH, dim=0) for one in chances]
    masks = [((torch.rand_like(one) < one) * 1.0 - one).detach() + one for one in own]
    expected = F.cross_entropy(obvious(images, *masks), LABELS)
    torch.manual_seed(1)
    found = method(encode, batch_of(images))["ce"]
    near(found, expected)
    near(*(100 * torch.autograd.grad(loss, method.mask_logits[0])[0] for loss in (found, expected)))


def test_metaregs_trial_steps():
    method = made("metareg", width=1, classes=1, inner_steps=1, inner_lr=0.1)
    nn.init.constant_(method.strengths, 0.5)
    reached = method.after_trial_steps(torch.ones(1, 1), lambda v: (v - 2).square().sum() / 2)
    near(reached, [[1.05]])
    near(torch.autograd.grad(reached.square().sum() / 2, method.strengths)[0], [[-0.105]])


def test_metareg():
    method, encode = made("metareg", steps=6, lr=0.1, meta_lr=2, inner_lr=0.2), Flat()
    take_step, _ = stepper(method, encode)
    start = copy.deepcopy(network := nn.ModuleList([encode, method.classifier]))
    backbone, heads = copy.deepcopy((encode, method.source_classifiers))
    adam = torch.optim.Adam([*backbone.parameters(), *heads.parameters()], 0.1)
    strengths, velocity = torch.zeros(CLASSES, WIDTH), 0
    for step in range(3):
        z = backbone(images := rows()).embedding
        adam.zero_grad()
        (sum(risk_on((backbone, heads[m]), images, m) for m in range(3)) / 3).backward()
        adam.step()
        torch.manual_seed(step)
        a, b = sampling.ring(SOURCES)[0]
        z, phi, v = z.detach(), strengths.clone().requires_grad_(), heads[a].weight.detach()
        for _ in range(3):
            own = z[OF_SOURCE[a]]
            errors = (own @ v.T + heads[a].bias).softmax(1) - F.one_hot(LABELS[OF_SOURCE[a]], 3)
            v = v - 0.2 * (errors.T @ own / EACH + phi * v.sign())
        meta = risks_of(z @ v.T + heads[a].bias)[b]
        velocity = 0.9 * velocity + torch.autograd.grad(meta, phi)[0]
        strengths = (strengths - 2 * velocity).clamp(min=0)
        torch.manual_seed(step)
        near(take_step(batch_of(images, step=step))["meta"], meta)
        near(method.strengths, strengths)
        # What validation sees is the start of the second phase, to the last bit.
        torch.testing.assert_close(network.state_dict(), start.state_dict(), atol=0, rtol=0)
    assert 0 < strengths.count_nonzero() < strengths.numel()

    adam = torch.optim.Adam(start.parameters(), 0.1)
    for step in range(3, 6):
        logits = start[1](start[0](images := rows()).embedding)
        adam.zero_grad()
        (F.cross_entropy(logits, LABELS) + (strengths * start[1].weight.abs()).sum()).backward()
        adam.step()
        take_step(batch_of(images, step=step))
    near(method.strengths, strengths)
    for found, expected in zip(network.parameters(), start.parameters(), strict=True):
        near(found, expected)


def test_metareg_gives_each_phase_a_whole_run_and_averages_only_the_second():
    method = made("metareg")
    assert (method.recipe.steps, method.meta_steps, method.average_from) == (10_000, 5000, 5600)
    settings = TrainSettings(dataset="any", algorithm="metareg")
    assert resolve_objective(settings, "DomainNet").recipe.steps == 30_000
    with pytest.raises(SettingsError, match="none of its 5 steps"):
        made("metareg", steps=5, meta_steps=5)
    with pytest.raises(SettingsError, match="--selection best-average"):
        made("metareg", selection="swad")


def test_dsons_blend_goes_from_instance_norm_to_batch_norm():
    method, network = made("dson", sources=1), nn.BatchNorm2d(1)
    method.edit_backbone(SimpleNamespace(network=network))
    method._batch = batch_of(labels=[0, 0], sources=1)
    maps = torch.tensor([[0.0, 2], [4, 6]]).view(2, 1, 1, 2)
    near(network(maps).flatten(), [-1.154699, 0, 0, 1.154699])
    nn.init.constant_(method.blend_logits, 30)
    near(network(maps), F.batch_norm(maps, None, None, training=True))
    nn.init.constant_(method.blend_logits, -30)
    near(network(maps), F.instance_norm(maps))


def plain_with_norms(backbone, normalise, within=""):
    """A copy of the plain network, whose nth batch norm gives `normalise(n, maps)`."""
    plain = backbone.unfolded()
    norms = [
        layer
        for name, layer in plain.network.named_modules()
        if isinstance(layer, nn.BatchNorm2d) and name.startswith(within)
    ]
    for number, norm in enumerate(norms):
        norm.register_forward_hook(lambda _, inputs, __, n=number: normalise(n, *inputs))
    return plain, norms


def of_domain(norm, domain):
    """Its scale, shift, running mean and running variance, each as (C, 1, 1)."""
    tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return [tensor.chunk(SOURCES)[domain][:, None, None] for tensor in tensors]


@torch.no_grad()
def set_apart(method, pretrained):
    """Each domain's norms start as the pre-trained ones. This makes them differ."""
    for norm, source in zip(method.norms, pretrained, strict=True):
        for name in ("weight", "bias", "running_mean", "running_var"):
            assert torch.equal(getattr(norm, name), getattr(source, name).repeat(SOURCES))
            getattr(norm, name).mul_(0.8 + 0.4 * torch.rand(norm.num_features))


def same_gradients(found, expected, weights):
    for one, other in zip(
        *(torch.autograd.grad(loss, weights) for loss in (found, expected)), strict=True
    ):
        assert (one - other).norm() < 0.01 * other.norm()


@pytest.mark.slow
def test_dson(on_a_resnet):
    method, encode, images = on_a_resnet("dson")
    running = {}

    def normalise(layer, maps):
        scale, shift, mean, variance = of_domain(method.norms[layer], source)
        if method.training:
            measured = torch.var_mean(maps, dim=(0, 2, 3), correction=0, keepdim=True)
            running[layer, source] = (
                0.9 * mean + 0.1 * measured[1],
                0.9 * variance + 0.1 * measured[0],
            )
            variance, mean = measured
        own_variance, own_mean = torch.var_mean(maps, dim=(2, 3), correction=0, keepdim=True)
        w = method.blend_logits[layer, source].sigmoid()
        mean, variance = w * mean + (1 - w) * own_mean, w * variance + (1 - w) * own_variance
        return scale * (maps - mean) / (variance + 1e-5).sqrt() + shift

    plain, pretrained = plain_with_norms(encode.backbone, normalise)
    set_apart(method, pretrained)
    nn.init.normal_(method.blend_logits)
    logits = []
    for source in range(SOURCES):
        logits.append(method.classifier(plain(images[OF_SOURCE[source]]).embedding))
    expected = F.cross_entropy(torch.cat(logits), LABELS)
    near(found := method(encode, batch_of(images))["ce"], expected)
    same_gradients(found, expected, [method.blend_logits, *method.norms[0].parameters()])
    for (layer, source), statistics in running.items():
        near(torch.stack(of_domain(method.norms[layer], source)[2:]), torch.cat(statistics))

    method.eval()
    logits = []
    for source in range(SOURCES):  # noqa: B007
        logits.append(method.classifier(plain(images).embedding))
    near(method.predict_logits(encode, images), sum(logits) / SOURCES)
    groups = optimizers_of(method, encode.backbone)["adam"].param_groups
    assert (groups[1]["lr"], groups[1]["params"]) == (pytest.approx(5e-3), [method.blend_logits])


def test_dson_keeps_the_activation_that_a_norm_carries_and_needs_a_norm():
    network = timm.layers.BatchNormAct2d(2)
    made("dson").edit_backbone(SimpleNamespace(network=network))
    assert network(torch.randn(4, 2, 3, 3)).min() == 0
    with pytest.raises(SettingsError, match="needs a backbone with batch norm"):
        made("dson").edit_backbone(SimpleNamespace(network=nn.LayerNorm(2)))


def styles_of(backbone, images):
    maps = backbone(images).maps[0].detach()
    return torch.cat([maps.mean(dim=1), (maps.var(dim=1) + 1e-6).sqrt()], dim=1)


def test_comens_norms(on_a_resnet):
    method, encode, images = on_a_resnet("comen", discovery_steps=4)
    images *= torch.rand(12, 1, 1, 1)
    styles, running = styles_of(encode.backbone, images), {}
    method.centres.data, method.spread.data = styles[:3] + 0.01, styles.var(dim=0).sum()
    shares = (-(styles[:, None] - method.centres).square().sum(2) / method.spread).softmax(dim=1)

    def normalise(layer, maps):
        total = 0
        for domain, p in enumerate(shares.T[..., None, None, None]):
            scale, shift, mean, variance = of_domain(method.norms[layer], domain)
            if method.training:
                before = torch.stack([mean, variance])
                mean = (p * maps).mean(dim=(2, 3), keepdim=True).sum(0) / p.sum()
                variance = (p * (maps - mean) ** 2).mean(dim=(2, 3), keepdim=True).sum(0) / p.sum()
                running[layer, domain] = 0.9 * before + 0.1 * torch.stack([mean, variance])
            total = total + p * (scale * (maps - mean) / (variance + 1e-5).sqrt() + shift)
        return total

    plain, pretrained = plain_with_norms(encode.backbone, normalise, within="layer")
    set_apart(method, pretrained)
    expected = {
        "ce": F.cross_entropy(method.classifier(plain(images).embedding), LABELS),
        "entropy": torch.distributions.Categorical(shares).entropy().mean(),
    }
    found = method(encode, batch_of(images, step=3))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    weights = [method.centres, *method.norms[0].parameters()]
    same_gradients(sum(found.values()), sum(expected.values()), weights)
    for (layer, domain), statistics in running.items():
        near(torch.stack(of_domain(method.norms[layer], domain)[2:]), statistics)

    sum(method(encode, batch_of(images, step=4)).values()).backward()
    assert method.centres.grad is None
    assert method.weights == {"graph": 0.1, "contrast": 0.1}
    places = shares.argmax(dim=1) * CLASSES + LABELS
    assert method.is_seen.nonzero().flatten().tolist() == places.unique().tolist()
    method.eval()
    near(method.predict_logits(encode, images), method.classifier(plain(images).embedding))


@torch.no_grad()
def test_comen_finds_domains_without_their_labels(on_a_resnet):
    method, encode, images = on_a_resnet("comen", discovery_steps=4)
    looks = torch.arange(24) % 3  # each source has every look
    images = 0.02 * torch.cat([images, images.flip(3)]) + 0.45 * looks[:, None, None, None]
    for step, half in enumerate(images.chunk(2)):
        method(encode, batch_of(half, step=step))
    styles = styles_of(encode.backbone, images)
    means = torch.stack([styles[looks == look].mean(dim=0) for look in range(3)])
    near(method.centres[torch.cdist(means, method.centres).argmin(dim=1)], means)
    spread = (styles - means[looks]).square().sum(dim=1).mean()
    near(method.spread / spread, 1)
    assert not method.styles.any()


def test_comens_prototypes():
    units, labels = torch.eye(2).repeat(2, 1), torch.tensor([0, 1, 0, 1])
    near(comen.prototype_contrast(units @ units.T, labels, labels >= 0), 0.239545)

    def layer_of(layer, nodes, prototypes):
        projected, u = layer.project(nodes), layer.attend.weight.flatten()
        for i, own in enumerate(projected):
            odds = []
            for j, other in enumerate(projected):
                cosine = F.cosine_similarity(prototypes[i], prototypes[j], dim=0)
                score = F.leaky_relu(u @ torch.cat([own, other]), 0.2)
                odds.append(cosine * (cosine > 0.5) * score.exp())
            yield F.relu(torch.stack(odds) @ projected / sum(odds))

    method, known = made("comen"), {}
    for places in ([0, 0, 1, 3, 3, 5] * 2, [0, 1, 1, 4, 5, 6] * 2):
        z, places = (rows() + 0.8).requires_grad_(), torch.tensor(places)
        known = {place: prototype.detach() for place, prototype in known.items()}
        for place in places.unique().tolist():
            mean = z[places == place].mean(dim=0)
            known[place] = 0.7 * known[place] + 0.3 * mean if place in known else mean
        nodes = prototypes = torch.stack(list(known.values()))
        labels = torch.tensor(list(known)) % CLASSES
        for layer in method.graph:
            nodes = torch.stack(list(layer_of(layer, nodes, prototypes)))
        e = (F.cosine_similarity(prototypes[:, None], prototypes, dim=2) / 0.5).exp()
        losses = [
            -(e[i, j] / (e[i, j] + e[i, labels != labels[i]].sum())).log()
            for i, j in itertools.permutations(range(len(known)), 2)
            if labels[i] == labels[j]
        ]
        expected = {
            "graph": F.cross_entropy(method.graph_classifier(nodes + prototypes), labels),
            "contrast": sum(losses) / len(losses),
        }
        found = method.prototype_terms(z, places)
        torch.testing.assert_close(found, expected)
        same_gradients(sum(found.values()), sum(expected.values()), [z, *method.graph.parameters()])


def with_a_copy(name, **values):
    method, encode = made(name, **values), Flat()
    method.edit_backbone(encode)
    return method, encode


def test_moco():
    method, encode = with_a_copy("moco", temperature=1, queue=5)
    method.head = method.slow.head = nn.Identity()
    method.keys, unit = torch.zeros(5, WIDTH), torch.eye(WIDTH)
    for step, expected in enumerate([0, 0.551445]):
        views = [unit[2 * step : 2 * step + 2]] * 2
        near(method(encode, batch_of(*views, labels=[0, 0], step=step))["contrast"], expected)

    (method, encode), queue = with_a_copy("moco", queue=20, momentum=0.75, lr=0.1), []
    slow = copy.deepcopy(tuned := nn.ModuleList([encode, method.head]))
    take_step, _ = stepper(method, encode)
    for step in range(3):
        first, second = rows(), rows()
        queries = F.normalize(tuned[1](tuned[0](first).embedding))
        keys = F.normalize(slow[1](slow[0](second).embedding))
        odds = [
            torch.stack([query @ one / 0.1 for one in (key, *queue[:20])]).softmax(0)[0]
            for query, key in zip(queries, keys, strict=True)
        ]
        terms = take_step(batch_of(first, second, step=step))
        near(terms["contrast"], -torch.stack(odds).log().mean())
        queue = [*keys, *queue]
        for behind, ahead in zip(slow.parameters(), tuned.parameters(), strict=True):
            behind.data = 0.75 * behind.data + 0.25 * ahead.data


def test_byol():
    method, encode = with_a_copy("byol", steps=100, lr=0.1)
    assert [method.momentum_at(step) for step in (0, 50, 100)] == pytest.approx([0.996, 0.998, 1])
    first, second, expected = rows(), rows(), 0
    for own, other in ((first, second), (second, first)):
        predictions, targets = method.predictor(method.head(own)), method.head(other)
        expected += (F.normalize(predictions) - F.normalize(targets)).square().sum(1).mean() / 2
    near(stepper(method, encode)[0](batch_of(first, second))["prediction"], expected)
    near(method.slow.backbone.weight, 0.996 * torch.eye(WIDTH) + 0.004 * encode.weight)

    method, encode = with_a_copy("byol")
    method.head = method.predictor = method.slow.head = nn.Identity()
    unit = torch.eye(WIDTH)
    for other, expected in ((unit, 0), (unit.roll(1, 0), 2)):
        near(method(encode, batch_of(unit, other, labels=[0] * WIDTH))["prediction"], expected)


def test_swav():
    expected = [[0.622358, 0.377642], [0.377439, 0.622561]]
    near(swav.codes(torch.tensor([[0.1, 0], [0.05, 0]])), expected)

    def codes(scores):
        shares = (scores / 0.05).exp()
        for _ in range(3):
            shares = F.normalize(shares, p=1, dim=0) / 5
            shares = F.normalize(shares, p=1, dim=1) / 12
        return 12 * shares

    method, views = made("swav", prototypes=5, frozen_steps=1), (rows(), rows())
    a, b = (F.cosine_similarity(method.head(v)[:, None], method.prototypes, dim=2) for v in views)
    both = codes(a) * (b / 0.1).log_softmax(1) + codes(b) * (a / 0.1).log_softmax(1)
    for step in range(2):
        loss = method(Flat(), batch_of(*views, step=step))["swapped"]
        near(loss, -both.sum() / 24)
        loss.backward()
        assert (method.prototypes.grad is None) == (step == 0)


def test_hfvae():
    mean, latent, variance = *torch.randn(2, 5, 8), torch.rand(8) + 0.1

    def under_batch(i, channels):
        densities = Normal(mean[:, channels], variance[channels].sqrt()).log_prob(
            latent[i, channels]
        )
        return densities.sum(dim=1).exp().mean().log()

    own = Normal(mean, variance.sqrt()).log_prob(latent).sum() / 5
    whole, runs, single = (
        sum(under_batch(i, run) for i in range(5) for run in torch.arange(8).split(size)) / 5
        for size in (8, 2, 1)
    )
    prior = Normal(0, 1).log_prob(latent).sum() / 5
    parts = torch.stack([own - whole, whole - runs, runs - single, single - prior])
    near(hfvae.divergence_parts(mean, variance, latent), parts)
    near(hfvae.divergence_parts(mean[:1].expand(5, -1), variance, latent)[:3], [0, 0, 0])
    penalty = hfvae.FactorizedLoss([8])._penalty(0, mean[:, None], variance, latent[:, None])
    near(penalty, parts @ torch.tensor([1.0, 5, 3, 1]) / 8)


def test_introvae():
    near(divergence(torch.ones(4), torch.full((4,), 0.1)), 1.201293)
    loss, tuned, frozen = introvae.IntrospectiveLoss([3]), *torch.randn(2, 2, 4, 3)
    for matrix in (*loss.encoders, *loss.decoders):
        nn.init.normal_(matrix, std=0.5)
    tuned.requires_grad_()
    torch.manual_seed(1)
    found = loss([tuned], Anchors(torch.empty(0), [frozen]))

    def kl(x, encoder, v):
        return (F.linear(x, encoder) ** 2 + v - 1 - v.log()).mean() / 2

    torch.manual_seed(1)
    (encoder,), (decoder,), (v,) = loss.encoders, loss.decoders, loss.variances()
    latent = F.linear(tuned, encoder) + v.sqrt() * torch.randn(2, 4, 3)
    expected = F.mse_loss(F.linear(latent, decoder), frozen) + kl(tuned, encoder, v)
    for fake in (F.linear(code, decoder) for code in (latent.detach(), torch.randn(2, 4, 3))):
        hinge = max(0, 2 - kl(fake.detach(), encoder, v))
        expected = expected + 0.25 * (hinge + kl(fake, encoder.detach(), v.detach()))
    near(found, expected)
    weights = [tuned, *loss.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(one, weights) for one in (found, expected)))


@pytest.mark.parametrize("name", CASES)
def test_a_method_has_a_title_and_takes_its_own_draws(name):
    assert METHODS[name].title
    for draw in (1, 2):
        values = drawn(find_method(name).method, None, draw, 0)
        recipe = recipe_of(name, **values)
        assert values.items() <= (vars(recipe) | vars(recipe.config or recipe)).items()


def test_the_baselines_draws_are_seeded_by_domainbeds_names():
    near(
        [drawn(find_method(name).method, None, 1, 0)["gamma"] for name in ("coral", "mmd")],
        [1.422757] * 2,
    )
    assert "batch_size" not in drawn(find_method("arm").method, None, 1, 0)
    for _, method, *_ in map(find_method, METHODS):
        assert method.search_names.keys() <= drawn(method, None, 1, 0).keys()
