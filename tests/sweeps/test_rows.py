"""A sweep's names for its rows, `--rows`, and the domains that it swept. No job starts here."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.reports.test_formats import Page
from tests.reports.test_rows import labels
from tests.sweeps.pretend import pretend_finished

TITLE, NAME = "=<b>T</b> & $x_1$", "@<i>N</i> | 5%"
METHOD = f"from trainer import Erm\nclass Own(Erm):\n    title = {TITLE!r}\n"


@pytest.fixture
def flags(shapes, tiny):
    return {"dataset": "shapes", "seed": 0, "test_domain": "red"} | tiny


@pytest.fixture
def swept(dccl, flags):
    def run(source, *words, **more):
        pretend_finished(source, **flags | more)
        return dccl("sweep", source, *words, **flags | more).out

    return run


def test_names_and_titles_reach_every_format_as_text_without_the_code(dccl, swept, sweep_file):
    Path("own.py").write_text(METHOD)
    variants = f"[[variant]]\nalgorithm = 'own.py'\n[[variant]]\nname = '{NAME}'\nlr = 0.1"
    swept(sweep_file(variants))
    Path("own.py").unlink()
    for folder in Path("runs").glob("[!.]*"):
        shutil.move(folder, Path("moved", folder.name))

    def out(name):
        return dccl("report", "moved", format=name).out

    rows = json.loads(out("json"))["tables"][0]["rows"]
    assert [row["label"] for row in rows] == [TITLE, NAME]
    assert all(f"\n{text}  " in out("table") for text in (TITLE, NAME))
    markdown = MarkdownIt("commonmark").enable("table").render(out("markdown"))
    for page in map(Page, [out("html"), markdown]):
        assert {TITLE, NAME} <= set(page.texts)
        assert page.all("b") + page.all("i") == []
    lines = csv.DictReader(io.StringIO(out("csv")))
    assert {line["method"] for line in lines} == {f"'{TITLE}", f"'{NAME}"}
    assert all(text in out("latex") for text in (r"\& \$x\_1\$", r"\textbar{} 5\%"))


def test_repeating_a_sweep_renames_its_rows(dccl, swept, sweep_file):
    for name in ("first", "second"):
        swept(sweep_file(f"[[variant]]\nname = '{name}'\nalgorithm = 'erm'"))
        assert labels(dccl) == [name]


def test_rows_picks_and_orders_what_is_trained_and_shown(dccl, flags, swept):
    def planned(source, rows):
        jobs = dccl("sweep", source, "--dry-run", "--json", rows=rows, **flags).json["jobs"]
        return [job["label"] for job in jobs]

    other_view = "DCCL, GT on the other view"
    assert planned("main", f"{other_view},erm,DCCL") == [other_view, "ERM", "DCCL"]
    assert planned("baselines", "CORAL,erm") == ["algorithm=coral", "algorithm=erm"]
    shown = swept("main", "--rows", "PCL", "--rows", "ERM")
    assert [line.split()[0] for line in shown.splitlines() if "50.0" in line] == ["PCL", "ERM"]
    assert "no row is called 'IRM'" in dccl("sweep", "main", rows="IRM", fails=True, **flags).err


def test_a_setting_of_rows_that_were_not_picked_is_no_error(dccl, flags):
    plan = dccl("sweep", "main", "--dry-run", "--json", rows="ERM", w_gt=0.5, **flags).json
    assert [job["algorithm"] for job in plan["jobs"]] == ["erm"]


@pytest.mark.parametrize(("algorithm", "label"), [("pcl", "PCL"), ("coral", "CORAL")])
def test_a_variant_whose_method_is_overridden_lends_its_name_to_none(dccl, swept, algorithm, label):
    swept("main", algorithm=algorithm)
    assert labels(dccl) == [label]


def test_the_mean_is_over_the_domains_that_were_swept(dccl, flags, sweep_file):
    del flags["test_domain"]
    flags["split"] = "domainbed"
    path = sweep_file("algorithm = 'erm'\ntest_domain = ['green', 'red']")
    scores = {"green": 0.25, "red": 0.75}
    green, _ = pretend_finished(path, lambda record: (0.5, scores[record["test_domain"]]), **flags)
    shown = " ".join(dccl("sweep", path, **flags).out.split())
    assert "ERM 1 25.0 75.0 50.0 Not swept, and so left out of every figure: blue." in shown
    assert "Missing" not in shown
    (green / "result.json").unlink()
    (table,) = dccl("report", "--json").json["tables"]
    assert table["rows"][0]["summary"] == {"mean": None}
