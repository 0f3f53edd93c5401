import itertools
import runpy
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from featcache.backbones.backbone import Backbone, load_backbone
from tests.models.loading import load
from trainer.analyses import connectivity as module
from trainer.analyses.cam import activation_maps
from trainer.analyses.connectivity import connectivity
from trainer.analyses.embedders import Embedder
from trainer.models.model import Network


def slow_connectivity(points):
    pairs = itertools.combinations(range(len(points)), 2)
    distances = {(a, b): np.linalg.norm(points[a] - points[b]) for a, b in pairs}
    island = list(range(len(points)))
    for (a, b), threshold in sorted(distances.items(), key=lambda item: item[1]):
        island = [island[a] if one == island[b] else one for one in island]
        if len(set(island)) == 1:
            values = np.array(list(distances.values()))
            return (threshold - values.mean()) / values.std()
    raise AssertionError("never connected")


@given(st.integers(0, 1000), st.integers(3, 20))
def test_connectivity_follows_its_definition(seed, count):
    points = np.random.default_rng(seed).normal(size=(count, 5))
    points[0] = points[1]  # a distance of zero is an edge too
    assert connectivity(points) == pytest.approx(slow_connectivity(points), abs=1e-6)


@pytest.mark.slow
def test_a_caches_connectivity_runs_no_network(dccl, shared_cache, learnt, monkeypatch):
    tuned = dccl("analyze", "connectivity", learnt["path"], "--json").json
    monkeypatch.delattr(Backbone, "forward")
    found = dccl("analyze", "connectivity", shared_cache, "--json").json
    assert found["max"] == max(found["by_class"].values()) > found["mean"] != tuned["mean"]
    assert "Lower is better" in dccl("analyze", "connectivity", shared_cache).out


@pytest.mark.slow
def test_a_huge_class_is_sampled_and_a_tiny_one_left_out(dccl, monkeypatch):
    labels = np.repeat([0, 1], [200_000, 2])
    index = SimpleNamespace(name="synthetic", classes=("huge", "tiny"), labels=labels)
    source = Embedder("synthetic", index, lambda rows: np.random.rand(len(rows), 2048))
    monkeypatch.setattr(module, "open_embedder", lambda *_: source)
    tracemalloc.start()
    outcome = dccl("analyze", "connectivity", "anything", "--json")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**9
    assert outcome.json["sampled"] == list(outcome.json["by_class"]) == ["huge"]
    assert "A sample of 5,000 images" in outcome.err


@pytest.mark.slow
def test_tsne_gives_each_source_a_panel(dccl, shared_cache, learnt, trained, shapes, tiny):
    dccl("analyze", "tsne", shared_cache, learnt["path"], out="both.svg")
    drawing = Path("both.svg").read_text()
    assert all(f"<!-- {text} -->" in drawing for text in ("pre-trained", "DCCL", "held out: red"))
    assert ".png" in dccl("analyze", "tsne", shared_cache, out="x.doc", fails=True).err

    for domain in shapes.iterdir():
        (domain / "bar").rename(domain / r"_$\bad$")
    other = trained(**tiny, cache=None, dataset=shapes, algorithm="erm")["path"]
    assert "different images" in dccl("analyze", "tsne", shared_cache, other, fails=True).err
    dccl("analyze", "tsne", other, out="odd.svg")
    assert r"<!-- _$\bad$ -->" in Path("odd.svg").read_text()


@pytest.mark.slow
def test_titles_tell_runs_of_one_method_apart(dccl, trained):
    runs = [trained(**flags)["path"] for flags in ({}, {"seed": 1}, {"cdc": False})]
    titles = dccl("analyze", "tsne", *runs, "--json").json["titles"]
    assert titles == ["DCCL\nseed 0", "DCCL\nseed 1", "PMA + GT"]
    dccl("analyze", "tsne", runs[0], title="Ours", out="own.svg")
    assert "<!-- Ours -->" in Path("own.svg").read_text()
    assert "once for each" in dccl("analyze", "tsne", *runs, title="Ours", fails=True).err


def test_a_folder_of_caches_is_refused_with_one_of_them(dccl, shared_cache):
    assert str(shared_cache) in dccl("analyze", "connectivity", shared_cache.parent, fails=True).err


def test_a_small_image_is_mapped_on_an_earlier_tap(learnt):
    network = load(learnt["path"]).network
    _, heat = activation_maps(network, torch.rand(3, 3, 32, 32))
    assert heat.shape == (3, 4, 4)
    assert heat.flatten(1).std(dim=1).sum() > 0


