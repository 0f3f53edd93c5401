"""A user's groups and their own split, from the files to a run and back."""

import csv
import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from featcache.cache.format.index_file import decode_index, encode_index
from featcache.cache.freshness import current_index
from featcache.cache.reader import open_cache
from featcache.datasets.groups import groups_of
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.own_split import marked_counts
from featcache.datasets.sources import list_dataset
from featcache.errors import DatasetError, SettingsError
from tests.sweeps.pretend import carry_out_here
from trainer import TrainSettings
from trainer.config.resolver import resolve
from trainer.runs.run import Run


def write(root, folders, count=4, suffix="png"):
    """Photos that are all unlike, of two classes in each folder."""
    rng = np.random.default_rng(0)
    for folder in folders:
        for label in ("bus", "train"):
            (root / folder / label).mkdir(parents=True)
            for number in range(count):
                image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((64, 64))
                image.save(root / folder / label / f"{number}.{suffix}")
    return root


def table(root, header, cells):
    """`cells` gives the columns after the path and the label, from a file's path and number."""
    with (root / "photos.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "label", *header])
        for number, path in enumerate(sorted(root.rglob("*.png"))):
            relative = path.relative_to(root)
            rows.writerow([relative, path.parent.name, *cells(relative, number)])
    return root / "photos.csv"


def listed(source):
    return list_dataset(str(source), source.parent, use=Use.DEPLOY)


def paths(spec, *parts):
    return {spec.index.paths[row] for rows in parts for row in rows}


@pytest.fixture
def plan(tiny, brief):
    def specs(**settings):
        return resolve(TrainSettings.from_mapping(tiny | brief | {"algorithm": "erm"} | settings))

    return specs


@pytest.mark.parametrize(
    "folders",
    [
        ["train", "valid", "Test"],
        ["seg_train", "seg_val", "seg_test"],
        ["day/training", "day/validation", "day/test"],
        ["train/day", "val/day", "test/day"],
        ["train/day/images", "val/day/images", "test/night/images"],
    ],
)
def test_split_folders_are_obeyed_without_flags(plan, tmp_path, folders):
    (spec,) = plan(dataset=write(tmp_path / "photos", folders))
    for folder, rows in zip(
        folders, (*spec.split.train, *spec.split.validation, spec.split.test), strict=True
    ):
        assert [path.startswith(folder) for path in paths(spec, rows)] == [True] * 8


def test_classes_that_sound_like_splits_and_a_lone_test_site_are_no_marks(tmp_path):
    root = write(tmp_path / "photos", ["day", "test"])
    (root / "day/bus").rename(root / "day/validation")
    shutil.copytree(root / "test/bus", root / "day/bus/train")
    shutil.copytree(root / "test/bus", root / "day/car")
    assert marked_counts(listed(root)) == {}


def test_sessions_inside_classes_are_not_taken_for_classes(tmp_path):
    root = write(tmp_path / "photos", ["train/cat", "test/cat"])
    for folder in list(root.glob("*/cat/*")):
        folder.rename(folder.with_name(f"{folder.parts[-3]} {folder.name} session"))
    with pytest.raises(DatasetError, match="are splits, so all images must lie in them"):
        listed(root)


def test_a_marked_test_never_trains_under_any_protocol(plan, tmp_path):
    folders = [f"{site}/{part}" for site in ("day", "night") for part in ("train", "test")]
    root = write(tmp_path / "photos", folders)
    (own,), (deployed,) = plan(dataset=root), plan(dataset=root, protocol="all-domains")
    (held,) = plan(dataset=root, test_domain="night")
    marked = {path for path in own.index.paths if "/test/" in path}
    assert paths(own, own.split.test) == paths(deployed, deployed.split.test) == marked
    assert paths(held, held.split.test, held.split.source_test) > marked
    for spec in (own, deployed, held):
        assert not paths(spec, *spec.split.train, *spec.split.validation) & marked
    pooled, _ = plan(dataset=root, split="domainbed")
    assert paths(pooled, *pooled.split.train) & marked
    assert "split" not in pooled.record()["recipe"]


@pytest.mark.parametrize("column", ["group", "Patient ID", "subject_id", "lesion"])
def test_the_rows_of_a_patient_stay_together(plan, tmp_path, column):
    root = write(tmp_path / "photos", ["day"], count=10)
    source = table(root, [column], lambda _, n: [["", "NA"][n % 2] if n < 4 else f"P{n % 4}"])
    named = {"group_by": "Lesion"} if column == "lesion" else {}
    (spec,) = plan(dataset=source, protocol="all-domains", **named)
    assert sorted(np.bincount(spec.split.groups)) == [1] * 4 + [4] * 4


def test_a_folder_for_each_patient_is_no_domain(tmp_path):
    root = write(tmp_path / "photos", ["ann", "bob", "cy"])
    assert len(listed(table(root, ["patient"], lambda path, _: [path.parts[0]])).domains) == 1
    assert len(listed(table(root, ["patient"], lambda _, n: [n // 2])).domains) == 3


def test_a_test_folder_without_labels_is_no_test(plan, tmp_path):
    root = write(tmp_path / "photos", ["train", "valid", "test"])
    shutil.rmtree(root / "test/train")
    (root / "test/bus").rename(root / "test/unlabelled")
    (spec,) = plan(dataset=root)
    assert (spec.protocol, spec.split.sources) == ("all-domains", ("train",))


def test_a_sweep_refuses_a_users_split_that_has_no_test(tiny, tmp_path):
    root = write(tmp_path / "photos", ["train", "valid"])
    (tmp_path / "sweep.toml").write_text("algorithm = 'erm'\nsteps = 1")
    with pytest.raises(SettingsError, match="has no test to compare"):
        carry_out_here(tmp_path / "sweep.toml", dataset=str(root), **tiny)


def test_an_unknown_column_is_refused_unless_the_table_can_be_of_one_site(tmp_path, caplog):
    root = write(tmp_path / "photos", ["day", "night"])
    with pytest.raises(DatasetError, match=r"holds the domains: weather\. Rename"):
        listed(table(root, ["weather"], lambda *_: ["rain"]))
    assert listed(table(root / "day", ["weather"], lambda *_: ["rain"])).domains == ("photos",)
    assert "holds the domains (weather)" in caplog.text


def test_what_cannot_be_honoured_is_refused(plan, tmp_path):
    root = write(tmp_path / "photos", ["day", "night"])
    source = table(root, ["domain", "lesion"], lambda path, n: [path.parts[0], n])
    for settings, cause in (
        ({"dataset": source, "group_by": "lesson"}, "Did you mean lesion"),
        ({"dataset": root, "group_by": "lesion"}, "is no table"),
        ({"dataset": source, "group_by": "lesion", "split": "domainbed"}, "has no groups"),
    ):
        with pytest.raises(SettingsError, match=cause):
            plan(**settings)
    table(root, ["domain", "split"], lambda path, n: [path.parts[0], n % 5])
    with pytest.raises(DatasetError, match=r"day/bus/0\.png is none of train, valid and test"):
        plan(dataset=source)
    assert len(plan(dataset=source, split="domainbed")) == 2


def test_a_burst_of_jpegs_and_a_copy_in_another_format_are_grouped(tmp_path):
    root = write(tmp_path / "photos", ["day", "night"], suffix="jpg")
    with Image.open(root / "day/bus/0.jpg") as image:
        image.crop((1, 0, 64, 63)).point(lambda level: 0.9 * level).save(root / "day/bus/b.jpg")
        image.save(root / "night/bus/copy.png")
    index = index_dataset(listed(root))
    numbers = dict(zip(index.paths, groups_of(index).numbers, strict=True))
    assert numbers["day/bus/0.jpg"] == numbers["day/bus/b.jpg"] == numbers["night/bus/copy.png"]
    assert len(set(numbers.values())) == 16


def test_data_check_takes_one_site_and_counts_its_split(dccl, tmp_path):
    root = write(tmp_path / "photos", ["train", "test"])
    assert "in 1 domain\n" in dccl("data", "check", dataset=root / "train").out
    assert dccl("data", "check", "--json", dataset=root).json["splits"] == {"train": 8, "test": 8}


@pytest.fixture
def cached(dccl, tiny, tmp_path):
    """A table of one site with patients and a test, and its cache."""
    root = write(tmp_path / "photos", ["day"], count=12)
    source = table(root, ["patient", "split"], lambda _, n: [n // 2, ["test", ""][n % 12 > 3]])
    return source, dccl("cache", "build", "--json", dataset=source, views=0, **tiny).json["path"]


def test_a_cache_of_any_age_splits_as_its_table_does_and_an_edit_takes_effect(plan, cached):
    source, cache = cached

    def probe():
        (spec,) = resolve(TrainSettings(algorithm="probe", cache=cache, device="cpu"))
        return spec

    (live,), first = plan(dataset=source, image_size=48), probe()
    np.testing.assert_equal(vars(first.split), vars(live.split))

    opened = open_cache(first.cache.path)
    bare = dataclasses.replace(opened.index, thumbnails=None, columns=None, marks=None)
    content = encode_index(bare)
    assert set(np.load(io.BytesIO(content))) == {"paths", "domain_ids", "labels", "files", "stamps"}
    opened.index = decode_index(content, opened.manifest)
    released = current_index(opened)
    assert (groups_of(released).numbers == first.split.groups).all()
    assert marked_counts(released) == {"test": 8}

    table(source.parent, ["patient", "split"], lambda _, n: [n // 4, ["test", ""][n % 12 > 3]])
    edited = probe()
    assert len(set(edited.split.groups)) == 6
    assert edited.folder != first.folder
    shutil.rmtree(source.parent)
    assert probe().folder == first.folder


def test_a_folder_splits_alike_with_the_cache_of_its_table(dccl, plan, tiny, tmp_path):
    root = write(tmp_path / "photos", ["day", "night"])
    source = table(root, ["domain", "patient"], lambda path, n: [path.parts[0], n // 2])
    cache = dccl("cache", "build", "--json", dataset=source, views=0, **tiny).json["path"]
    flags = {"dataset": root, "test_domain": "night"}
    (probe,) = resolve(TrainSettings(algorithm="probe", cache=cache, device="cpu", **flags))
    np.testing.assert_equal(vars(probe.split), vars(plan(**flags)[0].split))


def test_an_older_cache_groups_frames_by_its_pixels_once_the_files_are_gone(dccl, tiny, tmp_path):
    root = write(tmp_path / "photos", ["day"])
    Image.open(root / "day/bus/0.png").crop((1, 0, 64, 63)).save(root / "day/bus/frame.png")
    built = dccl("cache", "build", "--json", dataset=root, views=0, pixels=True, **tiny)
    cache = open_cache(built.json["path"])
    expected = groups_of(cache.index).numbers
    cache.index = dataclasses.replace(cache.index, thumbnails=None)
    shutil.rmtree(root)
    groups = groups_of(current_index(cache))
    assert (groups.numbers.tolist(), len(groups.keys)) == (expected.tolist(), 8)


@pytest.mark.slow
def test_a_sweep_takes_both_keys(tiny, tmp_path):
    root = write(tmp_path / "photos", ["day", "night"])
    source = table(root, ["domain", "lesion"], lambda path, n: [path.parts[0], n // 2])
    (tmp_path / "sweep.toml").write_text(
        "algorithm = 'probe'\ntest_domain = 'night'\n[[variant]]\n[[variant]]\n"
        "split = 'domainbed'\n[[variant]]\ngroup_by = 'lesion'\n"
    )
    plan = carry_out_here(tmp_path / "sweep.toml", dataset=str(source), **tiny)
    assert len({Run.read(job.run).setup_key() for job in plan.runs}) == 3


@pytest.mark.slow
def test_a_run_keeps_its_split_when_the_table_is_edited(dccl, tiny, brief, tmp_path):
    root = write(tmp_path / "photos", ["day"], count=12)
    shutil.copy(root / "day/bus/0.png", root / "day/bus/copy.png")
    source = table(root, ["split"], lambda path, _: ["test" if path.stem < "2" else "train"])
    trained = dccl("train", "--json", dataset=source, algorithm="erm", **tiny | brief)
    (run,) = (tmp_path / "runs").iterdir()
    result = json.loads((run / "result.json").read_text())
    assert (result["left_out_copies"], result["metric"]) == (1, "balanced_accuracy")
    assert "Left out of training: 1 image" in trained.err

    table(root, ["split"], lambda path, _: ["test" if path.stem > "6" else "train"])
    scored = dccl("evaluate", run, "--json", device="cpu").json
    assert (scored["images"], scored["accuracy"]) == (8, result["test_accuracy"])
    assert dccl("rerun", run, "--json").json["same_weights"]
