"""torch.compile for the parts of a step, with a way back for a run that did not ask for it."""

import logging
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._triton import has_triton

from featcache.device.runtime import Runtime
from featcache.errors import SettingsError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

# One run of the paper's protocol: 5,000 steps of 96 images, in however many views.
_COMPILE_FROM_PIXELS = 5000 * 96 * 224**2
# A compiled pass can be differentiated only once, and torch says so in plain RuntimeErrors.
_SECOND_BACKWARD = re.compile("support double backward|donated buffer")


def compiling_pays(runtime: Runtime, images: int, image_size: int) -> bool:
    """`images` counts those of every step that the command will take."""
    return runtime.is_cuda and images * image_size**2 >= _COMPILE_FROM_PIXELS and has_triton()


class Compiler:
    def __init__(
        self, *, is_on: bool, is_required: bool = False, cuda_graphs: bool = False
    ) -> None:
        self.is_on = is_on
        self.cuda_graphs = cuda_graphs
        self._is_required = is_required

    def __call__(
        self, function: Callable[Arguments, Result], *, graphed: bool = True
    ) -> Callable[Arguments, Result]:
        if not self.is_on:
            return function
        mode = "reduce-overhead" if self.cuda_graphs and graphed else None
        compiled = torch.compile(function, dynamic=False, mode=mode)

        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            return (compiled if self.is_on else function)(*arguments, **options)

        return call

    def attempt(self, work: Callable[[], Result]) -> Result:
        """If compiling fails within `work`, do it again without."""
        try:
            return work()
        except RuntimeError as error:
            if not (isinstance(error, TorchDynamoException) or _SECOND_BACKWARD.search(str(error))):
                raise
            cause = "torch.compile failed: " + str(error).strip().partition("\n")[0]
            if self._is_required:
                raise SettingsError(f"{cause}\nUse --no-compile.") from error
        # Past the handler, whose traceback holds the activations of the failed step.
        log.warning(f"{cause}\nTraining goes on without it.")
        self.is_on = False
        return work()

    def begin_step(self) -> None:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
