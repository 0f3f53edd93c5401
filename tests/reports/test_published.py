"""Published figures appear with the paper's settings, and only then."""

import json

import pytest

MISMATCH = {"backbone": "resnet18", "anchor_backbone": "resnet50", "anchor_weights_hash": "abc"}


@pytest.mark.parametrize(
    ("changes", "figure"),
    [
        ({"seed": 2}, 0.735),
        ({"gt_view": "other"}, 0.735),
        ({"track_test": True}, 0.735),
        ({"algorithm": "erm"}, 0.676),
        ({"algorithm": "miro"}, 0.724),
        ({"algorithm": "self-contrast"}, 0.689),
        ({"pma": False, "gt": False}, 0.718),
        ({"pma": False, "gt": False, "positives": "same-domain"}, 0.704),
        ({"cdc": False}, 0.731),
        ({"augment": "standard"}, 0.730),
        ({"label_ratio": 0.05}, 0.575),
        ({"backbone": "resnet18"}, 0.675),
        (MISMATCH | {"anchor_weights_file": None}, 0.626),
    ],
)
def test_the_papers_settings_get_the_papers_figure(runs, rows, changes, figure):
    runs.as_in_paper("OfficeHome", **changes)
    (row,) = rows().values()
    assert row["published"]["summary"] == {"mean": figure}


@pytest.mark.parametrize(
    "changes",
    [
        {"images": 560},
        {"benchmark": None},
        {"backbone": "resnet50.a1_in1k"},
        {"weights_file": "mine.safetensors"},
        {"image_size": 112},
        {"steps": 300},
        {"batch_size": 16},
        {"label_ratio": 0.2},
        {"cdc": False, "lr": 1e-4},
        {"algorithm": "dccl-paper"},
        {"algorithm": "erm", "backbone": "resnet18"},
        MISMATCH | {"anchor_weights_file": "mine.safetensors"},
    ],
)
def test_any_other_setting_gets_none(dccl, runs, changes):
    runs.as_in_paper("OfficeHome", **changes)
    assert "published" not in dccl("report").out.lower()


def test_weights_of_unknown_origin_count_only_if_another_run_knows_them(runs, rows):
    file = runs.as_in_paper("VLCS") / "result.json"
    record = json.loads(file.read_text())
    del record["weights_file"]
    file.write_text(json.dumps(record))
    assert rows()["DCCL"]["published"] is None
    runs.as_in_paper("VLCS", algorithm="erm")
    assert rows()["DCCL"]["published"]["summary"] == {"mean": 0.8}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "markdown", "csv", "latex", "html", "json"])
def test_a_figure_is_marked_and_dccls_comes_with_its_caveat(dccl, runs, name):
    def report():
        return " ".join(dccl("report", format=name).out.split())

    runs.as_in_paper("PACS", algorithm="swad")
    assert "not measured here" in report()
    assert "other view" not in report()
    runs.as_in_paper("PACS")
    assert "program applies GT to the other view" in report()
    assert ("0.905" if name == "json" else "90.5") in report()
