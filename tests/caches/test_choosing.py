"""What a run or a sweep takes from a cache, and the caches that it never takes unasked."""

import shutil
from pathlib import Path

import pytest

from featcache import CacheError
from tests.caches.files import remedy
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep

PLAIN = {"flip": False, "augment": "none"}
ONE_LESS = shutil.ignore_patterns("000.png")
ROWS = """
use_cache = true
test_domain = "red"
[[variant]]
name = "dccl"
[[variant]]
name = "erm"
algorithm = "erm"
"""


def resolved(**settings):
    defaults = {"use_cache": True, "test_domain": "red", "device": "cpu", "precision": "fp32"}
    return resolve(TrainSettings(**defaults | settings))[0]


def views_of(spec):
    return spec.objective.recipe.flip, spec.objective.recipe.augment


def planned(text=ROWS, **flags):
    """Each job as its worker will resolve it, which must be as it was planned."""
    Path("sweep.toml").write_text(text)
    plan = plan_sweep(read_sweep("sweep.toml", flags | {"device": "cpu"}), lambda: "fp32")
    assert not plan.builds()
    specs = []
    for order in plan.runs.values():
        (spec,) = resolve(TrainSettings.from_mapping(order.settings))
        assert spec.folder.path == order.output
        specs.append(spec)
    return specs


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dccl", "miro", "erm"])
def test_what_is_not_given_comes_from_the_cache(build, algorithm):
    cache = build(views=1, **PLAIN)
    said = resolved(algorithm=algorithm, **PLAIN)
    for unsaid in (resolved(algorithm=algorithm), resolved(algorithm=algorithm, cache=cache)):
        assert views_of(unsaid) == (False, "none")
        assert unsaid.folder.path == said.folder.path


def test_the_command_for_a_missing_cache_keeps_the_others_restraint(build, train):
    cache = build(views=1, flip=False)
    for flags in ({"use_cache": True}, {"cache": cache}):
        assert "--no-flip" in remedy(train(algorithm="miro", fails=True, **flags))


@pytest.mark.slow
def test_what_is_given_wins_and_a_probe_has_no_views(dccl, build):
    build(views=1, **PLAIN)
    assert views_of(resolved(algorithm="erm", flip=True)) == (True, "none")
    assert views_of(resolved(algorithm="erm", augment="standard")) == (False, "standard")
    assert "flip" not in dccl("probe", "--json", test_domain="red").json[0]["recipe"]


@pytest.mark.slow
def test_a_usual_cache_keeps_the_defaults_while_it_is_fresh(build, shapes):
    build(views=1)
    build(views=2, **PLAIN)
    usual = [(True, "aggressive"), (True, "standard")]
    assert [views_of(resolved(algorithm=name)) for name in ("dccl", "erm")] == usual
    assert list(map(views_of, planned())) == usual

    shutil.copy(shapes / "red/bar/000.png", shapes / "red/bar/new.png")
    build(views=2, **PLAIN)
    for spec in (resolved(), resolved(algorithm="erm"), *planned()):
        assert views_of(spec) == (False, "none")


@pytest.mark.slow
def test_caches_that_impose_different_things_are_not_chosen_between(dccl, build, train):
    build(views=1, flip=False)
    build(views=1, augment="none")
    assert "Several caches fit" in train(use_cache=True, algorithm="erm", fails=True).err
    assert "Several caches fit" in dccl("sweep", "main", "--dry-run", fails=True).err
    assert views_of(resolved(augment="none")) == (True, "none")


@pytest.mark.slow
def test_a_sweep_gives_the_caches_views_to_rows_without_a_cache_too(build):
    build(views=1, **PLAIN)
    specs = planned(ROWS + '[[variant]]\nname = "live"\nuse_cache = false')
    assert list(map(views_of, specs)) == [(False, "none")] * 3


@pytest.mark.slow
def test_the_cache_of_one_variant_changes_no_other(build):
    build(views=1, **PLAIN)
    specs = planned(ROWS.replace('"dccl"', '"dccl"\nflip = false\naugment = "none"'))
    assert list(map(views_of, specs)) == [(False, "none"), (True, "standard")]


@pytest.mark.slow
def test_gt_takes_a_cache_without_probes_only_when_told_to(dccl, build, train):
    pooled = build(views=2, probes=0)
    assert "--probes 0, which changes GT" in train(use_cache=True, fails=True).err
    assert resolved(gt=False).cache.path == pooled
    assert planned(probes=0)[0].has_pooled_gt
    Path("sweep.toml").write_text("use_cache = true\n[grid]\ngt = [false, true]")
    (needed,) = dccl("sweep", "sweep.toml", "--dry-run", "--json").json["caches"]
    assert Path(needed["path"]).name != pooled.name

    whole = build(views=1)
    assert resolved().cache.path == whole
    assert not planned()[0].has_pooled_gt


def test_another_dataset_is_not_taken_for_a_flaw_of_this_ones_cache(build, shapes):
    build(views=1, probes=0)
    others = build(views=1, dataset=shutil.copytree(shapes, "others", ignore=ONE_LESS))
    with pytest.raises(CacheError, match="caches of others, shapes"):
        resolved()
    assert resolved(dataset="others").cache.path == others
