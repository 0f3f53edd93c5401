"""A copy of a run's metrics for TensorBoard, where that is installed."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.runs.folder import Record, RunFolder


@contextmanager
def mirrored(folder: RunFolder, history: list[Record]) -> Iterator[Callable[[Record], None]]:
    """Start from `history`, and yield a function that adds a line of metrics."""
    if importlib.util.find_spec("tensorboard") is None:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # A killed run may have logged steps past its checkpoint.
    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    with SummaryWriter(str(folder.path / "tensorboard")) as writer:

        def add(line: Record) -> None:
            scalars = {f"losses/{name}": value for name, value in line["losses"].items()}
            scalars |= {name: value for name, value in line.items() if isinstance(value, float)}
            for name, value in scalars.items():
                writer.add_scalar(name, value, line["step"])
            writer.flush()

        for line in history:
            add(line)
        yield add
