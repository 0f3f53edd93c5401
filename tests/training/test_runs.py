"""The protocol's promises, and the run's folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from featcache.backbones.backbone import Backbone
from featcache.cache.pixels import cache_pixels
from featcache.cache.reader import open_cache
from featcache.views.parameters import plain_views
from featcache.views.renderer import render
from tests.pictures import write_dataset
from trainer.engine.learner import Learner


@pytest.mark.slow
def test_the_two_commands_hold_out_every_domain_in_turn(dccl, shapes, tiny, brief):
    dccl("cache", "build", dataset=shapes, views=1, **tiny)
    table = dccl("train", use_cache=True, **brief).out
    results = [json.loads(path.read_text()) for path in Path("runs").glob("*/result.json")]
    assert sorted(result["test_domain"] for result in results) == ["blue", "green", "red"]
    mean = 100 * np.mean([result["test_accuracy"] for result in results])
    assert next(line for line in table.splitlines() if "mean" in line).split()[2] == f"{mean:.1f}"


@pytest.mark.slow
def test_a_run_learns_and_its_saved_model_gives_the_reported_accuracy(train, shared_cache):
    run = train(steps=60, eval_every=10, lr=1e-3)
    assert run.result["val_accuracy"] > 0.8

    with safetensors.safe_open(run.folder.model, "pt") as file:
        description = json.loads(file.metadata()["dccl"])
    assert description["classes"] == ["bar", "disc", "post"]
    preprocessing = description["preprocessing"]
    model = timm.create_model(description["backbone"], num_classes=3).eval()
    model.load_state_dict(
        {
            name.removeprefix("backbone.").replace("classifier", "fc"): weight
            for name, weight in run.weights.items()
        }
    )
    cache = open_cache(shared_cache)
    rows = np.flatnonzero(cache.index.domain_ids == cache.index.domains.index("red"))
    views = plain_views(len(rows), preprocessing["canvas_size"])
    images = render(torch.from_numpy(cache_pixels(cache)(rows)), views, preprocessing["image_size"])
    mean, deviation = (torch.tensor(preprocessing[key])[:, None, None] for key in ("mean", "std"))
    predictions = model((images - mean) / deviation).argmax(dim=1).numpy()
    assert (predictions == cache.index.labels[rows]).mean() == run.result["test_accuracy"]


def test_the_folder_holds_what_scripts_rely_on(train):
    run = train(steps=5)
    expected = {"format_version": 1, "algorithm": "dccl", "dataset": "shapes", "seed": 0}
    expected |= {"test_domain": "red", "steps": 5, "selection": "swad", "anchors": "cache"}
    assert (expected | {"resumed_from": None}).items() <= run.result.items()
    assert run.result["seconds_per_step"] > 0
    assert all(run.result[key] for key in ("weights_hash", "cache_identity", "hardware"))
    assert [line["step"] for line in run.metrics] == [2, 4, 5]
    scores = ["val_loss", "val_accuracy", "val_balanced_accuracy", "val_balanced_loss"]
    assert list(run.metrics[0]) == ["step", *scores, "losses"]
    assert not run.folder.checkpoint.exists()

    events = EventAccumulator(str(run.folder.path / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("losses/gt")]
    assert logged == pytest.approx([line["losses"]["gt"] for line in run.metrics])


def test_a_finished_run_is_skipped(train):
    written = train().folder.model.stat().st_mtime_ns
    again = train(loader_threads=2)
    assert "Already finished" in again.messages
    assert again.folder.model.stat().st_mtime_ns == written


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
def test_weights_do_not_depend_on_the_loading_threads(train, live, is_cached):
    flags = {} if is_cached else live
    one, many = (train(**flags, loader_threads=count, out=f"runs{count}") for count in (1, 7))
    assert one.folder != many.folder
    assert one.model_bytes == many.model_bytes


def test_stored_pixels_train_the_model_that_source_files_do(train, live):
    stored, decoded = train(algorithm="swad"), train(algorithm="swad", out="other", **live)
    assert stored.model_bytes == decoded.model_bytes


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
def test_the_held_out_domain_changes_no_trained_weight(dccl, train, shapes, tiny, is_cached):
    def trained():
        flags = tiny | {"dataset": shapes, "cache": None}
        if is_cached:
            flags["cache"] = dccl("cache", "build", "--json", dataset=shapes, **tiny).json["path"]
        return train(test_domain="blue", probe_init=is_cached or None, **flags)

    before = trained()
    # Other pictures, and more of them, in the domain that sorts first: every other row moves.
    shutil.rmtree(shapes / "blue")
    shutil.copytree(write_dataset(Path("other"), per_class=9, seed=1) / "red", shapes / "blue")
    after = trained()
    assert before.folder != after.folder
    assert before.learnt == after.learnt


@pytest.mark.slow
def test_an_oracle_curve_is_labelled_and_changes_nothing(train):
    plain, tracked = train(), train(track_test=True)
    assert "oracle_test_accuracy" in tracked.metrics[0]
    assert plain.model_bytes == tracked.model_bytes


def test_a_cached_run_makes_no_frozen_pass_in_its_loop(train, live, monkeypatch):
    """Between the first step and the last, a live run has three passes a step, a cached one two."""
    events = []
    forward, step = Backbone.forward, Learner.step
    monkeypatch.setattr(Backbone, "forward", lambda *args: events.append("p") or forward(*args))
    monkeypatch.setattr(Learner, "step", lambda *args: events.append("|") or step(*args))

    def passes_between_steps(**flags):
        events.clear()
        train(steps=4, eval_every=4, **flags)
        return "".join(events).split("|")[1:-1]

    assert passes_between_steps() == ["pp"] * 3
    assert passes_between_steps(**live) == ["ppp"] * 3
