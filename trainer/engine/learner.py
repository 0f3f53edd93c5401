"""A backbone, a method and their optimizers: one step of learning, with no wait for a GPU."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from featcache.backbones.backbone import Backbone
from featcache.device.runtime import Runtime
from trainer.config.teacher import Teacher
from trainer.engine.attention import slow_when_fused, unfused
from trainer.engine.compiler import Compiler
from trainer.engine.encoder import Encoder
from trainer.engine.teacher import TERM, TeacherLoss
from trainer.methods.base import Batch, Method, is_tuned, optimizers_of, overrides
from trainer.methods.optimizers import ADAM, Optimizers
from trainer.methods.schedule import rate_factor, rates_scaled

log = logging.getLogger(__name__)


class Learner:
    def __init__(
        self,
        encode: Encoder,
        method: Method,
        runtime: Runtime,
        compiler: Compiler,
        teacher: Teacher | None = None,
    ) -> None:
        self.encode = encode
        self.backbone = encode.backbone
        self.method = method
        self.runtime = runtime
        self.compiler = compiler
        self._live_norms = _norms(self.backbone.trained_layers()) if method.live_batch_norm else []
        self.unfused = slow_when_fused(self.backbone, runtime) if method.recipe.is_partial else []
        is_eager = method.needs(method.recipe).eager_backbone
        if encode.checkpointed and (is_eager or self._live_norms):
            log.warning(
                f"Gradient checkpointing stays off: {method.recipe.algorithm} needs whole batches."
            )
            encode.checkpointed = False
        if encode.checkpointed and compiler.cuda_graphs:
            # A recomputed pass frees other tensors than the recorded one: pytorch/pytorch#154306.
            log.warning("CUDA graphs stay off, since they crash with gradient checkpointing.")
            compiler.cuda_graphs = False
        # On a GPU one pass for all views halves the kernels, and the graph to compile.
        is_plain = not (is_eager or self._live_norms or overrides(type(method), "edit_backbone"))
        encode.joins_views = runtime.is_cuda and is_plain and not encode.checkpointed
        encode.skips_patches = self.backbone.embeds_class_token and not is_eager
        # A teacher's loss must see the embedding, which a whole compiled `forward` would hide.
        if vars(type(method)).get("compiles_whole") and not (encode.checkpointed or teacher):
            vars(method)["forward"] = compiler(method.forward)
        elif not is_eager:
            encode.forward = compiler(self.backbone)
        self._modules = nn.ModuleDict({"backbone": self.backbone, "method": method})
        self._optimizers = optimizers_of(method, self.backbone)
        self._is_backbone_frozen = not is_tuned(self.backbone)
        # A resumed run loads the same pre-trained weights, and most of the network is those.
        self._frozen = self._frozen_weights() if method.recipe.is_partial else {}
        self.teacher: TeacherLoss | None = None
        if teacher:
            self.teacher = TeacherLoss(teacher, encode, method.recipe, self._optimizers)
            encode.after_pass = self.teacher.after_pass
            self._modules[TERM], self._optimizers[TERM] = self.teacher.head, self.teacher.optimizer
        self._scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def predicting_parameters(self) -> Iterable[nn.Parameter]:
        """Less the backbone's frozen ones, which an average would round."""
        is_own = overrides(type(self.method), "predict_logits")
        head = self.method if is_own else self.method.classifier
        frozen = {weight for weight in self.backbone.parameters() if not weight.requires_grad}
        parameters = nn.ModuleList([self.backbone, head]).parameters()
        return [weight for weight in parameters if weight not in frozen]

    def predicting_statistics(self, *, with_classifier: bool) -> list[Tensor]:
        """Those of the batch norms that training moves and prediction reads."""
        own = _norms(self.method.classifier)
        others = _norms(self.method) if overrides(type(self.method), "predict_logits") else []
        norms = [*self._live_norms, *(norm for norm in others if norm not in own)]
        norms += own if with_classifier else []
        return [
            buffer for norm in norms for buffer in norm.buffers(False) if buffer.is_floating_point()
        ]

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """The unweighted loss terms, still on the device."""
        self.compiler.begin_step()
        with self.runtime.tuned():
            terms = self.compiler.attempt(lambda: self._train_step(batch))
        return {name: torch.as_tensor(term).detach() for name, term in terms.items()}

    def _train_step(self, batch: Batch) -> dict[str, Tensor]:
        recipe = self.method.recipe
        optimizers = Optimizers(
            self._optimizers,
            self._scaler,
            self.teacher,
            largest_norm=recipe.clip_gradients,
            is_backbone_frozen=self._is_backbone_frozen,
        )
        with (
            rates_scaled(self._optimizers.values(), rate_factor(recipe, batch.step)),
            optimizers.clipping(),
            _training(self._live_norms),
            unfused(self.unfused),
        ):
            if self.teacher:
                self.teacher.begin_step(batch)
            terms = dict(self.method.train_step(self.encode, batch, optimizers))
            return terms | self.teacher.end_step(optimizers) if self.teacher else terms

    def state(self) -> dict[str, Any]:
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in self._modules.named_parameters()
        }
        moments, groups = {}, {}
        for name, optimizer in self._optimizers.items():
            moments[name] = {names[weight]: state for weight, state in optimizer.state.items()}
            groups[name] = optimizer.state_dict()["param_groups"]
        modules = self._modules.state_dict()
        for name, weight in self._frozen.items():
            if torch.equal(modules[name], weight):  # a method may move its copy's
                del modules[name]
        return {
            "modules": modules,
            ADAM: moments.pop(ADAM, {}),
            "optimizers": moments,
            "groups": groups,  # a method may change their learning rates
            "schedulers": [_progress(scheduler.state_dict()) for scheduler in self._schedulers()],
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._modules.load_state_dict(self._frozen | state["modules"])
        moments = {ADAM: state[ADAM], **state.get("optimizers", {})}
        for name, optimizer in self._optimizers.items():
            self._restore(optimizer, moments[name], state.get("groups", {}).get(name))
        for scheduler, saved in zip(self._schedulers(), state.get("schedulers", []), strict=False):
            scheduler.load_state_dict(saved)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _frozen_weights(self) -> dict[str, Tensor]:
        """The backbone's, by their names in it and in a method's copies, such as MoCo's."""
        parameters = self.backbone.named_parameters()
        frozen = {name: weight for name, weight in parameters if not weight.requires_grad}
        return {
            f"{place}.{name}": frozen[name]
            for place, module in self._modules.named_modules()
            if isinstance(module, Backbone)
            for name, _ in module.named_parameters()
            if name in frozen
        }

    def _schedulers(self) -> list[LRScheduler]:
        return [value for value in tree_leaves(vars(self.method)) if isinstance(value, LRScheduler)]

    def _restore(self, optimizer: Optimizer, moments: dict[str, Any], groups: Any) -> None:
        parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
        numbers, state = {weight: number for number, weight in enumerate(parameters)}, {}
        for name, own in moments.items():
            parameter = self._modules.get_parameter(name)
            state[numbers[parameter]] = {key: _laid_out(key, own[key], parameter) for key in own}
        groups = groups or optimizer.state_dict()["param_groups"]
        optimizer.load_state_dict({"state": state, "param_groups": groups})


def _norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


@contextmanager
def _training(norms: list[_BatchNorm]) -> Iterator[None]:
    for norm in norms:
        norm.training = True
    try:
        yield
    finally:
        for norm in norms:
            norm.training = False


def _progress(state: Any) -> Any:
    """Less a scheduler's table of milestones, which never changes, and whose keys JSON would."""
    if isinstance(state, dict):
        return {
            key: _progress(value) for key, value in state.items() if not isinstance(value, Counter)
        }
    return [*map(_progress, state)] if isinstance(state, list) else state


def _laid_out(key: str, value: Any, parameter: Tensor) -> Any:
    """Fused optimizers walk memory in order, so moments need their parameter's layout."""
    if not isinstance(value, Tensor):
        return value
    if key == "step":
        return value.cpu()  # the optimizer moves it, if it keeps it on the device
    return torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
