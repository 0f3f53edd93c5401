"""--init: a run that goes on from a trained model, whose classes may have changed."""

import logging

import torch
from torch import nn

from trainer.methods.base import Method
from trainer.runs.saved_model import SavedModel

log = logging.getLogger(__name__)


def take_heads(method: Method, classes: tuple[str, ...], start: SavedModel) -> None:
    if start.method:  # it predicts with more than a classifier
        own, given = method.state_dict(), start.method.state_dict()
        others = {name: one for name, one in given.items() if not name.startswith("classifier.")}
        is_alike = type(method) is type(start.method) and list(classes) == start.classes
        if is_alike and all(
            name in own and own[name].shape == one.shape for name, one in others.items()
        ):
            method.load_state_dict(others, strict=False)
        else:
            log.warning(
                f"The {start.algorithm} model predicts with layers of its method's own. They are "
                "kept only for the same method, classes and number of sources."
            )
    _take_classifier(method.classifier, classes, start)


@torch.no_grad()
def _take_classifier(classifier: nn.Module, classes: tuple[str, ...], start: SavedModel) -> None:
    """The last layer's rows go by class name. A new class starts as the mean of the old ones."""
    own, old = _last_layer(classifier), _last_layer(start.classifier)
    state, given = classifier.state_dict(keep_vars=True), start.classifier.state_dict()
    below = [
        name for name, one in state.items() if own and one is not own.weight and one is not own.bias
    ]
    fits = all(name in given and given[name].shape == state[name].shape for name in below)
    is_as_deep = len([*classifier.modules()]) == len([*start.classifier.modules()])
    if not (own and old and fits and is_as_deep and own.in_features == old.in_features):
        log.warning(f"The {start.algorithm} model has another kind of classifier. It starts anew.")
        return
    classifier.load_state_dict({name: given[name] for name in below}, strict=False)
    rows = [start.classes.index(name) if name in start.classes else -1 for name in classes]
    for target, source in ((own.weight, old.weight), (own.bias, old.bias)):
        if target is not None:
            source = torch.zeros(len(old.weight)) if source is None else source
            target.copy_(torch.cat([source, source.mean(dim=0, keepdim=True)])[rows])


def _last_layer(classifier: nn.Module) -> nn.Linear | None:
    layers = [one for one in classifier.modules() if isinstance(one, nn.Linear)]
    return layers[-1] if layers else None
