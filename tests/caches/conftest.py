import shutil
from pathlib import Path

import pytest

from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from tests.caches.files import values
from tests.pictures import write_dataset


@pytest.fixture
def build(dccl, shapes, tiny):
    """Builds a cache of `shapes` with the real command, and gives its folder."""

    def run(**flags):
        flags = tiny | {"dataset": shapes, "views": 2} | flags
        return Path(dccl("cache", "build", "--json", **flags).json["path"])

    return run


@pytest.fixture
def cache(shared_cache):
    """A copy of the shared cache, in `caches`, which the test may harm."""
    return Path(shutil.copytree(shared_cache, Path("caches") / shared_cache.name))


@pytest.fixture
def train(dccl, brief):
    """One step with one domain held out."""
    flags = brief | {"steps": 1, "eval_every": 1, "test_domain": "red"}
    return lambda **changes: dccl("train", "--json", **flags | changes)


@pytest.fixture(scope="session")
def large(tmp_path_factory, tiny):
    """The flags of a build of four tables of two shards each."""
    dataset = write_dataset(tmp_path_factory.mktemp("large") / "shapes", per_class=30)
    return tiny | {"dataset": dataset, "views": 2, "image_size": 16}


@pytest.fixture(scope="session")
def large_values(tmp_path_factory, large):
    """What that build gives when nothing disturbs it."""
    settings = BuildSettings(cache_dir=tmp_path_factory.mktemp("undisturbed"), **large)
    return values(build_cache(settings).path)
