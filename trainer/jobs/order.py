"""What a job is to do: its `job.json`, typed."""

import functools
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.runs.copies import SweepFile
from trainer.runs.folder import Record, RunError, read_record, write_record
from trainer.runs.run import upgraded

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# The fields that are stored under other keys.
_STORED_AS = {
    "output": "makes",
    "record": "heading",
    "cache_request": "cache_wish",
    "teacher_request": "teacher_wish",
}


@dataclass(frozen=True)
class JobQueue:
    """Where a submitted job waits."""

    lock: Path | None  # held while the queue exists; None on a scheduler that is not ours
    is_durable: bool = False  # the service's, which it takes up again at its next start


@dataclass(frozen=True, kw_only=True)
class JobOrder:
    settings: Record  # of `dccl train`, or of `dccl cache build`
    output: Path  # the folder of the run or of the cache
    needs: str | None = None  # the name of the build that it waits for
    queue: JobQueue | None = None  # None until it is submitted

    # Only a run has these.
    record: Record = field(default_factory=dict)  # what its `settings.json` will say
    builds: tuple[str, ...] = ()  # the names of all builds that it reads
    label: str | None = None  # its row in a sweep
    is_named: bool = False  # or else the label only spells out settings
    cache_request: str | None = None  # keys by which a later sweep takes the same caches
    teacher_request: str | None = None
    sweep_file: SweepFile | None = None  # for the run to keep

    @property
    def chosen_caches(self) -> dict[str, Path]:
        """The caches that its sweep chose, by the key of each request."""
        requests = {"cache": self.cache_request, "teacher": self.teacher_request}
        return {key: Path(self.settings[name]) for name, key in requests.items() if key}


def write_order(path: Path, order: JobOrder) -> None:
    values = vars(order) | {"output": str(order.output)}
    del values["queue"]
    values["sweep_file"] = asdict(order.sweep_file) if order.sweep_file else None
    stored = {_STORED_AS.get(name, name): value for name, value in values.items()}
    if order.queue:
        lock = order.queue.lock
        stored |= {"keeper": str(lock) if lock else None, "is_durable": order.queue.is_durable}
    write_record(path, stored, sealed=True)


def read_order(path: Path) -> JobOrder:
    from pydantic import ValidationError  # slow to import, and `--help` needs none

    stored = read_record(path)
    values = stored | {name: stored[key] for name, key in _STORED_AS.items() if key in stored}
    if "keeper" in stored:
        values["queue"] = {"lock": stored["keeper"], "is_durable": stored.get("is_durable", False)}
    if values.get("record") and isinstance(values["record"], dict):
        values["record"] = upgraded(values["record"])
    try:
        return _with_its_split(_adapter().validate_python(values))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise RunError(
            f"{path} is damaged ({_STORED_AS.get(name, name)}: {problem['msg']}). Submit its job "
            "again, or remove it."
        ) from error


def _with_its_split(order: JobOrder) -> JobOrder:
    """A run that was planned before the grouped split became the default keeps DomainBed's."""
    if not order.record or order.record.get("split") or order.record.get("benchmark"):
        return order
    return replace(order, settings=order.settings | {"split": "domainbed"})


@functools.cache
def _adapter() -> "TypeAdapter[JobOrder]":
    from pydantic import TypeAdapter

    return TypeAdapter(JobOrder)
