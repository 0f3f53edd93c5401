"""The last blocks, trained on the device from a cache of tokens and live."""

import pytest

from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from tests.rehearsal.steps import waits_refused_in_steps

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def vit(random_weights):
    return {"backbone": "test_vit", "weights": random_weights("test_vit"), "image_size": 32}


@pytest.fixture(scope="module")
def tokens(images, vit):
    flags = {"views": 2, "tune_last": 2, "device": "cuda", "precision": "fp32"}
    folder = images.with_name("tokens")
    return build_cache(BuildSettings(dataset=images, cache_dir=folder, **flags, **vit)).path


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "fp32"},
        {"precision": "bf16", "resident": False, "loader_threads": 1},
        {"precision": "fp16", "algorithm": "swad", "lora": 2},
        {"precision": "bf16", "grad_checkpointing": True, "batch_size": 1},
        {"precision": "fp32", "algorithm": "swad", "drop_patches": 0.4},
    ],
    ids=str,
)
def test_a_run_from_tokens_follows_the_cpus_without_waiting(train, tokens, flags):
    flags = flags | {"cache": tokens, "steps": 3, "eval_every": 3, "probe_init": False}
    with waits_refused_in_steps(last=3):
        run = train(**flags)
    assert ("Loading tokens" in run.messages) == flags.get("resident", True)
    on_cpu = train(**flags | {"device": "cpu", "precision": "fp32", "out": "cpu"})
    assert run.losses == pytest.approx(on_cpu.losses, rel=0.03)


@pytest.mark.parametrize("kind", ["vit", "network"])
def test_the_frozen_blocks_run_live_without_waiting(request, train, kind):
    with waits_refused_in_steps():
        run = train(live=True, tune_last=1, precision="bf16", **request.getfixturevalue(kind))
    assert set(run.losses) == {"ce", "cdc", "pma", "gt"}
