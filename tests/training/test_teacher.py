"""--teacher and --unlabelled: what they add, and what may never reach training."""

import dataclasses
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.backbones.backbone import Backbone
from featcache.cache.build.builder import build_cache
from featcache.cache.reader import open_cache
from featcache.settings import BuildSettings
from tests.pictures import write_dataset
from trainer import TrainSettings
from trainer.config.resolver import resolve
from trainer.engine.assembly import assemble
from trainer.engine.teacher import CachedTeacher

SAM = str(Path(__file__).parents[2] / "examples/methods/sam.py")


@pytest.fixture(scope="module")
def teach(random_weights, tmp_path_factory):
    """The cache of another network, at another size."""
    network = {"backbone": "test_efficientnet", "weights": random_weights("test_efficientnet")}
    flags = {"cache_dir": tmp_path_factory.mktemp("teachers"), "image_size": 48, "views": 0}
    machine = {"device": "cpu", "precision": "fp32"}
    return lambda images: (
        build_cache(BuildSettings(dataset=images, **network, **flags, **machine)).path
    )


@pytest.fixture(scope="module")
def teacher(teach, shared_cache):
    return teach(shared_cache.parents[1] / "shapes")


@pytest.fixture
def spec_of(shared_cache, teacher, brief):
    def resolved(teacher_cache=None, **flags):
        flags = {"algorithm": "erm", "test_domain": "red", "label_ratio": 0.3} | brief | flags
        settings = TrainSettings(cache=shared_cache, teacher=teacher, **flags)
        return resolve(settings, teacher=teacher_cache)[0]

    return resolved


def weights_after_steps(spec):
    learner, batches = assemble(spec)
    for batch in batches.stream(range(1, 4)):
        learner.step(batch)
    return torch.cat([one.detach().flatten() for one in learner.predicting_parameters()])


@pytest.mark.slow
def test_the_term_falls_and_changes_the_model(train, teacher):
    flags = {"algorithm": "swad", "lr": 1e-3, "steps": 8, "eval_every": 4}
    taught, plain = train(teacher=teacher, **flags), train(**flags)
    first, last = (line["losses"]["teacher"] for line in taught.metrics)
    assert last < first < 1.2
    assert taught.weights.keys() == plain.weights.keys()
    assert taught.model_bytes != plain.model_bytes
    assert taught.result["departures"]["teacher"] == "test_efficientnet"
    assert "model_labelled" not in taught.result["recipe"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "passes"),
    [
        ("dccl", 2),
        ("miro", 1),
        ("irm", 1),
        ("mixup", 2),
        ("fish", 3),
        ("mldg", 5),
        ("dann", 1),
        pytest.param(SAM, 3, id="sam"),
    ],
)
def test_any_method_is_taught_and_few_need_another_pass(spec_of, monkeypatch, algorithm, passes):
    flags = {"augment": "aggressive"} if algorithm == "miro" else {}
    learner, batches = assemble(spec_of(algorithm=algorithm, **flags))
    (batch,), made, forward = batches.stream([1]), [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *given: made.append(1) or forward(*given))
    before = learner.teacher.head.weight.clone()
    assert "teacher" in learner.step(batch)
    assert not torch.equal(learner.teacher.head.weight, before)
    assert len(made) == passes


def test_fitting_the_probe_leaves_the_heads_random_start_alone(spec_of):
    few, every = (assemble(spec_of(label_ratio=ratio))[0].teacher.head for ratio in (0.3, 1.0))
    assert torch.equal(few.weight, every.weight)


def test_nothing_of_the_held_out_domain_reaches_training(spec_of, teacher):
    def with_changed(domain):
        cache = open_cache(teacher)
        read, number = cache.embeddings, cache.index.domains.index(domain)
        cache.embeddings = lambda rows: (
            read(rows) + (cache.index.domain_ids[rows] == number)[:, None].astype(np.float16)
        )
        return weights_after_steps(spec_of(cache))

    usual = weights_after_steps(spec_of())
    assert torch.equal(with_changed("red"), usual)
    assert not torch.equal(with_changed("blue"), usual)


