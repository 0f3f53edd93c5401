"""A pass that does not fit is halved, and its answers stay the same."""

import itertools

import pytest
import torch

from featcache.backbones.backbone import Backbone, Frozen

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    MemoryError(),
]


@pytest.fixture
def limit_memory(monkeypatch):
    """A pass of over `most` images fails, once `after` passes are done."""
    usual = Frozen.__call__

    def limit(most, error=ERRORS[0], after=0):
        passes = itertools.count()

        def call(self, images):
            if next(passes) >= after and len(images) > most:
                raise error
            return usual(self, images)

        monkeypatch.setattr(Frozen, "__call__", call)

    return limit


@pytest.mark.slow
@pytest.mark.parametrize("error", ERRORS, ids=["torch", "cuDNN 9", "cuBLAS", "host"])
def test_predict_goes_on_from_where_memory_ran_out(dccl, learnt, source, limit_memory, error):
    words = ("predict", learnt["path"], *[source] * 4, "--json")
    usual = dccl(*words).json
    limit_memory(20, error, after=1)
    halved = dccl(*words)
    assert "Going on with 16 images a pass" in halved.err
    assert [line["label"] for line in halved.json] == [line["label"] for line in usual]
    probabilities = pytest.approx([line["probability"] for line in usual], abs=1e-5)
    assert [line["probability"] for line in halved.json] == probabilities


def test_evaluate_gives_the_runs_accuracy_in_smaller_passes(dccl, learnt, limit_memory):
    limit_memory(3)
    assert dccl("evaluate", learnt["path"], "--json").json["accuracy"] == learnt["test_accuracy"]


def test_a_build_halves_its_pass_once_for_all_shards(dccl, source, tiny, limit_memory):
    limit_memory(20, after=1)
    built = dccl("cache", "build", "--json", dataset=source, views=2, **tiny)
    assert built.err.count("Memory ran out") == 3  # 128, 64 and 32
    verdict = dccl("cache", "verify", built.json["path"], "--json", sample=54).json
    assert verdict["anchors_recomputed"] == 54
    assert verdict["largest_anchor_error"] < 1e-3


def test_with_no_room_for_one_image_the_error_says_so(dccl, learnt, source, tiny, limit_memory):
    limit_memory(0)
    assert "a pass of 1 image" in dccl("predict", learnt["path"], source, fails=True).err
    assert "a pass of 1 image" in dccl("cache", "build", dataset=source, fails=True, **tiny).err


def test_a_context_is_never_halved(dccl, trained, limit_memory):
    run = trained(algorithm="mtl", steps=2)
    limit_memory(8)
    assert "a pass of 64 images" in dccl("evaluate", run["path"], fails=True).err


def test_weights_that_do_not_fit_are_no_traceback(dccl, source, tiny, monkeypatch):
    def refuse(*_):
        raise ERRORS[0]

    monkeypatch.setattr(Backbone, "to", refuse)
    assert "Memory ran out" in dccl("cache", "build", dataset=source, fails=True, **tiny).err


def test_another_error_is_not_taken_for_memory(dccl, learnt, limit_memory):
    limit_memory(8, RuntimeError("an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        dccl("evaluate", learnt["path"])
