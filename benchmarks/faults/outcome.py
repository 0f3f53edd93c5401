"""What came of a fault, and the checks that all subjects share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

Stamps = dict[Path, tuple[int, int]]


class Detection(StrEnum):
    TOLD = "told"  # an error, a warning or `status` said so, and no wrong answer came without one
    HARMLESS = "harmless"  # every answer was that of a faultless command
    SILENT = "silent"  # a wrong answer, or half a file, without a word
    UNCLEAR = "unclear"  # a traceback, or an error without the path or the remedy


@dataclass(frozen=True)
class TrialResult:
    verdict: Detection
    kept: int  # pieces of finished work that the fault did not itself hit, and that lasted
    lost: int
    is_repaired: bool  # the remedy gave the faultless result, and left nothing behind
    evidence: str = ""

    @property
    def is_good(self) -> bool:
        is_known = self.verdict in (Detection.TOLD, Detection.HARMLESS)
        return is_known and not self.lost and self.is_repaired


def worst(*verdicts: Detection) -> Detection:
    order = [Detection.SILENT, Detection.UNCLEAR, Detection.TOLD, Detection.HARMLESS]
    return min(verdicts, key=order.index)


def stamps(paths: Iterable[Path]) -> Stamps:
    """A file that is written again, even with the same bytes, gets another."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.exists()}


def changed(before: Stamps) -> int:
    return len(before.items() - stamps(before).items())


def leftovers(folder: Path) -> list[Path]:
    return [path for path in folder.rglob(".*") if path.name not in (".lock", ".jobs", ".builds")]


def tally(outcomes: list[TrialResult]) -> dict[str, int]:
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    return {
        "faults": len(outcomes),
        **{verdict.value: verdicts[verdict] for verdict in Detection},
        "work_kept": sum(outcome.kept for outcome in outcomes),
        "work_lost": sum(outcome.lost for outcome in outcomes),
        "repaired": sum(outcome.is_repaired for outcome in outcomes),
    }
