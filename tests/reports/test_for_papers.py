"""Datasets side by side, the best in bold, published rows, chosen domains and curves as PDF."""

import re
from pathlib import Path

import pytest

from tests.reports.test_tables import line_of
from trainer.method_table import METHODS
from trainer.reports.curves import plots_of
from trainer.reports.formats.pdf import draw
from trainer.reports.inventory import runs_under
from trainer.reports.methods import method_name
from trainer.reports.report import build_report
from trainer.runs.folder import RunFolder
from trainer.runs.row_name import RowName


def overview(dccl, *words):
    (table,) = dccl("report", "--json", *words).json["across_datasets"]
    return table


def whole(runs, name, accuracy, **changes):
    for domain in "abcd":
        runs.as_in_paper(name, domain, domains=list("abcd"), accuracy=accuracy, **changes)


@pytest.mark.slow
def test_datasets_stand_side_by_side_with_a_mean_for_rows_that_have_all(dccl, runs):
    for seed in (0, 1):
        whole(runs, "VLCS", 0.6 + seed / 10, seed=seed, eval_every=50)
        whole(runs, "PACS", 0.8 + seed / 10, seed=seed, eval_every=50)  # a departure only here
    whole(runs, "PACS", 0.5, algorithm="erm")
    erm, dccl_row = overview(dccl)["rows"]
    assert list(dccl_row["domains"]) == ["PACS", "VLCS"]
    assert dccl_row["summary"]["mean"]["by_seed"] == pytest.approx({"0": 0.7, "1": 0.8})
    assert (erm["domains"]["VLCS"], erm["summary"]["mean"]) == (None, None)
    assert "PACS + VLCS,leave-one-out" in dccl("report", format="csv").out
    for name in ("table", "markdown", "latex", "html"):
        assert "Datasets side by side" in dccl("report", format=name).out


def test_rows_of_other_settings_do_not_join_across_datasets(dccl, runs):
    whole(runs, "PACS", 0.5)
    whole(runs, "VLCS", 0.5, lr=1e-3)
    assert dccl("report", "--json").json["across_datasets"] == []


@pytest.mark.parametrize(
    ("name", "bold"),
    [("markdown", r"\*\*([\d.]+)"), ("latex", r"textbf{([\d.]+)"), ("html", r"<strong>([\d.]+)")],
)
def test_the_best_of_each_column_is_bold_among_rows_on_equal_terms(dccl, runs, name, bold):
    runs.row((0.9, 0.5, 0.4), algorithm="erm")
    runs.row((0.2, 0.5, 0.8))
    runs.row((1, 1, 1), backbone="vit_base_patch14_dinov2.lvd142m")
    out = dccl("report", format=name).out
    assert re.findall(bold, out) == ["90.0", "50.0", "60.0", "50.0", "80.0"]
    assert "Bold is the best" in out


def test_a_sweeps_own_names_hide_no_backbone(runs):
    for name in ("resnet18", "vit_dinov2"):
        RowName("mine", ("backbone",)).write(RunFolder(runs.finished(backbone=name)))
    (table,) = build_report(runs_under(Path("runs"))).tables
    assert [row.label for row in table.rows] == ["mine, ResNet-18", "mine, vit_dinov2"]


def test_published_rows_come_on_request_and_say_what_they_are(dccl, runs):
    runs.as_in_paper("PACS", backbone="resnet18", steps=300)
    assert "published" not in dccl("report").out
    outcome = dccl("report", "--published")
    assert line_of(outcome, "CORAL, ResNet-50 (published)") == "86.2"
    assert line_of(outcome, "COMEN, ResNet-50 (published)") == "87.5"
    prose = " ".join(outcome.out.split())
    assert all(words in prose for words in ("of the measured rows", "best of 20", "No program of"))
    assert "CDANN" not in prose  # the paper has none on PACS
    assert (
        'CORAL, ResNet-50",mean,published,86.2' in dccl("report", "--published", format="csv").out
    )


def test_published_rows_stand_side_by_side_too_and_none_twice(dccl, runs):
    whole(runs, "PACS", 0.5)
    whole(runs, "VLCS", 0.5)
    table = overview(dccl, "--published")
    quoted = {row["label"]: row["summary"] for row in table["published_rows"]}
    assert (quoted["CORAL, ResNet-50"], quoted["DSON, ResNet-50"]) == ({"mean": 0.825}, {})
    assert "DCCL, ResNet-50" not in quoted
    assert table["rows"][0]["published"]["domains"] == {"PACS": 0.891, "VLCS": 0.8}