def test_no_dropped_label_reaches_training(spec_of):
    spec = spec_of(algorithm="dccl")
    kept = np.concatenate(spec.split.labelled)
    dropped = np.setdiff1d(np.concatenate(spec.split.train), kept)

    def with_wrong(rows):
        labels = spec.index.labels.copy()
        labels[rows] = (labels[rows] + 1) % 3
        index = dataclasses.replace(spec.index, labels=labels)
        return weights_after_steps(dataclasses.replace(spec, index=index))

    usual = weights_after_steps(spec)
    assert len(dropped) > len(kept)
    assert torch.equal(with_wrong(dropped), usual)
    assert not torch.equal(with_wrong(kept), usual)


def test_labels_are_drawn_by_the_probes_probabilities(spec_of):
    spec = spec_of()
    cached = CachedTeacher(spec)
    with torch.no_grad():
        cached.probe.weight.zero_()
        cached.probe.bias.copy_(torch.tensor([0.2, 0.5, 0.3]).log())
    known, unknown = (
        spec.split.labelled[0][0],
        np.setdiff1d(*spec.split.train[:1], spec.split.labelled[0])[0],
    )
    seeds = np.random.PCG64(0).random_raw(2000)
    labels = cached.outputs(np.array([known, unknown] * 1000), seeds).labels
    assert set(labels[::2]) == {spec.index.labels[known]}
    assert np.allclose(np.bincount(labels[1::2]) / 1000, [0.2, 0.5, 0.3], atol=0.05)


@pytest.mark.slow
def test_a_taught_run_resumes_exactly_and_is_marked(train, teacher, at_step):
    flags = {"teacher": teacher, "label_ratio": 0.3, "algorithm": "swad"}
    whole = train(**flags, out="whole")
    at_step(3, lambda: signal.raise_signal(signal.SIGINT))
    assert "Stopped after step 3" in train(**flags, fails=True)
    resumed = train(**flags)
    assert resumed.model_bytes == whole.model_bytes
    assert resumed.result["departures"]["model_labelled"] is True


def test_rows_are_matched_by_content(dccl, train, teach, teacher, shared_cache, tmp_path):
    renamed = shutil.copytree(shared_cache.parents[1] / "shapes", tmp_path / "renamed")
    (renamed / "blue").rename(renamed / "violet")
    flags = {"algorithm": "erm", "steps": 2}
    same = train(teacher=teach(renamed), out="other", **flags)
    assert same.learnt == train(teacher=teacher, **flags).learnt
    shutil.rmtree(renamed / "green")
    error = train(teacher=teach(renamed), fails=True)
    assert "a cache of other images" in error
    assert dccl(*shlex.split(error.splitlines()[-1])[1:], "--json").json["path"] == str(teacher)


@pytest.mark.slow
def test_a_folder_without_labels_is_no_class(dccl, train, teach, tiny, tmp_path):
    photos = write_dataset(tmp_path / "photos")
    classes = sorted(one.name for one in (photos / "red").iterdir())
    for domain, every in (("blue", 1), ("green", 3), ("red", 3)):
        (photos / domain / "new").mkdir()
        for number, file in enumerate(sorted((photos / domain).glob("*/*.*"))[::every]):
            file.rename(photos / domain / "new" / f"{number}{file.suffix}")
    for name in classes:
        (photos / "blue" / name).rmdir()
    flags = tiny | {"cache": None, "dataset": photos, "unlabelled": "new", "algorithm": "erm"}
    taught, plain = train(teacher=teach(photos), **flags), train(**flags)
    assert len(taught.weights["classifier.bias"]) == len(plain.weights["classifier.bias"]) == 3
    assert "8 images a step" in taught.messages
    assert "4 images a step" in plain.messages
    assert taught.result["recipe"]["model_labelled"]
    probes = dccl("probe", "--json", cache=teach(photos), unlabelled="new", device="cpu").json
    assert [one["test_domain"] for one in probes] == ["green", "red"]
    assert "mean" in dccl("probe", cache=teach(photos), unlabelled="new", device="cpu").out
    flags_of_one = {"cache": teach(photos), "unlabelled": "new", "train_domain": "red"}
    assert dccl("probe", "--json", **flags_of_one).json[0]["test_domains"] == ["green"]
    assert "Did you mean new?" in train(**flags | {"unlabelled": "neww"}, fails=True)
