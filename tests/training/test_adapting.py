"""Prediction that adapts: each domain starts from the trained state, which alone is saved."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from featcache.backbones.backbone import load_backbone
from featcache.device.runtime import Runtime
from tests.pictures import write_dataset
from trainer import Erm, Predictor, Recipe, Sizes
from trainer.methods.registry import find_method
from trainer.models.adaptation import MethodPasses
from trainer.models.snapshot import Snapshot

EXAMPLES = Path(__file__).parents[2] / "examples" / "methods"
MARK = "adapts on test images"
HEADER = """\
import torch
from trainer import Erm
class Own(Erm):
    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.register_buffer("centre", torch.zeros(sizes.backbone.width))
        self.kept = []
    def predict_logits(self, encode, images):
"""
# None of them declares that it adapts.
WAYS = {
    "buffer": """\
        embeddings = encode(images).embedding
        self.centre.lerp_(embeddings.mean(dim=0), 0.5)
        return self.classifier(embeddings - self.centre)
""",
    "list": """\
        self.kept.append(encode(images).embedding)
        noise = torch.randn(len(images), 3)
        return self.classifier(self.kept[-1] - torch.cat(self.kept).mean(dim=0)) + noise
""",
    "weights": """\
        encode.backbone.network.bn1.bias.data += images.mean()
        return self.classifier(encode(images).embedding)
""",
    "gradients": """\
        weights = [weight for weight in encode.backbone.parameters() if weight.requires_grad]
        with torch.enable_grad():
            self.classifier(encode(images).embedding).square().mean().backward()
        torch.optim.SGD(weights, 0.01).step()
        return self.classifier(encode(images).embedding)
