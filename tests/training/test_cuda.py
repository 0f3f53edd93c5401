from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.backbones.backbone import load_backbone
from featcache.device.runtime import Runtime, upload
from featcache.device.transfer import sent_ahead
from featcache.sketch import signs
from featcache.views.parameters import draw_views
from featcache.views.renderer import render
from tests.features.samples import sizes_of
from trainer.config.settings import TrainSettings
from trainer.config.spec import prepare
from trainer.data.splits import make_split
from trainer.engine.encoder import needs_checkpointing
from trainer.engine.run import assemble
from trainer.engine.weight_sum import WeightSum
from trainer.methods.registry import METHODS

pytestmark = pytest.mark.cuda


def test_signs_and_views_are_those_of_the_cpu():
    seeds = torch.arange(0, 2**32, 2**27)
    assert torch.equal(signs(seeds.cuda(), 2, 99, 7).cpu(), signs(seeds, 2, 99, 7))
    canvases = torch.randint(256, (16, 37, 37, 3), dtype=torch.uint8)
    views = draw_views(np.arange(16, dtype=np.uint64), sizes_of(16, 50, 40), 37, "standard")
    on_gpu = render(canvases.cuda(), views, 32).cpu()
    torch.testing.assert_close(on_gpu, render(canvases, views, 32), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_follows_the_cpus(train, precision):
    on_gpu = train(device="cuda", precision=precision, out="gpu").metrics[0]["losses"]
    assert on_gpu == pytest.approx(train().metrics[0]["losses"], rel=0.03)


@pytest.mark.parametrize(
    "flags", [{"resident": False}, {"grad_checkpointing": True}, {"compile": True}], ids=str
)
def test_each_way_through_the_gpu_gives_the_same_losses(train, flags):
    usual, changed = train(device="cuda", out="usual"), train(device="cuda", **flags)
    assert "Loading sketches" in usual.messages
    assert changed.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=0.01)


def test_a_small_cards_defaults_serve_one_run_after_another(train):
    flags = {"device": "cuda", "precision": "auto", "test_domain": None}
    usual, small = (
        train(out="usual", **flags),
        train(compile=True, grad_checkpointing=True, **flags),
    )
    assert small.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=0.03)
    assert len(list(Path("runs").glob("*/result.json"))) == 3


def test_the_side_stream_delivers_every_batch_whole_while_the_gpu_is_busy():
    device, busy = torch.device("cuda", 0), torch.rand(2048, 2048, device="cuda")

    def send(number):
        return upload(np.full(2**20, number, np.float64), device)

    means = []
    for values in sent_ahead(send, range(100), 4, device):
        busy @ busy
        means.append(values.mean())
    assert torch.stack(means).tolist() == list(range(100))


def test_checkpointing_starts_by_itself_for_a_batch_too_large(random_weights):
    backbone = load_backbone("test_resnet", 32, random_weights("test_resnet")).cuda()
    runtime = Runtime.choose("cuda")
    assert not needs_checkpointing(backbone, runtime, 8)
    assert needs_checkpointing(backbone, runtime, 10**9)


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("algorithm", ["cached", *METHODS])
def test_a_step_never_waits_for_the_gpu(shared_cache, live, algorithm, precision, resident):
    flags = {"cache": shared_cache} if algorithm == "cached" else live | {"algorithm": algorithm}
    flags |= {"device": "cuda", "precision": precision, "batch_size": 4, "resident": resident}
    experiment = prepare(TrainSettings(**flags))
    split = make_split(experiment.index, experiment.protocol, "red", 0)
    learner, batches = assemble(experiment, split)
    weights, stream = WeightSum(learner.predicting_parameters()), batches.stream(range(4))
    learner.step(next(stream))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in stream:
            learner.step(batch)
            weights.add()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weights.total.isfinite().all()
