import errno
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from timm.models import ResNet, repvit

from tests.models.loading import load
from trainer.models.export import export

WITHOUT_DCCL = """
import json, sys
sys.modules.update(featcache=None, trainer=None, cli=None)
import numpy, timm, torch

for name in sys.argv[1:]:
    model = timm.create_model(f"local-dir:{name}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    logits = model((torch.from_numpy(numpy.load("images.npy")) - mean) / std)
    print(json.dumps([logits.tolist(), model.pretrained_cfg["label_names"], config["input_size"]]))
"""


def own_logits(run, images):
    return load(run["path"])(images).logits.numpy()


@pytest.mark.slow
def test_timm_alone_gives_the_same_logits(dccl, trained, learnt, tiny, source, random_weights):
    vit = {"backbone": "test_vit", "weights": random_weights("test_vit"), "algorithm": "erm"}
    runs = {"resnet": learnt, "vit": trained(**tiny | vit, cache=None, dataset=source)}
    images = torch.rand(4, 3, 32, 32)
    np.save("images.npy", images.numpy())
    for name, run in runs.items():
        dccl("export", run["path"], name)
    done = subprocess.run([sys.executable, "-c", WITHOUT_DCCL, *runs], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for line, run in zip(done.stdout.splitlines(), runs.values(), strict=True):
        logits, names, size = json.loads(line)
        assert np.array(logits) == pytest.approx(own_logits(run, images), abs=1e-4)
        assert (names, size) == (["bar", "disc", "post"], [3, 32, 32])


def programs():
    """The manual's, by a word in each."""
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.S)
    words = ("def canvas", "create_model", "head.safetensors", "onnxruntime", "thresholds")
    return {word: next(one for one in blocks if word in one) for word in words}


