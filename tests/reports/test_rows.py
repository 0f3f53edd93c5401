"""Titles, `--rows`, soups, and plots of a swept setting."""

import json
import shutil
from pathlib import Path

import pytest

from tests.reports.test_formats import AWKWARD, Page
from trainer.reports.curves import sensitivity_plot
from trainer.reports.formats.pdf import draw
from trainer.reports.inventory import runs_under
from trainer.reports.report import build_report
from trainer.runs.folder import RunFolder
from trainer.runs.row_name import RowName

SAMPLES = Path(__file__).parents[1] / "models" / "samples"


def labels(dccl, *words, **flags):
    (table,) = dccl("report", "--json", *words, **flags).json["tables"]
    return [row["label"] for row in table["rows"]]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_title_hides_no_edit_of_its_method(dccl, runs):
    for algorithm, lr in [("mine@aaaaaa", None), ("mine@bbbbbb", 0.1)]:
        edit(runs.finished(lr=lr) / "result.json", algorithm=algorithm, title="Mine")
    assert labels(dccl) == ["Mine, mine@aaaaaa", "Mine, mine@bbbbbb, lr 0.1"]
    assert labels(dccl, rows="mine@bbbbbb") == ["Mine"]
    assert len(labels(dccl, rows="mine.py")) == 2


def test_a_name_hides_only_what_its_variant_set(dccl, runs):
    def name(text, **changes):
        RowName(text, ("lr",)).write(RunFolder(runs.finished(**changes)))

    name("fast", lr=0.1)
    name("long", steps=9, gt=False)
    assert labels(dccl) == ["long, 9 steps, no gt", "fast"]
    name("fast", lr=0.2)
    assert labels(dccl, rows="fast") == ["fast, lr 0.1", "fast, lr 0.2"]


def test_a_damaged_name_costs_no_run(dccl, runs):
    (runs.finished() / "row.json").write_text('{"format_version": 1, "name": 3}')
    assert labels(dccl) == ["DCCL"]
    assert "counts without its name" in dccl("report").out


def test_rows_are_picked_and_ordered_and_alone_decide_the_caption(dccl, runs):
    runs.row(algorithm="erm", steps=9)
    runs.row(steps=9)
    runs.row(algorithm="swad", seed=1)
    assert labels(dccl, rows="swad,ERM, 9 steps") == ["SWAD", "ERM, 9 steps"]
    out = dccl("report", "--rows", "DCCL", "--rows", "ERM", against="ERM, 9 steps").out
    assert [line.split()[0] for line in out.splitlines() if "50.0" in line] == ["DCCL", "ERM"]
    assert "9 steps" in " ".join(out.split("method")[0].split())
    assert not any(word in out for word in ("SWAD", "Missing"))
    error = dccl("report", rows="ERM,SWAT", fails=True).err
    assert "no row is called 'SWAT'" in error
    assert "  DCCL, 9 steps" in error


def test_picking_a_candidate_shows_no_held_out_score(dccl, runs):
    for value in (1, 5):
        runs.finished(accuracy=0.987, algorithm="dccl-paper", paper_lambda=value)
    assert "98.7" not in dccl("report", rows="DCCL as printed, lambda 1").out


@pytest.fixture
def soup():
    def write(members, accuracy=0.5, **changes):
        record = RunFolder(members[0]).read_result()
        keys = json.loads((SAMPLES / "soup" / "soup.json").read_text())
        entries = [{"path": f"moved/{member.name}"} for member in members]
        own = {"algorithm": "soup", "runs": entries, "test_accuracy": accuracy}
        folder = RunFolder(Path("runs", f"soup-{len(list(Path('runs').iterdir()))}"))
        folder.write_soup(
            keys | {key: record[key] for key in keys if key in record} | own | changes
        )
        return folder.path

    return write


