import multiprocessing
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import featcache
from featcache import CachedDataset, CacheError

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"


@pytest.fixture(scope="module")
def data(shared_cache):
    return CachedDataset(shared_cache, device="cpu")


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, featcache; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert [getattr(featcache, name).__name__ for name in featcache.__all__] == featcache.__all__


def assert_anchors_are_of_the_images(data):
    batch = data.batch([40, 3, 3, 20], views=[0, 1, 0, 1])
    with torch.no_grad():
        embedding, maps = data.backbone()(batch.images)
    torch.testing.assert_close(batch.anchors.embedding, embedding, rtol=2e-3, atol=1e-3)
    own = torch.cat(batch.anchors.squared_differences(maps)).mean()
    of_others = torch.cat(batch.anchors.squared_differences([one.flip(0) for one in maps])).mean()
    assert own < of_others / 1000


@pytest.mark.slow
def test_a_batch_holds_the_anchors_of_its_own_images(data):
    assert_anchors_are_of_the_images(data)


@pytest.mark.slow
def test_so_does_one_of_a_vit_whose_embedding_is_stored_apart(build, random_weights):
    cache = build(backbone="test_vit", weights=random_weights("test_vit"), format="hdf5")
    assert (cache / "tables/embeddings_1.h5").exists()
    assert_anchors_are_of_the_images(CachedDataset(cache, device="cpu"))


def test_rows_have_their_labels_and_domains(data):
    assert (len(data), data.views, data.classes) == (54, 2, ("bar", "disc", "post"))
    rows = data.rows("green")
    batch = data.batch(rows)
    assert batch.labels.tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert {data.domains[number] for number in batch.domains} == {"green"}
    images, labels = data.plain(torch.tensor(rows))
    assert images.mean(dim=(0, 2, 3)).argmax() == 1
    assert torch.equal(labels, batch.labels)


def test_views_are_drawn_by_torch_unless_named(data):
    def draw():
        torch.manual_seed(0)
        return data.batch([7] * 16).images

    assert torch.equal(draw(), draw())
    assert len(draw().unique(dim=0)) == 2


def test_bad_requests_are_refused(data):
    with pytest.raises(IndexError, match=r"Rows must be .* 0 to 53"):
        data.batch([54])
    with pytest.raises(IndexError, match=r"Views must be .* 0 to 1"):
        data.batch([0], views=2)
    with pytest.raises(ValueError, match="at least one row"):
        data.batch([])
    with pytest.raises(ValueError, match="Did you mean green"):
        data.rows("gren")


def test_a_stale_cache_is_refused(build, shapes):
    cache = build()
    (shapes / "red/bar/000.png").unlink()
    with pytest.raises(CacheError, match=r"removed: red/bar/000\.png"):
        CachedDataset(cache)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_reads_what_its_parent_does(data):
    def compare():
        assert np.array_equal(data.batch([1, 50], views=1).anchors.embedding, expected)

    expected = data.batch([1, 50], views=1).anchors.embedding
    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_the_example_is_short_and_learns(shared_cache, monkeypatch, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 70
    flags = ["--steps", "40", "--batch-size", "12", "--lr", "0.002"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(shared_cache), *flags])
    runpy.run_path(str(EXAMPLE))
    printed = capsys.readouterr().out
    assert float(re.findall(r"cross-entropy ([\d.]+)", printed)[-1]) < np.log(3) / 2
    assert "accuracy on red" in printed
