"""TIFFs of over 8 bits that declare white as zero, as X-rays often do."""

import shlex
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from featcache.datasets.images import read_canvas
from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
from tests.datasets.miniatures import encoded, folders, listed, noise, put
from trainer import Predictor
from trainer.models.files import read_file, write_file


def grey(name):
    values = np.array(noise(name, (8, 8)))[..., 0]
    values[0, :2] = 0, 255
    return values


def scan(name, top=65535, dtype="<u2", **options):
    """It shows `grey(name)`."""
    values = (255 - grey(name)) / 255 * top
    values = values if top == 1 else values.round()
    return encoded(Image.fromarray(values.astype(dtype)), "TIFF", tiffinfo={262: 0}, **options)


@pytest.fixture
def scans(tmp_path):
    for domain, label, number in product("ab", ("cat", "dog"), range(3)):
        path = f"scans/{domain}/{label}/{number}.tif"
        put(tmp_path, path, scan(path))
    return tmp_path / "scans"


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(("top", "dtype"), [(65535, "<u2"), (4095, "<u2"), (1, "<f4")])
def test_they_come_out_as_a_viewer_shows_them(tmp_path, caplog, top, dtype, compression):
    inverted = put(
        folders(tmp_path), "field/cat/a.tif", scan("a", top, dtype, compression=compression)
    )
    values = (grey("a") / 255 * top).astype(dtype)
    usual = put(tmp_path, "field/cat/b.tif", encoded(Image.fromarray(values), "TIFF"))
    decoding = index_dataset(listed(tmp_path)).decoding
    for path in (inverted, usual):
        assert np.array_equal(read_canvas(path, 8, decoding)[..., 0], grey("a"))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_an_earlier_index_does_not_hide_them(scans):
    released = replace(index_dataset(listed(scans)), decoding="viewer")
    assert index_dataset(listed(scans), known=[released]).decoding == "viewer-min-is-white"


def test_a_form_that_pillow_lacks_gets_its_true_reason(tmp_path):
    with pytest.raises(DatasetError, match="with white as zero"):
        read_canvas(put(tmp_path, "a.tif", scan("a", dtype=">u2")), 8, "viewer")


@pytest.mark.slow
def test_a_cache_of_negatives_opens_and_gives_way_to_its_rebuild(
    dccl, tiny, brief, scans, monkeypatch
):
    with monkeypatch.context() as release:
        release.setattr("featcache.datasets.indexer.fitted_decoding", lambda usual, _: usual)
        old = dccl("cache", "build", "--json", dataset=scans, views=1, **tiny).json["path"]
    flags = brief | {"steps": 1, "algorithm": "erm", "test_domain": "a", "json": True}
    assert "holds negatives" in dccl("cache", "verify", old, device="cpu").err
    named = dccl("train", cache=old, **flags)
    assert "holds negatives" in named.err

    refusal = dccl("train", "--use-cache", fails=True, **flags).err
    remedy = next(line for line in refusal.splitlines() if line.startswith("  dccl cache build"))
    rebuilt = dccl(*shlex.split(remedy)[1:], "--json", device="cpu").json
    assert rebuilt["images_computed"] == 12
    taken = dccl("train", "--use-cache", **flags)
    assert "negatives" not in taken.err
    assert taken.json[0]["cache"]["identity"] == rebuilt["identity"]

    # Each model goes on seeing the files as it did in training.
    for run, shown in ((named, np.invert), (taken, np.asarray)):
        predictor = Predictor(run.json[0]["path"])
        assert predictor([scans / "a/cat/0.tif"]) == predictor([shown(grey("scans/a/cat/0.tif"))])

    scans.rename("gone")  # so that no file can tell
    (run,) = dccl("train", "--use-cache", **flags | {"algorithm": "dccl"}).json
    assert run["cache"]["identity"] == rebuilt["identity"]


@pytest.mark.slow
def test_a_model_shows_them_rightly_unless_it_may_have_learnt_negatives(dccl, shared_cache, brief):
    flags = brief | {"steps": 1, "algorithm": "erm", "test_domain": "red"}
    run = Path(dccl("train", "--json", cache=shared_cache, **flags).json[0]["path"])
    path, predictor = put(Path(), "a.tif", scan("a")), Predictor(run)
    with Image.open(path) as image:
        assert predictor([path]) == predictor([image]) == predictor([grey("a")])

    description, tensors = read_file(run / "model.safetensors")
    del description["seen"]["negatives"]  # as the release wrote it
    write_file(run / "model.safetensors", tensors, description)
    (said,) = (outcome := dccl("predict", run, path, "--json")).json
    assert said["probability"] == predictor([~grey("a")])[0].probability
    assert "come out as negatives" in outcome.err
