"""A transformer of a few thousand weights, which any machine makes again to the last bit."""

import numpy as np
import safetensors.torch
import timm
import torch
from timm.models.vision_transformer import VisionTransformer

default_cfgs = {
    "sample_vit": {
        "mean": (0.5, 0.5, 0.5),
        "std": (0.25, 0.25, 0.25),
        "input_size": (3, 32, 32),
        "fixed_input_size": True,
        "first_conv": "patch_embed.proj",
        "classifier": "head",
    }
}


@timm.models.register_model
def sample_vit(pretrained=False, **options):
    shape = {"patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2, "mlp_ratio": 1}
    return timm.models.build_model_with_cfg(
        VisionTransformer, "sample_vit", False, **shape, **options
    )


def write_weights(path, seed=0):
    random, state = np.random.RandomState(seed), {}
    for name, tensor in sorted(timm.create_model("sample_vit", num_classes=0).state_dict().items()):
        is_scale = "norm" in name and name.endswith("weight")
        values = random.randint(-64, 65, tensor.shape) / 256 + is_scale
        state[name] = torch.from_numpy(values).float()
    safetensors.torch.save_file(state, path)
    return path
