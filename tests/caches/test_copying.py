import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import s3fs
from moto.server import ThreadedMotoServer
from werkzeug import Request, Response

from tests.caches.files import SHARD, edit_manifest, flip_a_bit, shard_stamps, stamps, values
from tests.caches.processes import Started, signal_self_at_shard


@pytest.fixture
def server():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    """A server on loopback with the bucket `lab`, and an environment that knows no other."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    system.mkdir("lab")
    yield system
    system.rm("lab", recursive=True)  # moto's servers share their buckets


@pytest.fixture
def copy(dccl):
    def run(source, destination):
        result = dccl("cache", "copy", source, destination, "--json").json
        return result["files_copied"], result["files_reused"]

    return run


@pytest.fixture
def refusal(dccl):
    return lambda source, destination: dccl("cache", "copy", source, destination, fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["zarr", "hdf5"])
def test_a_copy_trains_without_its_original_or_the_images(build, copy, train, shapes, format_name):
    original = build(format=format_name)
    expected = values(original)
    assert copy(original, "far/away [1]") == (10, 0)
    assert copy(original, f"file://{Path('far/away [1]').absolute()}") == (0, 10)
    shutil.rmtree(original)
    shutil.rmtree(shapes)
    assert values("far/away [1]") == expected
    assert train(use_cache=True, cache_dir="far").json[0]["anchors"] == "cache"


def test_a_killed_copy_is_unfinished_and_goes_on(dccl, cache, copy, train):
    first = partial(signal_self_at_shard, 4, signal.SIGKILL)
    assert Started("cache", "copy", cache, "copy", first=first).end().code == -signal.SIGKILL
    assert "is unfinished" in train(cache="copy", fails=True).err
    arrived = stamps("copy", "[!.m]*")
    assert copy(cache, "copy") == (10 - len(arrived), len(arrived))
    assert arrived.items() < stamps("copy").items()
    assert stamps("copy").keys() == stamps(cache).keys()
    assert values("copy") == values(cache)


def test_copying_again_repairs_a_copy(cache, copy):
    copy(cache, "copy")
    before = shard_stamps("copy")
    flip_a_bit(Path("copy") / SHARD)
    assert copy(cache, "copy") == (1, 9)
    assert {name for name, _ in shard_stamps("copy").items() - before.items()} == {SHARD}
    assert values("copy") == values(cache)


def test_damage_is_not_copied(dccl, cache, refusal):
    flip_a_bit(cache / SHARD)
    assert f"is damaged: {SHARD}" in refusal(cache, "copy")
    assert not (Path("copy") / SHARD).exists()
    assert not dccl("cache", "info", "copy", "--json").json["finished"]
    assert "is unfinished" in refusal("copy", "second")


@pytest.mark.slow
def test_nothing_else_is_overwritten(build, refusal, shapes):
    cache, other, bare = build(), build(views=1), build(pixels=False, cache_dir="bare")
    Path("file").write_text("mine")
    before = stamps(".")
    for destination in (other, shapes, "caches"):
        assert "holds something other than this cache" in refusal(cache, destination)
    assert "Not a directory" in refusal(cache, "file")
    assert "holds this cache with pixels" in refusal(bare, cache)
    assert "is no cache" in refusal(shapes, "copy")
    assert "Cannot use nosuch://place" in refusal(cache, "nosuch://place")
    assert stamps(".") == before
    assert not (shapes / ".lock").exists()


@pytest.mark.parametrize("where", ["file", "table"])
def test_names_in_a_manifest_never_lead_out_of_the_folder(cache, refusal, where):
    def lead_out(body):
        if where == "file":
            body["files"]["../escaped"] = body["files"]["views.npy"]
        else:
            body["tables"]["pooled"]["name"] = name = "../../escaped"
            body["shards"][name] = body["shards"].pop("pooled")
            header = body["files"].pop("tables/pooled.zarr/zarr.json")
            body["files"][f"tables/{name}.zarr/zarr.json"] = header

    shutil.copy(cache / "views.npy", "caches/escaped")
    shutil.copytree(cache / "tables/pooled.zarr", "caches/escaped.zarr")
    edit_manifest(cache, lead_out)
    assert "no intact manifest.json" in refusal(cache, "far/copy")
    assert not Path("far").exists()


@pytest.mark.slow
def test_a_cache_goes_to_s3_and_back(s3, cache, copy, refusal):
    assert copy(cache, "s3://lab/caches/shapes") == (10, 0)
    s3.rm("lab/caches/shapes/index.npz")
    s3.pipe_file(f"lab/caches/shapes/{SHARD}", bytes((cache / SHARD).stat().st_size))
    assert "is damaged" in refusal("s3://lab/caches/shapes", "back")
    assert copy(cache, "s3://lab/caches/shapes/") == (2, 8)
    assert sum(copy("s3://lab/caches/shapes", "back")) == 10
    assert values("back") == values(cache)

    s3.pipe_file("lab/thesis.pdf", b"mine")
    before = s3.find("lab")
    for destination in ("s3://lab", "s3://lab/caches", "s3://lab/thesis.pdf"):
        assert "holds something other than this cache" in refusal(cache, destination)
    assert "bucket does not exist" in refusal(cache, "s3://misspelt/shapes")
    assert "is no cache" in refusal("s3://lab/absent", "nothing")
    assert (s3.find("lab"), s3.ls("")) == (before, ["lab"])


def limited_to(prefix, app):
    """A policy on `lab/<prefix>*`, under which a missing file is forbidden too."""

    @Request.application
    def guarded(request):
        is_listing = request.path.rstrip("/") == "/lab" and request.method == "GET"
        key = request.args.get("prefix", "") if is_listing else request.path.removeprefix("/lab/")
        if key.startswith(prefix):
            response = Response.from_app(app, request.environ)
            if response.status_code != 404:
                return response
        return Response("<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>", 403)

    return guarded


@pytest.mark.slow
@pytest.mark.parametrize("destination", ["s3://lab/team", "s3://lab/team/caches/shapes"])
def test_a_key_that_is_limited_to_a_prefix_copies_within_it(
    s3, server, cache, copy, refusal, monkeypatch, destination
):
    with monkeypatch.context() as policy:
        policy.setattr(server._server, "app", limited_to("team/", server._server.app))
        assert copy(cache, destination) == (10, 0)
        assert copy(cache, destination) == (0, 10)
        assert copy(destination, "back") == (10, 0)
        assert "Cannot use s3://lab/others: Denied" in refusal(cache, "s3://lab/others")
    assert values("back") == values(cache)
