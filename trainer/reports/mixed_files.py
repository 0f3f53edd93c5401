"""Rows that average runs of one `results_version` whose files differ.

They stay one row, as the version promises. But only the author knows whether an edit kept that
promise, so the table says it.
"""

import logging
from collections.abc import Iterable, Iterator

from featcache.errors import first_few
from trainer.reports.labels import hash_length
from trainer.reports.table import ReportRow
from trainer.runs.search import grouped

log = logging.getLogger(__name__)


def mixed_files(rows: Iterable[ReportRow]) -> Iterator[str]:
    """A phrase of the caption for each such row, and a warning that names runs to compare."""
    for row in rows:
        hashed = [run for run in row.runs if run.is_finished and run.record.get("method_hash")]
        for runs in grouped(hashed, lambda run: run.algorithm):
            examples = {str(run.record["method_hash"]): run.path for run in reversed(runs)}
            if len(examples) < 2:
                continue
            length = hash_length(examples)
            lines = [f"{files[:length]}: {examples[files]}" for files in sorted(examples)]
            log.warning(
                f"The row {row.label} averages runs of {runs[0].algorithm} whose files differ, "
                f"such as:\n{first_few(lines)}\nCompare their method folders. If an edit changed "
                "results, raise the method's results_version and train again."
            )
            hashes = ", ".join(files[:length] for files in sorted(examples))
            yield f"{row.label} averages runs whose method files differ ({hashes})"
