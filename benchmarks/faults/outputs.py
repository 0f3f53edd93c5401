"""Faults in `dccl report --out` and `dccl export`, and in the runs that they read."""

import shutil
from functools import cache
from pathlib import Path
from random import Random

from benchmarks.faults.bench import INTERRUPTIONS, RUNS, Bench, disk_use_of
from benchmarks.faults.commands import dccl, succeeding
from benchmarks.faults.damage import DAMAGE
from benchmarks.faults.outcome import Detection, TrialResult, changed, leftovers, stamps
from benchmarks.faults.runs import detection_of

FAULTS = (*INTERRUPTIONS, *DAMAGE)

Content = dict[str, bytes]


def try_report(bench: Bench, fault: str, rng: Random) -> TrialResult:
    target = f"report.{rng.choice(['html', 'html', 'json', 'csv', 'md', 'tex'])}"
    words = ("report", RUNS, "--out", target)
    return _try(bench, fault, rng, words, ["*/*.json*"], earlier=b"the earlier report")


def try_export(bench: Bench, fault: str, rng: Random) -> TrialResult:
    run = min(bench.results)
    sources = [f"{run}/result.json", f"{run}/model.safetensors"]
    words = ("export", RUNS / run, "exported")
    return _try(bench, fault, rng, words, sources, earlier=None)


def _try(
    bench: Bench,
    fault: str,
    rng: Random,
    words: tuple[object, ...],
    sources: list[str],
    earlier: bytes | None,
) -> TrialResult:
    target, right = Path(str(words[-1])), _faultless(bench, words)
    disk_use = disk_use_of(bench, bench.finished, words, target.name)
    bench.begin(bench.finished)
    if earlier:
        target.write_bytes(earlier)
    elif rng.random() < 0.5:
        target.mkdir()
    before = _content(target)
    read = sorted(file for pattern in sources for file in RUNS.glob(pattern))
    harmed = rng.choice(read) if fault in DAMAGE else None
    work = stamps(file for file in RUNS.glob("*/*.*") if file != harmed)

    if harmed:
        DAMAGE[fault](harmed, rng)
        answer = dccl(*words)
        verdict = detection_of(answer, harmed, _content(target) == right)
        if verdict == Detection.SILENT and _says_so_itself(target, right):
            verdict = Detection.TOLD
        evidence, is_spoilt = f"{harmed} {target}\n{answer.err}", False
        shutil.copy(bench.finished / harmed, harmed)  # "Copy it again."
        shutil.rmtree(target, ignore_errors=True)
    else:
        verdict, evidence = bench.interrupt(fault, words, disk_use, rng)
        allowed = [right] if verdict == Detection.HARMLESS else [right, before]
        is_spoilt = _content(target) not in allowed
        if is_spoilt:
            verdict = Detection.SILENT
    if earlier or _content(target) != right:
        evidence += dccl(*words).err
    lost = changed(work) + bool(earlier and is_spoilt)
    is_repaired = _content(target) == right and not leftovers(Path())
    return TrialResult(verdict, len(work) + bool(earlier) - lost, lost, is_repaired, evidence)


def _says_so_itself(report: Path, right: Content) -> bool:
    """A report lists what it had to leave out, and the runs that have no result."""
    found, usual = (b"".join(content.values()).lower() for content in (_content(report), right))
    return any(found.count(word) > usual.count(word) for word in (b"damaged", b"unfinished"))


@cache
def _faultless(bench: Bench, words: tuple[object, ...]) -> Content:
    bench.begin(bench.finished)
    succeeding(*words)
    return _content(Path(str(words[-1])))


def _content(target: Path) -> Content:
    files = [target, *target.rglob("*")]
    return {str(file): file.read_bytes() for file in files if file.is_file()}
