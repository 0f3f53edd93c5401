"""Ways to end up with other images than were meant."""

from pathlib import Path

from featcache.datasets.sources import find_dataset, list_dataset
from tests.pictures import write_dataset


def test_a_known_name_that_hides_a_folder_says_so(caplog):
    for folder in ("digits", "data/Digits"):
        write_dataset(Path(folder), per_class=1)
    assert list_dataset("digits", Path("data")).source.name == "Digits"
    assert "give that path" in caplog.text


def test_an_empty_folder_is_not_the_benchmark():
    Path("data/PACS").mkdir(parents=True)
    assert find_dataset("PACS", Path("data")) is None
