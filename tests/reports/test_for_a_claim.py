"""What a table must show, or say, before a claim rests on it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.reports.test_formats import AWKWARD
from tests.reports.test_rows import edit, labels
from trainer.runs.folder import RunFolder
from trainer.runs.row_name import RowName


def plotted(dccl):
    (table,) = dccl("report", "--json").json["tables"]
    return [(point["setting"], point["value"]) for point in table["sensitivity"]]


def test_the_row_to_compare_with_joins_the_picked_ones(dccl, runs):
    for algorithm, lr in [("erm", None), ("erm", 0.1), ("swad", None), ("dccl", None)]:
        runs.finished(algorithm=algorithm, lr=lr)
    assert labels(dccl, rows="DCCL", against="SWAD") == ["SWAD", "DCCL"]
    assert labels(dccl, rows="DCCL,ERM, lr 0.1", against="ERM") == ["DCCL", "ERM, lr 0.1"]
    assert "\n  SWAD\n" in dccl("report", rows="DCCL", against="SWAT", fails=True).err


def test_a_mean_over_datasets_says_that_its_files_differ(dccl, runs):
    for name, files in [("PACS", "aaaaaaaa"), ("VLCS", "bbbbbbbb")]:
        edit(runs.as_in_paper(name) / "result.json", algorithm="mine@v1", method_hash=files)
    (overview,) = dccl("report", "--json").json["across_datasets"]
    assert "mine@v1 averages runs whose method files differ (aaaaaa, bbbbbb)" in overview["shared"]


def test_rows_from_before_and_after_an_edit_of_the_split_say_so(dccl, runs):
    def on_split(groups_hash, algorithm):
        folder = RunFolder(runs.finished(algorithm=algorithm))
        recipe = folder.read_result()["recipe"] | {"split": "grouped", "groups_hash": groups_hash}
        edit(folder.path / "result.json", recipe=recipe)
        return folder

    on_split("aaaaaaaa", "erm")
    on_split("aaaaaaaa", "swad")
    assert labels(dccl) == ["ERM", "SWAD"]
    RowName("Ours").write(on_split("bbbbbbbb", "dccl"))
    assert labels(dccl) == ["ERM, split aaaaaa", "SWAD, split aaaaaa", "Ours, split bbbbbb"]


def test_under_another_metric_a_search_says_what_chose(dccl, runs):
    for value in (1, 5):
        runs.finished(algorithm="dccl-paper", paper_lambda=value)
    note = "A search chooses by validation accuracy"
    assert note in dccl("report", metric="macro-f1").out
    assert note not in dccl("report", metric="accuracy").out


@pytest.mark.slow
def test_a_setting_is_plotted_although_the_defaults_that_follow_it_differ(dccl, shared_cache):
    flags = {"cache": shared_cache, "algorithm": "erm", "test_domain": "red", "device": "cpu"}
    for steps in (2, 20):
        (result,) = dccl("train", "--json", steps=steps, batch_size=2, **flags).json
    assert result["recipe"]["eval_every"] == 2  # and 1 in the shorter run
    assert plotted(dccl) == [("steps", 2), ("steps", 20)]

    file = Path(result["path"], "settings.json")
    edit(file, given=json.loads(file.read_text())["given"] | {"eval_every": 2})
    assert plotted(dccl) == []


def test_a_setting_is_plotted_although_each_value_has_its_own_cache(dccl, runs):
    for size in (32, 64):
        runs.finished(image_size=size, cache_identity=f"of {size} px")
    assert plotted(dccl) == [("image_size", 32), ("image_size", 64)]
    runs.finished(image_size=64, cache_identity="of other views")
    assert plotted(dccl) == []


def test_latex_sets_a_lone_greek_letter_as_mathematics(dccl, runs):
    RowName("λ ≥ 1, Δx, γάτα").write(RunFolder(runs.finished()))
    assert r"$\lambda$ $\geq$ 1, $\Delta$x, γάτα " in dccl("report", format="latex").out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_awkward_names_differences_and_every_mark(dccl, runs):
    names = [*AWKWARD, '[é] "q" it\'s', "* -- λ=0.1, Δ ≤ Ω ≈ ∞, \N{MINUS SIGN}1"]
    marks = {"adapts": True, "seen_test_domains": ["red"]}
    for number, name in enumerate(names):
        for seed in range(3):
            accuracy = 0.4 + number / 20 + number * seed / 10_000
            changes = {"algorithm": "dson", "lr": 1 + number, **marks}
            folder = runs.finished("red", accuracy, seed=seed, **changes)
            RowName(name, ("lr",)).write(RunFolder(folder))
    for value in (1, 5):
        runs.row(algorithm="dccl-paper", paper_lambda=value)
    dccl("report", "--oracle", against=AWKWARD[2], out="table.tex")
    table = Path("table.tex").read_text()
    for mark in (r"\dag", "$-$", r"\textless{}0.001", "adapts", "our definition", "(oracle)"):
        assert mark in table
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert done.returncode == 0, done.stdout
    assert not re.search(rb"Missing character|Overfull \\hbox", Path("paper.log").read_bytes())
