import numpy as np
import pytest
import torch

from featcache.anchors.cached import CachedAnchors
from featcache.backbones.backbone import load_backbone
from featcache.cache.pixels import cache_pixels
from featcache.cache.reader import open_cache
from featcache.views.renderer import render


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@torch.no_grad()
def test_a_replayed_view_gives_the_anchors_that_were_stored(
    dccl, shapes, tiny, random_weights, name
):
    network = tiny | {"backbone": name, "weights": random_weights(name)}
    built = dccl("cache", "build", "--json", dataset=shapes, views=3, **network)
    cache, backbone = open_cache(built.json["path"]), load_backbone(name, 32, network["weights"])
    source = CachedAnchors(cache, torch.device("cpu"))
    rows = np.array([53, 0, 7, 7, 7, 31])
    canvases = torch.from_numpy(cache_pixels(cache)(rows))
    replayed, others = (source.fetch(rows, np.arange(n, n + 6, dtype=np.uint64)) for n in (0, 1))

    images = render(canvases, replayed.views, 32)
    anchors = source.anchors(replayed, images)
    embedding, maps = backbone(images)
    torch.testing.assert_close(anchors.embedding, embedding, rtol=2e-3, atol=1e-4)

    own = anchors.squared_differences(maps)
    foreign = anchors.squared_differences(backbone(render(canvases, others.views, 32)).maps)
    for rounding, difference in zip(own, foreign, strict=True):
        assert rounding.mean() < 1e-3 * difference.mean()
