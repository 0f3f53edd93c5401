"""Temperature, unknowns, and `trainer.Predictor`."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from featcache.errors import DcclError
from tests.models.loading import load
from tests.pictures import write_dataset
from trainer import Predictor
from trainer.models.calibration import (
    Calibration,
    _smoothed_loss,
    calibration_error,
    calibration_errors,
)
from trainer.models.files import read_file, write_file


@pytest.mark.slow
@given(st.integers(0, 1000), st.floats(0.3, 5))
def test_the_temperature_undoes_a_scaling_of_honest_logits(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]
    fitted = Calibration.fitted(scale * logits, labels)
    assert fitted.temperature == pytest.approx(scale, rel=0.1)
    assert calibration_errors(fitted, scale * logits, labels)["error_after"] < 0.04
    rejected = (scale * logits).amax(dim=1) < fitted.threshold(0.05)
    assert rejected.double().mean() == pytest.approx(0.05, abs=1e-3)


def test_a_few_right_answers_make_no_model_certain():
    labels = torch.arange(10) % 2
    logits = 30 * torch.eye(2)[labels]
    assert 0.9 < Calibration.fitted(logits, labels).confidences(logits).max() < 0.97


def test_the_calibration_error_by_hand():
    stated = torch.tensor([0.9, 0.9, 0.55, 0.55])
    is_right = torch.tensor([True, False, True, True])
    assert calibration_error(stated, is_right) == pytest.approx((0.4 + 0.45) / 2)


@pytest.mark.parametrize("shape", [(1, 2), (37, 7), (4097, 3), (9000, 345)])
def test_calibrating_in_pieces_changes_no_digit(shape):
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(shape, generator=generator)
    labels = torch.randint(shape[1], shape[:1], generator=generator)
    smoothing = 1 / (len(labels) + 2)
    for temperature in (0.05, 0.7, 1.3, 40):
        whole = F.cross_entropy(logits / temperature, labels, label_smoothing=smoothing)
        assert _smoothed_loss(logits, labels, temperature, smoothing) == whole.item()

        calibration = Calibration(temperature, [])
        stated, predictions = calibration.confidences(logits).max(dim=1)
        errors = calibration_errors(calibration, logits, labels)
        assert errors["error_after"] == calibration_error(stated, predictions == labels)


def test_a_run_reports_the_errors_of_its_saved_model(dccl, learnt):
    found, reported = dccl("evaluate", learnt["path"], "--json").json, learnt["calibration"]
    assert found["calibration"] == {
        "temperature": reported["temperature"],
        "error_before": reported["test_error_before"],
        "error_after": reported["test_error_after"],
    }
    assert reported["val_error_before"] != reported["val_error_after"]


def test_the_held_out_domain_has_no_say_in_the_calibration(trained, shapes, tiny):
    def calibration():
        run = trained(**tiny, cache=None, dataset=shapes, algorithm="erm", seed=8)
        return load(run["path"]).calibration

    before = calibration()
    shutil.copytree(
        write_dataset(Path("other"), seed=5) / "red", shapes / "red", dirs_exist_ok=True
    )
    assert calibration() == before


def test_top_lists_the_classes_with_both_figures(dccl, learnt, source):
    words = "predict", learnt["path"], source / "red" / "bar" / "000.png"
    (plain,), (line,) = dccl(*words, "--json").json, dccl(*words, "--json", top=9).json
    top = line.pop("top")
    assert line == plain == {"path": plain["path"]} | top[0]
    probabilities = np.array([one["probability"] for one in top])
    assert (np.diff(probabilities) <= 0).all()
    assert probabilities.sum() == pytest.approx(1)
    tempered = probabilities ** (1 / learnt["calibration"]["temperature"])
    assert [one["confidence"] for one in top] == pytest.approx(tempered / tempered.sum(), abs=1e-5)
    (row,) = csv.DictReader(io.StringIO(dccl(*words, top=2, format="csv").out))
    assert row["top"] == "; ".join(f"{one['label']} {one['probability']:.4f}" for one in top[:2])
    assert "--top must be" in dccl(*words, top=0, fails=True).err
    assert "--unknown must be" in dccl(*words, unknown=5, fails=True).err


@pytest.mark.slow
def test_unknown_rejects_that_share_of_source_validation(dccl, trained, source):
    run = trained(protocol="all-domains", test_domain=None, split="domainbed")["path"]
    found = dccl("evaluate", run, "--json", unknown=1 / 3, predictions="p.csv").json
    assert (found["part"], found["rejected"]["known"]) == ("validation", pytest.approx(1 / 3))
    lines = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    said = dccl("predict", run, *(one["path"] for one in lines), "--json", unknown=1 / 3).json
    assert [one["label"] for one in said] == [one["predicted"] for one in lines]
    assert sum(one["label"] == "unknown" for one in said) == 3


def test_classes_that_the_model_lacks_are_scored_as_unknowns(dccl, learnt):
    site = write_dataset(Path("other"), seed=5) / "blue"
    before = dccl("evaluate", learnt["path"], "--json", dataset=site).json
    (site / "blank").mkdir()
    for shade in range(4):
        Image.new("RGB", (30, 30), (20 + shade,) * 3).save(site / "blank" / f"{shade}.png")
    found = dccl("evaluate", learnt["path"], "--json", dataset=site, unknown=0.7).json
    assert (found["accuracy"], found["confusion"]) == (before["accuracy"], before["confusion"])
    assert (found["unknown"]["classes"], found["unknown"]["images"]) == (["blank"], 4)
    assert found["unknown"]["auroc"] > 0.5
    assert found["rejected"]["unknown"] > found["rejected"]["known"]

    alone = shutil.copytree(site / "blank", "alone/blank")
    words = "evaluate", learnt["path"], "--dataset", Path(alone).parent
    assert dccl(*words, "--json").json["accuracy"] is None
    assert "Unknown classes (blank): 4 images." in dccl(*words, out="page.html").out


@pytest.mark.slow
def test_a_model_of_the_first_release_claims_no_confidence(dccl, learnt, source):
    old = shutil.copytree(learnt["path"], Path("old"))
    description, tensors = read_file(old / "model.safetensors")
    del description["calibration"], description["seen"]
    write_file(old / "model.safetensors", tensors, description)
    expected = dccl("predict", learnt["path"], source, "--json").json
    assert dccl("predict", old, source, "--json").json == [
        one | {"confidence": None} for one in expected
    ]
    assert dccl("predict", old, source, format="csv").out.endswith(",\n")
    measured = dccl("predict", old, source, "--json", unknown=0.5)
    assert "validation images now" in measured.err
    expected = dccl("predict", learnt["path"], source, "--json", unknown=0.5).json
    assert measured.json == [pytest.approx(one, abs=1e-3) for one in expected]
    assert len(dccl("evaluate", old, "--json", dataset=source / "blue").json["copies"]) == 15


def test_a_predictor_takes_a_column_of_paths_and_a_cameras_jpeg(learnt, source):
    image, predictor = Image.open(source / "red/disc/000.png"), Predictor(learnt["path"])
    image.resize((900, 700)).save("camera.jpg", "MPO", save_all=True, append_images=[image])
    with Image.open("camera.jpg") as photo:
        assert predictor([photo]) == predictor(np.array(["camera.jpg"]))
    with pytest.raises(DcclError, match=r"camera\.jpg: .* closed"):
        predictor([photo])


def test_a_predictor_answers_as_the_command_for_every_kind_of_image(dccl, learnt, source):
    path, state = source / "red" / "disc" / "000.png", torch.get_rng_state()
    image, predictor = Image.open(path), Predictor(str(learnt["path"]), device="cpu")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("phone.png", exif=exif)
    array = np.asarray(image)
    kinds = [path, str(path), image, Image.open("phone.png"), image.convert("CMYK"), array]
    answers = predictor([*kinds, array / 255, np.asarray(image.convert("RGBA"))], top=2)
    assert torch.equal(torch.get_rng_state(), state)
    (expected,) = dccl("predict", learnt["path"], path, "--json").json
    for one in answers:
        assert (one.label, len(one.top)) == (expected["label"], 2)
        figures = [expected["probability"], expected["confidence"]]
        assert [one.probability, one.confidence] == pytest.approx(figures, abs=1e-5)

    image.resize((900, 700)).save("large.jpg")
    assert predictor([Image.open("large.jpg")]) == predictor(["large.jpg"])
    assert predictor([]) == []
    assert predictor([Image.new("L", (9, 9), 20)], unknown=0.9)[0].label == "unknown"
    refusals = [
        (path, "a list"),
        (array, "a list"),
        ([array[..., :2]], "shape"),
        (["gone"], "gone"),
    ]
    for images, message in [*refusals, ([array * 1.0], "from 0 to 1"), ([None], "NoneType")]:
        with pytest.raises(DcclError, match=message):
            predictor(images)
