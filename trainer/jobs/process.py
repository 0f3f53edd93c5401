"""The process that does one job: `python -P -m trainer.jobs.process JOB_FOLDER`."""

import logging
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

from featcache.device.allocator import keep_freed_memory
from featcache.errors import DcclError, explained, out_of_disk_space
from featcache.progress import logged, shown_by
from featcache.settings import BuildSettings
from trainer.config.settings import TrainSettings
from trainer.engine.signals import StoppedError
from trainer.jobs.disk_space import DISK_FULL_CODE
from trainer.jobs.job import DROPPED, Job, JobState
from trainer.jobs.order import JobOrder
from trainer.runs.folder import RunBusyError, RunError

log = logging.getLogger("trainer.job")


def main(job: Job) -> int:
    threading.Thread(target=_stop_with_the_worker, args=[job], daemon=True).start()
    keep_freed_memory()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    for package in ("featcache", "trainer"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return _work_and_record(job)
    except Exception as error:
        log.error(explained(error))
        return DISK_FULL_CODE if out_of_disk_space(error) else 1


def _work_and_record(job: Job) -> int:
    try:
        with shown_by(logged):
            made = _work(job)
    except (RunBusyError, StoppedError) as error:
        log.info(error)
        return os.EX_TEMPFAIL if isinstance(error, RunBusyError) else error.exit_code
    except Exception as error:
        if out_of_disk_space(error):
            raise
        is_expected = isinstance(error, DcclError | OSError)
        cause = explained(error) if is_expected else f"{type(error).__name__}: {error}"
        log.error(cause, exc_info=not is_expected)
        job.end(JobState.FAILED, cause)
        return 1
    if made:
        log.info(f"Finished {made}")
        job.end(JobState.FINISHED)
    else:
        log.info(DROPPED.cause)
        job.end(DROPPED.state, DROPPED.cause)
    return 0


def _work(job: Job) -> Path | None:
    """What it made, or None if it was dropped. torch is imported once the worker is watched."""
    order = job.read_order()
    if job.run is None:
        from featcache.cache.build.builder import build_cache

        made = build_cache(BuildSettings.from_mapping(order.settings)).path
        return _as_planned(made, order)
    from trainer.config.resolver import resolve
    from trainer.engine.run import carry_out
    from trainer.methods.registry import was_edited

    algorithm, planned = order.settings.get("algorithm", ""), order.record
    if was_edited(algorithm, planned["algorithm"], planned["method_hash"]):
        return None
    (spec,) = resolve(TrainSettings.from_mapping(order.settings))
    recipe = spec.objective.in_effect
    if any(recipe.get(name, value) != value for name, value in planned["recipe"].items()):
        return None  # a default has changed, under the same version
    made = _as_planned(spec.folder.path, order)
    carry_out([replace(spec, sweep_file=order.sweep_file)])
    return made


def _as_planned(path: Path, order: JobOrder) -> Path:
    if path != order.output:
        raise RunError(
            f"Its images or weights changed while it was queued, so it comes to {path} and not "
            f"{order.output}. Run the same command again."
        )
    return path


def _stop_with_the_worker(job: Job) -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written: this returns when the pipe closes
    if not (job.run and job.run.is_finished):  # else it is only tidying up
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main(Job(Path(sys.argv[1]))))