@pytest.fixture(scope="module", params=["dccl", "pcl"])
def exported(request, tmp_path_factory, trained, learnt):
    run = learnt if request.param == "dccl" else trained(algorithm="pcl")
    folder = tmp_path_factory.mktemp("exports") / "exported"
    assert "model.onnx" in export(run["path"], folder, onnx=True)["files"]
    return run, folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "form"), [((45, 60, 3), "JPEG"), ((700, 900, 3), "JPEG"), ((45, 60, 4), "PNG")]
)
def test_the_manuals_programs_agree_with_predict(dccl, exported, shape, form):
    run, folder = exported
    Path("exported").symlink_to(folder)
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    patches = Image.fromarray(rng.integers(0, 256, (9, 12, shape[2]), np.uint8))
    patches.resize(shape[1::-1], Image.Resampling.NEAREST).save("photo.jpg", form, exif=exif)
    (expected,) = dccl("predict", run["path"], "photo.jpg", "--json", top=3).json
    by_label = [one["probability"] for one in sorted(expected["top"], key=lambda one: one["label"])]
    blocks = programs()
    with_timm = blocks["create_model"]
    if run["algorithm"] == "pcl":
        with_timm = with_timm.replace("logits = model(images)\n", blocks["head.safetensors"])
    for program in (with_timm, blocks["onnxruntime"]):
        exec(blocks["def canvas"] + program, names := {})
        assert names["label"] == expected["label"]
        assert names["probabilities"].tolist() == pytest.approx(by_label, abs=2e-5)
    assert names["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.slow
def test_onnx_alone_answers_unknown_as_predict_does(dccl, exported, source):
    Path("exported").symlink_to(exported[1])
    photos = shutil.copytree(source / "red" / "bar", Path("photos"))
    rng = np.random.default_rng(0)
    Image.new("RGB", (40, 30), "white").save(photos / "flat.png")
    Image.fromarray(rng.integers(0, 12, (90, 90, 3), np.uint8)).save(photos / "noise.png")
    blocks = programs()
    for rate, ending in {None: "", 0.2: blocks["thresholds"].replace("0.05", "0.2")}.items():
        flags = {"unknown": rate} if rate else {}
        lines = dccl("predict", "exported", photos, "--json", **flags).json
        for line in lines:
            shutil.copy(line["path"], "photo.jpg")
            exec(blocks["def canvas"] + blocks["onnxruntime"] + ending, names := {})
            assert names["label"] == line["label"]
        if not rate:
            assert [line["label"] == "unknown" for line in lines] == [False] * 6 + [True] * 2
    calibration, unknown = load("exported").calibration, names["unknown"]
    assert unknown["thresholds"]["0.05"] == calibration.threshold(0.05)
    assert np.quantile(unknown["largest_logits"], 0.3) == calibration.threshold(0.3)


def test_the_manuals_onnx_program_takes_a_model_with_no_temperature(exported, source):
    model = onnx.load(exported[1] / "model.onnx")
    next(one for one in model.metadata_props if one.key == "temperature").value = "null"
    Path("exported").mkdir()
    onnx.save(model, "exported/model.onnx")
    shutil.copy(source / "red" / "bar" / "000.png", "photo.jpg")
    exec(programs()["def canvas"] + programs()["onnxruntime"], names := {})
    assert "confidence" not in names


def test_onnx_gives_the_same_logits_for_any_batch(exported):
    run, folder = exported
    for file in folder.iterdir():
        assert sys.prefix.encode() not in file.read_bytes()
        assert str(folder.parents[1]).encode() not in file.read_bytes()
    config = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    for images in torch.rand(6, 3, 32, 32).split(5):
        (logits,) = session.run(None, {"images": ((images - mean) / std).numpy()})
        assert logits == pytest.approx(own_logits(run, images), abs=1e-4)


@pytest.mark.slow
def test_an_export_predicts_and_is_evaluated_as_its_run(dccl, exported, source):
    run, folder = exported
    flags = {"json": True, "top": 2, "unknown": 0.5}
    expected = dccl("predict", run["path"], source, **flags).json
    assert dccl("predict", folder, source, **flags).json == expected
    found = dccl("evaluate", folder, "--json", dataset=source).json
    assert found == dccl("evaluate", run["path"], "--json").json | {"run": str(folder)}
    assert "--dataset or --cache" in dccl("evaluate", folder, fails=True).err
    model, original = load(folder), load(run["path"])
    assert model.seen == original.seen
    assert len(model.seen.hashes | model.seen.validated) == 36
    assert (len(model.seen.tested), model.seen.domains) == (18, {"blue", "green"})
    torch.testing.assert_close(
        model.network.modules().state_dict(), original.network.modules().state_dict()
    )


def test_an_export_outlives_the_folder_of_its_backbone(dccl, trained, learnt, source):
    dccl("export", learnt["path"], "base")
    run = trained(
        cache=None, dataset=source, backbone="local-dir:base", image_size=32, algorithm="erm"
    )
    expected = dccl("predict", run["path"], source, "--json").json
    dccl("export", run["path"], "out")
    shutil.rmtree("base")
    assert dccl("predict", "out", source, "--json").json == expected
    assert str(Path.cwd()) not in Path("out/config.json").read_text()


def test_a_damaged_export_is_refused(dccl, learnt, source):
    dccl("export", learnt["path"], "out")
    config, weights = Path("out/config.json"), Path("out/model.safetensors")
    config.write_text(config.read_text().replace('"bar",', ""))
    assert "do not belong together" in dccl("predict", "out", source, fails=True).err
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert "checksum" in dccl("predict", "out", source, fails=True).err
    config.write_text("{}")
    assert "not one that `dccl export` wrote" in dccl("predict", "out", source, fails=True).err


def test_a_timm_head_that_would_give_other_logits_is_left_out(dccl, learnt, source, monkeypatch):
    head = ResNet.forward_head
    monkeypatch.setattr(ResNet, "forward_head", lambda self, x: head(self, x) + self.num_classes)
    assert "head.safetensors" in dccl("export", learnt["path"], "out", "--json").json["files"]
    expected = dccl("predict", learnt["path"], source / "red", "--json").json
    assert dccl("predict", "out", source / "red", "--json").json == expected


@pytest.mark.slow
def test_a_probe_exports_though_timms_head_has_a_batch_norm(
    dccl, tiny, source, random_weights, monkeypatch
):
    create, shallow = repvit._create_repvit, {"depth": (1, 1, 1, 1)}  # which exports far sooner
    monkeypatch.setattr(
        repvit, "_create_repvit", lambda name, **rest: create(name, **rest | shallow)
    )
    network = tiny | {"backbone": "repvit_m0_9", "weights": random_weights("repvit_m0_9", seed=41)}
    cache = dccl("cache", "build", "--json", dataset=source, views=0, **network).json["path"]
    (run,) = dccl("probe", "--json", cache=cache, test_domain="red").json
    dccl("export", run["path"], "exported", onnx=True)
    shutil.copy(source / "red" / "bar" / "000.png", "photo.jpg")
    (expected,) = dccl("predict", run["path"], "photo.jpg", "--json").json
    assert dccl("predict", "exported", "photo.jpg", "--json").json == [expected]
    blocks = programs()
    with_timm = blocks["create_model"].replace(
        "logits = model(images)\n", blocks["head.safetensors"]
    )
    for program in (with_timm, blocks["onnxruntime"]):
        exec(blocks["def canvas"] + program, names := {})
        assert names["label"] == expected["label"]
        assert names["probabilities"].max().item() == pytest.approx(expected["probability"], 1e-3)


def test_export_overwrites_nothing_and_leaves_nothing_when_it_cannot(dccl, learnt, monkeypatch):
    assert "already holds" in dccl("export", learnt["path"], learnt["path"], fails=True).err

    def full(*_):
        assert not Path("out").exists()  # so a kill here would not block the retry
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("trainer.models.export._write_onnx", full)
    assert "No space" in dccl("export", learnt["path"], "out", onnx=True, fails=True).err
    assert not list(Path().iterdir())
