"""`--drop-patches`: a step takes a random part of each image's stored tokens."""

import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featcache.backbones.patches import Patches
from featcache.backbones.sealed import unsealed
from featcache.errors import SettingsError
from tests.training.test_last_blocks import (  # noqa: F401
    METHOD,
    built,
    images,
    plain_tokens,
    resnet_tokens,
    spec_of,
    tokens,
    vit,
)
from trainer.engine.assembly import assemble

# ruff: noqa: F811


@pytest.fixture(scope="module")
def many_patches(images, vit):
    """The flags of a run on 197 plain tokens an image."""
    cache = built(images, "large", views=0, tune_last=2, **vit | {"image_size": 224})
    return {"cache": cache, "algorithm": "swad", "probe_init": False}


def first_view(spec):
    _, batches = assemble(spec)
    (batch,) = batches.stream([1])
    return unsealed(batch.fresh[0])


@given(st.integers(0, 5), st.integers(1, 2000), st.floats(0, 0.95))
def test_some_patch_always_stays(first, total, share):
    patches = Patches(first, total)
    assert 1 <= patches.kept(share) <= patches.kept(0) == total


@pytest.mark.slow
def test_each_image_keeps_its_class_token_and_its_own_half(spec_of, many_patches):
    half, whole = (first_view(spec_of(**many_patches, drop_patches=x)) for x in (None, 0))
    assert (half.shape[1], whole.shape[1]) == (98, 197)
    is_same = (half[:, :, None] == whole[:, None]).all(dim=3)
    assert is_same.any(dim=2).all()
    assert torch.equal(half[:, 0], whole[:, 0])
    assert len(is_same.any(dim=1).unique(dim=0)) == len(half)


@pytest.mark.slow
def test_only_many_plain_patches_are_dropped_by_default(spec_of, many_patches, plain_tokens):
    assert spec_of(**many_patches).objective.departures["drop_patches"] == 0.5
    assert spec_of(**many_patches | {"algorithm": "coral"}).objective.recipe.drop_patches == 0.5
    assert not spec_of(algorithm="swad", cache=plain_tokens).objective.recipe.drop_patches
    assert not spec_of(algorithm="swad").objective.recipe.drop_patches
    assert first_view(spec_of(drop_patches=0.4)).shape[1] == 3


@pytest.mark.slow
def test_it_is_refused_where_it_cannot_act(spec_of, resnet_tokens, shared_cache):
    for flags, reason in [
        ({"algorithm": "dccl"}, "no effect on dccl"),
        ({"cache": resnet_tokens}, "needs every position"),
        ({"cache": shared_cache}, "reads none"),
    ]:
        with pytest.raises(SettingsError, match=reason):
            spec_of(**{"algorithm": "swad"} | flags, drop_patches=0.5)


@pytest.mark.slow
def test_a_method_that_needs_the_grid_is_told_the_flag(spec_of, many_patches):
    line = "encode(images).maps[0][:, 1:].unflatten(1, (14, 14))"
    Path("mine.py").write_text(METHOD.format(edit="pass", line=line))
    flags = many_patches | {"algorithm": "mine.py"}
    with pytest.raises(SettingsError, match="Give --drop-patches 0"):
        spec_of(**flags)
    assert first_view(spec_of(**flags, drop_patches=0)).shape[1] == 197
    own = METHOD.format(edit="pass", line=line) + '    recipe_defaults = {"drop_patches": 0.0}\n'
    Path("whole.py").write_text(own)
    assert first_view(spec_of(**flags | {"algorithm": "whole.py"})).shape[1] == 197


@pytest.mark.slow
def test_a_sweep_gives_it_to_the_rows_that_can_take_it(dccl, images, vit):
    flags = vit | {"dataset": images, "drop_patches": 0.5, "test_domain": "red"}
    plan = dccl("sweep", "large", "--dry-run", "--json", **flags).json
    dropping = {job["label"] for job in plan["jobs"] if "drop_patches" in job["settings"]}
    assert dropping == {"Last blocks"}


@pytest.mark.slow
def test_a_run_resumes_repeats_and_is_labelled(train, dccl, at_step, many_patches):
    run = train(**many_patches, out="unbroken")
    assert "less a random 50%" in run.messages
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    train(**many_patches, fails=True)
    assert train(**many_patches).model_bytes == run.model_bytes
    assert "Nothing differs" in dccl("rerun", run.folder.path, out="again").out
    assert "50% of patches dropped" in " ".join(dccl("report", "unbroken").out.split())


@pytest.mark.slow
def test_validation_takes_every_token(train, many_patches):
    still = many_patches | {"lr": 1e-12}
    half, whole = train(**still).result, train(**still, drop_patches=0).result
    assert half["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)
