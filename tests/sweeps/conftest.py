import pytest


@pytest.fixture(autouse=True)
def _own_service_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DCCL_SERVICE", str(tmp_path / "service"))


@pytest.fixture
def sweep_file(tmp_path):
    def write(text):
        path = tmp_path / "sweep.toml"
        path.write_text(text)
        return path

    return write


@pytest.fixture
def endless(shared_cache, brief):
    """The flags of one run that goes on until it is stopped."""
    long = {"steps": 10**6, "eval_every": 5, "algorithm": "erm", "test_domain": "red"}
    return brief | long | {"cache": shared_cache}
