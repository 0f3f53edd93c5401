"""How a method predicts, alike in validation, in the test and as a saved model.

It may learn from the images that it is given. Then each domain starts from the trained state, and
comes in shuffled batches of one size. Whatever it changed is put back afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from featcache.backbones.backbone import Backbone, Features, Frozen
from featcache.backbones.batch_norm import norms_unfolded
from featcache.device.runtime import Runtime
from featcache.stores.table import Rows
from trainer.data.batches import seed_generators
from trainer.methods.base import Method, overrides
from trainer.methods.pcl import PclClassifier
from trainer.models.passes import Domains, PlainPasses, Prepare, Read
from trainer.models.snapshot import Snapshot


class MethodPasses:
    """A method's logits. One that changes nothing takes the usual batches, at the usual speed."""

    def __init__(
        self,
        backbone: Backbone,
        method: Method,
        runtime: Runtime,
        threads: int,
        prepare: Prepare | None = None,
    ) -> None:
        self.adapts = method.adapts  # as it declares, or as it has been seen to
        self._backbone = backbone
        self._method = method
        self._runtime = runtime
        passes = partial(PlainPasses, backbone.image_size, runtime, threads, prepare=prepare)
        self._usual = passes(in_context=method.predicts_in_context)
        self._shuffled = passes(in_context=True)

    def logits(
        self,
        pixels: Read,
        rows: Rows,
        domains: Domains,
        advance: Callable[[int], object] = lambda images: None,
    ) -> Tensor:
        """For all rows in their order, on the CPU. `advance` is told of each batch's images."""
        with self._as_loaded():
            if not _has_code_in_prediction(self._method):
                return self._plainly(pixels, rows, domains, advance)
            trained = Snapshot(self._backbone, self._method)
            if not self._method.adapts:
                with suppress(_ChangedError):
                    return self._unless_it_changes(trained, pixels, rows, domains, advance)
            places = [np.flatnonzero(domains == domain) for domain in np.unique(domains)]
            by_domain = [self._adapting(trained, pixels, rows[own], advance) for own in places]
            return torch.cat(by_domain)[torch.from_numpy(np.argsort(np.concatenate(places)))]

    def of_batch(self, images: Tensor) -> Tensor:
        """As a domain of their own."""
        with self._as_loaded(), self._starting(Snapshot(self._backbone, self._method)) as encode:
            return self._predict(encode, images)

    def _plainly(
        self, pixels: Read, rows: Rows, domains: Domains, advance: Callable[[int], object]
    ) -> Tensor:
        frozen = Frozen(self._backbone, self._runtime)

        def compute(images: Tensor) -> list[Tensor]:
            logits = self._method.predict_logits(frozen, images)
            advance(len(images))
            return [logits]

        return self._usual.outputs(compute, pixels, rows, domains)[0]

    def _unless_it_changes(
        self,
        trained: Snapshot,
        pixels: Read,
        rows: Rows,
        domains: Domains,
        advance: Callable[[int], object],
    ) -> Tensor:
        """Looks for a change after the first batch, to waste little, and after the last."""
        done = 0

        def compute(images: Tensor) -> list[Tensor]:
            nonlocal done
            logits = self._predict(encode, images)
            is_checked = done == 0 or done + len(images) == len(rows)
            if encode.gave_gradients or (is_checked and trained.restore()):
                raise _ChangedError
            done += len(images)
            advance(len(images))
            return [logits]

        with self._starting(trained, is_folded=True) as encode:
            return self._usual.outputs(compute, pixels, rows, domains)[0]

    def _adapting(
        self, trained: Snapshot, pixels: Read, rows: Rows, advance: Callable[[int], object]
    ) -> Tensor:
        """One domain."""
        sample: list[Tensor] = []

        def compute(images: Tensor) -> list[Tensor]:
            if not sample:
                sample.append(images[: max(2, len(images) // 2)].clone())
            logits = self._predict(encode, images)
            advance(len(images))
            return [logits]

        with self._starting(trained) as encode:
            (logits,) = self._shuffled.outputs(compute, pixels, rows, np.zeros_like(rows))
            self.adapts |= encode.gave_gradients
            if self.adapts:
                return logits
            self._seed()
            afterwards = self._predict(encode, sample[0])
        # What changed may have been mere scratch, such as the maps that a hook last saw.
        with self._starting(trained) as encode:
            self.adapts = not torch.equal(afterwards, self._predict(encode, sample[0]))
        return logits

    def _predict(self, encode: "_LiveEncode", images: Tensor) -> Tensor:
        # A copy, since a later update could change what the method returned.
        return self._method.predict_logits(encode, images).detach().clone()

    def _seed(self) -> None:
        seed_generators(self._method.recipe.seed, 0, self._runtime.device)

    @contextmanager
    def _starting(self, trained: Snapshot, *, is_folded: bool = False) -> Iterator["_LiveEncode"]:
        self._seed()
        with ExitStack() as undo:
            undo.callback(trained.restore)
            yield _LiveEncode(self._backbone, self._runtime, undo, is_folded=is_folded)

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        """A method in training, made like the same one read from its file."""
        runtime, method = self._runtime, self._method
        generators = torch.random.fork_rng(devices=[runtime.device] if runtime.is_cuda else [])
        with runtime.selected(), generators, torch.no_grad(), ExitStack() as undo:
            for module in method.modules():
                undo.callback(setattr, module, "training", module.training)
            method.eval()
            for weight in (*self._backbone.parameters(), *method.parameters()):
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            if method.recipe.train_only:  # which limits training alone
                for weight in self._backbone.parameters():
                    undo.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_()
            yield


class _ChangedError(Exception):
    """The method's state changed, so its answers may depend on the order of the images."""


class _LiveEncode:
    """`encode` in prediction. It reads the weights as they are now, and gives gradients.

    Batch norms stay folded only until the method reaches for the backbone or for a gradient.
    """

    def __init__(
        self, backbone: Backbone, runtime: Runtime, undo: ExitStack, *, is_folded: bool
    ) -> None:
        self.gave_gradients = False
        self._backbone = backbone
        self._runtime = runtime
        self._undo = undo
        self._frozen = Frozen(backbone, runtime) if is_folded else None
        if not is_folded:
            undo.enter_context(norms_unfolded(backbone.network))

    @property
    def backbone(self) -> Backbone:
        if self._frozen:
            self._frozen = None
            self._undo.enter_context(norms_unfolded(self._backbone.network))
        return self._backbone

    def __call__(self, images: Tensor) -> Features:
        if torch.is_grad_enabled():
            self.gave_gradients = True
        elif self._frozen:
            return self._frozen(images)
        with self.autocast():
            features: Features = self.backbone(images)
        return features

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        return [self(images) for images in views]

    def autocast(self) -> torch.autocast:
        return self._runtime.autocast()


def _has_code_in_prediction(method: Method) -> bool:
    return (
        method.adapts
        or type(method.classifier) not in (nn.Linear, PclClassifier)
        or any(overrides(type(method), name) for name in ("predict_logits", "edit_backbone"))
    )
