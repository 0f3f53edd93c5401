"""Results for a sweep's runs, without training or without a cluster."""

from featcache.cache.build.builder import build_cache
from featcache.settings import BuildSettings
from trainer import TrainSettings, train
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.plan import plan_sweep


def pretend_finished(source, scores=lambda record: (0.5, 0.5), **flags):
    """`scores` gives a run's validation and test accuracy. Returns the runs' folders."""
    plan = plan_sweep(read_sweep(str(source), flags), lambda: "fp32")
    for job, order in plan.runs.items():
        validation, test = scores(order.record)
        tested = ("test_accuracy", "test_macro_f1", "test_worst_domain_accuracy")
        metric = order.record["metric"]
        outcome = dict.fromkeys(("val_accuracy", f"val_{metric}"), validation)
        outcome |= dict.fromkeys((*tested, f"test_{metric}"), test)
        targets = order.record.get("test_domains", ())
        outcome["test_by_domain"] = {name: {"accuracy": test, metric: test} for name in targets}
        job.run.write_settings(order.record)
        job.run.write_result(order.record | outcome)
    return [job.run.path for job in plan.runs]


def carry_out_here(source, **flags):
    """A sweep's builds and runs, from their orders, without a process for each."""
    plan = plan_sweep(read_sweep(str(source), flags), lambda: "fp32")
    for order in plan.builds().values():
        made = build_cache(BuildSettings.from_mapping(order.settings))
        assert made.path == order.output
    for order in plan.runs.values():
        (result,) = train(TrainSettings.from_mapping(order.settings))
        assert result["path"] == str(order.output)
    return plan
