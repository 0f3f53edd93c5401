"""A backbone, a method and their optimizer: one step of learning, with no wait for a GPU."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from featcache.device.runtime import Runtime
from featcache.errors import SettingsError
from trainer.engine.compiler import Compiler
from trainer.engine.encoder import Encoder
from trainer.methods.base import Batch, Method, is_traceable


class Learner:
    def __init__(
        self, encode: Encoder, method: Method, runtime: Runtime, compiler: Compiler
    ) -> None:
        self.encode = encode
        self.backbone = encode.backbone
        self.method = method.to(runtime.device)
        self.runtime = runtime
        self._modules = nn.ModuleDict({"backbone": self.backbone, "method": method})
        self.compiler = compiler
        self._forward: Callable[[Encoder, Batch], dict[str, Tensor]] = method
        if is_traceable(method) and not encode.checkpointed:
            self._forward = compiler(method)
        else:
            encode.forward = compiler(self.backbone)
        self._optimizer = torch.optim.Adam(self._groups(), lr=method.recipe.lr, fused=True)
        self._scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def predicting_parameters(self) -> Iterable[nn.Parameter]:
        return itertools.chain(self.backbone.parameters(), self.method.classifier.parameters())

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """The unweighted loss terms, still on the device."""
        self.compiler.begin_step()
        with self.runtime.tuned():
            terms = self.compiler.attempt(lambda: self.backpropagate(batch))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return terms

    def backpropagate(self, batch: Batch) -> dict[str, Tensor]:
        self._optimizer.zero_grad()  # of an attempt that failed to compile
        terms = self._forward(self.encode, batch)
        if unknown := self.method.weights.keys() - terms.keys():
            raise SettingsError(f"The method has weights for no loss term: {sorted(unknown)}.")
        weighted = [self.method.weights.get(name, 1) * term for name, term in terms.items()]
        self._scaler.scale(torch.stack(weighted).sum()).backward()
        return {name: term.detach() for name, term in terms.items()}

    def state(self) -> dict[str, Any]:
        return {
            "modules": self._modules.state_dict(),
            "adam": {
                name: self._optimizer.state[parameter]
                for name, parameter in self._modules.named_parameters()
                if parameter in self._optimizer.state
            },
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        for name, moments in state["adam"].items():
            parameter = self._modules.get_parameter(name)
            # Fused Adam walks memory in order, so moments need their parameter's layout.
            self._optimizer.state[parameter] = {
                key: value.clone() if key == "step" else torch.empty_like(parameter).copy_(value)
                for key, value in moments.items()
            }
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _groups(self) -> list[dict[str, Any]]:
        by_factor: dict[float, list[nn.Parameter]] = {1: list(self.backbone.parameters())}
        factors = self.method.rate_factors
        parameters = dict(self.method.named_parameters())
        for start in factors:
            if not any(name.startswith(start) for name in parameters):
                raise SettingsError(
                    f"The method has a learning-rate factor for no parameter: {start!r}."
                )
        for name, parameter in parameters.items():
            factor = next((factors[start] for start in factors if name.startswith(start)), 1)
            by_factor.setdefault(factor, []).append(parameter)
        rate = self.method.recipe.lr
        return [{"params": group, "lr": factor * rate} for factor, group in by_factor.items()]
