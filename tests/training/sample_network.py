"""Networks so narrow that their checkpoints are small enough to keep."""

import timm
from timm.models.resnet import BasicBlock, ResNet


def narrow(name, channels, stem_width, options):
    shape = {"layers": (1, 1, 1, 1), "channels": channels, "stem_width": stem_width}
    return timm.models.build_model_with_cfg(
        ResNet, name, False, block=BasicBlock, stem_type="deep", **shape, **options
    )


@timm.models.register_model
def sample_resnet(pretrained=False, **options):
    return narrow("sample_resnet", (2, 2, 2, 4), 1, options)


@timm.models.register_model
def pinned_resnet(pretrained=False, **options):
    return narrow("pinned_resnet", (4, 4, 4, 16), 3, options)
