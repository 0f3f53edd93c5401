"""A run that trained from stored tokens is scored on them, with or without its images."""

import shutil
from pathlib import Path

import pytest
from timm.models.vision_transformer import Block
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.models.loading import load
from tests.models.sample_transformer import write_weights
from tests.models.test_partial import assert_loads_as_it_validated
from tests.pictures import write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def build(dccl, shapes):
    weights = write_weights(Path("vit.safetensors"))
    usual = {"backbone": "sample_vit", "weights": weights, "image_size": 32, "dataset": shapes}
    usual |= {"tune_last": 1, "views": 0, "device": "cpu", "precision": "fp32"}
    return lambda **flags: Path(dccl("cache", "build", "--json", **usual | flags).json["path"])


@pytest.fixture
def run(dccl, brief):
    usual = brief | {"algorithm": "swad", "test_domain": "red", "lr": 0.01, "probe_init": False}
    return lambda **flags: Path(dccl("train", "--json", **usual | flags).json[0]["path"])


@pytest.mark.parametrize("flags", [{}, {"algorithm": "mtl"}, {"lora": 2}], ids=str)
def test_it_has_the_runs_own_figures_and_runs_no_frozen_block(dccl, build, run, flags):
    folder = run(cache=build(), **flags)
    blocks = set()

    def note(module, inputs):
        if isinstance(module, Block) and len(inputs[0]) > 2:  # more than a check of the network
            blocks.add(module)

    with register_module_forward_pre_hook(note):
        scores = dccl("evaluate", folder, "--json", device="cpu").json
    assert len(blocks) <= 1
    assert scores["accuracy"] == load(folder).record["test_accuracy"]
    assert_loads_as_it_validated(folder)


def test_only_pictures_need_the_images(dccl, build, run, shapes):
    cache = build()
    first, second = run(cache=cache), run(cache=cache, lora=2)
    expected = dccl("evaluate", first, "--json").json
    shutil.rmtree(shapes)
    assert dccl("evaluate", first, "--json", predictions="answers.csv").json == expected
    assert len(Path("answers.csv").read_text().splitlines()) == 1 + expected["images"]
    dccl("analyze", "connectivity", first)
    assert "not to be found" in dccl("analyze", "cam", first, fails=True).err

    soup = dccl("soup", first, second, "--uniform", "--json").json
    assert dccl("evaluate", "soup", "--json").json["accuracy"] == soup["test_accuracy"]

    moved = cache.rename("moved")
    assert "not to be found" in dccl("evaluate", first, fails=True).err
    assert dccl("evaluate", first, "--json", cache=moved).json["confusion"] == expected["confusion"]


def test_other_tokens_and_other_frozen_blocks_take_the_images(dccl, build, run, shapes):
    cached = run(cache=build())
    network = {"backbone": "sample_vit", "weights": "vit.safetensors", "image_size": 32}
    everywhere = run(dataset=shapes, lora=2, **network)
    assert "tokens" not in dccl("soup", cached, everywhere, "--uniform", "--json").json

    site = write_dataset(Path("site"), per_class=2, seed=1)
    same_cut, other_cut = build(dataset=site), build(dataset=site, tune_last=2)
    shutil.rmtree(site)
    shutil.rmtree(shapes)
    assert dccl("evaluate", cached, "--json", cache=same_cut).json["images"] == 18
    assert "holds no pixels" in dccl("evaluate", cached, cache=other_cut, fails=True).err
    assert "holds no pixels" in dccl("evaluate", everywhere, cache=same_cut, fails=True).err
    assert "not to be found" in dccl("soup", cached, everywhere, out="again", fails=True).err


@pytest.mark.cuda
def test_it_is_scored_on_a_gpu(dccl, build, run, shapes):
    folder = run(cache=build(), device="cuda", precision="bf16")
    shutil.rmtree(shapes)
    accuracy = dccl("evaluate", folder, "--json", device="cuda").json["accuracy"]
    assert accuracy == load(folder).record["test_accuracy"]
