"""Whether a user's method can train the last blocks alone, found by a few steps on made-up data."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Backbone, Features
from featcache.backbones.patches import free_patches
from featcache.backbones.sealed import NotPixelsError, sealed
from featcache.backbones.sources import first_line
from featcache.errors import SettingsError
from trainer.config.networks import Networks
from trainer.config.spec import RunSpec
from trainer.methods.base import Anchored, Batch, Method, built, edits_backbone, optimizers_of
from trainer.methods.optimizers import Optimizers

_STEPS = 6  # from the run's first to its last, for a method that acts only now and then


class _FrozenLayersError(SettingsError):
    def __init__(self, layer: str) -> None:
        super().__init__(f"it changes or hooks {layer or 'the network'}, below the trained blocks")


def why_not_from_tokens(spec: RunSpec) -> str | None:
    dropped = spec.objective.recipe.drop_patches
    try:
        _try_steps(spec, spec.networks.for_checks, dropped)
    except NotPixelsError as error:
        return f"it treats a view as pixels, with `{error.operation}`"
    except _FrozenLayersError as error:
        return str(error)
    except Exception as error:  # a user's code may raise anything
        failure = f"{type(error).__name__}: {first_line(error)}"
        if dropped and _works(spec, spec.networks):
            raise SettingsError(
                f"{spec.objective.recipe.algorithm} needs every patch of a map ({failure}), and a "
                f"step leaves out {dropped:.0%}. Give --drop-patches 0."
            ) from error
        if _works(spec, dataclasses.replace(spec.networks, tune_last=None)):
            return f"it needs pixels or lower layers ({failure})"
    return None


def _works(spec: RunSpec, networks: Networks) -> bool:
    """Or else the failure has another cause, which the run will show if it is real."""
    try:
        _try_steps(spec, networks.for_checks)
    except Exception:
        return False
    return True


def _try_steps(spec: RunSpec, original: Backbone, dropped: float = 0.0) -> None:
    objective, sizes = spec.objective, spec.sizes(original)
    recipe = dataclasses.replace(objective.recipe, batch_size=max(2, objective.needs.batch_size))
    frozen = _frozen_layers(original.unfolded() if edits_backbone(objective.method) else original)
    method, backbone = built(objective.method, recipe, sizes, copy.deepcopy(original))
    encode = _WatchfulEncode(backbone, frozen)
    optimizers = Optimizers(optimizers_of(method, backbone), torch.GradScaler(enabled=False))
    for number in range(_STEPS):
        torch.default_generator.manual_seed(number)
        step = number * (recipe.steps - 1) // (_STEPS - 1)
        batch = _batch(spec, method, original, step, dropped)
        method.train_step(encode, batch, optimizers)
    with torch.no_grad():
        method.eval().predict_logits(encode, _view(original, len(batch.labels)))
    encode.watch()


class _WatchfulEncode:
    def __init__(self, backbone: Backbone, frozen: dict[str, object]) -> None:
        self.backbone = backbone
        self._frozen = frozen

    def __call__(self, images: Tensor) -> Features:
        self.watch()
        features: Features = self.backbone(images)
        return features

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        return [self(images) for images in views]

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", enabled=False)

    def watch(self) -> None:
        now = _frozen_layers(self.backbone)
        for name, before in self._frozen.items():
            if now.get(name) != before:
                raise _FrozenLayersError(name)


def _frozen_layers(backbone: Backbone) -> dict[str, object]:
    """Enough of each layer below the cut to show a change."""
    if (cut := backbone.cut) is None:
        return {}
    return {
        name: (
            (type(layer), layer.training, "forward" in vars(layer)),
            (len(layer._forward_pre_hooks), len(layer._forward_hooks)),
            [(own.requires_grad, own.detach().sum().item()) for own in layer.parameters(False)],
        )
        for name, layer in backbone.network.named_modules()
        if not cut.is_above(name)
    }


def _view(backbone: Backbone, count: int, dropped: float = 0.0) -> Tensor:
    view = torch.rand_like(backbone.blank_input(count))
    if dropped and (patches := free_patches(backbone)):
        view = view[:, : patches.first + patches.kept(dropped)]
    return sealed(view) if backbone.cut else view


def _batch(spec: RunSpec, method: Method, original: Backbone, step: int, dropped: float) -> Batch:
    needs, sizes = spec.objective.needs, spec.sizes(original)
    sources = spec.images_a_step // spec.objective.recipe.batch_size
    rows = torch.arange(sources * method.recipe.batch_size)
    anchored = None
    if needs.anchors:
        view = _view(original, len(rows))
        with torch.no_grad():
            maps = original(view).maps
        anchored = Anchored(view, Anchors(torch.rand(len(rows), sizes.anchors.width), maps))
    fresh = [_view(original, len(rows), dropped) for _ in range(needs.fresh_views)]
    domains = rows // method.recipe.batch_size
    return Batch(rows % sizes.classes, domains, fresh, anchored, step, sources, rows)
