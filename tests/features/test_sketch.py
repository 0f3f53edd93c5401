import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featcache.anchors.interface import Anchors
from featcache.sketch import signs, sketch

DRAWS = 4000


def sign_as_documented(seed, layer, position, probe):
    def mix(x):
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    word = mix(mix((seed + (layer + 1) * 0x9E3779B9) % 2**32) ^ mix(position))
    return -1 if word >> probe & 1 else 1


def test_signs_are_pinned():
    drawn = signs(torch.tensor([0, 2**32 - 1]), 4, 24, 2).flatten(0, 1).tolist()
    assert ["".join("+" if sign > 0 else "-" for sign in row) for row in drawn] == [
        "+-+++-++-++++---+-+++--+",
        "-++--------+---++--++-+-",
        "-++--+-+-++-++-+-+-++++-",
        "+++---+++--++---+-+--+++",
    ]


@given(st.integers(0, 2**32 - 1), st.integers(0, 8), st.integers(1, 32))
def test_signs_follow_the_formats_arithmetic(seed, layer, probes):
    expected = [[sign_as_documented(seed, layer, n, m) for n in range(9)] for m in range(probes)]
    assert signs(torch.tensor([seed]), layer, 9, probes)[0].tolist() == expected


@given(st.integers(0, 2**31), st.integers(1, 40), st.integers(1, 7), st.integers(0, 4))
def test_the_sketch_is_unbiased_in_loss_and_gradient(seed, positions, probes, layer):
    torch.manual_seed(seed)
    frozen = torch.randn(1, positions, 3)
    tuned = (frozen + torch.randn(1, positions, 3) + 0.5).requires_grad_()
    seeds = seed + torch.arange(DRAWS)
    stored = sketch(frozen.expand(DRAWS, -1, -1), seeds, layer, probes)

    sketched = Anchors(torch.empty(0), [stored] * (layer + 1), seeds)
    (estimate,) = sketched.squared_differences([tuned.expand(DRAWS, -1, -1)])
    (exact,) = Anchors(torch.empty(0), [frozen]).squared_differences([tuned])
    # Five standard errors of each estimate.
    assert estimate.tolist() == pytest.approx(exact.tolist(), rel=5 * (2 / probes / DRAWS) ** 0.5)
    ours, true = (torch.autograd.grad(loss.sum(), tuned)[0] for loss in (estimate, exact))
    assert (ours - true).norm() <= 5 * (positions / probes / DRAWS) ** 0.5 * true.norm()


@given(st.integers(1, 40), st.integers(0, 5))
def test_the_first_column_is_the_pooled_map_and_the_rest_ignore_it(positions, probes):
    torch.manual_seed(positions)
    maps, seeds = torch.randn(2, positions, 3), torch.arange(2)
    sketches = sketch(maps, seeds, 0, probes)
    torch.testing.assert_close(sketches[:, :, 0], maps.mean(dim=1))
    torch.testing.assert_close(sketch(maps + 3, seeds, 0, probes)[:, :, 1:], sketches[:, :, 1:])


def test_a_sketch_is_taken_in_fp32_under_autocast():
    maps = torch.randn(2, 49, 3).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        inside = sketch(maps, torch.arange(2), 0, 3)
    assert torch.equal(inside, sketch(maps.float(), torch.arange(2), 0, 3))
