"""What a step asks of a GPU: few kernels, few copies, whole graphs, and data in time."""

import time
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.kernels import count_step, resnet50_cache
from featcache.device.runtime import Runtime
from trainer.data.batches import Batches
from trainer.engine import compiler, timers


@pytest.mark.slow
def test_an_eager_step_of_resnet50_stays_within_its_budget(tmp_path):
    count = count_step(resnet50_cache(tmp_path, image_size=32))
    assert 1000 < count["kernels"] <= 1500
    assert 1 < count["copies_from_the_host"] <= 8


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that is compiled. A graph break is an error."""
    seen = []
    torch.compiler.reset()

    def backend(graph, inputs):
        assert all(isinstance(one, torch.Tensor) for one in inputs), "a shape is not static"
        seen.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    return seen


@pytest.mark.slow
def test_rendering_and_all_the_rest_compile_once_for_every_held_out_domain(train, graphs):
    compiled = train(compile=True, test_domain=None)
    assert len(list(Path("runs").glob("*/result.json"))) == 3
    assert len(graphs) == 2
    torch.testing.assert_close(compiled.weights, train(out="eager", test_domain="blue").weights)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dccl-paper", "pcl", "coral", "mmd"])
def test_a_method_compiles_whole(train, live, graphs, algorithm):
    train(**live, algorithm=algorithm, compile=True, steps=2)
    assert len(graphs) == 2
    assert "cross_entropy" in graphs[1].code


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "count"), [("erm++", 2), ("mixstyle", 1)])
def test_the_backbone_compiles_unless_a_method_hooks_it(train, graphs, algorithm, count):
    train(algorithm=algorithm, compile=True, steps=2)
    assert len(graphs) == count


def test_one_view_of_the_papers_protocol_is_worth_compiling(monkeypatch):
    monkeypatch.setattr(compiler, "has_triton", lambda: True)
    gpu = Runtime(torch.device("cuda"), "bf16")
    assert compiler.compiling_pays(gpu, 5000 * 96, 224)
    assert not compiler.compiling_pays(gpu, 500 * 96, 224)


def test_cuda_graphs_need_compiling(train):
    assert "Drop --no-compile" in train(fails=True, cuda_graphs=True, compile=False)
    assert "no effect on a CPU" in train(cuda_graphs=True).messages


def test_a_run_says_where_and_how_it_trains(train):
    messages = train().messages
    assert "Training on cpu (" in messages
    assert "in fp32: 8 images a step, in 2 views" in messages
    assert "waiting for data" not in messages


@pytest.mark.slow
def test_a_starved_run_warns_once_with_the_remedy(train, live, monkeypatch):
    read = Batches._read
    monkeypatch.setattr(timers, "_TOLERATED_SECONDS_WAITING", 0)
    monkeypatch.setattr(Batches, "_read", lambda *given: time.sleep(0.3) or read(*given))
    messages = train(**live, algorithm="erm", loader_threads=1).messages
    assert messages.count("waiting for data") == 1
    assert "--pixels and train with --use-cache" in messages


def test_cudnn_is_tuned_for_steps_and_not_for_inference(train, dccl, live, monkeypatch):
    passes, convolve = [], torch.nn.functional.conv2d

    def noting(*given):
        passes.append((torch.backends.cudnn.benchmark, torch.is_grad_enabled()))
        return convolve(*given)

    monkeypatch.setattr(torch.nn.functional, "conv2d", noting)
    dccl("evaluate", train().result["path"])
    assert set(passes) == {(True, True), (False, False)}
    passes.clear()
    train(**live)
    assert (True, False) in passes  # the frozen pass, which has the step's shapes
