"""What `trainer.Predictor` takes: streams, tensors and resized floats."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from featcache.errors import DcclError
from trainer import Predictor


@pytest.fixture(scope="module")
def predictor(learnt):
    return Predictor(learnt["path"], device="cpu")


@pytest.fixture(scope="module")
def frames(source):
    return [Image.open(path).resize((40, 30)) for path in sorted(source.glob("blue/*/00[01].png"))]


def test_each_frame_of_a_stream_gets_its_own_answer(predictor, frames):
    expected = predictor(frames)
    assert len(set(expected)) == len(frames)
    frames[0].save("stack.tif", save_all=True, append_images=frames[1:])
    with Image.open("stack.tif") as stack:
        assert predictor(ImageSequence.Iterator(stack)) == expected

    def refilled(buffer):
        for frame in frames:
            np.asarray(buffer)[:] = frame
            yield buffer

    def rewritten():
        for frame in frames:
            frame.save("latest.png")
            yield "latest.png"

    assert predictor(refilled(np.zeros((30, 40, 3), np.uint8))) == expected
    assert predictor(refilled(torch.zeros(30, 40, 3, dtype=torch.uint8))) == expected
    assert predictor(rewritten()) == expected


def test_a_stream_is_not_held_in_memory(predictor):
    def peak(count):
        tracemalloc.start()
        try:
            stream = (np.full((64, 64, 3), number % 256, np.uint8) for number in range(count))
            assert len(predictor(stream)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1024) - peak(384) < 640 * 1000  # a canvas alone has 4,107 bytes


@pytest.mark.slow
def test_a_model_that_predicts_in_context_answers_a_stream_as_its_files(trained, source):
    predictor = Predictor(trained(algorithm="mtl", steps=2)["path"])
    paths = sorted(source.glob("*/*/*")) * 3
    assert predictor(iter(paths)) == predictor(paths)
    assert predictor(iter([])) == []


def test_tensors_are_taken_in_torchs_layout(predictor, frames):
    batch = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    for images in (batch, list(batch), batch.numpy(), (batch / 255).requires_grad_()):
        assert predictor(images) == predictor(frames)
    assert predictor(batch[:, :1]) == predictor([frame.getchannel(0) for frame in frames])
    narrow = batch[0, :, :, 18:22]
    assert predictor([narrow]) == predictor([frames[0].crop((18, 0, 22, 30))])
    halves = (batch / 255).bfloat16()
    assert predictor(halves) == predictor(halves.float())


def test_the_overshoot_of_a_resize_is_clipped(predictor):
    edges = (torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    resized = torch.nn.functional.interpolate(edges, 50, mode="bicubic")[0]
    assert resized.min() < -0.1 < 1.1 < resized.max()
    for image in (resized, edges[0] * 1.0000005, edges[0] * 1.03):
        assert predictor([image]) == predictor([image.clamp(0, 1)])


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1), (-0.5, 0.5), (0, float("nan"))])
def test_floats_on_another_scale_are_refused(predictor, low, high):
    with pytest.raises(DcclError, match="runs from 0 to 1, and this one from"):
        predictor([torch.linspace(low, high, 300).view(3, 10, 10)])
