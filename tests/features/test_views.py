import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as reference

from featcache.views.parameters import draw_views, plain_views, stored_seeds
from featcache.views.renderer import render
from tests.features.samples import sizes_of

JITTERS = (
    reference.adjust_brightness,
    reference.adjust_contrast,
    reference.adjust_saturation,
    reference.adjust_hue,
)
seeds = st.integers(0, 2**63)
sides = st.integers(1, 7000)
augments = st.sampled_from(["standard", "aggressive"])


def views_of(count, seed=0, width=227, height=227, canvas_size=256, augment="aggressive"):
    seeds = np.arange(seed, seed + count, dtype=np.uint64)
    return draw_views(seeds, sizes_of(count, width, height), canvas_size, augment)


def with_torchvision(canvas, view, size):
    image = canvas.permute(2, 0, 1) / 255
    image = reference.resized_crop(image, *view["box"].tolist(), [size, size], antialias=True)
    if view["flip"]:
        image = reference.horizontal_flip(image)
    for kind in view["order"]:
        image = JITTERS[kind](image.clamp(0, 1), float(view["jitter"][kind]))
    return reference.rgb_to_grayscale(image, 3) if view["grey"] else image


@given(seeds, sides, sides, augments, st.sampled_from([(18, 16), (37, 32), (20, 30)]))
def test_a_batch_agrees_with_torchvision_image_by_image(seed, width, height, augment, sizes):
    canvas_size, size = sizes
    noise = torch.Generator().manual_seed(seed)
    canvases = torch.randint(256, (12, canvas_size, canvas_size, 3), generator=noise).byte()
    canvases[0], canvases[1], canvases[2] = 0, 255, canvases[2, :, :, :1]  # these have no hue
    views = views_of(12, seed, width, height, canvas_size, augment)
    expected = [with_torchvision(*pair, size) for pair in zip(canvases, views, strict=True)]
    torch.testing.assert_close(
        render(canvases, views, size), torch.stack(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("count", [1, 6])
def test_a_view_is_the_same_alone_as_among_others(count):
    canvases, views = torch.randint(256, (7, 256, 256, 3)).byte(), views_of(7)
    torch.testing.assert_close(
        render(canvases[:count], views[:count], 224), render(canvases, views, 224)[:count]
    )


def test_the_plain_view_is_the_whole_image_resized():
    canvases = torch.randint(256, (7, 256, 256, 3)).byte()
    expected = reference.resize(canvases.permute(0, 3, 1, 2) / 255, [224, 224], antialias=True)
    actual = render(canvases, plain_views(7, 256), 224)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@given(seeds, sides, sides, st.integers(18, 1170))
def test_boxes_lie_on_the_canvas(seed, width, height, canvas_size):
    boxes = views_of(50, seed, width, height, canvas_size)["box"]
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] >= 1).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= canvas_size).all()


@pytest.mark.parametrize(("width", "height"), [(500, 500), (640, 480), (400, 700), (900, 300)])
def test_crops_follow_torchvisions_distribution_on_the_original_image(width, height):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    theirs = [RandomResizedCrop.get_params(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(600)]
    theirs = np.array(theirs) / [height, width, height, width]
    ours = views_of(3000, 0, width, height, canvas_size=1000)["box"] / 1000
    blur = np.random.default_rng(0).normal  # the two round to different grids
    for a, b in zip(ours.T, theirs.T, strict=True):
        assert ks_2samp(blur(a, 0.01), blur(b, 0.01)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("augment", "strengths"), [("standard", [0.3] * 4), ("aggressive", [0.4, 0.4, 0.4, 0.1])]
)
def test_every_image_gets_its_own_draw(augment, strengths):
    views = views_of(5000, augment=augment)
    offsets = views["jitter"] - [1, 1, 1, 0]
    assert offsets.max(axis=0) == pytest.approx(strengths, abs=0.002)
    assert -offsets.min(axis=0) == pytest.approx(strengths, abs=0.002)
    assert views["flip"].mean() == pytest.approx(0.5, abs=0.03)
    assert views["grey"].mean() == pytest.approx(0.1, abs=0.02)
    assert len(np.unique(views["order"], axis=0)) == 24
    assert len(np.unique(views["sketch_seed"])) == 5000


def test_a_stored_view_follows_from_its_seed_path_and_number_alone():
    together = stored_seeds(0, ["a/b/1.png", "a/b/é.png"], 1)
    assert stored_seeds(0, ["a/b/é.png"], 1)[0] == together[1]
    others = [stored_seeds(1, ["a/b/1.png"], 1)[0], stored_seeds(0, ["a/b/1.png"], 2)[0]]
    assert len({*together, *others}) == 4

    (view,) = draw_views(together[:1], sizes_of(1, 640, 480), 256, "aggressive")
    assert (view["box"].tolist(), view["order"].tolist(), view["sketch_seed"]) == (
        [9, 26, 240, 208],
        [1, 2, 0, 3],
        212730101,
    )
