"""Counts what an eager step asks of a GPU, on the meta device, so that it needs none.

    python -m benchmarks.kernels

An operation that computes counts as one kernel, and moves the bytes of its operands and results.
A convolution counts one more for its bias, which cuDNN adds in a pass of its own, and its backward
pass one for each gradient. An operation on lists of tensors counts once.
"""

import tempfile
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import workload
from benchmarks.figures import keep
from featcache.cache.build.builder import build_cache
from featcache.device.runtime import Runtime
from featcache.settings import BuildSettings
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.engine.assembly import assemble
from trainer.engine.selection import WeightSum

META = torch.device("meta")
IMAGES = 28
_WITHOUT_A_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_record_function")


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.bytes, self.copies = Counter(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        name = operation.overloadpacket.__name__
        given, made = _tensors(arguments), _tensors(result)
        if operation.is_view or name.startswith(_WITHOUT_A_KERNEL):
            return result
        if name == "_to_copy" and given[0].is_cpu and result.is_meta:
            self.copies += 1
        elif any(tensor.is_meta for tensor in given + made):
            self.kernels[name] += len(made) if name == "convolution_backward" else 1
            self.bytes += sum(tensor.nbytes for tensor in given + made)
            if name == "convolution" and arguments[2] is not None:
                self.kernels["bias"] += 1
                self.bytes += 2 * result.nbytes
            elif name == "convolution_backward" and result[2] is not None:
                self.bytes += arguments[0].nbytes
        return result


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _on_meta_in_bf16(stack):
    """The meta device has no autocast, no fused Adam and no pinned memory."""
    convolve, from_numpy = F.conv2d, torch.from_numpy

    def in_bf16(images, weight, bias, *rest):
        return convolve(*(one.bfloat16() for one in (images, weight, bias)), *rest)

    for patch in (
        mock.patch.object(Runtime, "choose", return_value=Runtime(META, "bf16")),
        mock.patch.object(Runtime, "hardware", "meta"),
        mock.patch("torch.autocast", return_value=nullcontext()),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.from_numpy", lambda array: from_numpy(array).to(META)),
        mock.patch.object(
            F, "conv2d", lambda x, *rest: (in_bf16 if x.is_meta else convolve)(x, *rest)
        ),
    ):
        stack.enter_context(patch)


def count_step(cache, batch_size=32):
    """Of DCCL from a cache, from reading a batch to averaging the weights."""
    with ExitStack() as stack:
        _on_meta_in_bf16(stack)
        spec = resolve(TrainSettings(cache=cache, batch_size=batch_size, resident=False))[0]
        learner, batches = assemble(spec)
        learner.encode.joins_views = True  # as on a GPU
        average = WeightSum(learner.predicting_parameters())
        for step in (1, 2):  # the first also makes Adam's state
            with Count() as count:
                batch = batches.render(batches._read(step))
                learner.step(batch)
                average.add()
    return {
        "images_a_step": len(batch.labels),
        "kernels": count.kernels.total(),
        "bytes": count.bytes,
        "copies_from_the_host": count.copies,
        "commonest": dict(count.kernels.most_common(12)),
    }


def resnet50_cache(folder, image_size=224):
    """One that is quick to build: a step's work does not depend on the values."""
    settings = BuildSettings(
        dataset=str(workload.write_synthetic_images(folder / "images", IMAGES)),
        weights=workload.write_random_weights("resnet50", folder / "weights.safetensors"),
        cache_dir=folder,
        image_size=image_size,
        views=1,
        device="cpu",
    )
    return build_cache(settings).path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        keep("kernels", count_step(resnet50_cache(Path(folder))))
