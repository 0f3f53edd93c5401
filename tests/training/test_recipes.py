"""Which domains train, for how long, on which views, and what is tuned."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.pictures import write_dataset
from trainer import TrainSettings
from trainer.config.resolver import resolve
from trainer.data.splits import recorded_split
from trainer.engine.assembly import assemble


@pytest.fixture
def specs(shared_cache, brief):
    return lambda **flags: resolve(TrainSettings(**{"cache": shared_cache} | brief | flags))


def test_each_test_domain_given_is_held_out(dccl, shared_cache, brief, specs):
    words = ["train", "--test-domain", "red", "--test-domain", "green"]
    flags = {"cache": shared_cache, "algorithm": "erm", "track_test": True} | brief
    (result,) = dccl(*words, "--json", **flags).json
    assert result["train_domains"] == ["blue"]
    assert list(result["test_by_domain"]) == list(result["oracle_by_domain"]) == ["green", "red"]
    scores = [one["accuracy"] for one in result["test_by_domain"].values()]
    assert result["test_accuracy"] == pytest.approx(np.mean(scores))
    same = dccl("train", train_domain="blue", **flags)
    assert "Already finished" in same.err
    assert re.search(r"green .*\n.*red .*\n.*mean", same.out)
    index = specs()[0].index
    split = recorded_split(index, result)
    assert set(index.domain_ids[np.concatenate([*split.train, *split.validation])]) == {0}


def test_naming_the_usual_sources_makes_the_usual_run(specs):
    usual, spelt = specs(test_domain="red"), specs(train_domain=["green", "blue"])
    assert usual[0].folder == spelt[0].folder
    (single,) = specs(train_domain="blue", test_domain="red")
    assert single.folder != usual[0].folder
    assert single.split.sources == ("blue",)
    assert specs(**single.own_settings)[0].folder == single.folder


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"train_domain": "red"}, "red is both"),
        ({"train_domain": "pink"}, "--train-domain must be one of"),
        ({"epochs": 3}, "--epochs and --steps"),
        ({"steps": 10**19}, "--steps must be"),
        ({"algorithm": "pcl", "pcl_width": 10**15}, "--pcl-width must be"),
        ({"w_teacher": 2}, "no effect without --teacher"),
        ({"train_only": "attn"}, "matches no parameter of test_resnet"),
        ({"domains_per_step": 1, "algorithm": "coral"}, "needs 2 source domains"),
    ],
)
def test_refusals(train, flags, cause):
    assert cause in train(**flags, fails=True)


def test_epochs_give_each_run_its_steps_and_all_one_recipe(specs):
    runs = specs(steps=None, eval_every=None, epochs=20, train_domain="red") + specs(
        steps=None, eval_every=None, epochs=20, test_domain="red", batch_size=4
    )
    for spec in runs:
        seen = spec.objective.recipe.steps * spec.images_a_step / sum(map(len, spec.split.train))
        assert seen == pytest.approx(20, abs=0.3)
        assert spec.objective.recipe.eval_every == spec.objective.recipe.steps // 10
    assert runs[0].objective.in_effect == runs[1].objective.in_effect


def test_the_epochs_that_a_warning_offers_end_it(specs, caplog):
    specs(steps=5000)
    (warning,) = [one.message for one in caplog.records if one.levelname == "WARNING"]
    caplog.clear()
    specs(steps=None, epochs=int(re.search(r"--epochs (\d+)", warning)[1]))
    assert not [one for one in caplog.records if one.levelname == "WARNING"]


def test_a_step_draws_from_some_domains_and_a_run_from_all(specs):
    (spec,) = specs(protocol="all-domains", domains_per_step=2, algorithm="erm")
    batches = list(assemble(spec)[1].stream(range(1, 13)))
    assert {(len(one.labels), one.source_count) for one in batches} == {(8, 2)}
    assert len({tuple(one.domains.unique().tolist()) for one in batches}) == 3


@pytest.mark.slow
def test_a_step_too_large_is_refused_with_a_remedy_that_works(train, tiny, tmp_path):
    photos = write_dataset(tmp_path / "photos")
    for number in range(9):
        (photos / f"site{number}").symlink_to(photos / "blue")
    flags = tiny | {"cache": None, "dataset": photos, "algorithm": "erm", "steps": 1}
    flags["split"] = "domainbed"  # under which a step draws from every source
    error = train(**flags, batch_size=10**6, fails=True)
    assert "may not fit in memory" in error
    assert re.search("needs about .* --domains-per-step 4", error)
    assert "16 images a step" in train(**flags, domains_per_step=4).messages

    flags["algorithm"] = "groupdro"
    error = train(**flags, batch_size=10**6, fails=True)
    assert re.search("needs about .* every step: lower --batch-size", error)
    assert "--domains-per-step" not in error
    assert "lower --batch-size" in train(**flags, domains_per_step=4, fails=True)


def test_views_can_keep_their_sides_and_colours(specs):
    (spec,) = specs(test_domain="red", algorithm="erm", flip=False, augment="none")
    batches = assemble(spec)[1]
    for read in batches.read_ahead(range(1, 6)):
        canvases, tables = read.views
        ramp = torch.zeros_like(canvases)
        ramp[..., 0] = torch.arange(ramp.shape[2]) * 5
        (view,) = batches.render(read._replace(views=(ramp, tables))).fresh
        assert (view[:, 0, :, 0] < view[:, 0, :, -1]).all()
        assert view[:, 1:].max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_only_what_matches_is_tuned(train, live, random_weights, backbone):
    pattern, weights = "layer4" if backbone == "test_resnet" else "attn", random_weights(backbone)
    flags = live | {"backbone": backbone, "weights": weights}
    run = train(
        **flags | ({"image_size": 160} if "vit" in backbone else {}),
        algorithm="swad",
        train_only=pattern,
        steps=2,
    )
    before = safetensors.torch.load_file(weights)
    moved = {
        name
        for name, one in before.items()
        if not torch.equal(run.weights.get(f"backbone.{name}", one), one)
    }
    assert moved
    assert all(pattern in name for name in moved)


def test_no_gradient_is_computed_below_what_is_tuned(specs, live, random_weights):
    # Its last two stages have filters of one shape, which would be folded together.
    flags = live | {"backbone": "resnet18", "weights": random_weights("resnet18")}
    learner, _ = assemble(
        specs(**flags, test_domain="red", algorithm="erm", train_only="layer4")[0]
    )
    maps = learner.encode(torch.rand(2, 3, 32, 32)).maps
    assert [one.requires_grad for one in maps] == [False, False, False, False, True]


def test_gt_from_a_cache_without_probes_is_a_departure(dccl, train, shapes, tiny):
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, probes=0, **tiny).json["path"]
    run = train(cache=cache, steps=1)
    assert "--probes 0" in run.messages
    assert run.result["departures"]["probes"] == 0
    assert "--probes 0" not in train(cache=cache, steps=1, gt=False).messages


def test_a_result_that_lacks_a_key_is_named(train):
    path = train(algorithm="erm", steps=1).folder.path / "result.json"
    whole = json.loads(path.read_text())
    for key in ("test_accuracy", "recipe", "metric"):
        path.write_text(json.dumps({name: whole[name] for name in whole if name != key}))
        assert f"{key} is missing" in train(algorithm="erm", steps=1, fails=True)


def test_a_classifier_without_a_bias_starts_from_a_probe(train):
    Path("unbiased.py").write_text(
        "from torch import nn\nfrom trainer import Swad\n\nclass Unbiased(Swad):\n"
        "    def __init__(self, recipe, sizes):\n        super().__init__(recipe, sizes)\n"
        "        self.classifier = nn.Linear(sizes.backbone.width, sizes.classes, bias=False)\n"
    )
    run = train(algorithm="unbiased.py", probe_init=True, steps=1)
    assert run.metrics[0]["losses"]["ce"] < np.log(3)
