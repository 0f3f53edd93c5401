"""The one loop that serves every method: step, validate, checkpoint, resume."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from torch import Tensor

from featcache.progress import track
from trainer.data.batches import Batches, Unrendered, seed_generators
from trainer.engine.learner import Learner
from trainer.engine.selection import Selector
from trainer.engine.signals import StoppedError, deferred_signals
from trainer.engine.timers import DataWatch, StepTimer
from trainer.runs.checkpoint import load_checkpoint, save_checkpoint
from trainer.runs.folder import Record, RunError, RunFolder
from trainer.runs.tensorboard import mirrored

# Checkpoints are saved at validations, as often as keeps them under this share of the time.
_CHECKPOINT_SHARE = 0.05


@dataclass
class Progress:
    step: int = 0
    history: list[Record] = field(default_factory=list)
    loss_sums: dict[str, Tensor] = field(default_factory=dict)  # since the last validation
    absences: dict[str, int] = field(default_factory=dict)  # steps since then without the term
    step_seconds: list[float] = field(default_factory=list)


@dataclass
class Loop:
    learner: Learner
    selector: Selector
    batches: Batches
    validate: Callable[[], Record]
    score_name: str  # the entry of `validate` that ranks checkpoints
    folder: RunFolder
    slow_data_remedy: str
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self._recipe = self.learner.method.recipe
        self._timer = StepTimer(self.learner.runtime)
        self._data_watch = DataWatch(self.learner.runtime, self.slow_data_remedy)
        self._next_checkpoint = 0.0

    def resume(self) -> int | None:
        """Take up the folder's checkpoint, and give its step."""
        state = load_checkpoint(self.folder.checkpoint, self.learner.runtime.device)
        if state is None:
            return None
        self.learner.restore(state["learner"])
        self.selector.restore(state["selector"])
        self.progress = Progress(**state["progress"])
        return self.progress.step

    def run(self, description: str) -> None:
        progress, recipe = self.progress, self._recipe
        steps = range(progress.step + 1, recipe.steps + 1)
        self.folder.write_metrics(progress.history)
        with (
            deferred_signals() as stop,
            mirrored(self.folder, progress.history) as mirror,
            closing(self.batches.read_ahead(steps)) as ahead,
            track(description, len(steps), "steps") as advance,
        ):
            while progress.step < recipe.steps and not self.selector.wants_to_stop:
                with self._timer.step():
                    with self._data_watch.waiting():
                        read = next(ahead)
                    self._step(read)
                if progress.step % recipe.eval_every == 0 or progress.step == recipe.steps:
                    mirror(self._end_segment())
                advance(1)
                if stop.signal_number:
                    break
            # Also after the last step: selecting and testing can take minutes, and be cut short.
            self._save()
        if stop.signal_number:
            raise StoppedError(
                f"Stopped after step {progress.step}, and saved. The same command resumes.",
                stop.signal_number,
            )

    def _step(self, read: Unrendered) -> None:
        # Live anchors meet the step's convolutions first, and cuDNN keeps its first choice.
        with self.learner.runtime.tuned():
            batch = self.learner.compiler.attempt(lambda: self.batches.render(read))
        progress = self.progress
        progress.step += 1
        # Dropout and noise follow from the step, so a checkpoint needs no generator's state.
        seed_generators(self._recipe.seed, progress.step, self.learner.runtime.device)
        terms = self.learner.step(batch)
        before = progress.step - 1 - (progress.history[-1]["step"] if progress.history else 0)
        for name in terms.keys() ^ progress.loss_sums.keys():
            progress.absences[name] = progress.absences.get(name, 0) + (
                before if name in terms else 1
            )
        for name, term in terms.items():
            progress.loss_sums[name] = progress.loss_sums.get(name, 0) + term
        self.selector.after_step()

    def _end_segment(self) -> Record:
        progress = self.progress
        length = progress.step - (progress.history[-1]["step"] if progress.history else 0)
        sums, absences = self._checked_sums(), progress.absences
        losses = {name: total / (length - absences.get(name, 0)) for name, total in sums.items()}
        with self.selector.validating():
            line = {"step": progress.step, **self.validate(), "losses": losses}
        self._refuse_unless_finite({"validation": line["val_loss"]})
        loss = line.get("val_balanced_loss", line["val_loss"])  # only a user's own data has that
        self.selector.after_validation(loss, line[self.score_name])
        progress.history.append(line)
        progress.loss_sums, progress.absences = {}, {}
        self._note_times()
        if progress.step < self._recipe.steps and time.monotonic() >= self._next_checkpoint:
            self._save()
        self.folder.write_metrics(progress.history)
        return line

    def _save(self) -> None:
        self._checked_sums()
        started = time.monotonic()
        self._note_times()
        state = {
            "learner": self.learner.state(),
            "selector": self.selector.state(),
            "progress": vars(self.progress),
        }
        save_checkpoint(self.folder.checkpoint, state)
        self._next_checkpoint = started + (time.monotonic() - started) / _CHECKPOINT_SHARE

    def _note_times(self) -> None:
        seconds = self._timer.take()
        self.progress.step_seconds += seconds
        self._data_watch.review(seconds)

    def _checked_sums(self) -> dict[str, float]:
        sums = {name: total.item() for name, total in self.progress.loss_sums.items()}
        self._refuse_unless_finite(sums)
        return sums

    def _refuse_unless_finite(self, losses: dict[str, float]) -> None:
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            is_half = self.learner.runtime.precision != "fp32"
            raise RunError(
                f"The loss was not finite by step {self.progress.step} ({', '.join(broken)}). "
                f"Lower --lr from {self._recipe.lr:g}"
                + (", or use --precision fp32." if is_half else ".")
            )
