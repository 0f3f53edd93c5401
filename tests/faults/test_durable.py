"""Files and folders go into place whole."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from featcache.durable import is_vacant, placed_whole, replacing, write_whole
from featcache.errors import explained
from featcache.locks import locked


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def python(code, **options):
    """Without site packages, which makes it quick."""
    start = "import os; from pathlib import Path; from featcache.durable import *\n"
    source = Path(__file__).parents[2] / "featcache"
    package = (
        "import sys, types; sys.modules['featcache'] = types.ModuleType('featcache'); "
        f"sys.modules['featcache'].__path__ = [{str(source)!r}]\n"
    )
    return subprocess.run([sys.executable, "-S", "-c", package + start + code], **options)


def fill(folder, text="new"):
    with placed_whole(Path(folder)) as partial:
        (partial / "a.json").write_text(text)
        (partial / "b").write_text(text)


def test_what_a_killed_writer_left_is_cleared_by_the_next_write():
    Path("file").write_text("old")
    killed = python(
        "with replacing(Path('file')) as file, placed_whole(Path('folder')) as folder:\n"
        "    file.write_text('half'); (folder / 'a').touch(); os.kill(os.getpid(), 9)"
    )
    assert killed.returncode == -signal.SIGKILL
    assert (len(names()), Path("file").read_text(), Path("folder").exists()) == (3, "old", False)
    write_whole(Path("file"), b"new")
    fill("folder")
    assert names() == ["file", "folder"]


def test_a_living_writer_is_left_alone():
    with replacing(Path("file")) as partial:
        partial.write_text("slow")
        python("write_whole(Path('file'), b'quick')", check=True)
        assert Path("file").read_text() == "quick"
    assert Path("file").read_text() == "slow"


def test_another_machines_writer_is_left_alone_until_it_is_long_silent(monkeypatch):
    python("with replacing(Path('file')) as file: file.touch(); os.kill(os.getpid(), 9)")
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    write_whole(Path("file"), b"")
    assert len(names()) == 2
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    write_whole(Path("file"), b"")
    assert names() == ["file"]


def test_a_failed_write_keeps_the_earlier_file_and_names_the_real_path():
    def write_half(partial):
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("report.html").write_text("earlier")
    with pytest.raises(OSError, match="No space") as raised, replacing(Path("report.html")) as file:
        write_half(file)
    assert explained(raised.value).startswith("report.html: No space left on device. Free space")
    assert (names(), Path("report.html").read_text()) == (["report.html"], "earlier")

    with pytest.raises(FileNotFoundError) as raised, placed_whole(Path("out")) as folder:
        (folder / "absent" / "file").touch()
    assert raised.value.filename == "out/absent/file"


@pytest.mark.parametrize("name", ["x" * 255, "é" * 127, "line\nbreak", "[a]*"])
def test_any_name_that_the_file_system_takes_is_written(name):
    write_whole(Path(name), b"new")
    assert names() == [name]


def test_a_link_is_followed_and_permissions_are_kept():
    Path("real").touch(mode=0o600)
    Path("link").symlink_to("real")
    write_whole(Path("link"), b"new")
    assert Path("link").is_symlink()
    assert (Path("real").read_text(), Path("real").stat().st_mode & 0o777) == ("new", 0o600)


def test_a_link_in_a_cache_is_replaced_and_what_it_led_to_is_kept():
    Path("shared").write_text("another cache's")
    with locked(Path("cache")):
        Path("cache/manifest.json").symlink_to("../shared")
        write_whole(Path("cache/manifest.json"), b"new")
    assert Path("shared").read_text() == "another cache's"


def test_a_pipe_or_standard_output_is_written_into():
    code = "write_whole(Path('/dev/stdout'), b'new')"
    assert python(code, capture_output=True).stdout == b"new"
    Path("log").write_text("old ")
    with Path("log").open("a") as log:
        python(code, stdout=log)
    assert Path("log").read_text() == "old new"

    os.mkfifo("pipe")
    threading.Thread(target=write_whole, args=[Path("pipe"), b"new"]).start()
    assert Path("pipe").read_text() == "new"


def test_a_folder_may_be_empty_a_link_or_the_working_folder(monkeypatch):
    for name in ("empty", "real", "working"):
        Path(name).mkdir(mode=0o750)
    Path("link").symlink_to("real")
    fill("empty")
    fill("link")
    assert names("empty") == names("real") == ["a.json", "b"]
    assert Path("empty").stat().st_mode & 0o777 == 0o750

    monkeypatch.chdir("working")
    python("with placed_whole(Path()): os.kill(os.getpid(), 9)")
    assert names()
    assert is_vacant(Path())
    fill(".")
    assert names() == ["a.json", "b"]


def test_a_folder_that_was_filled_meanwhile_is_an_error():
    fill("out")
    with pytest.raises(OSError, match="not empty: 'out'"):
        fill("out", "other")
    assert (names(), Path("out/b").read_text()) == (["out"], "new")
