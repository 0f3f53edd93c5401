"""Runs with --lora or --tune-last, whose files hold only what they trained."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch.nn import functional as F

import trainer
from tests.models.loading import load
from tests.models.sample_transformer import write_weights
from tests.sweeps.pretend import carry_out_here
from tests.training.conftest import at_step  # noqa: F401
from tests.training.method_cases import CASES
from trainer.engine.signals import StoppedError
from trainer.models.files import read_file
from trainer.models.images import images_for
from trainer.models.loader import load_model
from trainer.models.settings import UseSettings
from trainer.runs.folder import RunError

SAMPLE = Path(__file__).with_name("samples") / "partial"
IMAGES = torch.linspace(0, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32).sin()
TENT = str(Path(__file__).parents[2] / "examples" / "methods" / "tent.py")
# Those that copy the backbone, move its weights by hand, or have classifiers of their own.
METHODS = ("dccl", "moco", "eisnet", "mldg", "fish", "metareg", "mtl", "pcl")


@pytest.fixture
def run(source):
    """Trains on the weights in the test's own vit.safetensors, and gives the run's folder."""
    weights = write_weights(Path("vit.safetensors"))

    def folder(**flags):
        usual = {"dataset": source, "test_domain": "red", "algorithm": "erm", "lr": 0.02}
        usual |= {"steps": 3, "eval_every": 3, "batch_size": 3, "selection": "last"}
        usual |= {"device": "cpu", "precision": "fp32", "loader_threads": 1, "resident": True}
        if "init" not in flags:
            usual |= {"backbone": "sample_vit", "weights": weights, "image_size": 32}
        (result,) = trainer.train(trainer.TrainSettings(**usual | flags))
        return Path(result["path"])

    return folder


def stored(folder):
    """The file's version, and the names of its backbone's tensors."""
    description, tensors = read_file(Path(folder, "model.safetensors"))
    names = {name.removeprefix("backbone.") for name in tensors if name.startswith("backbone.")}
    return description["format_version"], names


def weights_of(folder):
    return load(folder).network.backbone.network.state_dict()


def assert_loads_as_it_validated(folder, algorithm=None):
    """So few images leave accuracy blunt, and the loss is not."""
    model = load_model(folder, UseSettings(device="cpu", algorithm=algorithm))
    images = images_for(model, UseSettings(device="cpu"))
    labels = torch.from_numpy(images.index.labels.astype(np.int64))
    losses = [
        F.cross_entropy(images.answers(model, rows).logits, labels[rows])
        for rows in images.split.validation
    ]
    assert np.mean(losses) == pytest.approx(model.record["val_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_file_holds_what_trained_and_only_such_a_file_has_the_new_version(run):
    adapters = {f"attn.{layer}.lora_{end}" for layer in ("qkv", "proj") for end in ("up", "down")}
    everywhere, last, blocks = run(lora=2), run(lora=2, tune_last=1), run(tune_last=1)
    assert stored(everywhere) == (3, {f"blocks.{n}.{name}" for n in range(3) for name in adapters})
    assert stored(last) == (3, {f"blocks.2.{name}" for name in adapters})
    version, names = stored(blocks)
    assert (version, "blocks.2.mlp.fc1.weight" in names) == (3, True)
    assert all(name.startswith(("blocks.2.", "norm.")) for name in names)
    assert stored(run()) == (1, weights_of(blocks).keys())
    for folder in (everywhere, last, blocks):
        assert_loads_as_it_validated(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_adapters_alone_and_loads_as_it_validated(run, name):
    folder = run(algorithm=name, options=CASES[name], lora=2, steps=4, eval_every=4, selection=None)
    _, tensors = read_file(folder / "model.safetensors")
    of_backbone = {key: tensor for key, tensor in tensors.items() if key.startswith("backbone.")}
    assert len(of_backbone) == 12
    assert all("lora_" in key and tensor.any() for key, tensor in of_backbone.items())
    assert_loads_as_it_validated(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "flags"), [(TENT, {"lora": 2}), ("mtl", {"tune_last": 1})])
def test_a_method_that_predicts_in_its_own_way_does_so_again_from_its_file(run, algorithm, flags):
    folder = run(algorithm=algorithm, **flags)
    assert not any("patch_embed" in name for name in stored(folder)[1])
    assert_loads_as_it_validated(folder, algorithm)


@pytest.mark.slow
def test_batch_statistics_that_moved_are_saved_too(run, tiny):
    folder = run(algorithm="erm++", tune_last=1, selection=None, **tiny)
    _, names = stored(folder)
    assert all(name.startswith("layer4.") for name in names)
    assert any(name.endswith("running_mean") for name in names)
    assert_loads_as_it_validated(folder)


@pytest.mark.cuda
@pytest.mark.slow
def test_adapters_train_and_load_on_a_gpu(dccl, run):
    folder = run(algorithm="dccl", lora=2, device="cuda", precision="bf16", selection="swad")
    accuracy = dccl("evaluate", folder, "--json", device="cuda").json["accuracy"]
    assert accuracy == load(folder).record["test_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part"),
    [("swad", {"lora": 2}), ("moco", {"lora": 2, "tune_last": 1}), ("metareg", {"tune_last": 1})],
)
def test_a_run_resumes_exactly_without_any_copy_of_the_frozen_weights(run, at_step, name, part):  # noqa: F811
    flags = {"algorithm": name, "options": CASES[name], "steps": 6, "eval_every": 2, **part}
    flags["selection"] = "last" if name == "metareg" else "swad"
    unbroken = run(**flags)
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(StoppedError):
        run(**flags, out=Path("stopped"))
    (checkpoint,) = Path("stopped").glob("*/checkpoint.safetensors")
    assert b"patch_embed" not in checkpoint.read_bytes()
    resumed = run(**flags, out=Path("stopped"))
    assert load(resumed).record["resumed_from"] == 3
    assert torch.equal(load(resumed)(IMAGES).logits, load(unbroken)(IMAGES).logits)


@pytest.mark.slow
def test_a_moved_file_of_weights_is_asked_for_and_checked(dccl, run, source):
    folder, second = run(lora=2), run(tune_last=1)
    expected = dccl("predict", folder, source / "red", "--json").json
    moved = Path("vit.safetensors").rename("moved.safetensors")
    assert "new place with --weights" in dccl("evaluate", folder, fails=True).err
    other = write_weights(Path("vit.safetensors"), seed=1)
    assert "other weights than" in dccl("evaluate", folder, fails=True).err
    assert "other weights than" in dccl("evaluate", folder, weights=other, fails=True).err

    assert dccl("predict", folder, source / "red", "--json", weights=moved).json == expected
    (answer,) = trainer.Predictor(folder, weights=moved)([expected[0]["path"]])
    assert answer.probability == pytest.approx(expected[0]["probability"], abs=1e-5)
    dccl("evaluate", folder, weights=moved)
    dccl("analyze", "cam", folder, images=1, weights=moved)
    dccl("analyze", "connectivity", folder, weights=moved)
    dccl("export", folder, "exported", weights=moved)
    assert "has no effect" in dccl("predict", "exported", source / "red", weights=moved).err
    # What is made of it knows the new place.
    dccl("soup", folder, second, "--uniform", weights=moved)
    dccl("soup", folder, "--towards-start", weights=moved, out="wise")
    for made in ("soup", "wise", run(init=folder, weights=moved, lora=1)):
        assert load(made).network.pretrained.file == str(moved.resolve())


@pytest.mark.slow
def test_a_sweep_finds_the_moved_weights_of_its_start(run, source, brief):
    start = run(tune_last=1)
    moved = Path("vit.safetensors").rename("moved.safetensors")
    Path("sweep.toml").write_text(f"init = '{start}'\nalgorithm = 'swad'\ntest_domain = 'red'")
    for out, flags in {"live": {}, "cached": {"use_cache": True, "image_size": 32}}.items():
        flags |= brief | {"dataset": str(source), "out": Path(out)}
        with pytest.raises(RunError, match="new place with --weights"):
            carry_out_here("sweep.toml", **flags)
        (order,) = carry_out_here("sweep.toml", weights=moved, **flags).runs.values()
        assert ("stored_views" in order.record["recipe"]) == (out == "cached")
        assert load(order.output).network.pretrained.file == str(moved.resolve())


def test_its_file_is_no_file_of_weights(dccl, run, source):
    file = run(lora=2) / "model.safetensors"
    flags = {"backbone": "sample_vit", "image_size": 32, "weights": file, "test_domain": "red"}
    error = dccl("train", dataset=source, fails=True, **flags).err
    assert "holds only what its run trained" in error


@pytest.mark.slow
def test_a_chain_of_warm_starts_needs_none_of_its_earlier_folders(run):
    chain = [run(tune_last=2)]
    for flags in ({"lora": 2}, {"tune_last": 1}, {"lora": 1, "tune_last": 1, "image_size": 24}):
        chain.append(run(init=chain[-1], **flags))
        before = weights_of(chain[-2])
        shutil.rmtree(chain[-2])
        assert_loads_as_it_validated(chain[-1])
        after = weights_of(chain[-1])
        assert torch.equal(after["blocks.1.mlp.fc1.weight"], before["blocks.1.mlp.fc1.weight"])
        assert not torch.equal(
            after["blocks.2.attn.qkv.weight"], before["blocks.2.attn.qkv.weight"]
        )
        assert not {"blocks.0.mlp.fc1.weight", "patch_embed.proj.weight"} & stored(chain[-1])[1]


def test_after_a_start_that_holds_all_its_weights_it_holds_them_too(run):
    start = run()
    folder = run(init=start, lora=2)
    shutil.rmtree(start)
    Path("vit.safetensors").unlink()
    assert_loads_as_it_validated(folder)


@pytest.mark.slow
def test_a_soup_averages_the_adapters_products_whatever_their_ranks(dccl, run):
    members = [run(lora=1), run(lora=4), run(tune_last=1)]
    dccl("soup", *members, "--uniform")
    states = [weights_of(member) for member in members]
    for name, mean in weights_of("soup").items():
        torch.testing.assert_close(mean, torch.stack([state[name] for state in states]).mean(dim=0))
    assert "blocks.0.mlp.fc1.weight" not in stored("soup")[1]

    dccl("soup", *members, "--uniform", "--ensemble", out="ensemble")
    chances = torch.stack([load(member)(IMAGES).logits.softmax(dim=1) for member in members])
    torch.testing.assert_close(load("ensemble")(IMAGES).logits.exp(), chances.mean(dim=0))

    share = dccl("soup", members[0], "--towards-start", "--json", out="wise").json["share"]
    start, name = safetensors.torch.load_file("vit.safetensors"), "blocks.0.attn.qkv.weight"
    torch.testing.assert_close(weights_of("wise")[name], states[0][name].lerp(start[name], share))

    dccl("soup", members[0], run(), "--uniform", out="mixed")
    assert stored("mixed")[0] == 1


@pytest.mark.slow
def test_an_export_is_a_plain_model_with_the_same_answers(dccl, run):
    folder = run(lora=2)
    expected = load(folder)(IMAGES).logits
    dccl("export", folder, "exported", "--onnx")
    Path("vit.safetensors").unlink()
    plain = timm.create_model("sample_vit", num_classes=3).eval()
    plain.load_state_dict(safetensors.torch.load_file("exported/model.safetensors"))
    normalised = (IMAGES - 0.5) / 0.25
    import onnxruntime  # which a borrowed GPU may lack

    session = onnxruntime.InferenceSession("exported/model.onnx")
    by_onnx = torch.from_numpy(session.run(["logits"], {"images": normalised.numpy()})[0])
    for logits in (plain(normalised), by_onnx, load("exported")(IMAGES).logits):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_convolutional_network_is_refused_before_anything_is_written(dccl, tiny, source):
    error = dccl("train", dataset=source, lora=2, fails=True, **tiny).err
    assert "a transformer's attention, and test_resnet has none" in error
    assert not Path("runs").exists()


def test_a_model_file_of_version_3_answers_as_it_did():
    """The last block was fine-tuned, and then adapters on it. Never record it again."""
    weights = write_weights(Path("vit.safetensors"))
    model = load_model(SAMPLE, UseSettings(device="cpu", weights=weights))
    expected = torch.tensor(json.loads((SAMPLE / "logits.json").read_text()))
    assert stored(SAMPLE)[0] == 3
    torch.testing.assert_close(model(IMAGES).logits, expected, atol=1e-4, rtol=1e-3)
