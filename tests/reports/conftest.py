"""Run folders that derive from one real run, so that they keep to the keys that training writes."""

import itertools
import json
from pathlib import Path

import pytest

from featcache.datasets.catalogue import CATALOGUE
from trainer.config.objective import resolve_objective
from trainer.config.settings import SHORT_FORMS, TrainSettings
from trainer.engine.run import train
from trainer.jobs.job import Job
from trainer.jobs.order import JobOrder
from trainer.recipe import RECIPE_DEFAULTS
from trainer.runs.folder import RunFolder


@pytest.fixture(scope="session")
def real_settings(tmp_path_factory, shared_cache, brief):
    """With DomainBed's split, since the runs that derive from it also stand for benchmarks'."""
    flags = brief | {"test_domain": "red", "track_test": True, "split": "domainbed"}
    return TrainSettings(cache=shared_cache, out=tmp_path_factory.mktemp("real"), **flags)


@pytest.fixture(scope="session")
def real_run(real_settings):
    (result,) = train(real_settings)
    return RunFolder(Path(result["path"]))


class Runs:
    """Writes runs to `runs`. A keyword is a field of the recipe, or else a key of the result."""

    def __init__(self, real_run):
        self._real = real_run
        self._numbers = itertools.count()

    def finished(self, test_domain="red", accuracy=0.5, **changes):
        folder = self._folder()
        record = self._record(test_domain=test_domain, test_accuracy=accuracy, **changes)
        _write(folder / "result.json", record)
        lines = self._real.read_metrics()
        for line in lines if not record["recipe"]["track_test"] else ():
            del line["oracle_test_accuracy"]
        self.log(folder, lines)
        return folder

    def row(self, accuracies=(0.5, 0.5, 0.5), **changes):
        for domain, accuracy in zip(("blue", "green", "red"), accuracies, strict=True):
            self.finished(domain, accuracy, **changes)

    def unfinished(self, test_domain, **changes):
        folder = self._folder()
        _write(folder / "settings.json", self._settings(test_domain=test_domain, **changes))
        return folder

    def planned(self, test_domain, name=None, **changes):
        job = Path("runs", ".jobs", name or self._folder().name, "job.json")
        record = self._settings(test_domain=test_domain, **changes)
        output = Path("runs", job.parent.name)
        Job(job.parent).write_order(JobOrder(settings={}, output=output, record=record))
        return job

    def as_in_paper(self, name, test_domain=None, **changes):
        known = CATALOGUE[name]
        domains = list(known.counts) or [f"site_{number}" for number in range(known.domains)]
        facts = {
            "dataset": name,
            "benchmark": name,
            "images": known.images,
            "images_hash": name,
            "domains": domains,
            "metric": known.metric,
            "backbone": "resnet50.tv_in1k",
            "weights_file": None,
            "image_size": 224,
        }
        return self.finished(test_domain or domains[0], **facts | changes)

    @staticmethod
    def log(folder, lines):
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def _folder(self):
        return Path("runs", f"run-{next(self._numbers):03}")

    def _settings(self, **changes):
        keys = self._real.read_settings()
        return {key: value for key, value in self._record(**changes).items() if key in keys}

    def _record(self, **changes):
        flags = {
            name: changes.pop(name)
            for name in ({*RECIPE_DEFAULTS, *SHORT_FORMS} - {"selection"}) & {*changes}
        }
        record = self._real.read_result() | changes
        objective = resolve_objective(TrainSettings(use_cache=True, **flags), record["benchmark"])
        recipe = objective.recipe
        record |= {
            "algorithm": recipe.algorithm,
            "seed": recipe.seed,
            "steps": recipe.steps,
            "selection": objective.method.selection,
            "recipe": objective.in_effect,
            "departures": objective.departures,
        }
        if not objective.needs.anchors:
            record |= {"anchors": "none", "cache_identity": None}
        return record | changes


def _write(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record))


@pytest.fixture
def runs(real_run):
    return Runs(real_run)


@pytest.fixture
def rows(dccl):
    """The rows of the report's only table, by label."""

    def read():
        (table,) = dccl("report", "runs", "--json").json["tables"]
        by_label = {row["label"]: row for row in table["rows"]}
        assert len(by_label) == len(table["rows"]), "two rows look alike"
        return by_label

    return read
