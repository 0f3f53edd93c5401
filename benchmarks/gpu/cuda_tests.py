"""The tests marked `cuda`, with each outcome recorded as it comes."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu.record import StageRecord

TESTS = Path(__file__).parents[2] / "tests"


class Tally:
    def __init__(self, record: StageRecord) -> None:
        self._record = record
        self._counts = Counter(passed=0, failed=0, skipped=0)
        self._failures: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.when == "call" or not report.passed:
            self._counts[report.outcome] += 1
            if report.failed:
                self._failures.append(report.nodeid)
                print(f"\n{report.longreprtext}")  # now, as the stage may not live to the summary
            self._record.add(**self._counts, failures=self._failures)

    pytest_collectreport = pytest_runtest_logreport


def run_cuda_tests(record: StageRecord) -> None:
    # Other files import packages that the machine may lack.
    files = [file for file in sorted(TESTS.rglob("test_*.py")) if "mark.cuda" in file.read_text()]
    flags = "-m cuda -v --tb=short --no-summary --continue-on-collection-errors -p no:cacheprovider"
    if code := pytest.main([*flags.split(), *map(str, files)], plugins=[Tally(record)]):
        sys.exit(code)
