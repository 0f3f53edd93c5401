"""The catalogue, and the layouts in which its benchmarks are found."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.editions import edition
from featcache.datasets.index import PARTS
from featcache.datasets.indexer import changes, index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import find_dataset, list_dataset
from featcache.errors import DatasetError
from tests.datasets import miniatures
from tests.datasets.miniatures import LAYOUTS, folders, listed, put, rows_of
from trainer.config.objective import paper_settings


def parts_by_domain(listing):
    return {
        domain: {PARTS[part] for part in listing.parts[listing.domain_ids == number]}
        for number, domain in enumerate(listing.domains)
    }


@pytest.mark.parametrize(
    "benchmark", [it for it in CATALOGUE.values() if it.counts], ids=lambda it: it.name
)
def test_the_catalogues_counts_add_up(benchmark):
    assert sum(benchmark.counts.values()) == benchmark.images
    assert len(benchmark.counts) == benchmark.domains


def test_settings_follow_the_benchmark():
    assert paper_settings(None) == {}
    assert paper_settings("DomainNet")["steps"] == 15_000
    assert paper_settings("VLCS")["tolerance"] == 0.2


@pytest.mark.parametrize("make", LAYOUTS)
def test_each_layout_is_recognised_by_content_and_lists_again(tmp_path, make):
    listing = listed(make(tmp_path / "copy"))
    assert (listing.benchmark, len(listing)) == LAYOUTS[make]
    assert listing.decoding == ("plain" if listing.benchmark else "viewer")
    assert listing.name in ("copy", "pets")
    assert changes(index_dataset(listing), listed(listing.source)) == []


@pytest.mark.parametrize(
    ("name", "folder", "make"),
    [
        ("pacs", "PACS", miniatures.pacs),
        ("PACS", "kfold", miniatures.pacs),
        ("PACS", "pacs/images", miniatures.pacs),
        ("PACS", "PACS/kfold", miniatures.pacs),
        ("vlcs", "VLCS", miniatures.vlcs_numbered),
        ("office-home", "OfficeHomeDataset_10072016", miniatures.office_home_split),
        ("OfficeHome", "office_home_dg", miniatures.office_home_split),
        ("TerraIncognita", "terra_incognita", miniatures.camera_traps),
        ("DomainNet", "domain_net", miniatures.domain_net),
        ("DomainNet", "domainnet/images", miniatures.domain_net),
        ("camelyon17", "camelyon17_v1.0", miniatures.camelyon17),
        ("iwildcam", "iwildcam_v2.0", miniatures.iwildcam),
    ],
)
def test_a_name_finds_the_usual_folders(tmp_path, name, folder, make):
    make(tmp_path / folder)
    listing = list_dataset(name, tmp_path)
    assert listing.name == listing.benchmark
    assert listing.name.lower() == name.lower().replace("-", "")
    assert rows_of(listed(listing.source)) == rows_of(listing)


def test_any_folder_under_the_data_folder_has_a_name(tmp_path):
    assert find_dataset("PETS", tmp_path) is None
    folders(tmp_path / "pets")
    assert find_dataset("PETS", tmp_path).samefile(tmp_path / "pets")


def test_an_absent_benchmark_gives_the_place_and_the_command(tmp_path):
    data_dir = tmp_path / "my data; $HOME"
    with pytest.raises(DatasetError, match="office_home") as refusal:
        list_dataset("officehome", data_dir)
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command == ["dccl", "data", "download", "OfficeHome", "--data-dir", str(data_dir)]


def test_an_unknown_name_gives_the_known_ones(tmp_path):
    with pytest.raises(DatasetError, match=r"'PAKS'.*PACS, VLCS"):
        list_dataset("PAKS", tmp_path)


def test_other_counts_are_given_by_domain(tmp_path, caplog):
    folders(tmp_path, ["cartoon", "photo", "sketch"], miniatures.PACS.class_names, images=1)
    assert listed(tmp_path).benchmark == "PACS"
    assert "art_painting: expected 2,048, found 0" in caplog.text
    assert "sketch: expected 3,929, found 7" in caplog.text


def test_a_whole_copy_takes_the_benchmarks_name(tmp_path, caplog):
    for domain, count in miniatures.PACS.counts.items():
        images = [put(tmp_path, f"{domain}/{name}/0.jpg") for name in ("dog", "horse")]
        for number in range(2, count):
            images[0].with_stem(str(number)).hardlink_to(images[0])
    assert listed(tmp_path).name == "PACS"
    assert not caplog.text


def test_one_whole_domain_is_scored_without_a_warning(tmp_path, caplog):
    folders(tmp_path, ["photo"], miniatures.PACS.class_names, images=1)
    first = tmp_path / "photo/dog/0.png"
    for number in range(7, miniatures.PACS.counts["photo"]):
        first.with_stem(str(number)).hardlink_to(first)
    assert listed(tmp_path / "photo", use=Use.SCORE).benchmark == "PACS"
    assert not caplog.text

    first.unlink()
    listed(tmp_path / "photo", use=Use.SCORE)
    assert "photo: expected 1,670, found 1,669" in caplog.text


def test_both_editions_of_terra_incognita_are_whole(tmp_path):
    listing = listed(miniatures.camera_traps(tmp_path))

    def with_counts(*counts):
        domain_ids = np.repeat(range(4), counts)
        return replace(listing, paths=[""] * len(domain_ids), domain_ids=domain_ids)

    assert edition(with_counts(4879, 9767, 4020, 6122)) == "published"
    assert edition(with_counts(4741, 9736, 3970, 5883)) == "later"
    assert edition(with_counts(4878, 9768, 4020, 6122)) is None


@pytest.mark.parametrize(
    ("domains", "classes"),
    [
        (["field", "studio"], ["dog", "horse"]),
        (["photo", "sketch"], ["dog", "horse"]),
        (["clipart", "sketch"], ["car", "train"]),
        (miniatures.PACS.counts, ["liver", "lung"]),
    ],
)
def test_a_shared_name_does_not_make_a_benchmark(tmp_path, caplog, domains, classes):
    folders(tmp_path / "PACS", domains, classes)
    listing = list_dataset("PACS", tmp_path)
    assert (listing.benchmark, listing.decoding) == (None, "viewer")
    assert "does not get PACS's settings" in caplog.text


def test_vlcs_pools_full_and_test_under_the_usual_names(tmp_path):
    listing = listed(miniatures.vlcs_numbered(tmp_path))
    assert listing.domains == ("Caltech101", "LabelMe", "SUN09", "VOC2007")
    assert rows_of(listing)[-3:] == [
        (f"PASCAL/{path}.jpg", "VOC2007", "dog") for path in ("full/3/0", "full/3/1", "test/3/2")
    ]


def test_office_home_has_one_spelling_of_its_domains(tmp_path):
    listing = listed(miniatures.office_home_split(tmp_path))
    assert listing.domains == ("Art", "Clipart", "Product", "Real World")
    assert listing.classes == ("Alarm_Clock", "Bed")


def test_camera_traps_keep_the_benchmarks_locations_and_classes(tmp_path):
    listing = listed(miniatures.camera_traps(tmp_path))
    assert listing.domains == tuple(miniatures.TERRA.counts)
    twice = [label for path, _, label in rows_of(listing) if path.endswith("/38-1-0.jpg")]
    assert twice == list(listing.classes) == ["bobcat", "rabbit"]


@pytest.mark.parametrize(
    ("images", "lists"), [(".", "."), (".", "splits"), ("images", "../splits")]
)
def test_domainnets_lists_leave_out_the_duplicates(tmp_path, images, lists):
    miniatures.domain_net(tmp_path / images, lists)
    listing = listed(tmp_path)
    assert not [path for path in listing.paths if path.endswith("3.png")]
    assert rows_of(listing)[0] == ("clipart/train/0.png", "clipart", "train")


def test_half_of_domainnets_lists_drop_no_image(tmp_path, caplog):
    miniatures.domain_net(tmp_path)
    (tmp_path / "real_test.txt").unlink()
    (tmp_path / "sketch/zebra/0.png").unlink()
    counts = listed(tmp_path).domain_counts()
    assert (counts["clipart"], counts["real"], counts["sketch"]) == (6, 8, 5)
    assert "real_test.txt" in caplog.text
    assert "sketch/zebra/0.png" in caplog.text


def test_camelyon17_holds_out_two_hospitals_whatever_split_says(tmp_path):
    listing = listed(miniatures.camelyon17(tmp_path))
    sources = {f"hospital_{center}": {"train", "id_val"} for center in (0, 3, 4)}
    assert parts_by_domain(listing) == sources | {"hospital_1": {"val"}, "hospital_2": {"test"}}
    patch = "patches/patient_004_node_4/patch_patient_004_node_4_x_0_y_1.png"
    assert rows_of(listing)[3] == (patch, "hospital_0", "tumor")
    assert rows_of(listed(tmp_path / "metadata.csv")) == rows_of(listing)


def test_iwildcam_keeps_its_split_and_orders_ids_as_numbers(tmp_path):
    listing = listed(miniatures.iwildcam(tmp_path))
    assert listing.classes == ("0", "2", "10")
    assert listing.domains[-1] == "camera_010"
    assert [PARTS[part] for part in listing.parts] == [
        path.removeprefix("train/").split("-")[0] for path in listing.paths
    ]


@pytest.mark.parametrize("line", ["31,004,4,1", "31,004,4,0,0,7,0,0,0"])
def test_damaged_metadata_names_its_line(tmp_path, line):
    with (miniatures.camelyon17(tmp_path) / "metadata.csv").open("a") as file:
        file.write(line)
    with pytest.raises(DatasetError, match=r"metadata\.csv, line 32"):
        listed(tmp_path)
