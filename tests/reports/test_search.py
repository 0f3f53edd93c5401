"""The row chosen over lambda and beta."""

import pytest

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
