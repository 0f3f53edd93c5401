"""The scores that a table can show."""

from typing import NamedTuple

from featcache.errors import SettingsError
from featcache.settings import nearest
from trainer.runs.run import Run


class Metric(NamedTuple):
    name: str  # as `--metric` takes it
    key: str  # in a run's scores, after `test_`
    title: str
    lower_is_better: bool = False

    def of(self, run: Run) -> float | None:
        """Over all of the run's test images. None if it was not recorded."""
        if self is WORST_DOMAIN and run.test_by_domain:
            return min(scores["accuracy"] for scores in run.test_by_domain.values())
        return run.scores.get(f"test_{self.key}")

    def by_domain(self, run: Run) -> dict[str, float]:
        key = ACCURACY.key if self is WORST_DOMAIN else self.key
        return {name: scores[key] for name, scores in run.test_by_domain.items() if key in scores}


ACCURACY = Metric("accuracy", "accuracy", "accuracy")
BALANCED_ACCURACY = Metric("balanced-accuracy", "balanced_accuracy", "balanced accuracy")
F1 = Metric("macro-f1", "macro_f1", "macro F1")
WORST_DOMAIN = Metric("worst-domain", "worst_domain_accuracy", "worst-domain accuracy")
CALIBRATION_ERROR = Metric(
    "calibration-error", "calibration_error", "calibration error", lower_is_better=True
)
METRICS = {
    metric.name: metric
    for metric in (ACCURACY, BALANCED_ACCURACY, F1, WORST_DOMAIN, CALIBRATION_ERROR)
}


def metric_named(name: str) -> Metric:
    if name.lower() not in METRICS:
        raise SettingsError(
            f"--metric must be one of {', '.join(METRICS)}, not {name!r}.{nearest(name, METRICS)}"
        )
    return METRICS[name.lower()]