def test_a_resnets_map_is_its_classifiers_weights_on_the_last_tap(learnt):
    network = load(learnt["path"]).network
    images = torch.rand(3, 3, 96, 96)
    predictions, heat = activation_maps(network, images)
    last = network.backbone(images).maps[-1]
    expected = (last * network.classifier.weight[predictions][:, None]).sum(dim=2).relu() / 9
    assert heat.sum() > 0
    torch.testing.assert_close(heat.flatten(1), expected)


def test_a_vits_map_covers_its_patches(random_weights):
    backbone = load_backbone("test_vit", 64, random_weights("test_vit"))
    network = Network(backbone, torch.nn.Linear(backbone.shapes.width, 2), "erm")
    _, heat = activation_maps(network, torch.rand(4, 3, 64, 64))
    assert heat.shape == (4, 4, 4)
    assert heat.sum() > 0


def test_a_swins_map_has_its_channels_last():
    name = "swin_tiny_patch4_window7_224"
    network = timm.create_model(name, img_size=96, embed_dim=24, depths=(1,) * 4, num_classes=0)
    backbone = Backbone(name, network, 96)
    network = Network(backbone, torch.nn.Linear(backbone.shapes.width, 2), "erm")
    assert activation_maps(network, torch.rand(2, 3, 96, 96))[1].shape == (2, 3, 3)


def test_cam_draws_held_out_images_of_every_class(dccl, learnt):
    shown = dccl("analyze", "cam", learnt["path"], "--json", images=3).json["images"]
    assert [str(Path(one["path"]).parent) for one in shown] == ["red/bar", "red/disc", "red/post"]
    assert Image.open("cam.png").width > 500


@pytest.mark.slow
def test_the_toy_embedding_is_always_wrong_on_the_second_domain(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "toy.py"))
    assert "circle: 100% right on the first domain, 0% on the second" in capsys.readouterr().out
    assert Image.open("toy.png").width > 500


def test_tsne_draws_only_the_domains_asked_for(dccl, learnt):
    words = "analyze", "tsne", learnt["path"], "--json"
    assert dccl(*words, "--domain", "Blue", domain="green", out="t.svg").json["images"] == 36
    assert "held out" not in Path("t.svg").read_text()
    assert "--domain must be one of" in dccl(*words, domain="pink", fails=True).err


@pytest.mark.slow
def test_cam_draws_and_names_the_files_given(dccl, learnt, source):
    shutil.copy(source / "blue" / "bar" / "000.png", "$mine$.png")
    words = learnt["path"], "$mine$.png", source / "green" / "post", "--json"
    shown = dccl("analyze", "cam", *words, out="cam.svg").json["images"]
    expected = dccl("predict", *words).json
    assert shown == [
        {"path": one["path"], "class": None, "label": one["label"]} for one in expected
    ]
    assert "<!-- $mine$.png -->" in Path("cam.svg").read_text()
    assert "either files" in dccl("analyze", "cam", *words, mistakes=True, fails=True).err


def test_a_cache_is_analysed_as_built_after_its_images_change(dccl, shapes, tiny):
    cache = dccl("cache", "build", "--json", dataset=shapes, **tiny).json["path"]
    before = dccl("analyze", "connectivity", cache, "--json")
    (shapes / "red" / "bar" / "000.png").unlink()
    after = dccl("analyze", "connectivity", cache, "--json")
    assert after.json == before.json
    assert "have changed since" in after.err
    assert "have changed since" not in before.err


@pytest.mark.slow
def test_cam_marks_only_wrong_labels_and_says_when_the_font_falls_short(dccl, learnt, source):
    def wrong_labels(dataset):
        outcome = dccl("analyze", "cam", learnt["path"], "--json", dataset=dataset, out="cam.svg")
        wrong = sum(one["class"].lower() != one["label"] for one in outcome.json["images"])
        assert Path("cam.svg").read_text().count("fill: #b22222") == wrong
        return wrong, outcome.err

    blue = shutil.copytree(source / "blue", Path("blue"))
    for folder in list(blue.iterdir()):
        folder.rename(blue / folder.name.upper())
    assert wrong_labels(blue)[0] < 8
    (blue / "BAR").rename(blue / "犬猫")
    wrong, said = wrong_labels(blue)
    assert wrong > 0
    assert said.count("matplotlibrc") == 1