def test_a_published_line_says_nothing_of_how_ours_ran(dccl, runs):
    runs.as_in_paper("PACS")
    runs.as_in_paper("PACS", algorithm="miro", anchors="live", cache_identity=None)
    for name in ("OfficeHome", "VLCS"):
        runs.as_in_paper(name, algorithm="hfvae")
    out = dccl("report").out
    assert set(re.findall(r"(?m)^(.*) \(published\)", out)) == {
        f"{name}, ResNet-50" for name in ("MIRO", "DCCL", "HFVAE")
    }
    assert " ".join(out.split()).count("Settings of the measured rows") == 3


def test_of_the_ablation_only_the_tables_own_rows_are_quoted(dccl, runs):
    runs.as_in_paper("OfficeHome", steps=300, pma=False, gt=False, positives="same-domain")
    (table,) = dccl("report", "--published", "--json").json["tables"]
    assert [row["label"] for row in table["published_rows"] if "CDC" in row["label"]] == [
        "CDC only, ResNet-50",
        "CDC only, ResNet-50, same-domain positives",
    ]


@pytest.mark.parametrize(("size", "label"), [(None, "ARM, batches of 8 a domain"), (8, "ARM")])
def test_arms_own_batch_size_is_told_where_it_differs(runs, rows, size, label):
    for algorithm in ("erm", "arm"):
        runs.finished(algorithm=algorithm, batch_size=size)
    assert list(rows()) == ["ERM", label]


def test_the_baselines_that_we_defined_are_marked_and_meet_their_published_rows(runs, rows):
    for algorithm in ("erm", "metareg", "dson", "comen"):
        runs.as_in_paper("PACS", algorithm=algorithm)
    assert {label: row["published"] is not None for label, row in rows().items()} == {
        "ERM": True,
        "MetaReg, our definition, 10,000 steps": True,
        "DSON, our definition": True,
        "COMEN, our definition": True,
    }


def test_every_built_in_method_has_a_readable_name():
    assert [name for name in METHODS if method_name({"algorithm": name}) == name] == []


def test_a_taught_run_is_never_the_papers_row(runs, rows, real_run):
    recipe = real_run.read_result()["recipe"] | {"teacher": "vit"}
    runs.as_in_paper("PACS", recipe=recipe)
    assert rows()["DCCL, taught by vit"]["published"] is None


def test_single_sources_have_a_column_each_and_a_table_of_their_targets(dccl, runs):
    for source, scores in [
        ("blue", {"green": 0.2, "red": 0.4}),
        ("red", {"blue": 0.6, "green": 1}),
    ]:
        runs.finished(
            "+".join(scores),
            sum(scores.values()) / 2,
            protocol="chosen-domains",
            train_domains=[source],
            test_domains=list(scores),
            test_by_domain={name: {"accuracy": score} for name, score in scores.items()},
        )
    tables = dccl("report").out.split("shapes, trained on ")[1:]
    assert [table.partition("\n")[0] for table in tables] == ["1 domain", "blue", "red"]
    summary, blue, _ = (" ".join(table.split()) for table in tables)
    assert re.search(r"blue → the rest red → the rest mean -+ DCCL 1 30.0 80.0 55.0$", summary)
    assert re.search(r"green red mean -+ DCCL 1 20.0 40.0 30.0$", blue)


@pytest.mark.slow
def test_curves_go_to_a_pdf_with_a_page_for_each_quantity(dccl, runs):
    runs.finished("$a^$", domains=["$a^$", "b"], algorithm="erm")
    dccl("report", out="curves.pdf")
    (table,) = build_report(runs_under(Path("runs"))).tables
    plots = plots_of(table, [])
    pages = len(re.findall(rb"/Type /Page\b", Path("curves.pdf").read_bytes()))
    assert pages == len(plots.convergence + plots.terms) > 2
    (line,) = draw("shapes", plots.convergence[0], plots.legend).axes[0].lines
    logged = plots.convergence[0].panels["$a^$"][0]
    assert list(line.get_ydata()) == [100 * value for value in logged.values()]
    assert "needs a file" in dccl("report", format="pdf", fails=True).err


def test_a_report_that_fails_leaves_the_earlier_one(dccl, runs):
    runs.planned("red")
    Path("curves.pdf").write_text("earlier")
    assert "No finished run" in dccl("report", out="curves.pdf", fails=True).err
    assert Path("curves.pdf").read_text() == "earlier"
