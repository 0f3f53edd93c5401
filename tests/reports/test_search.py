"""The row that a search chooses, and what shows of its candidates."""

import pytest

from trainer.runs.folder import RunFolder

CHOSEN = "DCCL as printed, chosen on validation"


@pytest.fixture
def point(runs):
    def write(paper_lambda, domain, validation, test=0.5, **changes):
        changes |= {"paper_lambda": paper_lambda, "val_accuracy": validation}
        runs.finished(domain, test, algorithm="dccl-paper", **changes)

    return write


def test_each_domain_takes_the_best_validation_whatever_the_test_says(point, rows, dccl):
    for domain, first, second in [("blue", 0.9, 0.8), ("green", 0.6, 0.7), ("red", 0.9, 0.8)]:
        point(1, domain, first, test=1 - first)
        point(5, domain, second, test=1 - second)
    found = rows()
    assert list(found) == ["DCCL as printed, lambda 1", "DCCL as printed, lambda 5", CHOSEN]
    means = [cell["mean"] for cell in found[CHOSEN]["domains"].values()]
    assert means == pytest.approx([0.1, 0.3, 0.1])
    assert found[CHOSEN]["summary"]["mean"]["mean"] == pytest.approx(0.5 / 3)
    assert "green: lambda 5, beta 0.05" in dccl("report", format="markdown").out


def test_candidates_are_compared_on_the_seeds_that_all_have(point, rows):
    point(1, "red", 0.6, seed=0)
    point(1, "red", 1.0, seed=1)
    point(5, "red", 0.7, seed=0)
    assert rows()[CHOSEN]["chosen"] == {"red": "lambda 5, beta 0.05"}


def test_a_choice_from_part_of_the_grid_says_so(point, runs, rows):
    point(1, "red", 0.6)
    runs.planned("red", algorithm="dccl-paper", paper_beta=0.1)
    assert rows()[CHOSEN]["chosen"] == {"red": "lambda 1, beta 0.05 (of 1 finished)"}


def test_rows_that_differ_in_more_are_no_search(point, rows):
    point(1, "red", 0.6)
    point(5, "red", 0.7, lr=1e-4)
    assert [row["chosen"] for row in rows().values()] == [None, None]


def test_two_searches_are_decided_apart(point, rows):
    for lr, first, second in [(1e-4, 0.6, 0.7), (1e-3, 0.9, 0.8)]:
        point(1, "red", first, lr=lr)
        point(5, "red", second, lr=lr)
    chosen = {label: row["chosen"]["red"] for label, row in rows().items() if row["chosen"]}
    assert chosen == {
        "DCCL as printed, lr 0.0001, chosen on validation": "lambda 5, beta 0.05",
        "DCCL as printed, lr 0.001, chosen on validation": "lambda 1, beta 0.05",
    }


def test_searches_on_two_caches_do_not_look_alike(point, rows):
    for cache, values in [("aaaaaa", (0.1, 1)), ("bbbbbb", (2, 5))]:
        for value in values:
            point(value, "red", 0.6, cache_identity=cache)
    assert [label for label, row in rows().items() if row["chosen"]] == [
        f"DCCL as printed, cache identity {cache}, chosen on validation"
        for cache in ("aaaaaa", "bbbbbb")
    ]


@pytest.fixture
def candidate(runs):
    def write(search, validation, test=0.5, **changes):
        folder = RunFolder(runs.finished("red", test, val_accuracy=validation, **changes))
        for name in search.split():
            folder.enter_search(name)

    return write


@pytest.mark.parametrize("name", ["table", "markdown", "csv", "latex", "html", "json"])
def test_a_losers_held_out_score_shows_only_on_request_and_as_oracle(dccl, candidate, name):
    candidate("a", 0.75, 0.125, lr=1e-4)
    candidate("a", 0.5, 0.987, lr=1e-3)
    winner, loser = ("0.125", "0.987") if name == "json" else ("12.5", "98.7")
    plain, asked = (
        dccl("report", *flag, format=name).out.split('class="curves"')[0]
        for flag in ([], ["--oracle"])
    )
    assert winner in plain
    assert loser not in plain
    assert loser in asked
    mark = {"csv": ",oracle,98.7", "json": '"oracle": true'}.get(name, "lr 0.001 (oracle)")
    assert mark in asked
    assert mark not in plain


def test_the_candidates_oracle_curves_show_only_on_request(dccl, candidate):
    for lr in (1e-4, 1e-3):
        candidate("a", 0.5, lr=lr, track_test=True)
    assert "Oracle: held-out" not in dccl("report", format="html").out
    assert "Oracle: held-out" in dccl("report", "--oracle", format="html").out


def test_methods_may_compete_and_a_row_outside_the_search_keeps_its_scores(candidate, runs, rows):
    candidate("a", 0.6, algorithm="erm")
    candidate("a", 0.7, algorithm="swad")
    runs.finished("red", 0.25)
    found = rows()
    assert found["Chosen on validation"]["chosen"] == {"red": "SWAD"}
    assert found["ERM"]["domains"]["red"] is None
    assert found["ERM"]["validation"]["domains"]["red"]["mean"] == 0.6
    assert found["DCCL"]["domains"]["red"]["mean"] == 0.25


def test_a_widened_search_is_one_and_searches_that_share_a_run_are_two(candidate, rows):
    candidate("narrow wide other", 0.6)
    candidate("narrow wide", 0.7, lr=1e-4)
    candidate("wide", 0.8, lr=1e-3)
    candidate("other", 0.9, w_gt=0.5)
    chosen = [row["chosen"]["red"] for row in rows().values() if row["chosen"]]
    assert chosen == ["DCCL, lr 0.001", "DCCL, w_gt 0.5"]
