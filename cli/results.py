"""The scores that `dccl train`, `probe`, `rerun` and `soup` close with."""

from pathlib import Path
from typing import Any

from cli.terminal import print_table, say
from featcache.errors import one_line
from featcache.text import counted, percent, some
from trainer.method_table import PROBE
from trainer.reports.metrics import BALANCED_ACCURACY
from trainer.reports.table import SEEN_MARK, SEEN_NOTE, Column, by_domain, domain_columns
from trainer.runs.folder import RunFolder
from trainer.runs.run import SOURCE_TEST_SCORES, Run


def show_results(results: list[dict[str, Any]]) -> None:
    runs = [Run.read(RunFolder(Path(result["path"]))) for result in results]
    first = results[0]
    is_probe, recipe = first["algorithm"] == PROBE, first["recipe"]
    notes = [f"frozen {first['backbone']}" if is_probe else f"anchors: {first['anchors']}"]
    notes += [f"teacher: {recipe['teacher']}"] if "teacher" in recipe else []
    notes += ["with unlabelled, model-labelled images"] if "model_labelled" in recipe else []
    say(
        f"\n{first['algorithm']} on {one_line(first['dataset'])}, {first['protocol']}, "
        f"seed {first['seed']}, {', '.join(notes)}",
        "bold",
    )
    if "test_by_domain" in first:
        _show_chosen_domains(runs[0])
    else:
        _show_each_in_turn(
            runs, *(("s", "seconds") if is_probe else ("s/step", "seconds_per_step"))
        )
    for remark in _remarks(runs):
        say(remark)
    for result in results:
        say(f"Run: {result['path']}")


def score_titles(result: dict[str, Any]) -> tuple[str, str]:
    """For its validation and test score in the metric that chose it."""
    kind = "balanced " if result["metric"] == BALANCED_ACCURACY.key else ""
    return f"{kind}validation %", f"{kind}test %"


def marked_test_score(result: dict[str, Any]) -> str:
    score = result.get(f"test_{result['metric']}")
    if score is None:
        return "-"
    return percent(score) + (SEEN_MARK if result.get("seen_test_domains") else "")


def show_soup_scores(soup: dict[str, Any]) -> None:
    """What a run's closing table has, and the table of a soup's choices lacks."""
    is_seen = bool(soup.get("seen_test_domains"))
    for part, title in (("val", "Validation"), ("test", "Test")):
        worst = soup.get(f"{part}_worst_class")
        if worst:
            mark = SEEN_MARK if is_seen and part == "test" else ""
            say(
                f"{title}: accuracy {percent(soup[f'{part}_accuracy'])}%{mark}, "
                f"worst class {one_line(_worst_class(worst))}%{mark}"
            )
    if soup.get("unscored_classes"):
        say(_unscored(soup["unscored_classes"]))
    if is_seen:
        say(SEEN_NOTE)


def _show_each_in_turn(runs: list[Run], time_title: str, time_key: str) -> None:
    first, part = runs[0], "test" if "test_accuracy" in runs[0].scores else "val"
    scores = {key: cells for key in _titles(first) if (cells := by_domain(runs, key))}
    by_name = {run.test_domain: run for run in runs}

    def line(column: Column) -> list[str]:
        own = [by_name[column.title]] if column.is_domain else runs
        mark = SEEN_MARK if any(run.seen_test_domains for run in own) else ""
        texts = [
            percent(cells[column].mean) + (mark if key.startswith(part) else "")
            for key, cells in scores.items()
        ]
        if first.is_own_data:
            worst = own[0].record[f"{part}_worst_class"]
            texts.append(_worst_class(worst) + mark if column.is_domain else "")
        time = own[0].record.get(time_key)
        return [column.title, *texts, f"{time:.3g}" if column.is_domain and time else ""]

    header = ["held out", *(_titles(first)[key] for key in scores)]
    header += ["worst class"] if first.is_own_data else []
    columns = [column for column in domain_columns(first) if column in scores["val_accuracy"]]
    print_table([*header, time_title], map(line, columns))


def _titles(run: Run) -> dict[str, str]:
    titles = {}
    for part, title in (("val", "validation %"), ("test", "test %")):
        titles[f"{part}_accuracy"] = title
        if run.is_own_data:
            titles[f"{part}_balanced_accuracy"] = "balanced"
    if run.metric == "macro_f1":
        titles["test_macro_f1"] = "test macro F1"
    titles["source_test_accuracy"] = "sources' test %"
    titles["source_test_balanced_accuracy"] = "balanced"
    record = run.record
    if record.get("test_worst_domain_accuracy") != record.get("test_accuracy"):  # it has several
        titles["test_worst_domain_accuracy"] = "worst domain %"
    return titles


def _show_chosen_domains(run: Run) -> None:
    result, sources = run.record, one_line(", ".join(run.record["train_domains"]))
    balanced = f", {run.validation_score:.1%} balanced" if run.is_own_data else ""
    say(f"Trained on {sources}: {result['val_accuracy']:.1%} validation{balanced}")
    if "source_test_accuracy" in run.scores:
        plain, balanced_test = (run.scores[key] for key in SOURCE_TEST_SCORES)
        say(f"On the sources' own test: {plain:.1%}, {balanced_test:.1%} balanced")

    def line(name: str, scores: dict[str, Any], is_seen: bool) -> list[str]:
        texts = [percent(scores["accuracy"])]
        if run.is_own_data:
            texts += [percent(scores["balanced_accuracy"]), _worst_class(scores.get("worst_class"))]
        return [name, *(text + SEEN_MARK if text and is_seen else text for text in texts)]

    seen = run.seen_test_domains
    lines = [line(name, scores, name in seen) for name, scores in result["test_by_domain"].items()]
    if len(lines) > 1:
        means = {name: result.get(f"test_{name}") for name in ("accuracy", "balanced_accuracy")}
        lines.append(line("mean", means, bool(seen)))
    of_classes = ["balanced", "worst class"] if run.is_own_data else []
    print_table(["held out", "test %", *of_classes], lines)


def _worst_class(worst: dict[str, Any] | None) -> str:
    return f"{worst['name']} {percent(worst['recall'])}" if worst else ""


def _unscored(classes: list[str], where: str = "") -> str:
    return (
        f"Validation{where} could not score {counted(len(classes), 'class')}, for want of images "
        f"that did not train: {some(classes)}."
    )


def _remarks(runs: list[Run]) -> list[str]:
    remarks = [SEEN_NOTE] if any(run.seen_test_domains for run in runs) else []
    first = runs[0]
    if first.is_own_data:
        part = "test" if "test_accuracy" in first.scores else "validation"
        remarks.append(
            f"Balanced is the mean recall of the classes. The worst class has the lowest {part} "
            "recall."
        )
    for run in runs:
        where = f" with {one_line(run.test_domain)} held out" if len(runs) > 1 else ""
        if unscored := run.record.get("unscored_classes"):
            remarks.append(_unscored(unscored, where))
    if folds := {run.record.get("folds") for run in runs} - {None}:
        fitted = (
            ", and the saved probe is fitted to them all" if first.setup["label_ratio"] == 1 else ""
        )
        remarks.append(f"Validation is in {folds.pop()} folds over the source images{fitted}.")
    return remarks
