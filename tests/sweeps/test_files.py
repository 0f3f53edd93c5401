"""Reading sweep files."""

import pytest

from featcache.errors import SettingsError
from trainer.sweeps.definition import read_sweep

GRID = """\
dataset = "PACS"
use_cache = true
[grid]
algorithm = ["swad", "dccl"]
seed = [0, 1, 2]
"""


def values(path, **flags):
    return [one.values for one in read_sweep(str(path), flags).combinations]


def test_a_grid_is_the_product_of_its_lists(sweep_file):
    assert values(sweep_file(GRID)) == [
        {"dataset": "PACS", "use_cache": True, "algorithm": algorithm, "seed": seed}
        for algorithm in ("swad", "dccl")
        for seed in (0, 1, 2)
    ]


def test_flags_replace_axes_and_override_variants(sweep_file):
    path = sweep_file(GRID + "[[variant]]\nname = 'slow'\nlr = 0.5\n")
    combinations = read_sweep(str(path), {"seed": 7, "lr": 0.25}).combinations
    assert [(one.values["seed"], one.values["lr"]) for one in combinations] == [(7, 0.25)] * 2
    assert combinations[0].label(combinations[0].values) == "slow, lr=0.25, algorithm=swad"


def test_a_file_from_notepad_reads_like_a_clean_one(sweep_file, tmp_path):
    saved = tmp_path / "notepad.toml"
    saved.write_bytes(GRID.replace("\n", " \r\n").encode("utf-8-sig"))
    assert values(saved) == values(sweep_file(GRID))


def test_keys_may_be_spelt_as_their_flags(sweep_file):
    path = sweep_file("batch-size = 2\n[grid]\nno_gt = [true]\nalgorithm = ['dccl', 'dccl']")
    assert values(path) == [{"batch_size": 2, "gt": False, "algorithm": "dccl"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[variants]]\nlr = 1", "Did you mean variant"),
        ("[variant]\nlr = 1", "double brackets"),
        ("seed = [0, 1]", r"go under \[grid\]"),
        ("[grid]\nseed = []", "one value or more"),
        ("[grid]\nsteps = 5", r"go above \[grid\]"),
        ("[grid]\nlr = [0.1, -1]", "--lr must be above 0"),
        ("[grid]\nseed = [[0]]", "takes one value"),
        ("[grid]\nout = ['a', 'b']", "same for every job"),
        ("[grid]\nchoose = true", "above the first table"),
        ("views = -1", "--views must be at least"),
        ("draws = 0", "1 or more"),
        ("draws = 3\nchoose = false", "draws compete"),
        ("draws = 3\nchoose = true", "draws compete"),
        ("choose = 'orakle'", "Did you mean oracle"),
        ("draws = 2001", "2,000 at most"),
        ("teacher_image_size = 'big'", "teacher_image_size"),
        ("workers = 2", "Give --workers to the command"),
        ("# to do", "it is empty"),
        ("gt = true\nno_gt = true", "set twice"),
        ("[[variant]]\nname = 'a'\n[[variant]]\nname = 'a'", "two variants are named"),
        ("dataset = PACS", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file(sweep_file, text, message):
    with pytest.raises(SettingsError, match=rf"sweep\.toml.*{message}"):
        values(sweep_file(text))


def test_a_huge_grid_is_refused_before_it_is_multiplied_out(sweep_file):
    axes = "".join(f"{key} = {list(range(1, 101))}\n" for key in ("seed", "steps", "lr", "w_gt"))
    with pytest.raises(SettingsError, match=r"100,000,000 combinations.* 2,000 at most"):
        values(sweep_file(f"[grid]\n{axes}"))


def test_an_unknown_preset_lists_the_known(dccl):
    error = dccl("sweep", "ablations", fails=True).err
    assert (
        "main, positives, search, single-source, variants, wilds. Did you mean ablation?" in error
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--detach"], "Start `dccl serve`"),
        (["--workers", "2", "--scheduler", "file.json"], "Give one"),
        (["--scheduler", "absent.json"], "absent.json cannot be read"),
    ],
)
def test_a_place_to_run_that_cannot_be_is_refused(dccl, words, message):
    assert message in dccl("sweep", "main", *words, fails=True).err


def test_a_key_that_no_method_has_is_named(dccl, shapes, sweep_file):
    error = dccl("sweep", sweep_file("stepz = 3"), dataset=shapes, fails=True).err
    assert "no setting 'stepz'. Did you mean steps?" in error
