"""What is pooled, what is kept apart, and what the rows are called."""

import json

import pytest

from cli.results import show_results
from trainer.config.resolver import resolve
from trainer.runs.folder import RunFolder


def line_of(outcome, label):
    (line,) = (line for line in outcome.out.splitlines() if line.startswith(f"{label}  "))
    return " ".join(line.removeprefix(label).split())


def test_a_real_run_is_reported_with_its_own_accuracy(dccl, real_run):
    outcome = dccl("report", real_run.path.parent)
    accuracy = real_run.read_result()["test_accuracy"]
    assert line_of(outcome, "DCCL") == f"1 - - {100 * accuracy:.1f} -"
    assert "no run for seed 0 on blue, green" in outcome.out


def test_rows_differ_in_all_that_names_a_run(dccl, real_run, real_settings):
    (table,) = dccl("report", real_run.path, "--json").json["tables"]
    (spec,) = resolve(real_settings)
    deciding = spec._deciding()
    deciding |= deciding.pop("recipe")
    del deciding["seed"], deciding["test_domain"]
    assert deciding.items() <= table["rows"][0]["setup"].items()


def test_cells_hold_mean_and_standard_error_over_seeds(dccl, runs):
    runs.row((0.5, 0.6, 0.7), seed=0)
    runs.row((0.6, 0.6, 0.9), seed=1)
    runs.row((0.7, 0.6, 0.8), seed=2)
    assert line_of(dccl("report"), "DCCL") == "3 60.0 ± 5.8 60.0 ± 0.0 80.0 ± 5.8 66.7 ± 3.3"


def test_the_mean_takes_only_seeds_with_every_domain(dccl, runs):
    runs.row((0.2, 0.3, 0.4), seed=0)
    runs.finished("red", 1.0, seed=1)
    assert line_of(dccl("report"), "DCCL") == "2 20.0 (1) 30.0 (1) 70.0 ± 30.0 30.0 (1)"


def test_domains_from_different_seeds_make_no_mean(runs, rows):
    for seed, domain in enumerate(["blue", "green", "red"]):
        runs.finished(domain, seed=seed)
    assert rows()["DCCL"]["summary"] == {"mean": None}


def test_a_domain_may_be_called_mean(runs, rows):
    runs.finished("mean", 0.2, domains=["mean", "other"])
    runs.finished("other", 0.4, domains=["mean", "other"])
    row = rows()["DCCL"]
    assert row["domains"]["mean"]["mean"] == 0.2
    assert row["summary"]["mean"]["mean"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weights_hash": "abcdef012"}, "weights abcdef"),
        ({"backbone": "resnet34"}, "resnet34"),
        ({"image_size": 64}, "64 px"),
        ({"precision": "bf16"}, "bf16"),
        ({"selection": "best-validation"}, "selection best-validation"),
        ({"decoding": "plain"}, "decoding plain"),
        ({"cache_identity": "abcdef012"}, "cache identity abcdef"),
        ({"cache_identity": "abc", "cache": {"views": 8, "probes": 1}}, "8 views and 1 probe"),
        ({"anchors": "online", "cache_identity": None, "cache": None}, "live anchors"),
        ({"lr": 1e-4}, "lr 0.0001"),
        ({"label_ratio": 0.05}, "5% of labels"),
        ({"w_pma": 2.0, "departures": {}}, "w pma 2.0"),  # as if a default had moved
    ],
)
def test_runs_that_differ_are_not_pooled(runs, rows, change, words):
    runs.finished(accuracy=0.25, seed=0)
    runs.finished(accuracy=0.75, seed=1, **change)
    cells = {label: row["domains"]["red"]["by_seed"] for label, row in rows().items()}
    assert [cell for label, cell in cells.items() if words in label] == [{"1": 0.75}]
    assert [cell for label, cell in cells.items() if words not in label] == [{"0": 0.25}]


def test_values_that_round_alike_are_still_told_apart(runs, rows):
    runs.finished(lr=1.0000001e-4)
    runs.finished(lr=1.0000002e-4)
    runs.finished(algorithm="erm", weights_hash="aaaaaaaa1")
    runs.finished(algorithm="erm", weights_hash="aaaaaaaa2")
    assert len(rows()) == 4


def test_other_images_or_another_protocol_get_their_own_table(dccl, runs):
    runs.finished(images_hash="aaaaaaaa")
    runs.finished(images_hash="bbbbbbbb")
    runs.finished("test", images_hash="bbbbbbbb", protocol="official")
    titles = [line for line in dccl("report").out.splitlines() if line.startswith("shapes")]
    assert titles == [
        "shapes, official split",
        "shapes (images aaaaaa), leave one domain out",
        "shapes (images bbbbbb), leave one domain out",
    ]


