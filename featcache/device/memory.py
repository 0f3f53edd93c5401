"""Running out of memory: recognising it, and going on with fewer images a pass."""

import logging
import re
from collections.abc import Callable
from typing import TypeVar

from featcache.errors import DcclError
from featcache.text import counted

Result = TypeVar("Result")

log = logging.getLogger(__name__)

# Only torch's own CUDA allocator raises a class of its own; the CPU's and the libraries' do not.
# cuBLAS and cuDNN 8 say ALLOC_FAILED, and cuDNN 9 ALLOCATION_FAILED.
_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|ALLOC(ATION)?_FAILED")

REMEDY = "Stop what else is using the device, or take another --device."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return _OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError)


class PassSize:
    """The images in a pass without gradients. It halves when memory runs out, and stays so."""

    def __init__(self, images: int, *, fixed: bool = False) -> None:
        self.images = images
        self._fixed = fixed

    def attempt(self, work: Callable[[int], Result]) -> Result:
        """`work(images)`, again and again until it fits."""
        while True:
            try:
                return work(self.images)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._fixed or self.images == 1:
                    raise DcclError(
                        f"Memory ran out in a pass of {counted(self.images, 'image')}, the fewest "
                        f"that this model can take. {REMEDY}"
                    ) from error
            # Past the handler, whose traceback holds the tensors of the failed pass.
            self.images //= 2
            log.info(f"Memory ran out. Going on with {counted(self.images, 'image')} a pass.")
