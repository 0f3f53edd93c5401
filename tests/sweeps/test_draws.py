"""DomainBed's random search: what is planned, and what each rule picks."""

import json
import shutil
from pathlib import Path

import pytest

from tests.pictures import write_dataset
from tests.sweeps.pretend import carry_out_here, pretend_finished
from trainer.runs.folder import RunFolder

ERM = "algorithm = 'erm'\ndraws = 2\n"
# Validation, then the held-out domain's smaller and larger parts, at each checkpoint of each draw.
CHECKPOINTS = [[(0.90, 0.60, 0.61), (0.88, 0.70, 0.71)], [(0.85, 0.80, 0.81), (0.89, 0.65, 0.66)]]


@pytest.fixture
def flags(shapes, tiny):
    return {"dataset": "shapes"} | tiny


@pytest.fixture
def jobs(dccl, flags, sweep_file):
    def plan(text, **more):
        return dccl("sweep", sweep_file(text), "--dry-run", "--json", **flags | more).json["jobs"]

    return plan


def only_row(dccl, *words):
    (table,) = dccl("report", *words, "--json").json["tables"]
    (row,) = table["rows"]
    return row


def draw_of(record):
    return int("weight_decay" in record["recipe"])


def test_a_draw_has_domainbeds_values_and_the_users_override_them(jobs):
    first, second = (job["settings"] for job in jobs(ERM, test_domain="red"))
    assert "lr" not in first
    drawn = [second[name] for name in ("lr", "batch_size", "weight_decay", "dropout")]
    assert drawn == pytest.approx([2.702893e-5, 39, 4.483288e-4, 0.5], rel=1e-6)
    _, mine = (job["settings"] for job in jobs(ERM, test_domain="red", batch_size=4))
    assert (mine["batch_size"], mine["lr"]) == (4, second["lr"])
    _, other = (job["settings"] for job in jobs(ERM, test_domain="red", seed=1))
    assert other["lr"] != second["lr"]


@pytest.mark.parametrize(
    ("rule", "more", "held_out", "tracks"),
    [
        ("training-domain", {}, "blue green red", None),
        ("oracle", {}, "blue green red", True),
        ("leave-one-out", {}, "blue blue+green blue+red green green+red red", True),
        ("leave-one-out", {"test_domain": "red"}, "blue+red green+red red", True),
    ],
)
def test_only_the_runs_that_a_rule_needs_are_planned(jobs, rule, more, held_out, tracks):
    planned = jobs(ERM, choose=rule, **more)
    assert sorted(job["test_domain"] for job in planned) == sorted(2 * held_out.split())
    assert {job["settings"].get("track_test") for job in planned} == {tracks}


def test_a_probe_has_nothing_to_draw(jobs):
    assert len(jobs("algorithm = 'probe'\ndraws = 5", test_domain="red")) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("choose = 'oracle'\ntrack_test = false", "reads what --track-test logs"),
        ("choose = 'leave-one-out'\ntrain_domain = 'red'", "so it needs two"),
        ("choose = 'leave-one-out'\npositives = 'same-domain'", "on one source fewer"),
        ("choose = 'leave-one-out'\nepochs = 2", "step by step"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(dccl, flags, sweep_file, text, message):
    assert message in dccl("sweep", sweep_file(text), "--dry-run", fails=True, **flags).err


def test_the_oracle_needs_a_smaller_part(dccl, flags, shapes, sweep_file):
    for path in sorted(shapes.glob("red/*/*"))[1:]:
        path.unlink()
    path = sweep_file(f"{ERM}choose = 'oracle'\ntest_domain = 'red'")
    assert "red has too few" in dccl("sweep", path, "--dry-run", fails=True, **flags).err


@pytest.fixture
def searched(dccl, flags, sweep_file):
    """With red held out. `left_out` is the accuracy on a source that a run goes without."""

    def run(rule, left_out=lambda draw, checkpoint, domain: 0.5, **more):
        path, given = sweep_file(ERM), flags | {"test_domain": "red", "choose": rule} | more

        def kept(record):
            validation, _, larger = max(CHECKPOINTS[draw_of(record)])
            return validation, larger

        folders = pretend_finished(path, kept, **given)
        for folder in map(RunFolder, folders):
            result, lines = folder.read_result(), []
            for number, (_, smaller, larger) in enumerate(CHECKPOINTS[draw_of(result)]):
                parts = {
                    name: {"larger": left_out(draw_of(result), number, name), "smaller": 0}
                    for name in result.get("test_domains", ())
                }
                parts.setdefault("red", {"larger": larger, "smaller": smaller})
                lines.append({"step": 100 * (number + 1), "oracle_by_domain": parts})
            folder.write_metrics(lines)
        return folders, dccl("sweep", path, **given).out

    return run


@pytest.mark.parametrize(("rule", "figure"), [("training-domain", 0.61), ("oracle", 0.71)])
def test_a_rule_picks_as_domainbed_does_and_the_folders_remember(dccl, searched, rule, figure):
    folders, shown = searched(rule)
    assert f"{100 * figure:.1f}" in shown
    assert "66.0" not in shown + dccl("status").out
    for folder in folders:
        shutil.move(folder, Path("moved", folder.name))
    row = only_row(dccl, "moved")
    assert (row["domains"]["red"]["mean"], row["rule"]) == (figure, rule)
    assert row["oracle"] == ("(oracle)" in shown) == (rule == "oracle")
    assert "66.0" in dccl("report", "moved", "--oracle").out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "markdown", "csv", "latex", "html"])
