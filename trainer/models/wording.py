"""An evaluation in words and tables, alike in the terminal and on the page."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featcache.text import counted, percent, some
from trainer.models.images import Images
from trainer.models.model import Model
from trainer.models.unseen import CROSS_VALIDATED
from trainer.runs.folder import Record

_TRAINED, _SEEN_DOMAIN = "*", "†"
_ROLES = {
    "test": "the run's test",
    "fresh": "fresh",
    "validation": "validation, which chose the model",
    "related": "in a group that it trained on",
    "trained": "trained on",
}


class ScoreTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    shares: list[float]  # each row's main figure, to draw


def headline(evaluation: Record) -> str:
    title, mark = f"{evaluation['dataset']}, {evaluation['part']} images", _mark(evaluation)
    if evaluation["estimate"]:
        title += f" ({evaluation['estimate']['images']:,}), without labels"
        share = evaluation["estimated_accuracy"]
        return title if share is None else f"{title}: estimated accuracy {share:.0%}{mark}"
    if not evaluation["images"]:
        return title
    return (
        f"{title} ({evaluation['images']:,}): accuracy {percent(evaluation['accuracy'])}%{mark}, "
        f"balanced accuracy {percent(evaluation['balanced_accuracy'])}%{mark}, "
        f"macro F1 {percent(evaluation['macro_f1'])}{mark}"
    )


def _mark(evaluation: Record) -> str:
    return _marks(evaluation["trained_on"], is_seen=bool(evaluation["seen_test_domains"]))


def _marks(trained_on: int, *, is_seen: bool) -> str:
    return (_TRAINED if trained_on else "") + (_SEEN_DOMAIN if is_seen else "")


def summary(evaluation: Record) -> Iterator[str]:
    """What stands under the headline: how far its figures go, and which images they are of."""
    if evaluation["trained_on"]:
        yield (
            f"{_TRAINED} Too high: this includes {counted(evaluation['trained_on'], 'image')} that "
            "the model trained on, or of their groups."
        )
    if evaluation["seen_test_domains"]:
        yield (
            f"{_SEEN_DOMAIN} The model that it started or learnt from may have trained on "
            f"{some(evaluation['seen_test_domains'])}."
        )
    if evaluation["estimate"]:
        yield from _of_estimate(evaluation)
    if evaluation["images"]:
        yield from _of_scores(evaluation)
    yield from _of_selection(evaluation)


def _of_scores(evaluation: Record) -> Iterator[str]:
    worst, mark = evaluation["worst_class"], _mark(evaluation)
    yield (
        f"The accuracy's 95% interval is {_span(evaluation['accuracy_interval'])}%{mark}. "
        f"The worst class is {worst['name']}, with a recall of {percent(worst['recall'])}%{mark} "
        f"on {counted(worst['images'], 'image')}."
    )
    if len(evaluation["by_domain"]) > 1:
        yield (
            f"The mean over domains is {percent(evaluation['mean_domain_accuracy'])}%{mark}, "
            f"or {percent(evaluation['mean_domain_balanced_accuracy'])}%{mark} balanced."
        )
    if evaluation["unscored_classes"]:
        unscored = some(evaluation["unscored_classes"], 20)
        yield f"Not scored, for lack of an unseen image: {unscored}."


def _of_estimate(evaluation: Record) -> Iterator[str]:
    estimate = evaluation["estimate"]
    if evaluation["unknown"]:
        folders = some(evaluation["unknown"]["classes"])
        yield (
            f"No folder ({folders}) is named as a class of the model "
            f"({some(evaluation['classes'])}), so none counts as a label."
        )
    if estimate["problem"]:
        yield f"There is no estimate. {estimate['problem']}"
    else:
        yield (
            "This is an estimate from the model's confidence, and often too hopeful. It takes "
            "every image to be of one of the model's classes."
        )
    if estimate["blank"]:
        yield f"Left out {counted(estimate['blank'], 'blank frame')}, whose answer is unknown."
    if evaluation["sample"]:
        yield (
            f"For a true figure, label a random sample of {len(evaluation['sample'])}: write it "
            "with --sample FILE.csv, fill in its labels, and give that file as --dataset."
        )


def _of_selection(evaluation: Record) -> Iterator[str]:
    if evaluation["part"] == CROSS_VALIDATED:
        yield "The saved probe trained on these, so each is scored by a probe fitted without it."
    if "validation" in evaluation["by_role"]:
        count = evaluation["by_role"]["validation"]["images"]
        yield f"{count:,} are validation images, which chose the model. Fresh ones may do worse."
    related = evaluation["left_out_related"]
    if evaluation["left_out"]:
        trained = counted(evaluation["left_out"] - related, "image")
        others = f", and {related:,} more of their groups" if related else ""
        yield f"Left out {trained} that the model trained on{others}."
    if evaluation["dataset_changed"]:
        added = evaluation["new_images"]
        change = f"gained {counted(added, 'image')}" if added else "changed"
        yield f"The dataset has {change} since the run. Give it as --dataset to score it as it is."


def tables(evaluation: Record) -> Iterator[ScoreTable]:
    if not evaluation["images"]:
        return
    seen = evaluation["seen_test_domains"]
    yield _subsets("By domain", "domain", evaluation["by_domain"], seen)
    if len(evaluation["by_role"]) > 1:
        by_role = {_ROLES[role]: scores for role, scores in evaluation["by_role"].items()}
        marked = [_ROLES["test"], _ROLES["fresh"]] if seen else []
        yield _subsets("By what the model saw", "to the model", by_role, marked)
    rows = []
    for name, scores in evaluation["by_class"].items():
        mark = _marks(scores["trained_on"], is_seen=bool(seen))
        precision = ["-", "-"]
        if scores["predicted"]:
            precision = [percent(scores["precision"]) + mark, _span(scores["precision_interval"])]
        recall = [percent(scores["recall"]) + mark, _span(scores["recall_interval"])]
        rows.append(
            [name, f"{scores['images']:,}", *recall, f"{scores['predicted']:,}", *precision]
        )
    header = ["class", "images", "recall %", "interval", "predicted", "precision %", "interval"]
    recalls = [scores["recall"] for scores in evaluation["by_class"].values()]
    yield ScoreTable("By class", header, rows, recalls)


def _subsets(title: str, kind: str, subsets: Record, seen: list[str]) -> ScoreTable:
    rows = []
    for name, scores in subsets.items():
        mark = _marks(scores["trained_on"], is_seen=name in seen)
        figures = [percent(scores[key]) + mark for key in ("accuracy", "balanced_accuracy")]
        rows.append([name, f"{scores['images']:,}", *figures])
    accuracies = [scores["accuracy"] for scores in subsets.values()]
    return ScoreTable(title, [kind, "images", "accuracy %", "balanced %"], rows, accuracies)


def _span(interval: list[float]) -> str:
    return f"{100 * interval[0]:.0f}-{100 * interval[1]:.0f}"


def remarks(evaluation: Record) -> Iterator[str]:
    """Of confidence and unknowns."""
    errors, mark = evaluation["calibration"], _mark(evaluation)
    if errors:
        after = errors["error_after"]
        yield (
            f"Calibration error: {percent(errors['error_before'])}%{mark} for the probability"
            + ("." if after is None else f", {percent(after)}%{mark} for the confidence.")
        )
    unknown = evaluation["unknown"]
    if unknown:
        auroc = unknown["auroc"]
        yield (
            f"Unknown classes ({some(unknown['classes'])}): {counted(unknown['images'], 'image')}"
            + ("." if auroc is None else f", told from the others with an AUROC of {auroc:.3f}.")
        )
    rejected = evaluation["rejected"]
    if rejected:
        kinds = {"unknown": " of unknown classes", "known": " of known classes", "unlabelled": ""}
        shares = [
            f"{percent(rejected[kind])}% of the images{words}"
            for kind, words in kinds.items()
            if rejected.get(kind) is not None
        ]
        yield f"--unknown {rejected['rate']:g} rejects {', and '.join(shares)}."


def warnings_of(evaluation: Record, model: Model, images: Images) -> Iterator[str]:
    """Only of what cannot be put right here."""
    copies = evaluation["copies"]
    if copies is None:
        yield (
            "This model does not say which images it trained on, so none is left out. Any among "
            "these flatter the figures."
        )
    if copies and images.split and not evaluation["trained_on"]:
        yield (
            f"The run's split, DomainBed's, scores copies of {counted(len(copies), 'image')} that "
            f"it trained on, so the figures may be too high: {some(copies)}."
        )
    if images.is_own and evaluation["precision"] != model.record["precision"]:
        yield (
            f"The run was scored in {model.record['precision']} and this is "
            f"{evaluation['precision']}, so close calls may differ."
        )
    unknown = evaluation["unknown"]
    if unknown and not evaluation["estimate"]:
        yield (
            f"The model knows no class {some(unknown['classes'])}, so those images are scored as "
            f"unknowns, and left out of the accuracy. Its classes are "
            f"{some(evaluation['classes'])}."
        )


def commonest_mistakes(evaluation: Record, count: int) -> list[tuple[str, str, int]]:
    """The true class, the predicted one, and how often."""
    confusion, classes = np.array(evaluation["confusion"]), evaluation["classes"]
    np.fill_diagonal(confusion, 0)
    worst = np.argsort(-confusion, axis=None, kind="stable")[:count]
    cells = zip(*np.unravel_index(worst, confusion.shape), strict=True)
    return [(classes[a], classes[b], int(confusion[a, b])) for a, b in cells if confusion[a, b]]
