"""--init: a warm start from a trained model, whose classes may have changed."""

import logging
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.config.spec import RunSpec
from trainer.data.batches import Batches
from trainer.engine.embeddings import class_sample, embedded
from trainer.engine.learner import Learner
from trainer.engine.linear import ITERATIONS
from trainer.methods.base import Method
from trainer.models.images import class_number
from trainer.models.model import Model

log = logging.getLogger(__name__)

_SAMPLE = 5000  # images that the classifier is fitted to
_STAND_INS = 32  # for each class without images
_PENALTY = 1e-3  # of the squared change in the weights, for embeddings of unit variance


def take_heads(method: Method, spec: RunSpec) -> None:
    start, classes = spec.start, spec.index.classes
    assert start is not None
    if start.network.method:
        _take_method_layers(method, classes, start)
    if _is_alike(method.classifier, start.network.classifier):
        _take_classifier(method.classifier, _start_rows(spec), start)
    elif not _is_fitted(method.classifier, spec):
        algorithm = start.network.algorithm
        log.warning(f"The {algorithm} model has another kind of classifier. It starts anew.")


def fit_warm_classifier(spec: RunSpec, learner: Learner, batches: Batches) -> None:
    """Before the first step, to the training images, where the start's own cannot serve."""
    classifier = learner.method.classifier
    last = last_layer(classifier)
    if last is None or not _is_fitted(classifier, spec):
        return
    inputs, labels = training_inputs(spec, learner, batches, last)
    absent = absent_classes(spec, classifier)
    stand_ins = _stand_ins(last, inputs, absent)
    if spec.refits_classifier:
        _level_rows(last, labels.unique())
    of_absent = absent.repeat_interleave(stand_ins.shape[1])
    _fit(last, torch.cat([inputs, stand_ins.flatten(0, 1)]), torch.cat([labels, of_absent]))


def training_inputs(
    spec: RunSpec, learner: Learner, batches: Batches, last: nn.Linear
) -> tuple[Tensor, Tensor]:
    """What the classifier's last layer gets for the plain training images, and their labels."""
    rows = np.sort(np.concatenate(class_sample(spec, spec.split.labelled, _SAMPLE)))
    embeddings = embedded(spec, learner, batches, rows).to(last.weight)
    labels = torch.from_numpy(spec.index.labels[rows].astype(np.int64)).to(embeddings.device)
    return _inputs_of(last, learner.method.classifier, embeddings), labels


def absent_classes(spec: RunSpec, classifier: nn.Module) -> Tensor:
    """Those whose rows came from the start, and that have no training image."""
    start, absent = spec.start, np.arange(0)
    if start and spec.is_own_data and _is_alike(classifier, start.network.classifier):
        known = np.flatnonzero(np.array(_start_rows(spec)) >= 0)
        absent = np.setdiff1d(known, spec.index.labels[np.concatenate(spec.split.labelled)])
    return torch.from_numpy(absent).to(spec.runtime.device)


def _start_rows(spec: RunSpec) -> list[int]:
    """Each class's row in the start's classifier, or -1."""
    assert spec.start is not None
    known = spec.start.classes
    if spec.is_own_data:
        return [class_number(name, known) for name in spec.index.classes]
    return [known.index(name) if name in known else -1 for name in spec.index.classes]


def _is_fitted(classifier: nn.Module, spec: RunSpec) -> bool:
    """Fine-tuning's learning rate is too low to learn a class's row from nothing."""
    assert spec.start is not None
    if not _is_alike(classifier, spec.start.network.classifier):
        return spec.is_own_data and type(classifier) is nn.Linear
    rows = _start_rows(spec)
    has_new_class = -1 in rows or len(set(rows)) < len(rows)
    return spec.refits_classifier or (spec.is_own_data and has_new_class)


@torch.no_grad()
def _inputs_of(last: nn.Linear, classifier: nn.Module, embeddings: Tensor) -> Tensor:
    inputs: list[Tensor] = []
    was_training = classifier.training
    with last.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        classifier.eval()(embeddings)
    classifier.train(was_training)
    return inputs[0] if inputs else embeddings


