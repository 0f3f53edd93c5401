"""The command as users install and start it."""

import ast
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cli import demo
from cli.terminal import plain

ROOT = Path(__file__).parents[1]
FLOORS = ["featcache", "trainer", "cli"]


def modules_under(folder):
    return {
        path.relative_to(folder)
        for package in FLOORS
        for path in (folder / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.slow
def test_help_imports_nothing_heavy(command_line):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command_line("--help"), capture_output=True, text=True, env=environment)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "train" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "dask", "distributed", "PIL", "jinja2"}


@pytest.mark.slow
def test_an_installed_wheel_is_whole_and_trains_beside_the_users_own_modules(
    command_line, shared_cache, brief, tmp_path
):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in [*modules_under(ROOT), "pyproject.toml", "README.md"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", site, source], check=True)
    assert modules_under(site) == modules_under(ROOT)

    for name in ("trainer.py", "cli.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    _, *words = command_line("train", cache=shared_cache, test_domain="red", **brief)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([site / "bin" / "dccl", *words], check=True, env=environment)
    assert len(list(Path("runs").glob("*/result.json"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("floor", range(2))
def test_imports_only_run_down(floor):
    imported = set()
    for path in (ROOT / FLOORS[floor]).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
    assert imported & set(FLOORS) == set(FLOORS[: floor + 1])


def test_users_text_stays_text():
    assert plain("[red]a\x1b[2J\rb").plain == r"[red]a\x1b[2J\rb"


@pytest.mark.slow
def test_the_demo_builds_trains_and_suggests_commands_that_work(dccl, monkeypatch):
    monkeypatch.setitem(demo._TRAINING, "steps", 2)
    shown = dccl("demo").out
    assert "handwritten" in shown
    assert "anchors: cache" in shown
    suggested = [line for line in shown.splitlines() if line.startswith("  dccl")]
    assert len(suggested) == 4
    for line in suggested[:-1]:
        dccl(*shlex.split(line)[1:])
