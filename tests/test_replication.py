"""Runs beside the authors' curves: what counts as parting, and what may be compared at all."""

import json
from pathlib import Path

import pytest
from PIL import Image

from benchmarks import canvas
from benchmarks.replication.__main__ import main
from benchmarks.replication.comparison import (
    AUTHORS,
    DOMAINS,
    authors_curve,
    comparisons,
    our_curve,
    parted,
)
from trainer import TrainSettings, train
from trainer.runs.folder import RunFolder


@pytest.fixture(scope="module")
def real_run(tmp_path_factory, shared_cache, brief):
    out = tmp_path_factory.mktemp("real")
    return train(TrainSettings(cache=shared_cache, test_domain="red", out=out, **brief))[0]


@pytest.fixture
def write_run(real_run):
    """A run of the paper's settings whose curve is the authors', but for `drift` on PMA."""

    def write(domain, accuracy, drift=1.0, **changes):
        record = real_run | AUTHORS["settings"] | {"dataset": "PACS", "benchmark": "PACS"}
        record |= {"domains": DOMAINS, "test_domain": domain, "test_accuracy": accuracy}
        record |= {"steps": 5000, "departures": {}} | changes
        folder = RunFolder(Path("runs", f"{domain}-{record['seed']}"))
        folder.path.mkdir(parents=True)
        folder.write_metrics(
            [
                point | {"losses": {"ce": point["ce"], "pma": drift * point["pma"]}}
                for point in authors_curve(domain)[:5]
            ]
        )
        folder.write_result(record)

    return write


@pytest.mark.parametrize(
    ("name", "within", "beyond"),
    [("ce", 0.124, 0.126), ("cdc", 3.93, 3.91), ("pma", 4.07, 4.09), ("val_accuracy", 0.93, 0.91)],
)
def test_each_figure_parts_past_its_own_limit(name, within, beyond):
    authors = {"ce": 0.1, "cdc": 4.0, "pma": 4.0, "val_accuracy": 0.95}
    assert parted(authors | {name: within}, authors) == []
    assert parted(authors | {name: beyond}, authors) == [name]


def test_losses_are_averaged_over_the_authors_hundred_steps():
    lines = [(25, 8.0), (100, 4.0), (200, 3.0), (400, 2.0), (450, 1.0)]
    metrics = [{"step": step, "losses": {"ce": ce}, "val_accuracy": 0.5} for step, ce in lines]
    assert [(point["step"], point["ce"]) for point in our_curve(metrics)] == [(100, 5), (200, 3)]


@pytest.mark.slow
def test_the_command_says_where_runs_part_and_draws_them(write_run, capsys):
    for domain, accuracy in zip(DOMAINS, (0.9, 0.8, 1.0, 0.7), strict=True):
        write_run(domain, accuracy, drift=1.03 if domain == "photo" else 1.01)
    main(["runs", "--json=kept.json", "--picture=curves.png"])
    printed = capsys.readouterr().out
    assert "part at 5 of 20 checkpoints" in printed
    assert "need not agree" not in printed
    assert "r97993346-design" in printed
    (kept,) = json.loads(Path("kept.json").read_text())["comparisons"]
    assert [point["parted"] for point in kept["domains"]["photo"]["points"]] == [["pma"]] * 5
    assert kept["held_out_percent"]["ours"]["mean"] == 85
    assert kept["held_out_percent"]["the paper (published)"]["sketch"] == 83.3
    assert "their log" not in kept["held_out_percent"]  # of 500 steps
    with Image.open("curves.png") as picture:
        assert picture.width > picture.height


def test_other_settings_are_named_and_seeds_make_no_mean_together(write_run):
    for domain in DOMAINS[:3]:
        write_run(domain, 0.9)
    write_run("sketch", 0.9, seed=1, image_size=112, departures={"lr": 1e-3, "gt_view": "other"})
    usual, other = comparisons(Path("runs"))
    assert usual["held_out_percent"]["ours"].keys() == set(DOMAINS[:3])
    assert other["unlike_the_authors"] == {"seed": 1, "image_size": 112, "lr": 1e-3}


def test_runs_on_other_images_are_refused(real_run):
    with pytest.raises(SystemExit, match="is of dccl on PACS"):
        main([real_run["path"]])


def test_the_canvas_benchmark_starts_from_the_runs_own_figures(real_run):
    canvas.main([real_run["path"], "--out=."])
    (figures,) = json.loads(Path("canvas.json").read_text())["runs"].values()
    for part, key in (("validation", "val_accuracy"), ("held_out", "test_accuracy")):
        assert figures[part]["canvas_percent"] == pytest.approx(100 * real_run[key], abs=1e-3)
