import pytest
import torch
from torch.nn import functional as F

from featcache import CachedDataset
from tests.pictures import write_dataset
from tests.rehearsal.steps import waits_refused, waits_refused_in_steps

pytestmark = pytest.mark.cuda


def test_a_cache_without_pixels_is_built_in_fp16_and_trained_from(on_cuda, train, images, network):
    flags = network | {"views": 1, "precision": "fp16", "pixels": False}
    built = on_cuda("cache", "build", dataset=images, **flags).json
    with waits_refused_in_steps():
        run = train(cache=built["path"], resident=False)
    assert run.result["anchors"] == "cache"


def test_shards_that_share_the_device_each_get_their_own_anchors(dccl, on_cuda, network, tmp_path):
    two_shards = write_dataset(tmp_path / "many", per_class=29)
    built = on_cuda("cache", "build", dataset=two_shards, views=1, **network).json
    verdict = dccl("cache", "verify", built["path"], "--json", device="cpu", sample=261).json
    assert verdict["anchors_recomputed"] == 261


def test_verify_recomputes_anchors_on_the_device(on_cuda, cache):
    assert on_cuda("cache", "verify", cache, sample=8).json["anchors_recomputed"] == 8


def test_a_cached_dataset_gives_the_cpus_batches(cache):
    def tensors(device):
        data = CachedDataset(cache, device=device)
        rows = data.rows("blue")
        batch = data.batch(rows, views=rows % 2)
        anchors = batch.anchors.embedding, *batch.anchors.taps
        return [batch.images, batch.labels, batch.domains, *anchors, *data.plain(rows)]

    on_device = tensors("cuda")
    assert all(tensor.is_cuda for tensor in on_device)
    torch.testing.assert_close([one.cpu() for one in on_device], tensors("cpu"), atol=1e-4, rtol=0)


def test_a_step_of_ones_own_loop_does_not_wait(cache):
    data = CachedDataset(cache, device="cuda")
    network = data.backbone()
    with waits_refused():
        batch = data.batch(data.rows("blue"))
        embedding, maps = network(batch.images)
        turn = 1 - F.cosine_similarity(embedding, batch.anchors.embedding).mean()
        drift = torch.cat(batch.anchors.squared_differences(maps)).mean()
        (turn + drift).backward()
    # The network has not moved, so it is at its anchors.
    assert [turn.item(), drift.item()] == pytest.approx([0, 0], abs=1e-3)
    assert next(network.parameters()).grad.is_cuda


def test_a_vision_transformer_goes_through_both_stages(on_cuda, train, images, random_weights):
    network = {"backbone": "test_vit", "weights": random_weights("test_vit"), "image_size": 32}
    built = on_cuda("cache", "build", dataset=images, views=1, **network).json
    with waits_refused_in_steps():
        run = train(cache=built["path"])
    assert run.result["anchors"] == "cache"
    pytest.importorskip("matplotlib")
    assert len(on_cuda("analyze", "cam", run.result["path"], images=1).json["images"]) == 1