""",
}


def own(body):
    Path("own.py").write_text(HEADER + body)
    return "own.py"


def assert_evaluate_agrees(dccl, result, algorithm):
    found = dccl("evaluate", result["path"], "--json", algorithm=algorithm).json
    assert found["accuracy"] == result["test_accuracy"]
    reported = pytest.approx(result["calibration"]["test_error_before"], abs=1e-5)
    assert found["calibration"]["error_before"] == reported


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS, "tent", "t3a"])
def test_the_run_and_evaluate_agree_and_only_the_trained_state_is_saved(dccl, train, way):
    algorithm = own(WAYS[way]) if way in WAYS else EXAMPLES / f"{way}.py"
    flags = {"selection": "last", "steps": 2, "eval_every": 1, "train_only": "layer4"}
    run, plain = train(algorithm=algorithm, **flags), train(algorithm="erm", **flags)
    assert run.result["adapts"] is True
    assert run.result["val_loss"] != pytest.approx(plain.result["val_loss"], rel=1e-4)
    assert run.result["val_loss"] == run.metrics[-1]["val_loss"]
    torch.testing.assert_close({name: run.weights[name] for name in plain.weights}, plain.weights)
    assert not run.weights.get("method.centre", torch.zeros(1)).any()
    assert_evaluate_agrees(dccl, run.result, algorithm)


@pytest.mark.slow
def test_every_use_of_a_model_follows_the_same_rule(dccl, train, live):
    data = write_dataset(Path("many"), per_class=30)  # a domain takes two batches
    tent = {"algorithm": EXAMPLES / "tent.py"}
    flags = live | {"dataset": data, "steps": 1}
    run = train(**flags, **tent, set="test_lr=0.05").result
    assert_evaluate_agrees(dccl, run, **tent)

    def lines(model, **flags):
        dccl("evaluate", model, all_images=True, predictions="found.csv", **tent, **flags)
        return Path("found.csv").read_text().splitlines()[1:]

    red = lines(run["path"], domain="red")
    assert lines(run["path"])[-len(red) :] == red
    files = [line.split(",")[0] for line in red]
    predictor = Predictor(run["path"], device="cpu", algorithm=str(tent["algorithm"]))
    first = predictor(files)
    assert predictor(files) == first
    assert [f"{one.probability:.4f}" for one in first] == [line.split(",")[4] for line in red]

    other = train(**flags, algorithm="erm").result
    soup = dccl("soup", run["path"], other["path"], "--ensemble", "--json", **tent).json
    assert soup["runs"][0]["val_accuracy"] == run["val_accuracy"]
    assert soup.get("adapts", False) == soup["runs"][0]["chosen"]
    assert_evaluate_agrees(dccl, soup, **tent)
    assert (
        "its own way" in dccl("soup", run["path"], other["path"], out="b", fails=True, **tent).err
    )
    assert "cannot be exported" in dccl("export", run["path"], "export", fails=True).err


@pytest.mark.slow
def test_every_format_marks_the_row_and_no_other(dccl, train):
    train(algorithm=own(WAYS["buffer"]), steps=1)
    assert MARK in dccl("report", "--json").json["tables"][0]["rows"][0]["label"]
    train(algorithm="erm", steps=1)
    for name in ("table", "markdown", "csv", "latex", "html"):
        assert MARK in " ".join(dccl("report", format=name).out.split())
    rows = dccl("report", "--json").json["tables"][0]["rows"]
    assert [MARK in row["label"] for row in rows] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("scratch", ["maps", "self.maps"])
def test_a_method_that_learns_nothing_is_not_marked(train, scratch):
    body = (
        f"        {scratch} = encode(images)\n        return self.classifier({scratch}.embedding)"
    )
    run, plain = train(algorithm=own(body), steps=1), train(algorithm="erm", steps=1)
    assert "adapts" not in run.result | plain.result
    tolerance = 0 if scratch == "maps" else 1e-5
    assert run.result["val_loss"] == pytest.approx(plain.result["val_loss"], rel=tolerance, abs=0)


def test_a_snapshot_puts_back_all_kinds_of_state_in_place():
    class Memory:
        pass

    layer = nn.Linear(2, 2)
    layer.memory, layer.unset = Memory(), torch.tensor(torch.nan)
    layer.memory.counts, layer.adam = torch.zeros(2).numpy(), torch.optim.Adam(layer.parameters())
    alias, before = layer.weight.detach(), layer.weight.detach().clone()
    snapshot = Snapshot(layer)
    assert not snapshot.restore()

    layer(torch.ones(2)).sum().backward()
    layer.adam.step()
    layer.weight.data = layer.weight + 1
    layer.memory.counts += 1
    layer.eval().requires_grad_(False).extra = nn.ReLU()
    assert snapshot.restore()
    assert torch.equal(layer.weight, before)
    assert layer.weight.is_set_to(alias)
    assert (layer.training, layer.weight.requires_grad, layer.weight.grad) == (True, True, None)
    assert not layer.adam.state
    assert not layer.memory.counts.any()
    assert not hasattr(layer, "extra")


def made(method, backbone, **options):
    torch.manual_seed(0)
    sizes = Sizes(3, backbone.shapes, backbone.shapes)
    return method(Recipe(config=method.Config(**options)), sizes)


def logits_in_turn(method, backbone, batches):
    """Of the batches as one domain, in this order."""

    class InTurn(Erm):
        def predict_logits(self, encode, images):
            return torch.cat([self.inner.predict_logits(encode, batch) for batch in batches])

    outer = made(InTurn, backbone)
    outer.inner = method
    return MethodPasses(backbone, outer, Runtime.choose("cpu", "fp32"), 1).of_batch(batches[0])


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_tent_descends_the_entropy_in_the_norms_alone(random_weights, name):
    backbone = load_backbone(name, 32, random_weights(name))
    tent = made(find_method(str(EXAMPLES / "tent.py")).method, backbone, test_lr=0.01)
    batches = torch.rand(3, 8, 3, 32, 32)
    plain, classifier, expected = backbone.unfolded(), copy.deepcopy(tent.classifier), []
    kinds = nn.BatchNorm2d | nn.LayerNorm
    norms = nn.ModuleList(layer for layer in plain.modules() if isinstance(layer, kinds)).train()
    adam = torch.optim.Adam(norms.parameters(), 0.01)
    for images in batches:
        expected.append(classifier(plain(images).embedding))
        adam.zero_grad()
        torch.distributions.Categorical(logits=expected[-1]).entropy().mean().backward()
        adam.step()
    found = logits_in_turn(tent, backbone, batches)
    torch.testing.assert_close(
        found, torch.cat(expected), atol=4e-3, rtol=0
    )  # Adam magnifies rounding
    assert not torch.allclose(found[-8:], logits_in_turn(tent, backbone, batches[-1:]), atol=1e-2)


def test_t3a_classifies_by_each_classs_surest_supports(tiny):
    backbone = load_backbone("test_resnet", 32, tiny["weights"]).requires_grad_(False)
    t3a = made(find_method(str(EXAMPLES / "t3a.py")).method, backbone, supports=2)
    batches, classifier = torch.rand(2, 8, 3, 32, 32), t3a.classifier
    seen, expected = list(classifier.weight), []

    def entropy(support):
        return torch.distributions.Categorical(logits=classifier(support)).entropy()

    for images in batches:
        embeddings, prototypes = backbone(images).embedding, []
        seen += list(embeddings)
        for label in range(3):
            supports = sorted((z for z in seen if classifier(z).argmax() == label), key=entropy)
            prototypes.append(sum(z / z.norm() for z in supports[:2]))
        expected.append(embeddings @ F.normalize(torch.stack(prototypes)).T)
    found = logits_in_turn(t3a, backbone, batches)
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
