"""The commands of docs/own-photos.md, as they are written but for the networks."""

import glob
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.pictures import write_dataset

DOCS = Path(__file__).parents[2] / "docs"
# Those of the page in 92e322e, which users have in their scripts.
RELEASED = """
    dccl data check --dataset photos
    dccl cache build --dataset photos --backbone vit_small_patch14_dinov2.lvd142m --views 0
    dccl probe --dataset photos --out runs/sites
    dccl evaluate runs/sites/*-sketches-* --out mistakes.html --predictions mistakes.csv
    dccl probe --dataset photos --protocol all-domains --out runs/probe
    dccl predict runs/probe/* new_photos --unknown 0.05
    dccl train --dataset photos --algorithm swad --backbone resnet18 --image-size 112 \
        --batch-size 8 --epochs 10 --teacher caches/photos-* --test-domain sketches --out runs/tuned
    dccl train --dataset photos --init runs/tuned/* --algorithm swad --batch-size 8 \
        --epochs 5 --teacher caches/photos-* --protocol all-domains --out runs/final
    dccl export runs/final/* exported --onnx
    dccl predict exported new_photos --format csv
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def follow_twice(dccl, random_weights):
    """Runs a page's commands, adds the class `post`, and runs them again."""
    (write_dataset(Path("all")) / "red").rename("all/sketches")
    shutil.copytree("all", "photos", ignore=shutil.ignore_patterns("post"))
    later = write_dataset(Path("later"), per_class=1, seed=5)
    shutil.copytree(later / "blue", "new_photos")
    Path("new_site").mkdir()
    for photo in later.glob("green/*/*"):
        shutil.copy(photo, f"new_site/{photo.parent.name}.png")

    def with_tiny_networks(line):
        def backbone(found):
            name = "test_resnet" if found[1] == "resnet18" else "test_vit"
            return f"--backbone {name} --weights {random_weights(name)} --image-size 32"

        line = re.sub(r"--backbone (\S+)( --image-size \d+)?", backbone, line)
        return re.sub(r"--teacher vit\S+", "--teacher test_vit", line)

    def follow(page):
        for line in re.findall(r"^    dccl (.+)$", page.replace("\\\n", ""), re.M):
            words = with_tiny_networks(line).split()
            outcome = dccl(*(found for word in words for found in glob.glob(word) or [word]))  # noqa: PTH207
            assert "Warning" not in outcome.err, line
        assert len(outcome.out.splitlines()) == 1 + 3
        assert all(Path(name).is_file() for name in ("mistakes.html", "exported/model.onnx"))
        return json.loads(Path("exported/config.json").read_text())["label_names"]

    def twice(page):
        assert follow(page) == ["bar", "disc"]
        Path("exported").rename("deployed")
        shutil.copytree("all", "photos", dirs_exist_ok=True)
        assert follow(page) == ["bar", "disc", "post"]

    return twice


def test_the_page_leads_to_a_deployed_model_without_a_warning_and_does_so_again(follow_twice):
    follow_twice((DOCS / "own-photos.md").read_text())
    assert Path("audit.html").is_file()
    tuned = [json.loads(path.read_text()) for path in Path("runs/tuned").glob("*/result.json")]
    assert [run["recipe"]["stored_views"] for run in tuned] == [0, 0]

    for name in ("one.jpg", "two.jpg"):
        shutil.copy("new_photos/bar/000.png", name)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "models.md").read_text(), re.S)
    exec(next(one for one in blocks if "Predictor" in one), names := {})
    assert {one.label for one in names["answer"].top} == {"bar", "disc", "post"}


def test_the_released_pages_commands_do_too(follow_twice):
    follow_twice(RELEASED)