def test_soups_of_the_same_rows_share_a_row_by_their_kind(runs, rows, soup):
    for domain in ("blue", "green", "red"):
        members = [runs.finished(domain, algorithm="erm", lr=lr) for lr in (0.1, 0.2)]
        soup(members, 0.75)
        soup(members[::-1] if domain == "red" else members, 0.25, kind="uniform")
    soup(members, algorithm="ensemble")
    soup(members[:1], kind="towards-start")
    found = {label: row["summary"]["mean"] for label, row in rows().items()}
    assert list(found)[:2] == ["ERM, lr 0.1", "ERM, lr 0.2"]
    assert {label: mean and mean["mean"] for label, mean in list(found.items())[2:]} == {
        "Greedy soup of 2 ERM runs": 0.75,
        "Uniform soup of 2 ERM runs": 0.25,
        "Greedy ensemble of 2 ERM runs": None,
        "WiSE-FT of ERM, lr 0.1": None,
    }


def test_soups_of_other_runs_are_not_pooled(runs, rows, soup):
    for domain, rates in {"blue": (0.1, 0.2), "red": (0.1, 0.3)}.items():
        soup([runs.finished(domain, lr=lr) for lr in rates])
    assert [len(row["runs"]) for label, row in rows().items() if "soup" in label] == [1, 1]


@pytest.mark.parametrize("name", ["soup", "first_soup", "ensemble"])
def test_a_released_soup_has_a_row_without_its_runs(dccl, name):
    (table,) = dccl("report", SAMPLES / name, "--json").json["tables"]
    (row,) = table["rows"]
    assert row["domains"]["red"]["mean"] == RunFolder(SAMPLES / name).read_soup()["test_accuracy"]
    assert "members not found" in dccl("report", SAMPLES / name, format="html").out


def test_a_damaged_soup_spoils_nothing(dccl, runs, soup):
    edit(soup([runs.finished()]) / "soup.json", runs=[3])
    assert labels(dccl) == ["DCCL"]
    assert "Make the soup again" in dccl("report").out


@pytest.mark.slow
def test_a_real_soup_stands_beside_its_runs_after_a_move(dccl, shared_cache, brief):
    flags = brief | {"cache": shared_cache, "algorithm": "erm", "test_domain": "red"}
    paths = [dccl("train", "--json", lr=lr, **flags).json[0]["path"] for lr in (1e-3, 1e-4)]
    made = dccl("soup", *paths, "--json", out="runs/soup").json
    shutil.move("runs", "moved")
    (table,) = dccl("report", "moved", "--json", metric="balanced-accuracy").json["tables"]
    row = table["rows"][-1]
    assert row["label"] == "Greedy soup of 2 ERM runs"
    assert row["domains"]["red"]["mean"] == made["test_balanced_accuracy"]


def test_a_swept_setting_is_plotted_by_validation_over_shared_seeds(dccl, runs):
    for decay, validation in {0: 0.5, 0.01: 0.7, 1: 0.6}.items():
        for seed in (0, 1):
            score = validation + seed / 10
            folder = runs.finished(weight_decay=decay, seed=seed, val_accuracy=score)
            RowName(f"{AWKWARD[0]}, weight_decay={decay}").write(RunFolder(folder))
    runs.finished(weight_decay=1, seed=2, val_accuracy=0)
    runs.finished("blue", weight_decay=1)
    runs.finished(algorithm="erm", weight_decay=0.5)
    (table,) = build_report(runs_under(Path("runs"))).tables
    (swept,) = table.sensitivities
    (axes,) = draw("shapes", *sensitivity_plot(table, swept)).axes
    assert (axes.get_title(), axes.get_xlabel()) == ("red", "weight_decay (log scale)")
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "0.01", "1"]
    (line,) = axes.lines
    assert list(line.get_ydata()) == pytest.approx([55, 75, 65])

    page = Page(dccl("report", format="html").out.split("Sensitivity")[1].split("Convergence")[0])
    assert {AWKWARD[0], "0.01"} <= set(page.texts)
    assert (len(page.all("circle")), page.all("b")) == (3, [])
