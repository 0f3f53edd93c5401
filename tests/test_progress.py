import pytest

from featcache.progress import _status


@pytest.mark.parametrize(
    ("done", "total", "unit", "expected"),
    [
        (20, 300, "steps", "20/300 steps, 2.00/s, 02:20 left"),
        (5, 5000, "steps", "5/5,000 steps, 0.50/s, 2:46:30 left"),
        (0, 300, "steps", "0/300 steps, 0.00/s"),
        (12_000, None, "files", "12,000 files, 1,200/s"),
        (54_700_000, 1_094_000_000, "bytes", "54.7 MB of 1.1 GB, 5.5 MB/s, 03:10 left"),
        (54_700_000, None, "bytes", "54.7 MB, 5.5 MB/s"),
    ],
)
def test_progress_after_ten_seconds(done, total, unit, expected):
    assert _status(done, total, unit, seconds=10) == expected
