"""`--metric`: what runs record, and what a table shows of it."""

import re
import shutil
from pathlib import Path

import pytest

from tests.reports.test_for_papers import whole
from tests.reports.test_tables import line_of


def only_row(dccl, metric, folder="runs"):
    (table,) = dccl("report", folder, "--json", metric=metric).json["tables"]
    return table["rows"][0]


def test_a_run_records_each_held_out_domains_scores_as_evaluate_finds_them(
    dccl, shapes, tiny, brief
):
    for path in sorted(shapes.glob("red/bar/*"))[2:]:
        path.unlink()
    flags = tiny | brief | {"dataset": shapes, "algorithm": "erm", "train_domain": "blue"}
    (result,) = dccl("train", "--json", **flags).json
    found = dccl("evaluate", result["path"], "--json", domain="red").json
    recalls = [scores["accuracy"] for scores in found["by_class"].values()]
    assert sum(recalls) / len(recalls) != found["accuracy"]
    for metric, expected in {
        "accuracy": found["accuracy"],
        "balanced-accuracy": sum(recalls) / len(recalls),
        "macro-f1": found["macro_f1"],
        "calibration-error": found["calibration"]["error_after"],
    }.items():
        assert only_row(dccl, metric)["domains"]["red"]["mean"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("metric", ["balanced-accuracy", "calibration-error"])
def test_what_an_older_run_did_not_record_is_missing(dccl, metric):
    shutil.copytree(Path(__file__).parents[1] / "training" / "samples" / "finished_1", "runs/old")
    row = only_row(dccl, metric)
    assert row["domains"]["red"] is None
    assert {"test_domain": "red", "seed": 0, "state": "unrecorded"} in row["missing"]
    assert "not recorded for seed 0 on red" in dccl("report", metric=metric).out
    assert only_row(dccl, "macro-f1")["domains"]["red"]["mean"] == pytest.approx(0.14035, abs=1e-5)


def test_a_checkpoint_that_a_rule_picked_takes_no_score_from_the_saved_model(dccl):
    samples = Path(__file__).with_name("samples")
    (table,) = dccl("report", samples / "draws", "--json", metric="macro-f1").json["tables"]
    assert {row["rule"]: row["domains"]["red"] is not None for row in table["rows"]} == {
        "training-domain": True,
        "leave-one-out": False,
        "oracle": False,
    }


def test_the_worst_domain_is_found_for_each_seed(dccl, runs):
    runs.row((0.2, 0.6, 0.9), seed=0)
    runs.row((0.6, 0.4, 0.9), seed=1)
    outcome = dccl("report", metric="worst-domain")
    assert line_of(outcome, "method").endswith("red worst domain")
    assert line_of(outcome, "DCCL").endswith("30.0 ± 10.0")


def test_the_lowest_calibration_error_is_the_best(dccl, runs):
    for algorithm, error in [("erm", 0.2), ("swad", 0.1), ("dccl", float("nan"))]:
        runs.finished(algorithm=algorithm, calibration={"test_error_after": error})
    out = dccl("report", metric="calibration-error", format="markdown").out
    assert re.findall(r"\*\*([\d.]+)", out) == ["10.0"]
    assert "Calibration error on each held-out domain" in out
    assert "Unreadable" not in out


def test_a_published_accuracy_stands_beside_no_other_metric(dccl, runs):
    whole(runs, "PACS", 0.5)
    whole(runs, "VLCS", 0.5)
    assert "89.1" in dccl("report", "--published", metric="accuracy").out
    for metric in ("macro-f1", "worst-domain"):
        out = dccl("report", "--published", metric=metric).out
        assert "89.1" not in out
        assert "side by side" in out


def test_a_misspelt_metric_is_refused(dccl):
    assert "Did you mean macro-f1?" in dccl("report", metric="macro_f1", fails=True).err
