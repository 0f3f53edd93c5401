import dataclasses
import os
import signal
from contextlib import closing
from itertools import islice
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

from featcache.cache.build.dispatcher import on_cluster
from featcache.cache.build.passes import frozen_network
from featcache.cache.build.tasks import ShardTask
from featcache.cache.format.manifest import read_manifest
from featcache.errors import CacheError
from featcache.settings import BuildSettings
from featcache.stores.table import TableSpec
from featcache.views.parameters import VIEW
from tests.caches.files import values
from tests.caches.processes import Started, signal_self_at_shard, wait_until, warm_forkserver

DOMAINNET_TASKS = 2292


@pytest.fixture(scope="module", autouse=True)
def _quick_workers():
    warm_forkserver()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield


@pytest.fixture
def cluster():
    """Somebody's own cluster, with no workers yet."""
    environment = dict(os.environ)
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=0,
    ) as running:
        yield running
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


@pytest.fixture
def client(cluster):
    cluster.scale(1)
    with Client(cluster, set_as_default=False) as connected:
        connected.wait_for_workers(1)
        yield connected


@pytest.fixture
def idle_task(shared_cache):
    """A real task that finds nothing left to do."""
    return ShardTask(
        folder=shared_cache,
        format="zarr",
        identity=read_manifest(shared_cache).identity,
        weights_file=None,
        device="cpu",
        shard=0,
        missing={},
        stored_pixels=None,
        sources={},
        root=shared_cache,
        decoding="viewer",
        paths=[],
        hashes=np.zeros((0, 16), np.uint8),
        views=np.zeros((2, 0), VIEW),
    )


def dispatch(tasks, cluster):
    settings = BuildSettings(dataset="unused", scheduler=cluster.scheduler_address)
    return on_cluster(tasks, settings, lambda _: None)


@pytest.mark.slow
def test_a_local_cluster_builds_the_same_cache(dccl, large, large_values):
    result = dccl("cache", "build", "--json", workers=2, tune_last=1, **large).json
    alone = dccl("cache", "build", "--json", cache_dir="alone", tune_last=1, **large).json
    assert values(result["path"]) == values(alone["path"])
    assert values(result["path"]).items() > large_values.items()


@pytest.mark.slow
def test_a_scheduler_without_workers_says_so_and_waits(cluster, large, large_values):
    build = Started("cache", "build", "--json", scheduler=cluster.scheduler_address, **large)
    wait_until(lambda: build.has_said("has no workers"))
    cluster.scale(1)
    assert values(build.end().json["path"]) == large_values
    with Client(cluster, set_as_default=False) as client:
        (loads,) = client.run(lambda: frozen_network.cache_info().misses).values()
    assert loads == 1


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_a_worker_copies_the_rows_that_another_cache_has(build, dccl, cluster, shapes, tiny):
    build()
    (shapes / "blue/bar/000.png").rename(shapes / "red/bar/moved.png")
    flags = tiny | {"dataset": shapes, "views": 2, "scheduler": cluster.scheduler_address}
    result = dccl("cache", "build", "--json", **flags).json
    assert result["images_computed"] == 1
    assert values(result["path"]) == values(build(cache_dir="afresh"))


@pytest.mark.slow
def test_a_build_outlives_a_killed_worker(dccl, cluster, client, large, large_values):
    client.run(signal_self_at_shard, 3, signal.SIGKILL)
    (first,) = client.run(os.getpid).values()
    result = dccl("cache", "build", "--json", scheduler=cluster.scheduler_address, **large).json
    assert list(client.run(os.getpid).values()) != [first]
    assert values(result["path"]) == large_values
    assert not list(Path(result["path"]).rglob("*.partial"))


@pytest.mark.slow
def test_errors_of_workers_are_short_messages(dccl, cluster, client, large, idle_task):
    flags = large | {"device": "cuda:99", "scheduler": cluster.scheduler_address}
    error = dccl("cache", "build", fails=True, **flags).err
    assert error.splitlines()[-1].startswith("Error: --device cuda:99 is not there")

    with pytest.raises(CacheError, match="file system that all workers share"):
        next(dispatch([dataclasses.replace(idle_task, folder=Path("elsewhere"))], cluster))

    table = TableSpec("pooled", "ab" * 32, 1, (1,), "float16", 1)
    with pytest.raises(CacheError, match="A worker failed on shard 0: ValueError"):
        next(dispatch([dataclasses.replace(idle_task, missing={"pooled": table})], cluster))


def test_a_scheduler_that_goes_away_ends_the_build(cluster, large):
    build = Started("cache", "build", scheduler=cluster.scheduler_address, **large)
    wait_until(lambda: cluster.scheduler.tasks)
    cluster.close()
    outcome = build.end()
    assert outcome.code == 1
    assert "scheduler went away" in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_the_scheduler_holds_few_of_domainnets_tasks_at_a_time(cluster, idle_task):
    tasks = [dataclasses.replace(idle_task, shard=shard) for shard in range(DOMAINNET_TASKS)]
    with closing(dispatch(tasks, cluster)) as finished:
        held = [len(cluster.scheduler.tasks) for _ in islice(finished, 60)]
    assert len(held) == 60
    assert 1 < max(held) < 40