def test_the_ablation_reads_like_the_papers_table(dccl, runs, rows):
    ablation = {
        "SWAD": {"algorithm": "swad"},
        "Self-contrast": {"algorithm": "self-contrast"},
        "CDC only": {"pma": False, "gt": False},
        "PMA only": {"cdc": False, "gt": False},
        "GT only": {"cdc": False, "pma": False},
        "PMA + GT": {"cdc": False},
        "CDC + PMA": {"gt": False},
        "CDC + GT": {"pma": False},
        "DCCL, standard jitter": {"augment": "standard", "cache_identity": "another"},
        "DCCL": {},
    }
    for label in sorted(ablation):
        runs.finished(steps=40, **ablation[label])
    assert list(rows()) == list(ablation)
    shared = dccl("report", "--json").json["tables"][0]["shared"]
    assert {"54 images", "test_resnet", "32 px", "40 steps"} <= set(shared)
    assert shared[-1].startswith(
        "Except for SWAD; Self-contrast; CDC only: cached anchors, a cache"
    )


def test_label_ratios_come_in_order_with_their_baselines(runs, rows):
    for ratio in (0.1, 0.05):
        for algorithm in ("dccl", "erm"):
            runs.finished(algorithm=algorithm, label_ratio=ratio)
    assert list(rows()) == [f"{m}, {r}% of labels" for r in (5, 10) for m in ("ERM", "DCCL")]


def test_iwildcam_has_its_own_metrics(dccl, runs):
    scores = {"test_macro_f1": 0.3, "test_worst_domain_accuracy": 0.1, "val_macro_f1": 0.4}
    runs.as_in_paper("iWildCam", "test", protocol="official", accuracy=0.7, **scores)
    outcome = dccl("report")
    assert outcome.out.startswith("iWildCam, official split")
    assert line_of(outcome, "method") == "seeds accuracy worst domain macro F1 published macro F1"
    assert line_of(outcome, "DCCL") == "1 70.0 10.0 30.0 32.7"
    assert "Missing" not in outcome.out


def test_camelyon17_left_out_in_turn_has_a_worst_hospital(dccl, runs):
    for number, accuracy in enumerate([0.9, 0.8, 0.5, 0.9, 0.9]):
        runs.as_in_paper("Camelyon17", f"site_{number}", accuracy=accuracy)
    outcome = dccl("report")
    assert line_of(outcome, "method").endswith("mean worst domain")
    assert line_of(outcome, "DCCL").endswith("80.0 50.0")
    assert line_of(outcome, "DCCL, ResNet-50 (published)") == "96.7 90.9"


@pytest.fixture
def own_method(runs, real_run):
    def write(defaults, departures, seed=0, **changes):
        recipe = real_run.read_result()["recipe"] | defaults | departures
        folder = runs.finished(seed=seed, recipe=recipe, departures=departures, **changes)
        result = json.loads((folder / "result.json").read_text())
        (folder / "result.json").write_text(json.dumps(result | {"algorithm": "mine"}))

    return write


def test_a_methods_options_may_have_any_name_and_type(own_method, rows):
    for value in (True, False, None, 2, 0.5, "cosine"):
        own_method({}, {"metric": value, "paper_beta": "high"})
    assert [label.removeprefix("mine, ") for label in rows()] == [
        *("method metric False", "method metric None"),
        *("method_metric cosine", "method_metric 0.5", "method_metric", "method_metric 2"),
    ]


def test_a_run_from_before_an_option_pools_with_those_at_its_default(own_method, rows):
    own_method({}, {}, method_hash="old")
    own_method({"alpha": 1.0}, {}, seed=1, method_hash="new")
    own_method({}, {"alpha": 0.5}, method_hash="new")
    assert {label: len(row["runs"]) for label, row in rows().items()} == {
        "mine": 2,
        "mine, alpha 0.5": 1,
    }


def test_train_closes_with_each_domain_and_their_mean(runs, capsys):
    scores = {"blue": 0.25, "green": 0.5, "red": 0.9}
    facts = {"val_accuracy": 0.75, "seconds_per_step": 0.125, "benchmark": "Camelyon17"}
    folders = [
        runs.finished(domain, score, test_worst_domain_accuracy=score, **facts)
        for domain, score in scores.items()
    ]
    show_results([RunFolder(path).read_result() | {"path": str(path)} for path in folders])
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"held out validation % test % s/step", "blue 75.0 25.0 0.125"} <= lines
    assert {"mean 75.0 55.0", "worst domain 75.0 25.0"} <= lines
