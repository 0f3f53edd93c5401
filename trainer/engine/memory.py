"""A step too large for its machine: refused beforehand where that is plain, else explained."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from featcache.backbones.backbone import Backbone
from featcache.datasets.images import canvas_size
from featcache.device.memory import is_out_of_memory
from trainer.config.spec import RunSpec
from trainer.config.warnings import HEAVY_STEP, USUAL_SOURCES, fewer_sources
from trainer.engine.encoder import activation_bytes
from trainer.runs.folder import RunError

_SHARE_KEPT_BY_CHECKPOINTING = 1 / 8
_COPIES_WHILE_RENDERING = 4


def refuse_unless_it_fits(
    spec: RunSpec, backbone: Backbone, views: int, *, checkpointed: bool
) -> None:
    """A GPU that runs out raises an error, but on a CPU the system kills the run unannounced."""
    if spec.runtime.is_cuda or spec.images_a_step <= HEAVY_STEP:
        return
    from distributed.system import memory_limit  # it knows a container's limit too

    kept: float = activation_bytes(backbone, spec.runtime)
    kept *= _SHARE_KEPT_BY_CHECKPOINTING if checkpointed else 1
    canvas, view = 3 * canvas_size(backbone.image_size) ** 2, 4 * 3 * backbone.image_size**2
    pixels = canvas * spec.machine.loader_threads + view * (views + _COPIES_WHILE_RENDERING)
    if (needed := int(spec.images_a_step * (views * kept + pixels))) > memory_limit():
        raise RunError(
            f"A step of {spec.images_a_step:,} images needs about {decimal(needed)}, and this "
            f"machine has {decimal(memory_limit())}. {smaller_step(spec)}"
        )


@contextmanager
def explaining_memory(spec: RunSpec, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"The run ran out of memory on {spec.runtime.hardware}. {remedy}") from error


def smaller_step(spec: RunSpec) -> str:
    batch_size = spec.objective.recipe.batch_size
    if (sources := spec.images_a_step // batch_size) > USUAL_SOURCES:
        return f"It draws from {sources} domains at once. {fewer_sources(spec)}"
    return (
        "Use --grad-checkpointing, --no-resident and fewer --loader-threads, which keep the "
        f"protocol. If that is not enough, lower --batch-size from {batch_size}, or --image-size, "
        "or take a smaller --backbone or another --device."
    )
