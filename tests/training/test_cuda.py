"""Parts that only a GPU uses. tests/rehearsal takes whole commands through one."""

from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.backbones.backbone import Frozen, load_backbone
from featcache.device.runtime import Runtime, upload
from featcache.device.transfer import sent_ahead
from featcache.sketch import signs
from featcache.views.parameters import draw_views
from featcache.views.renderer import render
from tests.features.samples import sizes_of
from trainer.engine.encoder import needs_checkpointing

pytestmark = pytest.mark.cuda


def test_signs_and_views_are_those_of_the_cpu():
    seeds = torch.arange(0, 2**32, 2**27)
    assert torch.equal(signs(seeds.cuda(), 2, 99, 7).cpu(), signs(seeds, 2, 99, 7))
    canvases = torch.randint(256, (16, 37, 37, 3), dtype=torch.uint8)
    views = draw_views(np.arange(16, dtype=np.uint64), sizes_of(16, 50, 40), 37, "standard")
    on_gpu = render(canvases.cuda(), views, 32).cpu()
    torch.testing.assert_close(on_gpu, render(canvases, views, 32), atol=1e-4, rtol=0)


@pytest.mark.cuda(needs="Inductor")
@pytest.mark.parametrize("flags", [{"compile": True}, {"cuda_graphs": True}], ids=str)
def test_compiling_changes_no_loss(train, flags):
    usual, compiled = train(device="cuda", out="usual"), train(device="cuda", **flags)
    assert compiled.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=0.01)


@pytest.mark.cuda(needs="Inductor")
def test_a_small_cards_defaults_serve_one_run_after_another(train):
    flags = {"device": "cuda", "precision": "auto", "test_domain": None}
    usual, small = (
        train(out="usual", **flags),
        train(compile=True, grad_checkpointing=True, **flags),
    )
    assert small.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=0.03)
    assert len(list(Path("runs").glob("*/result.json"))) == 3


@pytest.mark.cuda(needs="Inductor")
def test_asking_for_cuda_graphs_with_checkpointing_does_not_crash(train):
    flags = {"device": "cuda", "grad_checkpointing": True}
    usual, both = train(out="usual", **flags), train(cuda_graphs=True, **flags)
    assert both.metrics[-1]["losses"] == pytest.approx(usual.metrics[-1]["losses"], rel=0.01)


@pytest.mark.cuda(needs="cuDNN")
def test_fp32_has_all_of_its_digits(random_weights):
    backbone, images = (
        load_backbone("resnet18", 64, random_weights("resnet18")),
        torch.rand(32, 3, 64, 64),
    )
    on_cpu = Frozen(backbone, Runtime.choose("cpu", "fp32"))(images).embedding
    runtime = Runtime.choose("cuda", "fp32")
    with runtime.tuned():
        on_gpu = Frozen(backbone.cuda(), runtime)(images.cuda()).embedding.cpu()
    assert (on_gpu - on_cpu).norm() < 2e-5 * on_cpu.norm()


@pytest.mark.cuda(needs="memory")
def test_a_build_and_a_prediction_fit_themselves_to_a_full_card(dccl, train, live):
    large = {name: live[name] for name in ("dataset", "backbone", "weights")}
    large |= {"image_size": 224, "device": "cuda", "precision": "fp32"}
    run = train(cache=None, **large).result["path"]
    predict = ("predict", run, *[live["dataset"]] * 3, "--json")
    usual = [answer["probability"] for answer in dccl(*predict).json]
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        built, predicted = dccl("cache", "build", "--json", views=1, **large), dccl(*predict)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Memory ran out. Going on" in built.err
    assert "Memory ran out. Going on" in predicted.err
    assert [answer["probability"] for answer in predicted.json] == pytest.approx(usual, abs=1e-4)
    dccl("cache", "verify", built.json["path"], sample=54)


@pytest.mark.cuda(needs="streams")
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