def test_the_oracle_is_marked_in_every_format(dccl, searched, name):
    searched("oracle")
    mark = ",oracle,71.0" if name == "csv" else "on the test domain (oracle)"
    assert mark in dccl("report", format=name).out


def test_leaving_one_out_scores_by_the_other_sources_and_never_by_the_test(dccl, searched):
    def left_out(draw, checkpoint, domain):
        if domain == "red":
            return 1.0 if (draw, checkpoint) == (0, 1) else 0.0
        return 0.6 if (draw, checkpoint, domain) == (1, 0, "blue") else 0.5

    folders, _ = searched("leave-one-out", left_out)
    (pick,) = only_row(dccl)["picks"]
    assert (pick["draw"], pick["step"], pick["test_accuracy"]) == (1, 100, 0.81)
    assert pick["score"] == pytest.approx(0.55)

    shutil.rmtree(folders[-1])
    (pick,) = only_row(dccl)["picks"]
    assert (pick["draw"], pick["compared"]) == (0, 1)
    assert "its log: 1 of 2" in " ".join(dccl("report").out.split())


def test_leaving_one_out_never_scores_a_step_by_another(dccl, searched):
    folders, _ = searched("leave-one-out")
    validator = RunFolder(folders[-1])
    validator.write_metrics(validator.read_metrics()[1:])
    assert [(pick["draw"], pick["compared"]) for pick in only_row(dccl)["picks"]] == [(0, 1)]


def test_leaving_one_out_serves_sets_of_sources_that_overlap(dccl, flags, shapes, sweep_file):
    shutil.copytree(write_dataset(Path("more"), seed=1) / "red", shapes / "pink")
    path = sweep_file(
        "algorithm = 'swad'\ndraws = 1\nchoose = 'leave-one-out'\ntest_domain = 'red'\n"
        "train_domain = [['blue', 'green'], ['blue', 'pink']]"
    )
    pretend_finished(path, **flags)
    chosen = dccl("sweep", path, "--json", **flags).json["chosen"]
    assert [pick["test_domain"] for pick in chosen] == ["blue+green → red", "blue+pink → red"]


def test_a_tie_goes_to_the_earliest_checkpoint_of_the_highest_draw(dccl, searched):
    searched("leave-one-out")
    assert [(pick["draw"], pick["step"]) for pick in only_row(dccl)["picks"]] == [(1, 100)]


def test_each_seed_picks_its_own_and_the_error_is_as_in_any_row(dccl, flags, sweep_file):
    path = sweep_file(f"{ERM}test_domain = 'red'\n[grid]\nseed = [0, 1, 2]")

    def scores(record):
        wins = draw_of(record) == record["seed"] % 2
        return (0.9, 0.8 + 0.02 * record["seed"]) if wins else (0.8, 0.99)

    pretend_finished(path, scores, **flags)
    chosen = dccl("sweep", path, "--json", **flags).json["chosen"]
    assert [pick["draw"] for pick in chosen] == [0, 1, 0]
    cell = only_row(dccl)["domains"]["red"]
    assert (cell["mean"], cell["standard_error"]) == pytest.approx((0.82, 0.02 / 3**0.5))


