"""A copy of a run's metrics for TensorBoard, where that is installed."""

import importlib.util
import io
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.runs.folder import Record, RunFolder

log = logging.getLogger(__name__)


@contextmanager
def mirrored(folder: RunFolder, history: list[Record]) -> Iterator[Callable[[Record], None]]:
    """Start from `history`, and yield a function that adds a line of metrics."""
    if importlib.util.find_spec("tensorboard") is None:
        yield lambda line: None
        return
    path = folder.path / "tensorboard" / f"events.out.tfevents.{int(time.time())}.dccl"
    # A killed run may have logged steps past its checkpoint.
    shutil.rmtree(path.parent, ignore_errors=True)

    def add(*lines: Record) -> None:
        # Not by SummaryWriter, whose thread dies with a traceback on a full disk.
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(b"".join(map(_event, lines)))
        except OSError as error:
            log.warning(f"{path} lacks some of what metrics.jsonl holds: {error.strerror}.")

    add(*history)
    yield add


def _event(line: Record) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer import record_writer  # type: ignore[import-untyped]

    scalars = {f"losses/{name}": value for name, value in line["losses"].items()}
    scalars |= {name: value for name, value in line.items() if isinstance(value, float)}
    values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
    event = Event(wall_time=time.time(), step=line["step"], summary={"value": values})
    framed = io.BytesIO()
    record_writer.RecordWriter(framed).write(event.SerializeToString())
    return framed.getvalue()
