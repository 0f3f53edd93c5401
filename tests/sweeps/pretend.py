"""Results for a sweep's runs, without training."""

from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep


def pretend_finished(source, scores=lambda heading: (0.5, 0.5), **flags):
    """`scores` gives a run's validation and test accuracy. Returns the runs' folders."""
    plan = plan_sweep(read_sweep(str(source), flags), lambda: "fp32")
    for job, order in plan.runs.items():
        validation, test = scores(order["heading"])
        tested = ("test_accuracy", "test_macro_f1", "test_worst_domain_accuracy")
        outcome = {"val_accuracy": validation} | dict.fromkeys(tested, test)
        job.run.write_settings(order["heading"])
        job.run.write_result(order["heading"] | outcome)
    return [job.run.path for job in plan.runs]
