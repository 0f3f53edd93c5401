"""Does any fault go unsaid, or lose finished work?

python -m benchmarks.faults [SUBJECT ...] [--seeds N]
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.faults import caches
from benchmarks.faults.outcome import TrialResult, tally
from benchmarks.faults.trials import SUBJECTS, trials
from benchmarks.figures import as_json, keep
from featcache.stores import STORES

# For each fault, and of caches for each format too.
SEEDS = {"caches": 13, "runs": 12, "reports": 10, "exports": 10, "service": 4}


def outcomes_of(subject: str, seeds: range) -> Iterator[tuple[str, int, TrialResult]]:
    for store in STORES if subject == "caches" else ():
        with tempfile.TemporaryDirectory() as folder:
            cache = caches.prepare(Path(folder), store)
            for fault in caches.FAULTS:
                yield from ((fault, seed, caches.try_fault(cache, fault, seed)) for seed in seeds)
    if subject in SUBJECTS:
        context = multiprocessing.get_context("forkserver")
        with tempfile.TemporaryDirectory() as folder, trials(context, Path(folder)) as trial:
            for fault in SUBJECTS[subject][1]:
                yield from ((fault, seed, trial(subject, fault, seed)) for seed in seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SEEDS)}")
    parser.add_argument("--seeds", type=int, help="for each fault")
    asked = parser.parse_args()
    if unknown := set(asked.subjects) - set(SEEDS):
        parser.error(f"there is no subject {unknown.pop()}")
    multiprocessing.set_forkserver_preload(["benchmarks.faults.trials", "trainer.engine.run"])

    every, subjects = [], {}
    for subject in asked.subjects or SEEDS:
        by_fault: dict[str, list[TrialResult]] = {}
        for fault, seed, outcome in outcomes_of(subject, range(asked.seeds or SEEDS[subject])):
            by_fault.setdefault(fault, []).append(outcome)
            if not outcome.is_good:
                print(f"{subject}, {fault}, seed {seed}: {outcome}", file=sys.stderr)
        found = [outcome for outcomes in by_fault.values() for outcome in outcomes]
        tallies = {fault: tally(outcomes) for fault, outcomes in by_fault.items()}
        subjects[subject] = {"total": tally(found), "by_fault": tallies}
        every += found
    figures = {"total": tally(every), "subjects": subjects}
    if asked.subjects or asked.seeds:  # only the whole benchmark's figures are kept
        sys.stdout.write(as_json(figures))
    else:
        keep("faults", figures)
    if not all(outcome.is_good for outcome in every):
        raise SystemExit("A fault was silent or unclear, lost work, or was not repaired.")


if __name__ == "__main__":
    main()
