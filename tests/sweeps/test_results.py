"""What a sweep shows when its runs have finished. No job starts here."""

import json
import shutil
from pathlib import Path

import pytest

from tests.pictures import write_dataset
from tests.sweeps.pretend import pretend_finished

OVER_LR = "choose = true\nalgorithm = 'erm'\n[grid]\nlr = [5e-5, 1e-3]\n"
METHOD_WITH_AN_OPTION = """\
from dataclasses import dataclass
from trainer.methods import Erm

class Own(Erm):
    @dataclass(frozen=True)
    class Config:
        alpha: float = 1.0
"""


@pytest.fixture
def flags(shapes, tiny):
    return {"dataset": "shapes"} | tiny


def low_rate_validates_best(record):
    return (0.8, 0.25) if record["recipe"]["lr"] < 1e-4 else (0.7, 0.99)


@pytest.mark.slow
def test_a_search_chooses_on_each_domains_source_validation(dccl, flags, tmp_path):
    best = {"blue": 0.1, "green": 2, "red": 5}

    def scores(record):
        point = record["recipe"]["paper_lambda"], record["recipe"]["paper_beta"]
        return (0.8, 0.25) if point == (best[record["test_domain"]], 0.05) else (0.7, 0.99)

    pretend_finished("search", scores, **flags)
    chosen = dccl("sweep", "search", "--json", **flags).json["chosen"]
    assert [(won["test_domain"], won["label"], won["test"]) for won in chosen] == [
        (domain, f"paper_lambda={weight}, paper_beta=0.05", 0.25) for domain, weight in best.items()
    ]
    (table,) = dccl("report", "--json").json["tables"]
    assert [row["chosen"] for row in table["rows"] if row["chosen"]] == [
        {domain: f"lambda {weight}, beta 0.05" for domain, weight in best.items()}
    ]
    # With every run finished, nothing needs the cache.
    assert not (tmp_path / "caches").exists()
    record = json.loads(next(tmp_path.glob("runs/.jobs/*/job.json")).read_text())
    assert (record["format_version"], record["heading"]["algorithm"]) == (1, "dccl-paper")


def test_a_search_over_any_setting_shows_only_its_winners_test_scores(dccl, flags, sweep_file):
    path = sweep_file(OVER_LR)
    folders = pretend_finished(path, low_rate_validates_best, **flags)
    dccl("sweep", path, "--dry-run", **flags)
    assert "99.0" in dccl("report").out

    shown = dccl("sweep", path, **flags).out
    assert all(text in shown for text in ("lr 0.001 (validation)", "70.0", "25.0", "lr 5e-05;"))
    assert "99.0" not in shown + dccl("status").out
    for outcome in (dccl("sweep", path, "--json", **flags), dccl("status", "--json")):
        jobs = outcome.json["jobs"]
        assert {(job["candidate"], job["test_accuracy"]) for job in jobs} == {(True, None)}

    for folder in folders:
        shutil.move(folder, Path("moved", folder.name))
    (table,) = dccl("report", "moved", "--json").json["tables"]
    assert table["rows"][-1]["chosen"] == dict.fromkeys(("blue", "green", "red"), "ERM, lr 5e-05")
    assert "99.0" not in dccl("report", "moved").out


def test_a_sweep_that_is_no_search_shows_every_row_by_its_name(dccl, flags, sweep_file):
    path = sweep_file("[[variant]]\nname = 'slow'\n[[variant]]\nname = '[b]fast'\nlr = 1e-3")
    flags = flags | {"split": "domainbed"}  # whose table has the domains' columns alone
    pretend_finished(path, low_rate_validates_best, **flags)
    lines = [" ".join(line.split()) for line in dccl("sweep", path, **flags).out.splitlines()]
    assert {"slow 1 25.0 25.0 25.0 25.0", "[b]fast 1 99.0 99.0 99.0 99.0"} <= set(lines)


def test_rows_without_a_name_are_called_as_in_a_report(dccl, flags):
    pretend_finished("positives", seed=0, **flags)
    assert "CDC only, same-domain positives" in dccl("sweep", "positives", seed=0, **flags).out


def test_two_datasets_of_one_name_have_a_table_and_a_winner_each(dccl, tiny, sweep_file):
    for parent in "ab":
        write_dataset(Path(parent, "photos"))
    min(Path("b/photos/red").rglob("*.png")).unlink()
    path = sweep_file(f"test_domain = 'red'\n{OVER_LR}dataset = ['a/photos', 'b/photos']")

    def scores(record):
        is_a, is_low = record["source"].endswith("a/photos"), record["recipe"]["lr"] < 1e-4
        return 0.8 if is_a == is_low else 0.7, 0.25 if is_a else 0.75

    pretend_finished(path, scores, **tiny)
    chosen = dccl("sweep", path, "--json", **tiny).json["chosen"]
    assert [(won["dataset"], won["label"], won["test"]) for won in chosen] == [
        ("photos (a/photos)", "lr=5e-05", 0.25),
        ("photos (b/photos)", "lr=0.001", 0.75),
    ]
    first, second = dccl("sweep", path, **tiny).out.split("photos (b/photos), leave")
    assert all(text in first for text in ("photos (a/photos), leave", "25.0", "lr 5e-05."))
    assert all(text in second for text in ("75.0", "lr 0.001."))


def test_a_damaged_result_lets_nothing_win_and_fails_the_sweep(dccl, flags, sweep_file):
    path = sweep_file(f"test_domain = 'red'\n{OVER_LR}")
    damaged, _ = pretend_finished(path, **flags)
    (damaged / "result.json").write_text("{")
    outcome = dccl("sweep", path, "--json", fails=True, **flags)
    assert outcome.json["chosen"] == []
    assert "Remove it to train that run again" in outcome.err
    assert damaged.name in dccl("sweep", path, fails=True, **flags).out.split("Unreadable:")[1]


def test_a_search_may_be_over_a_methods_own_option(dccl, flags, sweep_file):
    Path("own.py").write_text(METHOD_WITH_AN_OPTION)
    path = sweep_file("choose = true\nalgorithm = 'own.py'\n[grid]\nalpha = [1.0, 0.5]")
    pretend_finished(
        path, lambda record: (record["recipe"]["alpha"], 1 - record["recipe"]["alpha"]), **flags
    )
    assert {won["label"] for won in dccl("sweep", path, "--json", **flags).json["chosen"]} == {
        "alpha=1"
    }
    (table,) = dccl("report", "--json").json["tables"]
    assert table["rows"][-1]["chosen"]["red"].endswith(", alpha 1")
