"""Sets the curves and results of DCCL's runs on PACS beside the authors', and says where they part.

python -m benchmarks.replication runs
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.figures import as_json
from benchmarks.replication.comparison import AUTHORS, comparisons
from benchmarks.replication.display import draw, show
from featcache.errors import DcclError


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="?", default="runs", help="a run, or their folder")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the figures")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the curves")
    options = parser.parse_args(words)
    try:
        found = comparisons(options.runs)
    except DcclError as error:
        sys.exit(str(error))
    if not found:
        sys.exit(f"No run in {options.runs} is of dccl on PACS, with one domain held out.")
    for comparison in found:
        show(comparison)
    if options.json:
        options.json.write_text(as_json({"credit": AUTHORS["credit"], "comparisons": found}))
    if options.picture:
        if len(found) > 1:
            sys.exit(f"A picture takes runs of one setting and seed, and here are {len(found)}.")
        draw(found[0], options.picture)


if __name__ == "__main__":
    main(sys.argv[1:])
