"""What makes a run faster or smaller must not change what it learns."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.precision import cosine, gradient
from benchmarks.speed.plain import PlainDccl
from benchmarks.speed.steps import OurStep
from featcache.backbones.backbone import load_backbone
from featcache.device.runtime import Runtime
from featcache.device.transfer import TablePlacement
from featcache.stores.reader import TableReader
from trainer.config.settings import TrainSettings
from trainer.engine import assembly
from trainer.engine.encoder import Encoder, activation_bytes
from trainer.engine.learner import Learner

CPU = Runtime.choose("cpu", "fp32")


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
def test_resident_data_train_the_same_model(train, live, is_cached):
    flags = {} if is_cached else live
    assert train(resident=True, out="resident", **flags).model_bytes == train(**flags).model_bytes


def test_a_resident_run_reads_nothing_after_its_first_step(train, monkeypatch):
    events = []
    read, step = TableReader.read_into, Learner.step
    monkeypatch.setattr(TableReader, "read_into", lambda *args: events.append("r") or read(*args))
    monkeypatch.setattr(Learner, "step", lambda *args: events.append("|") or step(*args))
    train(resident=True)
    assert "".join(events).strip("r") == "||||"
    assert events[-1] == "|"


def test_tables_stay_on_the_device_only_while_there_is_room():
    values, rows = np.arange(200.0).reshape(100, 2), np.array([99, 0, 64, 0])
    placement = TablePlacement(CPU.device, budget=1.5 * values.nbytes)
    kept, streamed = (placement.table(name, values.__getitem__, 100) for name in "ab")
    before = values[rows]
    values += 1
    assert kept(rows).tolist() == before.tolist()
    assert streamed(rows).tolist() == (before + 1).tolist()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_checkpointing_keeps_the_gradients_and_drops_the_activations(random_weights, name):
    backbone, images = load_backbone(name, 32, random_weights(name)), torch.rand(11, 3, 32, 32)

    def gradients_and_kept_bytes(checkpointed):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            embedding, maps = Encoder(backbone, CPU, checkpointed=checkpointed)(images)
        loss = sum(values.square().mean() for values in (embedding, *maps))
        return torch.autograd.grad(loss, list(backbone.parameters())), sum(x.nbytes for x in kept)

    (usual, usual_bytes), (again, few_bytes) = map(gradients_and_kept_bytes, (False, True))
    torch.testing.assert_close(again, usual, atol=1e-5, rtol=1e-3)
    folding_bytes = 1.1 * sum(parameter.nbytes for parameter in backbone.parameters())
    assert few_bytes <= images.nbytes + folding_bytes < usual_bytes
    assert images.nbytes < len(images) * activation_bytes(backbone, CPU) < usual_bytes


@pytest.mark.parametrize("sides", [(32, 32, 32), (32, 16)])
def test_views_in_one_pass_give_the_same_features(random_weights, sides):
    encode = Encoder(load_backbone("test_resnet", 32, random_weights("test_resnet")), CPU)
    views, passes = [torch.rand(4, 3, side, side) for side in sides], []
    apart = encode.each(views)
    encode.joins_views = True
    encode.backbone.register_forward_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(encode.each(views), apart, atol=1e-5, rtol=1e-4)
    assert len(passes) == len(set(sides))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"compile": True}])
def test_checkpointed_and_compiled_runs_give_the_same_losses(train, monkeypatch, flags):
    # Traced in full, taps included, but without the minutes that generating kernels takes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    changed, usual = train(out="changed", grad_checkpointing=True, **flags), train()
    assert changed.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=1e-4)


@pytest.mark.slow
def test_a_broken_compiler_stops_only_a_run_that_asked_for_it(train, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    assert "Use --no-compile" in train(fails=True, compile=True)
    monkeypatch.setattr(assembly, "compiling_pays", lambda *_: True)
    unasked = train(out="unasked")
    assert "goes on without it" in unasked.messages
    assert unasked.model_bytes == train(compile=False).model_bytes


TWICE = """
import torch
from torch.nn import functional as F

from trainer import Method


class Twice(Method):
    def forward(self, encode, batch):
        images = batch.fresh[0].requires_grad_()
        ce = F.cross_entropy(self.classifier(encode(images).embedding), batch.labels)
        (slopes,) = torch.autograd.grad(ce, images, {keep}=True)
        return dict(ce=ce, penalty=slopes.square().sum())
"""


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["create_graph", "retain_graph"])
def test_a_second_backward_pass_through_the_backbone_goes_on_uncompiled(train, monkeypatch, keep):
    Path("twice.py").write_text(TWICE.format(keep=keep))
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(assembly, "compiling_pays", lambda *_: True)
    unasked = train(algorithm="twice.py", out="unasked")
    eager = train(algorithm="twice.py", compile=False)
    # A graph that is only retained may stay compiled, and then rounds otherwise.
    torch.testing.assert_close(unasked.weights, eager.weights, rtol=0, atol=1e-6)
    if keep == "create_graph":
        assert unasked.model_bytes == eager.model_bytes
        assert "goes on without it" in unasked.messages
        assert "Use --no-compile" in train(fails=True, algorithm="twice.py", compile=True, out="on")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_half_precision_gradient_points_the_same_way(shared_cache, precision):
    ours = OurStep(
        TrainSettings(cache=shared_cache, batch_size=8, device="cpu", precision=precision)
    )
    for _ in range(4):  # fp16's loss scale comes down to what the gradients allow
        ours()
    learner, batch = ours.learner, ours.next_batch()
    assert 0.98 < cosine(gradient(learner, batch, precision), gradient(learner, batch, "fp32")) < 1


def test_the_plain_baseline_takes_the_same_steps_as_ours(live):
    ours = OurStep(TrainSettings(**live, batch_size=4))
    plain, backbone = PlainDccl(ours.spec), ours.learner.backbone
    plain.load_state_dict(ours.learner.method.state_dict(), strict=False)
    for _ in range(3):
        batch = ours.next_batch()
        views = (batch.fresh[0], batch.anchored.images)
        terms = plain.step(*((x - backbone.mean) / backbone.deviation for x in views), batch.labels)
        own = {name: term.item() for name, term in ours.learner.step(batch).items()}
        assert own == pytest.approx(terms, rel=1e-3)
