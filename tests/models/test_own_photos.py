"""The commands of docs/own-photos.md, as they are written but for the networks."""

import glob
import re
import shutil
from pathlib import Path

import pytest

from tests.pictures import write_dataset

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
def test_the_page_leads_from_a_folder_to_a_deployed_model_without_a_warning(dccl, tiny):
    (write_dataset(Path("photos")) / "red").rename("photos/sketches")
    shutil.copytree(write_dataset(Path("later"), per_class=1, seed=5) / "blue", "new_photos")
    page = (DOCS / "own-photos.md").read_text().replace("\\\n", "")
    network = f"--backbone {tiny['backbone']} --weights {tiny['weights']} --image-size 32"
    for line in re.findall(r"^    dccl (.+)$", page, re.M):
        line = re.sub(r"--backbone \S+( --image-size \d+)?", network, line)
        words = [found for word in line.split() for found in glob.glob(word) or [word]]  # noqa: PTH207
        outcome = dccl(*words)
        assert "Warning" not in outcome.err, line
    assert len(outcome.out.splitlines()) == 1 + 3
    assert all(Path(name).is_file() for name in ("mistakes.html", "exported/model.onnx"))

    for name in ("one.jpg", "two.jpg"):
        shutil.copy("new_photos/bar/000.png", name)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "models.md").read_text(), re.S)
    exec(next(one for one in blocks if "Predictor" in one), names := {})
    assert {one.label for one in names["answer"].top} == {"bar", "disc", "post"}
