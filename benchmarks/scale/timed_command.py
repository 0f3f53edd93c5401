"""The `dccl` command, which also writes down its time and memory at its first step and its end.

python -m benchmarks.scale.timed_command FIGURES.json train --use-cache
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.figures import peak_memory
from cli.main import main as dccl
from featcache.progress import Advance, logged


def moment() -> dict[str, float]:
    """The clock is one that the parent shares, so it can count from before this process began."""
    return {"clock": time.time(), "cpu_seconds": time.process_time(), "peak_bytes": peak_memory()}


def main() -> None:
    figures, *arguments = sys.argv[1:]
    moments: dict[str, Any] = {}

    @contextmanager
    def display(description: str, total: int | None, unit: str) -> Iterator[Advance]:
        with logged(description, total, unit) as advance:

            def timed(units: int) -> None:
                if unit == "steps" and "first_step" not in moments:
                    moments["first_step"] = moment()
                advance(units)

            yield timed

    try:
        with patch("cli.main.logged", display):
            dccl(arguments)
    finally:
        Path(figures).write_text(json.dumps(moments | {"end": moment()}))


if __name__ == "__main__":
    main()