@torch.no_grad()
def _stand_ins(layer: nn.Linear, inputs: Tensor, classes: Tensor) -> Tensor:
    """(classes, examples, width): inputs that the layer takes for classes that have no images.

    A fit sharpens the rows of the other classes, which would then outbid these. So real inputs
    are moved along each row, until its logit has half of the lead that a real class usually has.
    """
    logits = layer(inputs)
    lead = (logits.amax(dim=1) - logits.mean(dim=1)).median() / 2
    sample = inputs[:: math.ceil(len(inputs) / _STAND_INS)]
    logits = layer(sample)
    missing = lead - (logits[:, classes] - logits.mean(dim=1, keepdim=True))
    rows = layer.weight[classes] - layer.weight.mean(dim=0)
    rows = rows / rows.square().sum(dim=1, keepdim=True).clamp(min=1e-12)
    stand_ins: Tensor = sample + missing.T[:, :, None] * rows[:, None]
    return stand_ins


@torch.no_grad()
def _level_rows(layer: nn.Linear, classes: Tensor) -> None:
    """They forget how to tell these classes apart."""
    for parameter in layer.parameters():
        parameter[classes] = parameter[classes].mean(dim=0)


def _fit(layer: nn.Linear, inputs: Tensor, labels: Tensor) -> None:
    """A class-balanced regression of the change in the rows of these labels.

    The penalty keeps what the start knew of a class that has few images now.
    """
    present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    logits = layer(inputs).detach()[:, present]
    centre = inputs.new_zeros(inputs.shape[1]) if layer.bias is None else inputs.mean(dim=0)
    deviation = (inputs - centre).std().clamp(min=1e-6)
    standardised = (inputs - centre) / deviation
    weight = inputs.new_zeros(len(present), inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(len(present), requires_grad=layer.bias is not None)
    changes = [weight] if layer.bias is None else [weight, bias]
    optimizer = torch.optim.LBFGS(changes, max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        changed = logits + F.linear(standardised, weight, bias)
        total = F.cross_entropy(changed, labels, 1 / counts) + _PENALTY * weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        layer.weight[present] += weight / deviation
        if layer.bias is not None:
            layer.bias[present] += bias - weight @ centre / deviation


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
def _take_classifier(classifier: nn.Module, rows: list[int], start: Model) -> None:
    """The last layer's rows go by class. A new class starts as the mean of the old ones."""
    trained = start.network.classifier
    last, trained_last = last_layer(classifier), last_layer(trained)
    assert last is not None
    assert trained_last is not None
    trained_state = trained.state_dict()
    hidden = {name: trained_state[name] for name in _hidden(classifier, last)}
    classifier.load_state_dict(hidden, strict=False)
    for target, source in ((last.weight, trained_last.weight), (last.bias, trained_last.bias)):
        if target is not None:
            source = torch.zeros(len(trained_last.weight)) if source is None else source
            target.copy_(torch.cat([source, source.mean(dim=0, keepdim=True)])[rows])


def _is_alike(classifier: nn.Module, trained: nn.Module) -> bool:
    last, trained_last = last_layer(classifier), last_layer(trained)
    return (
        last is not None
        and trained_last is not None
        and last.in_features == trained_last.in_features
        and len(list(classifier.modules())) == len(list(trained.modules()))
        and _fits(_hidden(classifier, last), trained.state_dict())
    )


def _hidden(classifier: nn.Module, last: nn.Linear) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in classifier.state_dict(keep_vars=True).items()
        if tensor is not last.weight and tensor is not last.bias
    }


def _fits(part: dict[str, Tensor], whole: dict[str, Tensor]) -> bool:
    return all(name in whole and whole[name].shape == part[name].shape for name in part)


def last_layer(classifier: nn.Module) -> nn.Linear | None:
    layers = [layer for layer in classifier.modules() if isinstance(layer, nn.Linear)]
    return layers[-1] if layers else None
