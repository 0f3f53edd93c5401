"""`--against`: paired differences, and how often equal methods are called different."""

import csv
import io

import numpy as np
import pytest
from scipy import stats

from tests.reports.test_for_papers import whole
from tests.reports.test_tables import line_of
from trainer.reports.comparison import LEVEL, differences
from trainer.reports.table import MEAN, Column, Estimate

BASE, GAINS = (0.5, 0.7, 0.6, 0.4), (0.02, 0.03, 0.025, 0.04)


@pytest.fixture
def three_rows(runs):
    for seed, (base, gain) in enumerate(zip(BASE, GAINS, strict=True)):
        runs.row((base,) * 3, algorithm="erm", seed=seed)
        runs.row((base + gain - 0.1, base + gain, base + gain + 0.1), seed=seed)
        runs.row((base - seed / 100,) * 3, algorithm="swad", seed=seed)


def compared(dccl, against="ERM", **flags):
    (table,) = dccl("report", "--json", against=against, **flags).json["tables"]
    return {row["label"]: row["difference"] for row in table["rows"]}


@pytest.mark.slow
def test_a_difference_is_paired_by_seed_and_corrected_for_the_rows(dccl, three_rows):
    test = stats.ttest_rel(np.add(BASE, GAINS), BASE)
    found = compared(dccl)
    assert found["ERM"] is None
    assert found["DCCL"]["mean"] == pytest.approx(np.mean(GAINS))
    assert found["DCCL"]["p_value"] == pytest.approx(2 * test.pvalue)
    assert found["DCCL"]["interval"] == pytest.approx(test.confidence_interval(0.975))
    assert compared(dccl, rows="ERM,DCCL")["DCCL"]["p_value"] == pytest.approx(test.pvalue)


def test_every_format_has_the_difference(dccl, three_rows):
    assert line_of(dccl("report", against="erm"), "DCCL").endswith("+2.9 [+1.1, +4.7] 0.013")
    for name, text in [("markdown", r"\[+1.1, +4.7\]"), ("html", ">[+1.1, +4.7]</td>")]:
        assert text in dccl("report", against="ERM", format=name).out
    assert "& $-$1.5 " in dccl("report", against="ERM", format="latex").out
    lines = csv.DictReader(io.StringIO(dccl("report", against="ERM", format="csv").out))
    assert [
        (line["method"], line["column"], line["difference"]) for line in lines if line["p_value"]
    ] == [("SWAD", "mean", "-1.5"), ("DCCL", "mean", "2.9")]


def test_only_shared_seeds_and_domains_count(dccl, runs):
    for seed in range(4):
        runs.row((0.1, 0.5, 0.5), algorithm="erm", seed=seed)
    for seed in (1, 2, 3, 4):
        runs.finished("green", 0.5 + seed / 10, seed=seed)
    for seed in (1, 2, 4):
        runs.finished("red", 0.5, seed=seed)
    runs.row(algorithm="swad", seed=9)
    found = compared(dccl)
    assert found["DCCL"]["by_seed"] == pytest.approx({"1": 0.05, "2": 0.1})
    assert (found["DCCL"]["domains"], found["SWAD"]) == (["green", "red"], None)
    prose = " ".join(dccl("report", against="ERM").out.split())
    assert "DCCL: Compared on green, red only. Too few seeds to tell: 2 in common" in prose
    assert "SWAD: No seed has the same domains" in prose


@pytest.mark.parametrize(("seeds", "note"), [(1, "Too few seeds"), (3, "no spread")])
def test_no_spread_gives_no_p_value(dccl, runs, seeds, note):
    for seed in range(seeds):
        runs.row((0.1 + seed / 10,) * 3, algorithm="erm", seed=seed)
        runs.row((0.3 + seed / 10,) * 3, seed=seed)
    found = compared(dccl)["DCCL"]
    assert (found["mean"], found["interval"], found["p_value"]) == (pytest.approx(0.2), None, None)
    assert note in found["note"]


@pytest.mark.slow
def test_the_worst_domain_is_each_rows_own(dccl, runs):
    runs.row((0.2, 0.9, 0.9), algorithm="erm")
    runs.row((0.9, 0.3, 0.9))
    assert compared(dccl, metric="worst-domain")["DCCL"]["mean"] == pytest.approx(0.1)


def test_an_official_split_compares_by_its_own_metric(dccl, runs):
    for algorithm, f1 in [("erm", 0.3), ("dccl", 0.35)]:
        scores = {"test_macro_f1": f1, "val_macro_f1": 0.4}
        runs.as_in_paper("iWildCam", "test", protocol="official", algorithm=algorithm, **scores)
    assert compared(dccl)["DCCL"]["mean"] == pytest.approx(0.05)
    assert compared(dccl, metric="accuracy")["DCCL"]["mean"] == 0


def test_datasets_side_by_side_are_compared_too(dccl, runs):
    for name, gain in [("PACS", 0.1), ("VLCS", 0.3)]:
        whole(runs, name, 0.5, algorithm="erm")
        whole(runs, name, 0.5 + gain)
    (table,) = dccl("report", "--json", against="ERM").json["across_datasets"]
    assert table["rows"][1]["difference"]["mean"] == pytest.approx(0.2)


def test_a_row_that_cannot_be_the_baseline_is_refused(dccl, runs):
    for value in (1, 5):
        runs.finished(algorithm="dccl-paper", paper_lambda=value)
        runs.finished(algorithm="erm", lr=value / 10)
    for row, message in [
        ("SWAD", "no row is called 'SWAD'"),
        ("ERM", "fits several rows. Name one of:\n  ERM, lr 0.1"),
        ("DCCL as printed, lambda 1", "withheld"),
    ]:
        assert message in dccl("report", against=row, fails=True).err
    found = compared(dccl, "dccl-paper")
    assert [label for label in found if found[label]] == ["ERM, lr 0.1", "ERM, lr 0.5"]


def share_called_different(seeds, rows, gain, trials):
    """Of tables, with any row. A seed moves all methods, and all of one method's domains, together.
    Accuracies are counts of 200 images, so they can tie."""
    random = np.random.default_rng(0)
    columns = [Column(name, is_domain=True) for name in "abcd"]
    called = 0
    for _ in range(trials):
        chances = (
            np.array([0.85, 0.8, 0.9, 0.6])[:, None]
            + random.normal(0, 0.02, seeds)
            + random.normal(0, 0.01, (rows + 1, 1, seeds))
            + np.array([0, *[gain] * rows])[:, None, None]
        )
        baseline, *others = (
            {
                column: Estimate(dict(enumerate(scores)))
                for column, scores in zip(columns, method, strict=True)
            }
            for method in (random.binomial(200, chances.clip(0, 1)) / 200).tolist()
        )
        tested = [found for found in differences(others, baseline, columns, MEAN) if found.interval]
        for found in tested:
            assert (found.p_value < LEVEL) == (found.interval[0] * found.interval[1] > 0)
        called += any(found.p_value < LEVEL for found in tested)
    return called / trials


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "rows"), [(2, 1), (3, 1), (3, 4), (10, 2)])
def test_equal_methods_are_called_different_no_more_often_than_stated(seeds, rows):
    trials = 600
    chance_allows = stats.binom.ppf(0.99, trials, LEVEL) / trials
    assert share_called_different(seeds, rows, 0, trials) <= chance_allows


def test_a_real_gain_is_found():
    assert share_called_different(5, 1, 0.05, 100) > 0.7
