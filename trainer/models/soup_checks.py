"""Which runs can make one model, and why the others cannot."""

from torch import nn

from trainer.data.splits import OFFICIAL
from trainer.method_table import PROBE
from trainer.models.model import Model
from trainer.runs.folder import RunError

# Else one run would have trained on what another validates or tests on, or read other pixels.
SAME_FOR_ANY = {
    "images_hash": "images",
    "decoding": "decoding",
    "protocol": "protocol",
    "test_domain": "held-out domain",
    "test_domains": "held-out domains",
    "train_domains": "source domains",
    "seed": "seed, which draws the split",
    "split": "kind of split",
    "split_hash": "validation or test images",
    "image_size": "image size",
}
_SAME_TO_AVERAGE = {"backbone": "backbone", "weights_hash": "pre-trained weights"}


def check_has_start(model: Model) -> None:
    _check_is_run(model)
    if model.record["algorithm"] == PROBE:
        raise RunError(f"{model.path} is a probe, whose backbone never left its start.")
    if not isinstance(model.plain_network("--towards-start").classifier, nn.Linear):
        raise RunError(
            f"The classifier of {model.path} has batch statistics, which other weights would not "
            "fit. --towards-start takes a run with a linear one."
        )


def _check_is_run(model: Model) -> None:
    if model.kind != "run":
        kind = "an export" if model.kind == "export" else "a soup itself"
        raise RunError(f"{model.path} is {kind}. Name the runs that it was made of.")


def check_same_task(first: Model, model: Model) -> None:
    _check_is_run(model)
    keys = dict(SAME_FOR_ANY)
    if first.record["protocol"] == OFFICIAL:  # one split for every seed
        del keys["seed"]
    if model.unlabelled != first.unlabelled:  # first, since it changes the split too
        raise RunError(f"{first.path} and {model.path} differ in --unlabelled, and so in classes.")
    _check_same(first, model, keys)
    if model.classes != first.classes:
        raise RunError(
            f"{first.path} and {model.path} differ in the classes that they kept from --init."
        )


def check_weights_average(first: Model, model: Model) -> None:
    _check_same(first, model, _SAME_TO_AVERAGE, " --ensemble can combine them.")
    if model.record["recipe"].get("init") != first.record["recipe"].get("init"):
        raise RunError(
            f"{first.path} and {model.path} were warm-started from different models. Use "
            "--ensemble."
        )
    if model.network.method:
        raise RunError(f"{model.path} predicts in its own way. Use --ensemble.")
    has_folds = first.record.get("folds") or model.record.get("folds")
    if has_folds and first.record["algorithm"] != model.record["algorithm"]:
        raise RunError(
            f"One of {first.path} and {model.path} is a cross-validated probe, so no image is left "
            "to validate their averaged weights on. Use --ensemble."
        )
    classifier = model.network.classifier
    if not isinstance(classifier, nn.Linear):
        raise RunError(
            f"The classifier of {model.path} has batch statistics, which averaged weights would "
            "not fit. Use --ensemble."
        )
    if classifier.state_dict().keys() != first.network.classifier.state_dict().keys():
        raise RunError(
            f"Of the classifiers of {first.path} and {model.path}, only one has a bias. Use "
            "--ensemble."
        )


def _check_same(first: Model, model: Model, meanings: dict[str, str], remedy: str = "") -> None:
    for key, meaning in meanings.items():
        if model.record.get(key) != first.record.get(key):
            raise RunError(
                f"{first.path} and {model.path} do not belong together: they differ in their "
                f"{meaning}.{remedy}"
            )
