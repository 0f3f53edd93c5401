"""What a method may ask of the loop: names, rows, rates, clipping, a frozen backbone, printing."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from featcache.backbones.description import Shapes
from featcache.cache.reader import open_cache
from trainer import Erm, Optimizers, Recipe, Sizes


def own(body, parent="Erm"):
    Path("own.py").write_text(f"import torch\nfrom trainer import *\nclass Own({parent}):{body}")
    return {"algorithm": "own.py", "steps": 1}


def changes(run, tiny):
    """Of the backbone's tensors, by timm's names."""
    before = safetensors.torch.load_file(tiny["weights"])
    kept = (name for name in before if f"backbone.{name}" in run.weights)
    return {name: run.weights[f"backbone.{name}"] - before[name] for name in kept}


def test_a_method_knows_the_class_names_and_each_images_row(dccl, train, shared_cache):
    flags = own("""
    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.names = sizes.class_names
        self.register_buffer("labels", torch.full([sizes.images], -1))
    def forward(self, encode, batch):
        self.labels[batch.rows] = 10 * batch.domains + batch.labels
        return super().forward(encode, batch)
    def predict_logits(self, encode, images):
        print(__import__("json").dumps(self.names))
        return super().predict_logits(encode, images)
""")
    run, index = train(**flags), open_cache(shared_cache).index
    noted = run.weights["method.labels"].numpy()
    assert (noted >= 0).sum() > 4
    assert (noted == 10 * index.domain_ids + index.labels)[noted >= 0].all()
    loaded = dccl("evaluate", run.result["path"], "--json", algorithm="own.py")
    assert json.dumps(index.classes) in run.messages
    assert json.dumps(index.classes) in loaded.err


def test_rate_factors_reach_the_backbones_layers(train, tiny):
    flags = own("""
    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.rate_factors = {"backbone": 0.1, "backbone.layer4": 2, "backbone.conv1": 0}
""")
    moved = changes(train(**flags, lr=0.01), tiny)
    # Adam's first step is as long as its rate.
    for name, rate in {"conv1.0": 0, "layer1.0.conv1": 0.001, "layer4.0.conv1": 0.02}.items():
        assert moved[f"{name}.weight"].abs().max() == pytest.approx(rate, rel=0.01)


def test_a_rate_factor_takes_a_number_whole():
    method = Erm(Recipe(lr=1), Sizes(2, Shapes({}, 1, True), Shapes({}, 1, True)))
    method.rate_factors = {"backbone.blocks.1": 0.5}
    blocks = torch.nn.ModuleList(torch.nn.PReLU() for _ in range(12))
    optimizers = method.build_optimizers(torch.nn.ModuleDict({"blocks": blocks}))
    _, slowed = optimizers["adam"].param_groups
    assert (slowed["lr"], list(map(id, slowed["params"]))) == (0.5, [id(blocks[1].weight)])


FROZEN = """
    def edit_backbone(self, backbone):
        backbone.requires_grad_(False)
"""
IN_TURNS = """
    def build_optimizers(self, backbone):
        tuned = [weight for weight in backbone.parameters() if weight.requires_grad]
        parts = {"backbone": tuned, "head": self.parameters()}
        return {name: Optimizers.new(self.recipe, part) for name, part in parts.items()}
    def train_step(self, encode, batch, optimizers):
        optimizers.descend(encode(batch.fresh[0]).embedding.mean(), "backbone")
        optimizers.descend(self(encode, batch)["ce"], "backbone")
        weights = [*encode.backbone.parameters(), *self.parameters()]
        *of_backbone, _, of_bias = optimizers.gradients(self(encode, batch)["ce"], weights)
        assert of_bias.any() and not any(slope.any() for slope in of_backbone)
        return super().train_step(encode, batch, optimizers)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "more", "precision"),
    [("Dccl", "", "fp32"), ("Erm", IN_TURNS, "fp16")],
    ids=["dccl", "own step"],
)
def test_a_wholly_frozen_backbone_trains_its_head(train, tiny, parent, more, precision):
    flags = own(FROZEN + more, parent) | {"precision": precision, "batch_size": 1}
    slow, fast = (train(**flags, lr=lr) for lr in (1e-4, 1e-2))
    assert not any(change.any() for change in changes(fast, tiny).values())
    assert not torch.equal(slow.weights["classifier.bias"], fast.weights["classifier.bias"])


def test_a_loss_that_reaches_only_a_frozen_backbone_is_refused(train):
    body = """
    def forward(self, encode, batch):
        return {"size": encode(batch.fresh[0]).embedding.mean()}
"""
    assert "nothing to train" in train(fails=True, **own(FROZEN + body))


UPDATES = {
    "descend": "optimizers.descend(loss)",
    "by hand": "loss.backward(); optimizers['adam'].step()",
    "closure": "optimizers['adam'].step(loss.backward)",
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_is_clipped_however_the_method_takes_it(train, tiny, update):
    flags = own(f"""
    def train_step(self, encode, batch, optimizers):
        loss = 100 * encode(batch.fresh[0]).embedding.mean()
        {UPDATES[update]}
        return {{"loss": loss}}
""")
    run = train(**flags, optimizer="sgd", lr=1, clip_gradients=0.01)
    length = torch.cat([change.flatten() for change in changes(run, tiny).values()]).norm()
    assert length == pytest.approx(0.01, rel=0.01)
    assert run.result["departures"]["clip_gradients"] == 0.01


@pytest.mark.parametrize(
    ("slopes", "expected"),
    [((3, 4), (-0.6, -0.8)), ((0.3, 0.4), (-0.3, -0.4)), ((1e36, 4), (0, 0))],
    ids=["long", "short", "overflow"],
)
def test_clipping_is_joint_and_sees_through_the_loss_scale(slopes, expected):
    weights = [torch.nn.Parameter(torch.zeros(())) for _ in slopes]
    by_name = {"a": torch.optim.SGD(weights[:1], 1), "b": torch.optim.SGD(weights[1:], 1)}
    optimizers = Optimizers(by_name, torch.GradScaler("cpu"), largest_norm=1)
    with optimizers.clipping():
        optimizers.descend(slopes[0] * weights[0] + slopes[1] * weights[1])
    assert [weight.item() for weight in weights] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_what_a_method_prints_spoils_no_result(dccl, train, brief, shared_cache):
    flags = own("""
    print("imported")
    def predict_logits(self, encode, images):
        print("predicting")
        return super().predict_logits(encode, images)
""")
    Path("sweep.toml").write_text('test_domain = "red"')
    planned = dccl("sweep", "sweep.toml", "--dry-run", "--json", cache=shared_cache, **flags)
    assert planned.json["jobs"]
    assert "imported" in planned.err
    words = ("predict", train(**flags).result["path"], shared_cache.parents[1] / "shapes" / "red")
    assert len(dccl(*words, "--json", algorithm="own.py").json) == 18
    table = dccl(*words, format="csv", algorithm="own.py")
    assert table.out.startswith("path,")
    assert "predicting" in table.err
