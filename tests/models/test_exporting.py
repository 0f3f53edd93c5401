import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from timm.models import ResNet

from trainer.inference.model import open_model
from trainer.inference.settings import UseSettings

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
    return open_model(run["path"], UseSettings(device="cpu"))(images).logits.numpy()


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


@pytest.mark.parametrize(("channels", "form"), [(3, "JPEG"), (4, "PNG")])
def test_the_manuals_program_agrees_with_predict(dccl, learnt, channels, form):
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    dccl("export", learnt["path"], "exported")
    grain = np.random.default_rng(0).integers(0, 256, (45, 60, channels), np.uint8)
    Image.fromarray(grain).save("photo.jpg", form)
    (expected,) = dccl("predict", learnt["path"], "photo.jpg", "--json").json
    exec(program, names := {})
    assert names["label"] == expected["label"]
    assert names["probabilities"].max().item() == pytest.approx(expected["probability"], abs=2e-3)


def test_onnx_gives_the_same_logits_for_any_batch(dccl, learnt):
    assert "model.onnx" in dccl("export", learnt["path"], "out", "--json", onnx=True).json["files"]
    assert sys.prefix.encode() not in Path("out/model.onnx").read_bytes()
    config = json.loads(Path("out/config.json").read_text())["pretrained_cfg"]
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    session = onnxruntime.InferenceSession("out/model.onnx", providers=["CPUExecutionProvider"])
    for images in torch.rand(6, 3, 32, 32).split(5):
        (logits,) = session.run(None, {"images": ((images - mean) / std).numpy()})
        assert logits == pytest.approx(own_logits(learnt, images), abs=1e-4)


def test_a_timm_head_that_would_give_other_logits_is_refused(dccl, learnt, monkeypatch):
    head = ResNet.forward_head
    monkeypatch.setattr(ResNet, "forward_head", lambda self, x: head(self, x) + self.num_classes)
    assert "not one linear layer" in dccl("export", learnt["path"], "out", fails=True).err


def test_export_overwrites_nothing_and_leaves_nothing_when_it_cannot(dccl, trained, learnt):
    assert "already holds" in dccl("export", learnt["path"], learnt["path"], fails=True).err
    assert "several layers" in dccl("export", trained(algorithm="pcl")["path"], "x", fails=True).err
    assert not list(Path().iterdir())
