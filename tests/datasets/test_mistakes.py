"""Ways to end up with other images than were meant."""

import shutil
from pathlib import Path

import pytest

from featcache.datasets.sources import find_dataset, list_dataset
from featcache.errors import DatasetError
from tests.pictures import write_dataset


def test_domains_that_are_split_again_are_not_taken_for_datasets(shapes, caplog):
    for domain in ("blue", "red"):
        for part in ("train", "test"):
            shutil.copytree(shapes / domain, Path("own", domain, part))
    with pytest.raises(DatasetError, match="split again"):
        list_dataset("own", Path("data"))
    list_dataset("own/blue", Path("data"))
    assert "sound like splits" in caplog.text


def test_a_known_name_that_hides_a_folder_says_so(caplog):
    for folder in ("digits", "data/Digits"):
        write_dataset(Path(folder), per_class=1)
    assert list_dataset("digits", Path("data")).source.name == "Digits"
    assert "give that path" in caplog.text


def test_an_empty_folder_is_not_the_benchmark():
    Path("data/PACS").mkdir(parents=True)
    assert find_dataset("PACS", Path("data")) is None
