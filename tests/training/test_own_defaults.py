"""What a run on a user's own photos takes where its flags say nothing."""

import shutil
from pathlib import Path

import pytest

from featcache.errors import CacheError
from tests.pictures import write_dataset
from trainer import TrainSettings
from trainer.config.resolver import resolve
from trainer.runs.folder import RunFolder


def lengths(**flags):
    recipes = [spec.objective.recipe for spec in resolve(TrainSettings(**flags))]
    return {(recipe.steps, recipe.batch_size, recipe.eval_every) for recipe in recipes}


@pytest.mark.slow
def test_the_length_follows_the_dataset_alike_for_all_runs(tmp_path, tiny):
    photos = write_dataset(tmp_path / "photos", per_class=30)
    for path in photos.glob("red/*/02*"):
        path.unlink()
    flags = {"dataset": photos, "algorithm": "swad"} | tiny
    assert lengths(**flags) == lengths(**flags, seed=1, train_domain="red") == {(100, 16, 10)}
    assert lengths(**flags, batch_size=4) == {(320, 4, 32)}
    assert lengths(**flags, steps=2000) == {(2000, 16, 100)}
    assert lengths(**flags, split="domainbed") == {(5000, 32, 100)}


@pytest.mark.parametrize("method", [{"algorithm": "dccl"}, {"algorithm": "miro"}])
def test_stored_views_are_not_used_too_often(shared_cache, caplog, method):
    flags = {"cache": shared_cache, "device": "cpu", "augment": "aggressive"} | method
    ((steps, _, _),) = lengths(**flags)
    assert "stored views" not in caplog.text
    lengths(**flags, steps=3 * steps)
    assert "stored views" in caplog.text


def test_a_step_draws_from_few_of_many_sites(shapes, tiny):
    for seed in range(1, 4):
        for site in write_dataset(Path(str(seed)), per_class=2, seed=seed).iterdir():
            site.rename(shapes / f"{site.name}{seed}")
    (spec,) = resolve(TrainSettings(dataset=shapes, algorithm="erm", test_domain="red", **tiny))
    assert (len(spec.split.sources), spec.images_a_step) == (11, 8 * 4)


@pytest.mark.slow
def test_a_run_of_the_default_length_is_repeated_as_it_was(dccl, train):
    unsaid = dict.fromkeys(("steps", "eval_every", "batch_size"))
    run = train(algorithm="miro", augment="aggressive", **unsaid)
    assert "valley" not in run.messages
    assert run.result["selected_steps"][1] - run.result["selected_steps"][0] > 1
    again = dccl("rerun", run.folder.path, "--dry-run", "--json").json
    assert (Path(again["path"]).name, again["differences"]) == (run.folder.path.name, [])


def test_a_site_is_not_warned_to_lack_unlabelled_images(shapes, tiny, caplog):
    (write_dataset(Path("more"), seed=1) / "blue/bar").rename(shapes / "blue/unlabelled")
    resolve(TrainSettings(dataset=shapes, algorithm="erm", test_domain="red", **tiny))
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_a_folder_called_unlabelled_is_that(shapes, tiny):
    for domain, name in (("blue", "Unlabeled"), ("green", "unlabelled")):
        (shapes / domain / "post").rename(shapes / domain / name)
    flags = {"dataset": shapes, "algorithm": "erm", "test_domain": "red"} | tiny
    (spec,) = resolve(TrainSettings(**flags))
    assert spec.index.classes == ("bar", "disc", "post")
    assert (spec.index.labels < 0).sum() == 12
    (spec,) = resolve(TrainSettings(**flags, split="domainbed"))
    assert len(spec.index.classes) == 5


@pytest.mark.slow
def test_a_teachers_name_means_its_current_cache(dccl, shapes, tiny):
    def teacher(name):
        (spec,) = resolve(
            TrainSettings(dataset=shapes, algorithm="erm", test_domain="red", teacher=name, **tiny)
        )
        return Path(spec.given["teacher"]).resolve()

    def build():
        return Path(dccl("cache", "build", "--json", dataset=shapes, views=0, **tiny).json["path"])

    with pytest.raises(CacheError, match=r"dccl cache build .* --backbone test_resnet --views 0"):
        teacher("test_resnet")
    with pytest.raises(CacheError, match="neither a cache's folder nor a network"):
        teacher("test_resnte")
    old = build()
    assert teacher("test_resnet") == old.resolve()
    shutil.rmtree(shapes / "blue" / "bar")
    with pytest.raises(CacheError, match=r"as it is now(.|\n)*--image-size 32"):
        teacher("test_resnet")
    new = build()
    assert teacher("test_resnet") == new.resolve() != teacher(old)


@pytest.mark.slow
def test_a_wildcard_over_an_old_and_a_new_cache_means_the_current(dccl, shapes, tiny, brief):
    def build(**flags):
        return dccl("cache", "build", "--json", dataset=shapes, views=0, **flags).json["path"]

    old = build(**tiny)
    shutil.rmtree(shapes / "blue" / "bar")
    new = build(**tiny)
    flags = tiny | brief | {"dataset": shapes, "algorithm": "erm", "test_domain": "red"}
    trained = dccl("train", "--teacher", old, new, "--json", **flags)
    assert "the current one" in " ".join(trained.err.split())
    assert RunFolder(Path(trained.json[0]["path"])).read_settings()["given"]["teacher"] == new
    probed = dccl("probe", "--cache", new, old, "--json", test_domain="red", device="cpu")
    assert probed.json[0]["cache"]["path"] == new
    other = build(**tiny | {"image_size": 48})
    refusal = dccl("train", "--teacher", old, other, fails=True).err
    assert "the backbone's name" in " ".join(refusal.split())


def test_annealing_keeps_its_share_of_a_shorter_run(shapes, tiny):
    def annealing(**flags):
        flags = {"dataset": shapes, "algorithm": "vrex", "test_domain": "red"} | tiny | flags
        (spec,) = resolve(TrainSettings(**flags))
        return spec.objective.recipe.config.anneal_steps

    assert (annealing(), annealing(steps=1000), annealing(anneal_steps=500)) == (10, 100, 500)
    assert annealing(steps=100, split="domainbed") == 500
