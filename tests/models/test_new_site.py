"""Images without labels: the estimate, the sample to label, and blank frames."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from tests.models.loading import load
from tests.pictures import write_dataset
from trainer import Predictor
from trainer.models.blanks import is_blank
from trainer.models.calibration import Calibration
from trainer.models.files import read_file, write_file


def noise(level, deviation, side=96):
    values = np.random.default_rng(0).normal(level, deviation, (side, side, 3))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def marked(ground, colour, box):
    image = Image.new("RGB", (320, 240), ground)
    ImageDraw.Draw(image).ellipse(box, outline=colour, width=2)
    return image


@pytest.fixture
def site():
    """54 loose images, each named after its class."""
    Path("site").mkdir()
    for file in write_dataset(Path("other"), seed=5).glob("*/*/*"):
        shutil.copy(file, Path("site", f"{file.parts[-2]}-{file.parts[-3]}-{file.name}"))
    return Path("site")


def estimate(dccl, run, dataset, **flags):
    return dccl("evaluate", run, "--json", dataset=dataset, **flags).json


@pytest.mark.parametrize("side", [37, 256])
def test_only_frames_with_nothing_in_them_are_blank(side):
    flat = [Image.new("RGB", (50, 40), colour) for colour in ("black", "white", "blue", "grey")]
    dim = Image.linear_gradient("L").point(lambda level: level // 12).convert("RGB")
    faint = marked("white", (225, 225, 225), (40, 40, 280, 200))
    small = [marked(*pair, (150, 110, 160, 120)) for pair in (("white", "red"), ("black", "white"))]
    for expected, images in [
        (True, [*flat, noise(0, 4), noise(8, 8), noise(16, 3)]),
        (False, [dim, faint, *small, noise(128, 20)]),
    ]:
        canvases = [image.resize((side, side), Image.Resampling.BILINEAR) for image in images]
        assert [is_blank(np.array(canvas)) for canvas in canvases] == [expected] * len(images)


def test_a_blank_frame_is_unknown_by_default(dccl, learnt, source):
    noise(4, 3).save("dark.png")
    files = ["dark.png", source / "red" / "bar" / "000.png"]
    labels = [line["label"] for line in dccl("predict", learnt["path"], *files, "--json").json]
    assert [label == "unknown" for label in labels] == [True, False]
    predictor = Predictor(learnt["path"])
    for images in (files, map(Image.open, files)):
        assert [answer.label for answer in predictor(images)] == labels


def test_the_estimate_follows_the_accuracy_of_an_honest_model():
    generator = torch.Generator().manual_seed(0)

    def draw(separation):
        labels = torch.randint(5, (4000,), generator=generator)
        return separation * torch.eye(5)[labels] + torch.randn(4000, 5, generator=generator), labels

    validation, labels = draw(3)
    calibration = Calibration.fitted(validation, labels)
    assert (
        calibration.estimated_accuracy(validation)
        == (validation.argmax(1) == labels).double().mean()
    )
    logits, labels = draw(2.5)
    true = (logits.argmax(1) == labels).double().mean().item()
    assert calibration.estimated_accuracy(logits) == pytest.approx(true, abs=0.03)


def test_validation_without_a_mistake_promises_no_perfect_site():
    labels = torch.arange(10) % 2
    logits = torch.eye(2)[labels] * torch.linspace(5, 8, 10)[:, None]
    calibration = Calibration.fitted(logits, labels)
    assert calibration.estimated_accuracy(logits / 10) == 0
    assert 0.9 < calibration.estimated_accuracy(2 * logits) < 0.95


def test_loose_images_get_an_estimate_and_a_sample_that_becomes_a_dataset(dccl, learnt, site):
    found = estimate(dccl, learnt["path"], site, sample="sample.csv")
    assert (found["accuracy"], found["unknown"], found["estimate"]["images"]) == (None, None, 54)
    said = dccl("predict", learnt["path"], site, "--json").json
    calibration = load(learnt["path"]).calibration
    share = np.mean([line["confidence"] > calibration.trust_threshold for line in said])
    assert found["estimated_accuracy"] == pytest.approx(share, abs=0.15)

    lines = list(csv.DictReader(Path("sample.csv").read_text().splitlines()))
    assert [line["path"] for line in lines] == found["sample"]
    assert (len(lines), {line["label"] for line in lines}) == (50, {""})
    out = dccl("evaluate", learnt["path"], dataset=site, out="page.html").out
    page = Path("page.html").read_text()
    assert "estimated accuracy" in out
    assert (page.count("<img"), "estimated accuracy" in page) == (50, True)

    rows = [f"{line['path']},site,{Path(line['path']).name.split('-')[0]}" for line in lines]
    Path("sample.csv").write_text("\n".join(["path,domain,label", *rows]))
    true = estimate(dccl, learnt["path"], "sample.csv")
    assert (true["images"], true["estimated_accuracy"]) == (50, None)
    refused = dccl("evaluate", learnt["path"], dataset=site, sample="sample.csv", fails=True)
    assert "may hold your labels" in refused.err
    Path("sample.csv").write_text(
        "\n".join(["path,domain,label", f"{lines[0]['path']},site,", *rows[1:]])
    )
    assert "has no label" in dccl("evaluate", learnt["path"], dataset="sample.csv", fails=True).err


@pytest.mark.slow
def test_the_estimate_is_the_same_however_the_site_is_laid_out(dccl, learnt, site, source):
    expected = estimate(dccl, learnt["path"], site, predictions="said.csv")["estimated_accuracy"]
    files = sorted(site.iterdir())
    Path("paths.csv").write_text("\n".join(["file_name", *map(str, files)]))
    Path("paths.txt").write_text("\n".join(map(str, files)))
    Path("kinds.csv").write_text("\n".join(["path,kind", *(f"{file},bar" for file in files)]))
    for table in ("said.csv", "paths.csv", "paths.txt"):
        assert estimate(dccl, learnt["path"], table)["estimated_accuracy"] == expected
    assert "no header" in dccl("evaluate", learnt["path"], dataset="kinds.csv", fails=True).err

    Image.new("RGB", (30, 30)).save(site / "black.png")
    for folder, moved in {"monday": files[:9], "2024/may/tuesday": files[9:20]}.items():
        (site / folder).mkdir(parents=True)
        for file in moved:
            file.rename(site / folder / file.name)
        found = estimate(dccl, learnt["path"], site)
        assert (found["estimated_accuracy"], found["estimate"]["blank"]) == (expected, 1)
    for number, file in enumerate(source.glob("blue/*/*")):
        shutil.copy(file, site / f"{number}.png")
    found = estimate(dccl, learnt["path"], site)
    assert found["left_out"] >= 12
    assert found["left_out"] + found["estimate"]["images"] == 54 + 18


@pytest.mark.slow
def test_an_earlier_releases_model_finds_its_threshold_or_says_why_not(dccl, learnt, site):
    old = shutil.copytree(learnt["path"], Path("old"))
    description, tensors = read_file(old / "model.safetensors")
    del description["calibration"]["trust_threshold"]
    write_file(old / "model.safetensors", tensors, description)
    expected = estimate(dccl, learnt["path"], site)
    assert estimate(dccl, old, site) == expected | {"run": "old"}
    dccl("export", old, "exported")
    found = estimate(dccl, "exported", site)
    assert (found["estimated_accuracy"], found["sample"]) == (None, expected["sample"])
    assert "Name its run" in found["estimate"]["problem"]


def test_blank_frames_are_warned_of_only_under_a_class(dccl, learnt):
    Path("site").mkdir()
    Image.new("RGB", (30, 30)).save("site/black.png")
    noise(4, 3).save("site/capped.png")
    Image.linear_gradient("L").point(lambda level: level // 6).save("site/dim.png")
    said = dccl("evaluate", learnt["path"], dataset="site")
    assert "Left out 2 blank frames" in said.out
    assert [file.name for file in Path("site").iterdir() if file.name in said.err] == ["dim.png"]
    shutil.copytree("site", "labelled/bar")
    assert "black.png" in dccl("evaluate", learnt["path"], dataset="labelled").err


def test_the_share_that_is_rejected_counts_blank_frames(dccl, learnt):
    Path("site").mkdir()
    for colour in ("black", "white", "red", "blue"):
        Image.new("RGB", (30, 30), colour).save(f"site/{colour}.png")
    lenient = shutil.copytree(learnt["path"], Path("lenient"))
    description, tensors = read_file(lenient / "model.safetensors")
    description["calibration"]["largest_logits"] = [-1e9, -1e9]
    write_file(lenient / "model.safetensors", tensors, description)
    assert estimate(dccl, lenient, "site", unknown=0.05)["rejected"]["unlabelled"] == 1
