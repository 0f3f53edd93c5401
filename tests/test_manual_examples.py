"""The manual's examples run as they are written, on a tiny "PACS" and with a tiny network."""

import glob
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import as_flags
from tests.manual import PAGES, ROOT, blocks, commands, name_of
from tests.pictures import write_dataset
from tests.sweeps.pretend import carry_out_here
from trainer.recipe import RECIPE_DEFAULTS

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs"
NETWORK = ("backbone", "weights", "image_size")


@pytest.fixture(autouse=True)
def _tiny_pacs_and_short_runs(monkeypatch):
    pacs = write_dataset(Path("data/PACS"))
    for colour, domain in {"blue": "photo", "green": "cartoon", "red": "sketch"}.items():
        (pacs / colour).rename(pacs / domain)
    for name in ("photos", "other_photos"):
        shutil.copytree(pacs, name)
    shutil.copytree(pacs / "photo" / "bar", "new_photos")
    shutil.copytree(pacs / "sketch" / "bar", "new_site")
    for name, value in {"steps": 2, "eval_every": 1, "batch_size": 4}.items():
        monkeypatch.setitem(RECIPE_DEFAULTS, name, value)


@pytest.fixture
def network(tiny):
    return {name: tiny[name] for name in NETWORK}


@pytest.fixture
def cache(dccl, network):
    return dccl("cache", "build", "--json", dataset="PACS", views=2, **network).json["path"]


@pytest.fixture
def follow(dccl, network):
    """Runs a page's commands in order. Other keywords fill its placeholders, such as RUN."""

    def run(page, *, skipping=None, held_out=None, **placeholders):
        lines = [" ".join(words) for words in commands(page)]
        lines = [line for line in lines if not (skipping and re.search(skipping, line))]
        assert lines
        for line in lines:
            if line.startswith(("cache build", "train", "probe")):
                line = re.sub(r" --(backbone|image-size) \S+", "", line)
                line = re.sub(r"--epochs \d+", "--epochs 1", line)
                line = " ".join([line, *as_flags(network)])
            if held_out and line.startswith("train") and "--test-domain" not in line:
                line += f" --test-domain {held_out}"
            words = [placeholders.get(word, word) for word in line.split()]
            dccl(*(found for word in words for found in glob.glob(word) or [word]))  # noqa: PTH207

    return run


def finished_runs():
    return [json.loads(path.read_text()) for path in Path("runs").rglob("result.json")]


def test_every_example_has_a_test():
    """tests/caches/test_format.py, tests/models and tests/reports/test_claims.py run the rest."""
    found = {
        (name_of(page), language): len(blocks(page, language))
        for page in PAGES
        for language in ("python", "toml")
        if blocks(page, language)
    }
    del found["docs/cache-format.md", "python"]
    assert found == {
        ("docs/caches.md", "python"): 1,
        ("docs/claims.md", "python"): 1,
        ("docs/claims.md", "toml"): 1,
        ("docs/extending.md", "python"): 3,
        ("docs/models.md", "python"): 6,
        ("docs/sweeps.md", "toml"): 2,
        ("docs/training.md", "toml"): 1,
    }


def test_the_readme(follow):
    follow(ROOT / "README.md")
    assert sorted(run["algorithm"] for run in finished_runs()) == ["dccl"] * 3 + ["probe"]
    assert "DCCL" in Path("report.html").read_text()


def test_datasets(follow):
    follow(DOCS / "datasets.md", skipping="download")
    assert Path("sheet.png").is_file()


def test_caches_and_a_loop_of_ones_own(follow):
    follow(DOCS / "caches.md", skipping="--workers|--scheduler")
    (built,) = Path("caches").glob("PACS-*")
    built.rename("caches/pacs")
    (program,) = blocks(DOCS / "caches.md", "python")
    exec(program, names := {})
    assert len(names["embedding"]) == 18
    assert len(names["drift"]) == len(names["maps"])


def test_probes_and_teachers(follow):
    follow(DOCS / "teachers.md")
    taught = [run for run in finished_runs() if run["algorithm"] == "swad"]
    assert len(taught) == 3
    assert all(run["recipe"]["model_labelled"] for run in taught)


def test_training_and_its_reports(follow, cache):
    (config,) = blocks(DOCS / "training.md", "toml")
    Path("run.toml").write_text(config)
    follow(DOCS / "training.md", held_out="sketch", skipping="^rerun")
    run = min(Path("runs").iterdir())
    follow(DOCS / "training.md", skipping="^train", RUN=str(run))
    assert Path("reruns", run.name, "result.json").is_file()
    configured = [run["recipe"] for run in finished_runs() if run["seed"] == 2]
    assert [(recipe["gt"], recipe["label_ratio"]) for recipe in configured] == [(False, 0.1)]

    follow(DOCS / "reports.md")
    assert all(Path(name).is_file() for name in ("report.html", "tables.tex", "curves.pdf"))


def test_models_and_analyses(dccl, follow, cache):
    first, second = (
        dccl("train", "--json", cache=cache, test_domain="sketch", lr=lr).json[0]["path"]
        for lr in (1e-4, 1e-5)
    )
    # tests/models/test_own_photos.py exports to ONNX, which is slow.
    follow(DOCS / "models.md", skipping="--onnx", RUN=first, RUN1=first, RUN2=second)
    follow(DOCS / "analyses.md", RUN=first, CACHE=cache)
    assert all(Path(name).exists() for name in ("mistakes.csv", "soup", "tsne.pdf", "cam.png"))


def test_a_method_file_trains_from_the_command_and_from_python(follow, cache):
    method, program, _ = blocks(DOCS / "extending.md", "python")
    Path("centres.py").write_text(method)
    follow(DOCS / "extending.md", held_out="sketch")
    shutil.rmtree("runs")
    exec(program, {})
    assert [run["recipe"]["gamma"] for run in finished_runs()] == [0.5] * 3


def test_the_subclass_trains_with_dccls_terms_and_its_own(dccl, cache):
    Path("consistent.py").write_text(blocks(DOCS / "extending.md", "python")[-1])
    flags = {"cache": cache, "test_domain": "sketch", "w_gt": 0.5, "set": "w_gap=2"}
    (result,) = dccl("train", "--json", algorithm="consistent.py", **flags).json
    assert (result["recipe"]["w_gap"], result["recipe"]["w_gt"]) == (2, 0.5)
    first_line = Path(result["path"], "metrics.jsonl").read_text().splitlines()[0]
    losses = json.loads(first_line)["losses"]
    assert losses.keys() == {"ce", "cdc", "pma", "gt", "gap"}
    assert losses["gap"] > 0


@pytest.mark.parametrize(("number", "runs"), [(0, 4), (1, 2)])
def test_sweep_files(tiny, network, number, runs):
    def tiny_teacher(_):
        return "\n".join(
            f"teacher_{name} = {json.dumps(value, default=str)}" for name, value in network.items()
        )

    text = blocks(DOCS / "sweeps.md", "toml")[number]
    Path("sweep.toml").write_text(re.sub(r"teacher_backbone = .*", tiny_teacher, text))
    carry_out_here("sweep.toml", test_domain="sketch", seed=0, **tiny)
    assert len(finished_runs()) == runs
