"""Run folders of every released format version still open, and still resume."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.models.loading import load
from tests.training import sample_network  # noqa: F401
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.runs.folder import RunError, RunFolder

SAMPLES = Path(__file__).with_name("samples")


def test_a_finished_run_of_version_1_opens_whole():
    folder = RunFolder(SAMPLES / "finished_1")
    result = folder.read_result()
    assert (result["format_version"], result["algorithm"]) == (1, "dccl")
    assert folder.read_settings()["recipe"] == result["recipe"]
    assert [line["step"] for line in folder.read_metrics()] == [2, 4]
    model = load(folder.path)
    assert model.classes == ["bar", "disc", "post"]
    assert model(torch.rand(2, 3, 32, 32)).logits.shape == (2, 3)


def test_an_unfinished_run_of_version_1_resumes(train, live, brief, random_weights):
    flags = live | {"backbone": "sample_resnet", "weights": random_weights("sample_resnet")}
    flags["split"] = "domainbed"
    folder = resolve(TrainSettings(**flags | brief))[-1].folder
    shutil.copytree(SAMPLES / "unfinished_1", folder.path)
    run = train(**flags)
    finished = RunFolder(SAMPLES / "finished_1").read_metrics()
    assert run.result["resumed_from"] == 3
    assert run.metrics[0] == finished[0]
    assert run.metrics[1]["losses"]["ce"] == pytest.approx(finished[1]["losses"]["ce"], rel=0.01)


def test_a_probes_model_file_of_version_2_opens_while_its_weights_are_there():
    run = shutil.copytree(SAMPLES / "finished_1", "run")  # the sample is a model file alone
    shutil.copy(SAMPLES / "probe_2.safetensors", "run/model.safetensors")
    with pytest.raises(RunError, match="which is gone"):
        load(run)
    shutil.copy(SAMPLES / "pinned" / "weights.safetensors", ".")
    model = load(run)
    assert model.classes == ["bar", "disc", "post"]
    assert model(torch.rand(2, 3, 32, 32)).logits.shape == (2, 3)


def test_a_newer_run_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format_version": 2}')
    with pytest.raises(RunError, match="Upgrade dccl"):
        RunFolder(tmp_path).read_result()
