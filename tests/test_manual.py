"""The manual's methods do what it says, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data" / "README.md"]


def saved_example(name):
    page = (ROOT / "docs" / "extending.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    (block,) = [one for one in blocks if f"class {name}(" in one]
    path = Path(f"{name.lower()}.py")
    path.write_text(block)
    return path


def test_the_subclass_trains_with_dccls_terms_and_its_own(dccl, brief, shared_cache):
    flags = brief | {"cache": shared_cache, "test_domain": "red", "w_gt": 0.5, "set": "w_gap=2"}
    (result,) = dccl("train", "--json", algorithm=saved_example("Consistent"), **flags).json
    assert (result["recipe"]["w_gap"], result["recipe"]["w_gt"]) == (2, 0.5)
    first_line = Path(result["path"], "metrics.jsonl").read_text().splitlines()[0]
    losses = json.loads(first_line)["losses"]
    assert losses.keys() == {"ce", "cdc", "pma", "gt", "gap"}
    assert losses["gap"] > 0


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert not [link for link in links if not leads_somewhere(link, page)]
