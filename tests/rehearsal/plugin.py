"""Where the tests marked `cuda` run.

With a GPU they run on it. Without one, `pytest --rehearse` runs them on a pretended GPU, and
test_rehearsal.py starts that. Those marked `cuda(needs="streams")`, and the like, skip instead.
"""

import pytest
import torch

BEYOND_A_REHEARSAL = ("streams", "cuDNN", "Inductor", "memory")


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse", action="store_true", help="run the cuda tests on a pretended GPU"
    )


def pytest_configure(config):
    if config.option.rehearse:
        from tests.rehearsal.pretend import driver

        config.option.markexpr = "cuda"
        driver.install()


def pytest_ignore_collect(collection_path, config):
    """Other tests import libraries that a machine with a GPU may lack, and that take seconds."""
    if config.option.markexpr == "cuda" and collection_path.match("test_*.py"):
        return "mark.cuda" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "cuda" or torch.cuda.is_available():
        return
    rehearsed = {item for item in items if item.get_closest_marker("cuda") and not _need(item)}
    config.hook.pytest_deselected(items=list(rehearsed))
    items[:] = [item for item in items if item not in rehearsed]


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    need, has_device = _need(item), torch.cuda.is_available()
    if need and (item.config.option.rehearse or not has_device):
        pytest.skip(f"needs a real GPU, for {need}")
    if not has_device:
        pytest.skip("needs a GPU, or --rehearse")


def pytest_terminal_summary(terminalreporter, config):
    if config.option.rehearse:
        terminalreporter.write_line("This was a rehearsal on the CPU, not a GPU run.")


def _need(item):
    need = item.get_closest_marker("cuda").kwargs.get("needs")
    if need not in (None, *BEYOND_A_REHEARSAL):
        raise pytest.UsageError(f"{item.nodeid}: `needs` must be one of {BEYOND_A_REHEARSAL}.")
    return need
