"""--init: a warm start from a trained model, whose classes may have changed."""

import logging

import torch
from torch import nn

from trainer.methods.base import Method
from trainer.models.model import Model

log = logging.getLogger(__name__)


def take_heads(method: Method, classes: tuple[str, ...], start: Model) -> None:
    if start.network.method:
        _take_method_layers(method, classes, start)
    _take_classifier(method.classifier, classes, start)


def _take_method_layers(method: Method, classes: tuple[str, ...], start: Model) -> None:
    """Those that it predicts with, beyond its classifier."""
    trained = start.network.method
    assert trained is not None
    layers = {
        name: tensor
        for name, tensor in trained.state_dict().items()
        if not name.startswith("classifier.")
    }
    is_alike = type(method) is type(trained) and list(classes) == start.classes
    if is_alike and _fits(layers, method.state_dict()):
        method.load_state_dict(layers, strict=False)
    else:
        log.warning(
            f"The {start.network.algorithm} model predicts with layers of its method's own. They "
            "are kept only for the same method, classes and number of sources."
        )


@torch.no_grad()
def _take_classifier(classifier: nn.Module, classes: tuple[str, ...], start: Model) -> None:
    """The last layer's rows go by class name. A new class starts as the mean of the old ones."""
    trained = start.network.classifier
    last, trained_last = _last_layer(classifier), _last_layer(trained)
    trained_state = trained.state_dict()
    hidden = {
        name: tensor
        for name, tensor in classifier.state_dict(keep_vars=True).items()
        if last and tensor is not last.weight and tensor is not last.bias
    }
    if (
        last is None
        or trained_last is None
        or last.in_features != trained_last.in_features
        or len(list(classifier.modules())) != len(list(trained.modules()))
        or not _fits(hidden, trained_state)
    ):
        algorithm = start.network.algorithm
        log.warning(f"The {algorithm} model has another kind of classifier. It starts anew.")
        return
    classifier.load_state_dict({name: trained_state[name] for name in hidden}, strict=False)
    rows = [start.classes.index(name) if name in start.classes else -1 for name in classes]
    for target, source in ((last.weight, trained_last.weight), (last.bias, trained_last.bias)):
        if target is not None:
            source = torch.zeros(len(trained_last.weight)) if source is None else source
            target.copy_(torch.cat([source, source.mean(dim=0, keepdim=True)])[rows])


def _fits(part: dict[str, torch.Tensor], whole: dict[str, torch.Tensor]) -> bool:
    return all(name in whole and whole[name].shape == part[name].shape for name in part)


def _last_layer(classifier: nn.Module) -> nn.Linear | None:
    layers = [layer for layer in classifier.modules() if isinstance(layer, nn.Linear)]
    return layers[-1] if layers else None
