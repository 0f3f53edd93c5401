"""The laws of the grouped split, on indexes that need no files."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from featcache.datasets.groups import groups_of
from featcache.datasets.index import FILE_FACTS, Index
from featcache.datasets.layouts.table_columns import hashed, marked
from featcache.datasets.own_split import marks_of
from featcache.errors import DatasetError
from trainer.data.grouped import GroupedSplits
from trainer.data.labels import without_label
from trainer.data.splits import ALL_DOMAINS, LEAVE_ONE_OUT, Holdout
from trainer.data.stored_split import read_split, write_split
from trainer.recipe import CHOSEN_DOMAINS

SEEDS = range(8)
EVERY_DOMAIN = Holdout(ALL_DOMAINS, ("none",))


class Photo(NamedTuple):
    scene: int
    label: str = "cat"
    domain: str = "day"
    frame: int = 0
    patient: str = ""
    split: str = ""
    name: str = ""

    @property
    def content(self):
        return hashlib.md5(f"{self.scene} {self.frame}".encode()).digest()

    @property
    def thumbnail(self):
        noise = np.random.default_rng([self.scene, self.frame]).normal(0, 6, 256)
        return np.random.default_rng(self.scene).uniform(30, 220, 256) + noise


def index_of(photos, thumbnails=None):
    domains, classes = (sorted({getattr(p, key) for p in photos}) for key in ("domain", "label"))
    paths = [photo.name or f"{row}.jpg" for row, photo in enumerate(photos)]
    files = np.zeros(len(photos), FILE_FACTS)
    files["hash"] = [list(photo.content) for photo in photos]
    columns = {
        key: {
            path: getattr(p, key) for path, p in zip(paths, photos, strict=True) if getattr(p, key)
        }
        for key in ("patient", "split")
    }
    if thumbnails is None:
        thumbnails = [photo.thumbnail for photo in photos]
    return Index(
        name="photos",
        benchmark=None,
        source=Path("photos.csv"),
        root=Path(),
        decoding="viewer",
        domains=tuple(domains),
        classes=tuple(classes),
        paths=paths,
        domain_ids=np.array([domains.index(photo.domain) for photo in photos], np.int32),
        labels=np.array([classes.index(photo.label) for photo in photos], np.int32),
        files=files,
        columns=hashed(columns, paths),
        marks=marked(columns, paths),
        thumbnails=np.clip(thumbnails, 0, 255).astype(np.uint8),
    )


def split_of(photos, seed=0, holdout=EVERY_DOMAIN, unlabelled=None, **options):
    index = index_of(photos)
    labelled = without_label(index, unlabelled)
    return GroupedSplits(labelled, groups_of(index), marks_of(index), seed, **options).of(holdout)


def among(photos, *parts):
    return {photos[row] for rows in parts for row in rows}


def scenes(photos, parts):
    return {photo.scene for photo in among(photos, *parts)}


def album(count, start=0, **fields):
    return [Photo(scene, "ab"[scene % 2], **fields) for scene in range(start, start + count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_adding_removing_renaming_and_relabelling_move_no_other_photo(seed):
    before, rng = album(160), np.random.default_rng(seed)
    kept = [before[row] for row in rng.permutation(160)[:130]]
    after = [photo._replace(name=f"new {row}.jpg") for row, photo in enumerate(kept)]
    after[:10] = [photo._replace(label="a", domain="night") for photo in after[:10]]
    after += [*album(60, 1000), *kept[20:40], Photo(5000, "new class")]
    old, new = split_of(before, seed, label_ratio=0.5), split_of(after, seed, label_ratio=0.5)
    both = {photo.scene for photo in kept}
    assert scenes(before, old.validation) & both == scenes(after, new.validation) & both
    assert scenes(before, old.labelled) & both <= scenes(after, new.labelled)
    assert 0.3 < len(scenes(before, old.labelled)) / 128 < 0.7


def test_a_fifth_of_the_bursts_validate_and_each_seed_draws_others():
    photos = [photo for frame in range(4) for photo in album(300, frame=frame)]
    splits = [split_of(photos, seed) for seed in range(3)]
    for split in splits:
        assert len(set(split.groups)) == 300
        assert not scenes(photos, split.train) & scenes(photos, split.validation)
        assert len(among(photos, *split.train, *split.validation)) == 1200
        assert 0.14 < len(split.validation[0]) / 1200 < 0.26
    assert len(np.intersect1d(splits[0].validation, splits[1].validation)) < 100


@pytest.mark.parametrize("seed", SEEDS)
def test_a_patient_stays_on_one_side_whichever_photos_they_have(seed):
    def visit(start):
        return [p._replace(patient=f"P{p.scene % 500 // 4}") for p in album(200, start)]

    sides = []
    for photos in (visit(0), visit(0) + visit(500), visit(500)):
        split = split_of(photos, seed)
        sides.append({photo.patient for photo in among(photos, *split.validation)})
        assert not sides[-1] & {photo.patient for photo in among(photos, *split.train)}
    assert sides[0] == sides[1] == sides[2]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_class_and_source_trains_and_a_class_of_several_groups_validates(seed):
    sizes = [1, 1, 1, 2, 2, 2, 3, 3, 4, 5] * 3
    photos = [Photo(100 * n + i, f"c{n}") for n, size in enumerate(sizes) for i in range(size)]
    photos += [Photo(9000 + n, "c9", f"tiny {n}") for n in range(6)]
    split = split_of(photos, seed)
    assert len({photo.label for photo in among(photos, *split.train)}) == len(sizes)
    assert len(split.sources) == 7
    several = {f"c{n}" for n, size in enumerate(sizes) if size > 1}
    assert {photo.label for photo in among(photos, *split.validation)} == several


@pytest.mark.parametrize("seed", SEEDS)
def test_what_a_model_trained_on_stays_in_training_with_its_group(seed):
    old = album(30)
    trained = frozenset(photo.content for photo in old)
    photos = [*old, *album(30, frame=1), *album(2, 100)]
    split = split_of(photos, seed, trained=trained)
    assert scenes(photos, split.validation) == {100, 101}
    assert len(split.must_train) == 60
    with pytest.raises(DatasetError, match="no image left to validate on: the model"):
        split_of(photos[:-2], seed, trained=trained)


def test_a_held_out_domain_is_tested_whole_and_nothing_of_it_trains():
    night = album(40, 100, domain="night")
    night[0] = night[0]._replace(patient="Ann")
    leaks = [Photo(900, "b", patient="ann"), Photo(101, "a"), Photo(101, "a", frame=1)]
    photos = [*album(40), *night, *leaks, Photo(102, "?")]
    holdout = Holdout(LEAVE_ONE_OUT, ("night",))
    split = split_of(photos, 0, holdout, "?", semi_supervised=True)
    assert among(photos, split.test) == set(night)
    assert among(photos, split.left_out) == set(photos[80:])
    assert among(photos, *split.train, *split.validation) == set(album(40))
    larger, smaller = split.held_out["night"]
    assert sorted([*larger, *smaller]) == split.test.tolist()
    assert 0 < len(smaller) < len(larger)


def test_no_rule_of_selection_reads_a_marked_test_or_another_tests_patient():
    marked_tests = album(6, 300, domain="dusk", split="test")
    shared = [Photo(400, "a", "dusk", patient="Ann"), Photo(401, "a", "night", patient="Ann")]
    dusk = album(20, 200, domain="dusk")
    photos = [*album(20), *album(20, 100, domain="night"), *dusk, *marked_tests, *shared]
    split = split_of(photos, 0, Holdout(CHOSEN_DOMAINS, ("dusk", "night"), ("day",)))
    assert among(photos, *split.held_out["dusk"]) == set(dusk)
    assert len(split.tests["dusk"]) == 27


@pytest.mark.parametrize("seed", SEEDS)
def test_an_out_split_holds_no_label_that_the_ratio_drops(seed):
    photos = [*album(60), *album(6, 100, domain="night"), *album(6, 200, domain="dusk")]
    source = split_of(photos, seed, Holdout(LEAVE_ONE_OUT, ("dusk",)), label_ratio=0.3)
    both = Holdout(CHOSEN_DOMAINS, ("dusk", "night"), ("day",))
    _, smaller = split_of(photos, seed, both, label_ratio=0.3).held_out["night"]
    assert among(photos, smaller) <= among(photos, *source.labelled, *source.validation)


def test_a_patients_number_is_the_same_however_a_spreadsheet_saves_it():
    numbers = ["007", "7", "7.0", "70", "0", "00", "7.5"]
    photos = [Photo(scene, patient=number) for scene, number in enumerate(numbers)]
    groups = groups_of(index_of(photos)).numbers.tolist()
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 4, 4, 6]


def test_marks_are_obeyed_and_copies_of_scored_images_do_not_train():
    train, valid = album(20, split="Train"), album(4, 100, split="valid")
    test = album(6, 200, split="TEST")
    frames = [photo._replace(frame=1, split="train") for photo in (valid[0], test[0])]
    photos = [*train, *valid, *test, *frames]
    split = split_of(photos)
    parts = (*split.train, *split.validation, split.test, split.left_out)
    assert [among(photos, rows) for rows in parts] == [*map(set, (train, valid, test, frames))]
    drawn = split_of([*train, *test])
    assert sorted(np.concatenate([*drawn.train, *drawn.validation])) == list(range(20))
    assert (split.has_own_validation, drawn.has_own_validation) == (True, False)


def test_unlabelled_copies_of_validation_images_do_not_train():
    photos = [*album(60), *(Photo(scene, "?") for scene in range(80))]
    split = split_of(photos, unlabelled="?", semi_supervised=True)
    assert scenes(photos, split.train) == set(range(80)) - scenes(photos, split.validation)
    assert scenes(photos, split.validation) == scenes(photos, split_of(album(60)).validation)


def test_a_fixed_camera_tightens_the_threshold_and_flat_images_join_nothing():
    photos, background = album(80), Photo(999).thumbnail
    thumbnails = [background + 0.17 * (photo.thumbnail - 125) for photo in photos]
    thumbnails[1::2] = [np.full(256, level) for level in range(40)]
    groups = groups_of(index_of(photos, thumbnails))
    assert len(groups.keys) == 80
    assert "day/a (0.98)" in groups.warnings[0]
    assert "day/b" not in groups.warnings[0]


@pytest.mark.parametrize(("alike", "groups"), [(4, 37), (12, 40)])
def test_a_few_loosely_alike_images_are_a_shaken_burst_and_many_are_not(alike, groups):
    photos, background = [Photo(scene) for scene in range(40)], Photo(999).thumbnail
    thumbnails = [photo.thumbnail for photo in photos]
    thumbnails[:alike] = [background + 0.33 * (own - 125) for own in thumbnails[:alike]]
    found = groups_of(index_of(photos, thumbnails))
    assert (len(found.keys), found.warnings) == (groups, [])


def test_across_domains_only_a_picture_saved_anew_is_a_copy():
    photos = [*album(10), *album(3, domain="night", frame=1)]
    thumbnails = [photo.thumbnail for photo in photos]
    thumbnails[10:12] = thumbnails[0] + 0.4, thumbnails[1] * 0.7
    numbers = groups_of(index_of(photos, thumbnails)).numbers
    assert (numbers[10:] == numbers[:3]).tolist() == [True, False, False]


def test_frames_are_found_in_a_class_of_many_blocks():
    photos = [Photo(scene, frame=frame) for scene in range(1500) for frame in range(2)]
    numbers = groups_of(index_of(photos)).numbers
    assert len(set(numbers)) == 1500
    assert (numbers[::2] == numbers[1::2]).all()


def test_a_stored_split_reads_back_and_a_damaged_one_is_refused(tmp_path):
    photos = [*album(30), *album(5, 50, split="test"), *album(20, 100, domain="night"), Photo(100)]
    split = split_of(photos, 0, Holdout(LEAVE_ONE_OUT, ("night",)), label_ratio=0.5)
    write_split(tmp_path, index_of(photos), split)
    np.testing.assert_equal(vars(read_split(tmp_path, index_of(photos))), vars(split))
    file = tmp_path / "split.npz"
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DatasetError, match="missing or damaged"):
        read_split(tmp_path, index_of(photos))