def test_more_draws_widen_a_search_and_each_method_has_its_own(dccl, flags, sweep_file):
    path = sweep_file("test_domain = 'red'\n[grid]\nalgorithm = ['swad', 'erm']")
    for draws in (2, 3):
        pretend_finished(path, draws=draws, **flags)
        assert f"Checking {draws} draws" in dccl("sweep", path, draws=draws, **flags).err
    (table,) = dccl("report", "--json").json["tables"]
    assert [row["label"] for row in table["rows"]] == [
        f"{name}, best of 3 draws by training-domain validation" for name in ("ERM", "SWAD")
    ]


def test_a_row_that_is_only_partly_a_draw_keeps_all_of_its_runs(dccl, flags, sweep_file):
    pretend_finished(sweep_file("algorithm = 'erm'"), **flags)
    path = sweep_file(f"{ERM}test_domain = 'red'")
    pretend_finished(path, **flags)
    dccl("sweep", path, **flags)
    plain, best = dccl("report", "--json").json["tables"][0]["rows"]
    assert (plain["summary"]["mean"]["mean"], plain["missing"]) == (0.5, [])
    assert [gap["test_domain"] for gap in best["missing"]] == ["blue", "green"]


def test_a_draw_that_another_folder_has_too_is_in_the_search_and_has_its_own_row(
    dccl, flags, sweep_file
):
    path = sweep_file("algorithm = 'erm'\ntest_domain = 'red'")
    flags["split"] = "domainbed"
    for more in ({"out": "runs/main"}, {"out": "runs/search", "draws": 2}):
        pretend_finished(path, lambda record: (0.9 - draw_of(record) / 2, 0.5), **flags | more)
        dccl("sweep", path, **flags | more)
    plain, best = dccl("report", "--json").json["tables"][0]["rows"]
    assert (plain["label"], plain["domains"]["red"]["mean"]) == ("ERM", 0.5)
    assert [(pick["draw"], pick["compared"]) for pick in best["picks"]] == [(0, 2)]


@pytest.mark.slow
def test_an_unfinished_search_says_so_beside_other_datasets_and_in_csv(dccl, flags, sweep_file):
    write_dataset(Path("more"), seed=1)
    path = sweep_file(f"{ERM}[grid]\ndataset = ['shapes', 'more']")
    del flags["dataset"]
    *_, last = pretend_finished(path, **flags)
    dccl("sweep", path, **flags)
    (last / "result.json").unlink()
    _, beside = " ".join(dccl("report").out.split()).split("Datasets side by side")
    assert "its log: 1 of 12" in beside
    assert "its log: 1 of 12" in dccl("report", format="csv").out


def test_the_flag_takes_true_and_false_as_a_file_does(dccl, flags, sweep_file):
    path = sweep_file("algorithm = 'erm'\ntest_domain = 'red'\n[grid]\nlr = [0.1, 0.2]")
    pretend_finished(path, **flags)
    assert "chosen" not in dccl("sweep", path, "--json", choose="false", **flags).json
    assert len(dccl("sweep", path, "--json", choose="true", **flags).json["chosen"]) == 1


def test_without_draws_the_rows_compete_under_the_rule(dccl, flags, sweep_file):
    path = sweep_file("choose = 'training-domain'\ntest_domain = 'red'\n[grid]\nlr = [0.1, 0.2]")
    pretend_finished(
        path, lambda record: (1 - record["recipe"]["lr"], record["recipe"]["lr"]), **flags
    )
    dccl("sweep", path, **flags)
    row = only_row(dccl)
    assert (row["domains"]["red"]["mean"], row["chosen"]) == (0.1, {"red": "DCCL, lr 0.1"})


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["erm", "swad"])
def test_the_rules_read_what_real_runs_log(dccl, flags, brief, sweep_file, algorithm):
    path = sweep_file(f"draws = 1\nalgorithm = '{algorithm}'\ntest_domain = 'red'")
    flags["split"] = "domainbed"  # which tests a saved model on the in split too
    job, *_ = carry_out_here(path, choose="leave-one-out", **flags | brief).runs
    for rule in ("leave-one-out", "oracle"):
        (pick,) = dccl("sweep", path, "--json", choose=rule, **flags | brief).json["chosen"]
        lines = {line["step"]: line for line in job.run.read_metrics()}
        parts = (lines | {None: job.run.read_result()})[pick["step"]]["oracle_by_domain"]["red"]
        assert pick["test_accuracy"] == parts["larger"]
        assert (pick["step"] is None) == (algorithm == "swad")
    assert pick["score"] == parts["smaller"]
    assert len(json.loads(dccl("report", format="json").out)["tables"]) == 1
    assert "damaged" not in dccl("report", format="html").out
