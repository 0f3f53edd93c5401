"""`evaluate` and `predict`, and training on every domain."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from cli import terminal
from tests.pictures import write_dataset


def recalls(by_class):
    return {name: (scores["images"], scores["recall"]) for name, scores in by_class.items()}


@pytest.mark.parametrize("flags", [{}, {"algorithm": "pcl"}, {"precision": "bf16"}], ids=str)
def test_the_saved_model_gives_the_accuracy_that_its_run_reported(dccl, trained, learnt, flags):
    run = trained(**flags) if flags else learnt
    found = dccl("evaluate", run["path"], "--json", precision=run["precision"]).json
    assert (found["accuracy"], found["macro_f1"]) == (run["test_accuracy"], run["test_macro_f1"])
    assert (found["part"], list(found["by_domain"]), found["images"]) == ("test", ["red"], 18)
    assert np.trace(found["confusion"]) / 18 == found["accuracy"]
    assert np.sum(found["confusion"], 1).tolist() == [
        one["images"] for one in found["by_class"].values()
    ]


def test_a_source_domain_is_scored_on_its_validation_part(dccl, learnt):
    scores = [dccl("evaluate", learnt["path"], "--json", domain=d).json for d in ("Blue", "green")]
    assert {one["part"] for one in scores} == {"validation"}
    pooled = np.sum([one["confusion"] for one in scores], axis=0)
    assert np.trace(pooled) / pooled.sum() == pytest.approx(learnt["val_accuracy"])
    assert "all images (54)" in dccl("evaluate", learnt["path"], all_images=True).out


def test_another_datasets_classes_are_matched_by_name(dccl, learnt):
    other = write_dataset(Path("other"), seed=5)
    whole = dccl("evaluate", learnt["path"], "--json", dataset=other).json["by_class"]
    for domain in other.iterdir():
        shutil.rmtree(domain / "bar")
    fewer = dccl("evaluate", learnt["path"], "--json", dataset=other).json["by_class"]
    assert recalls(fewer) == {name: recalls(whole)[name] for name in ("disc", "post")}
    (other / "red" / "disc").rename(other / "red" / "ring")
    assert "knows no class ring" in dccl("evaluate", learnt["path"], dataset=other).err


@pytest.mark.slow
def test_changed_or_moved_images_are_not_taken_for_the_runs_own(dccl, trained, shapes, tiny):
    run = trained(**tiny, cache=None, dataset=shapes, algorithm="erm", seed=3)
    assert dccl("evaluate", run["path"], "--json").json["accuracy"] == run["test_accuracy"]
    moved = shapes.rename("moved")
    assert "--dataset or --cache" in dccl("evaluate", run["path"], fails=True).err
    assert dccl("evaluate", run["path"], "--json", dataset=moved).json["part"] == "test"
    (moved.rename(shapes) / "red" / "bar" / "000.png").unlink()
    found = dccl("evaluate", run["path"], "--json").json
    assert (found["part"], found["dataset_changed"]) == ("test", True)
    assert dccl("evaluate", run["path"], "--json", dataset=shapes).json["left_out"] > 20
    write_dataset(shapes, seed=5)
    assert "no longer those" in dccl("evaluate", run["path"], fails=True).err


@pytest.mark.slow
def test_a_run_is_evaluated_from_its_cache_after_the_source_has_grown(dccl, trained, shapes, tiny):
    run = trained(
        cache=dccl("cache", "build", "--json", dataset=shapes, **tiny).json["path"], seed=4
    )
    write_dataset(shapes, per_class=7, seed=2)
    assert dccl("evaluate", run["path"], "--json").json["accuracy"] == run["test_accuracy"]


def test_a_classifier_that_only_looks_linear_is_refused(dccl, trained):
    Path("scaled.py").write_text(
        "from torch import nn\n"
        "from trainer.methods.erm import Erm\n"
        "class Head(nn.Linear):\n"
        "    def forward(self, z): return super().forward(z / z.norm(dim=1, keepdim=True))\n"
        "class Scaled(Erm):\n"
        "    def __init__(self, recipe, sizes):\n"
        "        super().__init__(recipe, sizes)\n"
        "        self.classifier = Head(sizes.backbone.width, sizes.classes)\n"
    )
    run = trained(algorithm="scaled.py")
    assert "--algorithm " in dccl("evaluate", run["path"], fails=True).err


def test_predictions_come_in_the_order_given_and_agree_with_evaluation(dccl, learnt, source):
    first = source / "red" / "post" / "003.png"
    lines = dccl("predict", learnt["path"], first, source / "blue", "--json").json
    assert [Path(one["path"]) for one in lines] == [first, *sorted(source.glob("blue/*/*"))]
    right = np.mean([one["label"] == Path(one["path"]).parent.name for one in lines[1:]])
    blue = dccl("evaluate", learnt["path"], "--json", domain="blue", all_images=True).json
    assert right == blue["accuracy"] > 0.6


def test_a_photo_saved_sideways_gets_the_upright_ones_answer(dccl, learnt, source):
    upright, exif = source / "blue" / "bar" / "000.png", Image.Exif()
    exif[0x0112] = 6
    Image.open(upright).transpose(Image.Transpose.ROTATE_90).save("phone.png", exif=exif)
    one, other = dccl("predict", learnt["path"], upright, "phone.png", format="json").json
    assert other == one | {"path": "phone.png"} | {
        key: pytest.approx(one[key]) for key in ("probability", "confidence")
    }


def test_awkward_and_unreadable_files(dccl, learnt, source):
    name = '=1+1,"[red]".png'
    shutil.copy(source / "red" / "bar" / "000.png", name)
    Path("broken.jpg").write_text("no image")
    words = "predict", learnt["path"], "broken.jpg", name
    assert "Cannot read broken.jpg" in dccl(*words, fails=True).err
    outcome = dccl(*words, skip_unreadable=True, format="csv")
    assert [line["path"] for line in csv.DictReader(io.StringIO(outcome.out))] == [f"'{name}"]
    assert "broken.jpg" in outcome.err
    assert name in dccl(*words, skip_unreadable=True).out
    assert "None of the files" in dccl(*words[:3], skip_unreadable=True, fails=True).err
    assert "no file or folder absent" in dccl(*words, "absent", fails=True).err


def test_what_is_no_intact_run_is_refused(dccl, learnt):
    assert "is not the folder of a run" in dccl("evaluate", ".", fails=True).err
    run = shutil.copytree(learnt["path"], Path("run"))
    content = bytearray((run / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (run / "model.safetensors").write_bytes(content)
    assert "damaged" in dccl("evaluate", run, fails=True).err
    (run / "result.json").unlink()
    assert "unfinished" in dccl("evaluate", run, fails=True).err
    assert "None of the runs" in dccl("evaluate", ".", fails=True).err
    assert "no folder typo" in dccl("evaluate", "typo", fails=True).err


@pytest.mark.slow
def test_a_model_to_deploy_trains_on_every_domain(dccl, shared_cache, brief):
    flags = {"cache": shared_cache, "protocol": "all-domains"} | brief
    shown = dccl("train", **flags).out
    assert "validation %" in shown
    assert "test %" not in shown
    (run,) = dccl("train", "--json", **flags).json
    found = dccl("evaluate", run["path"], "--json").json
    assert run["test_accuracy"] is None
    assert list(found["by_domain"]) == ["blue", "green", "red"]
    assert found["accuracy"] == run["val_accuracy"]
    assert found["balanced_accuracy"] == run["val_balanced_accuracy"]

    assert "Drop --test-domain" in dccl("train", test_domain="red", fails=True, **flags).err
    assert "no test to compare" in dccl("sweep", "positives", dry_run=True, fails=True, **flags).err
    dccl("train", cache=shared_cache, test_domain="red", **brief)
    assert "held no domain out" in dccl("report", "runs").err


def test_one_new_domain_is_scored_however_it_is_laid_out(dccl, learnt):
    other = write_dataset(Path("other"), seed=5)
    flags = {"dataset": other, "domain": "red"}
    expected = dccl("evaluate", learnt["path"], "--json", **flags).json
    alone = shutil.copytree(other / "red", Path("alone/red"))
    rows = [f"{file},red,{file.parent.name}" for file in alone.glob("*/*")]
    Path("alone.csv").write_text("\n".join(["path,domain,label", *rows]))
    for dataset in ("alone", "alone/red", "alone.csv"):
        found = dccl("evaluate", learnt["path"], "--json", dataset=dataset).json
        assert found == expected | {"dataset": found["dataset"]}

    for name in ("bar", "post"):
        shutil.rmtree(alone / name)
    found = dccl("evaluate", learnt["path"], "--json", dataset=alone).json
    assert recalls(found["by_class"]) == {"disc": recalls(expected["by_class"])["disc"]}


def test_a_single_domain_trains_only_with_none_held_out(dccl, shapes, tiny, brief):
    for name in ("blue", "green"):
        shutil.rmtree(shapes / name)
    flags = tiny | brief | {"dataset": shapes}
    assert "--protocol all-domains" in dccl("train", fails=True, **flags).err
    (run,) = dccl("train", "--json", protocol="all-domains", **flags).json
    assert dccl("evaluate", run["path"], "--json").json["accuracy"] == run["val_accuracy"]


@pytest.mark.slow
def test_a_run_finds_its_images_from_another_folder(dccl, shapes, tiny, brief, monkeypatch):
    dccl("cache", "build", dataset="shapes", **tiny)
    (run,) = dccl("train", "--json", use_cache=True, test_domain="red", **brief).json
    folder = Path(run["path"]).resolve()
    monkeypatch.chdir("runs")
    for gone in (Path("../caches"), shapes):
        gone.rename("aside")
        assert dccl("evaluate", folder, "--json").json["accuracy"] == run["test_accuracy"]
        Path("aside").rename(gone)


def test_a_narrow_terminal_gets_numbered_columns(dccl, learnt, monkeypatch):
    assert " 3 post" not in dccl("evaluate", learnt["path"]).out
    monkeypatch.setattr(terminal, "results", Console(force_terminal=True, width=36))
    assert " 3 post" in dccl("evaluate", learnt["path"]).out


def test_a_new_data_folder_wins_over_where_the_images_lay(dccl, trained, tiny):
    old = write_dataset(Path("data/mine"))
    run = trained(**tiny, cache=None, dataset="mine", algorithm="erm", seed=5)
    shutil.copytree(old, "new/mine")
    shutil.rmtree(old / "red")
    found = dccl("evaluate", run["path"], "--json", data_dir="new").json
    assert found["accuracy"] == run["test_accuracy"]


@pytest.mark.slow
def test_another_cache_in_the_place_of_a_runs_own_is_passed_over(dccl, trained, shapes, tiny):
    def build_at_fixed_place(**flags):
        built = dccl("cache", "build", "--json", dataset=shapes, **tiny | flags).json["path"]
        Path(built).rename("fixed")

    build_at_fixed_place()
    run = trained(cache=Path("fixed"), seed=6)
    shutil.rmtree("fixed")
    build_at_fixed_place(image_size=48)
    assert dccl("evaluate", run["path"], "--json").json["accuracy"] == run["test_accuracy"]
    shutil.rmtree(shapes)
    assert "not to be found" in dccl("evaluate", run["path"], fails=True).err


def test_a_namesake_of_a_runs_images_is_passed_over(dccl, trained, tiny, monkeypatch):
    run = trained(**tiny, cache=None, dataset=write_dataset(Path("mine")), algorithm="erm", seed=7)
    monkeypatch.chdir(write_dataset(Path("elsewhere/mine"), seed=5).parent)
    found = dccl("evaluate", run["path"], "--json").json
    assert (found["part"], found["accuracy"]) == ("test", run["test_accuracy"])


def test_only_figures_that_may_mislead_get_a_warning(dccl, learnt):
    other = write_dataset(Path("other"), seed=5)
    assert "Warning" not in dccl("evaluate", learnt["path"], dataset=other, domain="blue").err
    assert "close calls" not in dccl("evaluate", learnt["path"]).err
    assert "scored in fp32" in dccl("evaluate", learnt["path"], precision="bf16").err


def test_a_photo_that_was_cut_short_is_labelled_and_named(dccl, learnt):
    grain = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
    Image.fromarray(grain).save("whole.jpg")
    Path("half.jpg").write_bytes(Path("whole.jpg").read_bytes()[:2000])
    outcome = dccl("predict", learnt["path"], "whole.jpg", "half.jpg", "--json")
    assert len(outcome.json) == 2
    assert "1 image cut short, and decoded as far as the data goes: half.jpg" in outcome.err


def test_a_folder_of_classes_trains_a_model_to_deploy(dccl, shapes, tiny, brief):
    flags = tiny | brief | {"dataset": shapes / "red"}
    assert "If the domains are the folders in" in dccl("train", fails=True, **flags).err
    (run,) = dccl("train", "--json", protocol="all-domains", **flags).json
    assert run["domains"] == ["red"]
    assert dccl("evaluate", run["path"], "--json").json["accuracy"] == run["val_accuracy"]
