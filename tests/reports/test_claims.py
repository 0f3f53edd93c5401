"""docs/claims.md runs as it is written, on a tiny "PACS" with one domain held out."""

import re
from pathlib import Path

import pytest

from tests.manual import ROOT, blocks, commands
from tests.pictures import write_dataset
from trainer import TrainSettings, train

PAGE = ROOT / "docs" / "claims.md"


@pytest.mark.slow
def test_from_a_method_file_to_a_table_a_test_and_a_plot(dccl, tiny, brief):
    write_dataset(Path("data/PACS"))
    for name, language in {"compact.py": "python", "sweep.toml": "toml"}.items():
        Path(name).write_text(*blocks(PAGE, language))
    dccl("cache", "build", dataset="PACS", views=1, **tiny)
    small = tiny | brief | {"steps": 2, "test_domain": "red", "split": "domainbed"}
    for words in commands(PAGE):
        if words[0] == "sweep":
            # Trained in this process, since a job's own takes seconds to start.
            for job in dccl(*words, "--dry-run", "--json", **small).json["jobs"]:
                train(TrainSettings.from_mapping(job["settings"]))
        dccl(*words, **small if words[0] == "sweep" else {})

    table = Path("table.tex").read_text()
    header, *lines = (
        [cell.strip() for cell in line.removesuffix(r"\\").split("&")]
        for line in table.splitlines()
        if line.endswith(r"\\")
    )
    assert header == ["method", "seeds", "red", "mean", "difference", r"95\% interval", "p"]
    assert [line[:2] for line in lines] == [
        [label, "3"] for label in ("ERM", "SWAD", "Ours, chosen on validation")
    ]
    assert [bool(line[4]) for line in lines] == [True, False, True]
    assert "paired t-test over seeds, with Bonferroni's correction for 2 rows" in table
    assert "compact@" not in table

    (plotted,) = dccl("report", "--json", rows="Ours").json["tables"]
    points = [
        (point["label"], point["setting"], point["value"]) for point in plotted["sensitivity"]
    ]
    assert points == [("Ours", "gamma", value) for value in (0.1, 1, 10)]
    pages = len(re.findall(rb"/Type /Page\b", Path("plots.pdf").read_bytes()))
    assert pages == 1
