"""Downloads from a loopback server, of miniature archives and parquet files."""

import hashlib
import io
import json
import os
import resource
import stat
import tarfile
import threading
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import filelock
import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from featcache import progress
from featcache.datasets.catalogue import CATALOGUE, Archives, RemoteFile
from featcache.datasets.downloads import download
from featcache.datasets.downloads.archives import unpack
from featcache.datasets.sources import find_dataset
from featcache.errors import DatasetError, DcclError
from tests.datasets import miniatures
from tests.datasets.miniatures import DOMAIN_NET, OFFICE_HOME, PACS, VLCS, encoded, noise, rows_of


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request takes its fault, if any, from `server.faults`."""

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        path = self.path.partition("?")[0]
        self.server.requests.append((path, start))
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = self.server.files.get(path)
        if isinstance(fault, int) or content is None or start >= len(content) > 0:
            self.send_error(fault or (404 if content is None else 416))
            return
        start = 0 if fault == "no ranges" else start
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : -100 if fault == "break off" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "home" / "data"


@pytest.fixture
def vlcs(tmp_path):
    """The members of a miniature VLCS archive."""
    return members(miniatures.folders(tmp_path / "source", VLCS.counts, ["bird", "car"]), "VLCS/")


def members(root, prefix=""):
    files = sorted(path for path in root.rglob("*") if path.is_file())
    return {prefix + file.relative_to(root).as_posix(): file.read_bytes() for file in files}


def tarred(members, mode="w:gz", link=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        if link:
            member = tarfile.TarInfo("VLCS/out")
            member.type, member.linkname = link, "../../../.."
            archive.addfile(member)
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(rows, **names):
    features = {
        column: {"names": labels, "_type": "ClassLabel"} for column, labels in names.items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), buffer)
    return buffer.getvalue()


def image_rows(domains, name="pic_001.jpg"):
    return [
        {"image": {"bytes": encoded(noise((domain, label))), "path": name}, "domain": domain}
        | {"label": label}
        for domain in domains
        for label in (0, 1)
    ]


def served(server, benchmark, *contents, checksum=None):
    """The benchmark, with its archives on the server."""
    server.files = {f"/{number}/": content for number, content in enumerate(contents)}
    files = tuple(RemoteFile(server.url + path, checksum) for path in server.files)
    return replace(benchmark, source=Archives(files))


def on_hub(benchmark, path):
    return f"/datasets/{benchmark.source.repository}/resolve/{benchmark.source.revision}/{path}"


def refusal(benchmark, data_dir, urls=()):
    """The message of a download that fails, and leaves nothing that looks like a dataset."""
    with pytest.raises(DatasetError, match="by hand") as failure:
        download(benchmark, data_dir, urls)
    assert find_dataset(benchmark.name, data_dir) is None
    assert [path.name for path in data_dir.parent.iterdir()] == ["data"]
    assert not list(data_dir.rglob("*.png"))
    return str(failure.value)


@pytest.mark.parametrize("pack", [tarred, zipped, lambda members: tarred(members, "w")])
def test_an_archive_is_checked_unpacked_and_fetched_only_once(server, data_dir, vlcs, pack):
    content = pack(vlcs)
    benchmark = served(server, VLCS, content, checksum=f"md5:{hashlib.md5(content).hexdigest()}")
    assert [download(benchmark, data_dir).fetched for _ in range(2)] == [True, False]
    assert members(data_dir / "VLCS", "VLCS/") == vlcs
    assert len(server.requests) == 1
    assert not (data_dir / ".downloads/VLCS").exists()


@pytest.mark.parametrize("make", [miniatures.camelyon17, miniatures.iwildcam])
def test_a_wilds_bundle_has_no_folder_around_it(server, data_dir, tmp_path, make):
    name, images = miniatures.LAYOUTS[make]
    bundle = tarred(members(make(tmp_path / "source"), "./"))
    listing, _ = download(served(server, CATALOGUE[name], bundle), data_dir)
    assert (listing.source, len(listing)) == (data_dir / CATALOGUE[name].folders[0], images)


def test_terra_incognita_comes_in_two_archives(server, data_dir, tmp_path):
    source = miniatures.camera_traps(tmp_path / "source")
    archives = [tarred(members(folder, f"{folder.name}/")) for folder in source.iterdir()]
    listing, _ = download(served(server, miniatures.TERRA, *archives), data_dir)
    assert rows_of(listing) == rows_of(miniatures.listed(source))


def test_pacs_is_held_to_its_checksum_and_keeps_its_bytes(server, data_dir):
    rows = image_rows(PACS.counts)
    [remote] = PACS.source.files
    content = server.files[on_hub(PACS, remote.address)] = parquet(rows, label=["horse", "dog"])
    assert "sha256 checksum" in refusal(PACS, data_dir)

    remote = replace(remote, checksum=f"sha256:{hashlib.sha256(content).hexdigest()}")
    listing, _ = download(replace(PACS, source=replace(PACS.source, files=(remote,))), data_dir)
    assert len(listing) == 8
    assert (data_dir / "PACS/sketch/dog/pic_001.jpg").read_bytes() == rows[-1]["image"]["bytes"]


def test_office_home_keeps_every_row_and_every_file_already_fetched(server, data_dir):
    paths = [on_hub(OFFICE_HOME, remote.address) for remote in OFFICE_HOME.source.files]
    for path, name in zip(paths, ["00001.jpg", "../../00001.jpg", None], strict=True):
        server.files[path] = parquet(image_rows(OFFICE_HOME.counts, name), label=["Bed", "TV"])
    server.faults = [None, None, 503]
    assert "503" in refusal(OFFICE_HOME, data_dir)
    listing, _ = download(OFFICE_HOME, data_dir)
    assert listing.domain_counts() == dict.fromkeys(OFFICE_HOME.counts, 6)
    assert [path for path, _ in server.requests] == [*paths, paths[-1]]


def test_domainnet_pools_the_files_that_the_hub_lists(server, data_dir):
    tree = [{"type": "file", "path": "README.md", "size": 1, "oid": "0"}]
    classes, domains = ["zebra", "The_Mona_Lisa"], sorted(DOMAIN_NET.counts)
    for split in ("train", "test"):
        rows = image_rows(range(6), None)
        for row in rows:
            row["image_path"] = f"{domains[row['domain']]}/{classes[row['label']]}/{split}.jpg"
        content, path = parquet(rows), f"data/{split}-00000.parquet"
        server.files[on_hub(DOMAIN_NET, path)] = content
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
        tree.append({"type": "file", "path": path, "size": len(content), "oid": "0", "lfs": lfs})
    assert "404" in refusal(DOMAIN_NET, data_dir)

    source = DOMAIN_NET.source
    api_path = f"/api/datasets/{source.repository}/tree/{source.revision}"
    server.files[api_path] = json.dumps(tree).encode()
    listing, _ = download(DOMAIN_NET, data_dir)
    assert len(listing) == 24
    assert rows_of(listing)[-1] == ("sketch/zebra/train.jpg", "sketch", "zebra")


@pytest.mark.slow
@pytest.mark.parametrize("second_try", [None, "no ranges", 416])
def test_a_download_that_breaks_off_goes_on_next_time(server, data_dir, vlcs, second_try):
    # Past the size of one buffer, so that something reaches the disk before the break.
    vlcs["VLCS/padding"] = os.urandom(huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE + 2_000_000)
    archive = zipped(vlcs)
    benchmark = served(server, VLCS, archive)
    server.faults = ["break off", 503]  # from version 1.20, the hub's client tries again at once
    assert "resumes from 10 MB" in refusal(benchmark, data_dir)
    server.faults, server.requests = [second_try], []

    totals, steps = {}, []

    def display(description, total, _unit):
        totals[description] = total
        return nullcontext(steps.append)

    with progress.shown_by(display):
        download(benchmark, data_dir)
    assert members(data_dir / "VLCS", "VLCS/") == vlcs
    assert server.requests[0][1] == huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE
    rest = len(archive) - huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE
    assert totals.get("Resuming") == (None if second_try else rest)


@pytest.mark.parametrize(("status", "cause"), [(403, "403 Forbidden"), (404, "404 Not Found")])
def test_a_refusing_server_is_named_with_the_cause(server, data_dir, status, cause):
    server.faults = [status]
    message = refusal(served(server, VLCS, b"secret"), data_dir)
    assert all(part in message for part in (f"{server.url}/0/", cause, str(data_dir / "VLCS")))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: b"\n<!DOCTYPE html><p>Quota exceeded", "web page"),
        (lambda _: b"", "not a whole"),
        (lambda vlcs: tarred(vlcs)[:-2000], "not a whole"),
        (lambda vlcs: tarred(vlcs)[:-8] + bytes(8), "not a whole"),
        (lambda vlcs: tarred(vlcs, "w")[: 20 * 1024], "not a whole"),
        (lambda vlcs: zipped(vlcs)[:-30], "not a whole"),
        (lambda _: parquet(image_rows("ab"))[:-30], "not a whole"),
        (lambda _: parquet(image_rows("ab")), "number 0 has no name"),
        (lambda _: parquet([{"text": "words"}]), "not a table of image"),
        (lambda _: parquet(image_rows([".."]), label=["a", "b"]), "no folder can be"),
        (lambda vlcs: tarred(vlcs, link=tarfile.SYMTYPE), "a link"),
        (lambda vlcs: tarred(vlcs, link=tarfile.LNKTYPE), "a link"),
        (lambda vlcs: tarred(vlcs, link=tarfile.FIFOTYPE), "'VLCS/out' is a special file"),
        (lambda vlcs: tarred(vlcs | {"../../x.png": b""}), "outside the destination"),
    ],
)
def test_a_spoilt_file_is_refused_and_fetched_afresh(server, data_dir, vlcs, spoil, cause):
    message = refusal(served(server, VLCS, spoil(vlcs)), data_dir)
    assert cause in message
    assert server.url in message
    assert len(download(served(server, VLCS, tarred(vlcs)), data_dir).listing) == 24


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (zipped, "../x.png"),
        (zipped, "..\\x.png"),
        (zipped, "VLCS/../../x.png"),
        (zipped, "{home}/x.png"),
        (tarred, "{home}/x.png"),
        (tarred, "..\\x.png"),
    ],
)
def test_no_member_lands_outside(tmp_path, pack, name):
    archive = miniatures.put(tmp_path, "archive", pack({name.format(home=tmp_path): b"member"}))
    unpack(archive, tmp_path / "unpacked", VLCS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive", "unpacked"]
    assert list(members(tmp_path / "unpacked").values()) == [b"member"]


def test_a_zip_from_windows_keeps_its_folders(tmp_path):
    archive = miniatures.put(tmp_path, "archive", zipped({"VLCS\\": b"", "VLCS\\a\\x.png": b"x"}))
    unpack(archive, tmp_path / "unpacked", VLCS)
    assert members(tmp_path / "unpacked") == {"VLCS/a/x.png": b"x"}


def test_a_link_in_a_zip_becomes_a_plain_file(tmp_path):
    link = zipfile.ZipInfo("out")
    link.external_attr = stat.S_IFLNK << 16
    unpack(miniatures.put(tmp_path, "archive", zipped({link: b".."})), tmp_path / "unpacked", VLCS)
    assert (tmp_path / "unpacked/out").read_bytes() == b".."


def test_a_python_without_the_tar_filter_keeps_the_download(server, data_dir, vlcs, monkeypatch):
    benchmark = served(server, VLCS, tarred(vlcs))
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "data_filter")
        with pytest.raises(DcclError, match=r"Python 3\.11\.4"):
            download(benchmark, data_dir)
    assert download(benchmark, data_dir).fetched
    assert len(server.requests) == 1


def test_another_dataset_is_not_put_in_its_place(server, data_dir, vlcs):
    assert "is not PACS" in refusal(served(server, PACS, tarred(vlcs)), data_dir)


def test_a_mirror_may_carry_its_checksum(server, data_dir, vlcs):
    content = server.files["/vlcs.zip"] = zipped(vlcs)
    url = f"{server.url}/vlcs.zip"
    assert "checksum is" in refusal(VLCS, data_dir, [f"{url}#sha256=00"])
    assert "#sha256=HEX" in refusal(VLCS, data_dir, [f"{url}#crc=00"])
    assert download(VLCS, data_dir, [f"{url}#sha256={hashlib.sha256(content).hexdigest()}"]).fetched


def test_the_users_own_files_are_never_replaced(server, data_dir, vlcs):
    notes = miniatures.put(data_dir, "VLCS/notes.txt", b"mine")
    with pytest.raises(DatasetError, match="holds other files"):
        download(served(server, VLCS, tarred(vlcs)), data_dir)
    assert notes.read_bytes() == b"mine"
    notes.unlink()
    assert download(served(server, VLCS, tarred(vlcs)), data_dir).fetched


def test_two_downloads_do_not_share_a_file(server, data_dir, vlcs):
    lock = miniatures.put(data_dir, ".downloads/VLCS.lock", b"")
    with filelock.FileLock(lock), pytest.raises(DatasetError, match="Another process"):
        download(served(server, VLCS, tarred(vlcs)), data_dir)


def test_the_command_downloads_into_the_data_folder(dccl, server, tmp_path, vlcs):
    url = f"{server.url}/vlcs.tar.gz"
    assert "404" in dccl("data", "download", "vlcs", url=url, fails=True).err
    server.files["/vlcs.tar.gz"] = tarred(vlcs)
    report = dccl("data", "download", "vlcs", "--json", url=url).json
    assert (report["path"], report["fetched"]) == (str(tmp_path / "data/VLCS"), True)
    assert "VLCS is already in" in dccl("data", "download", "VLCS", url=url).out


def test_a_full_disk_is_not_blamed_on_the_source(server, data_dir, vlcs):
    server.files["/vlcs.tar"] = tarred(vlcs)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(DatasetError, match=r"Cannot write .*home/data.*ulimit -f"):
            download(VLCS, data_dir, [f"{server.url}/vlcs.tar"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert download(VLCS, data_dir, [f"{server.url}/vlcs.tar"]).fetched
