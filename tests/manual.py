"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data" / "README.md"])


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands(page):
    """The words after `dccl` of each command that stands on a line of its own."""
    text = page.read_text().replace("\\\n", "")
    lines = re.findall(r"^    (?:\w+=\S+ )?dccl (.+)$", text, re.M)
    for script in blocks(page, "bash"):
        lines += re.findall(r"^dccl (.+)$", script, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def inline_code(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
