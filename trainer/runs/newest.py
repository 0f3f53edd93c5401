"""Of several runs, the one that is meant where one model is wanted."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from featcache.errors import one_line
from featcache.text import some
from trainer.runs.folder import Record, RunError, RunFolder

log = logging.getLogger(__name__)


def now() -> str:
    """A result's `finished_at`. Such texts sort as their times do."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def runs_in(folder: Path) -> list[Path]:
    """Finished or not."""
    inside = sorted(folder.glob("[!.]*/"))
    return [path for path in inside if RunFolder(path).has_begun]


def newest_run(runs: Sequence[Path]) -> Path:
    """The last to finish, of runs in one folder. It says which that is."""
    place = runs[0].parent
    results = {run: RunFolder(run).read_result() for run in runs if RunFolder(run).is_finished}
    if not results:
        raise RunError(f"None of the runs in {place} is finished.")
    newest = max(results, key=lambda run: _finish_time(run, results[run]))
    which = f"the newest of {len(results)} finished runs" if len(results) > 1 else "the only run"
    if len(results) == 1 < len(runs):
        which = "the only finished run"
    message = f"Using {newest}, {which} in {place}."
    held_out = {run: one_line(str(result.get("test_domain"))) for run, result in results.items()}
    if others := sorted(set(held_out.values()) - {held_out[newest]}):
        log.warning(
            f"{message} Its held-out domain is {held_out[newest]}. For {some(others)}, name that "
            "run's own folder."
        )
    else:
        log.info(message)
    return newest


def _finish_time(run: Path, result: Record) -> tuple[str, float]:
    """A copy changes the files' times, so those order only earlier releases' runs, the oldest."""
    return str(result.get("finished_at") or ""), (run / "result.json").stat().st_mtime
