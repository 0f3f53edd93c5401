"""The network of the pinned weights, with the configuration that an export takes from timm."""

import timm

from tests.training.sample_network import narrow

default_cfgs = {
    "exportable_resnet": {
        "mean": (0.5, 0.5, 0.5),
        "std": (0.25, 0.25, 0.25),
        "first_conv": "conv1.0",
        "classifier": "fc",
    }
}


@timm.models.register_model
def exportable_resnet(pretrained=False, **options):
    return narrow("exportable_resnet", (4, 4, 4, 16), 3, options)
