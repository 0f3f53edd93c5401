"""File systems without `flock`, as some NFS and Lustre mounts are."""

import errno
import fcntl
import os
import re
import threading
import time
from pathlib import Path

import pytest

from featcache import locks
from featcache.errors import CacheError, busy
from featcache.locks import is_held, locked


@pytest.fixture(autouse=True)
def _no_flock(request, monkeypatch):
    code = getattr(request, "param", errno.ENOLCK)

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)


def leave_lock(folder, **holder):
    """As a process does that is killed."""
    with locked(folder):
        text = (folder / ".lock").read_text()
    for name, value in holder.items():
        text = re.sub(f"(?m)^{name}=.*$", f"{name}={value}", text)
    (folder / ".lock").write_text(text)
    return folder / ".lock"


@pytest.mark.parametrize("_no_flock", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], indirect=True)
def test_a_lock_is_held_and_given_back(tmp_path):
    with locked(tmp_path):
        assert is_held(tmp_path / ".lock")
    assert not is_held(tmp_path / ".lock")


@pytest.mark.slow
def test_a_living_holder_keeps_others_out_for_longer_than_a_lease(tmp_path):
    held, done = threading.Event(), threading.Event()

    def hold():
        with locked(tmp_path):
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    try:
        held.wait()
        time.sleep(0.6)
        with pytest.raises(CacheError, match=re.escape(f"remove {tmp_path / '.lock'}")):
            locked(tmp_path, busy(tmp_path))
        assert is_held(tmp_path / ".lock")
    finally:
        done.set()


def test_a_lock_of_a_dead_process_here_is_free_at_once(tmp_path, caplog):
    lock = leave_lock(tmp_path, pid=2**31 - 1)
    assert not is_held(lock)
    with caplog.at_level("INFO", "featcache"), locked(tmp_path, busy(tmp_path)):
        assert "Watching" not in caplog.text


@pytest.mark.slow
def test_a_build_works_and_a_run_that_was_killed_on_another_node_resumes(dccl, shapes, tiny, brief):
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, **tiny).json["path"]
    flags = brief | {"cache": cache, "test_domain": "red"}
    run = Path(dccl("train", "--json", **flags).json[0]["path"])
    (run / "result.json").unlink()

    lock = leave_lock(run, host="another-node")
    assert is_held(lock)
    os.utime(lock, (time.time() - 2,) * 2)
    assert dccl("status", "runs", "--json").json["counts"]["interrupted"] == 1
    dccl("train", **flags)
    assert dccl("status", "runs", "--json").json["counts"]["finished"] == 1
    assert "Removed" in dccl("cache", "remove", cache).out
    assert not Path(cache).exists()
