"""The cosine between a step's gradient in half precision and in fp32, and where the gap arises.

python -m benchmarks.precision --dataset PACS_FOLDER
"""

import argparse
import dataclasses
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks.figures import keep
from benchmarks.speed.steps import OurStep
from featcache.backbones.backbone import load_backbone
from featcache.backbones.batch_norm import FoldedConvolution
from trainer.config.settings import TrainSettings
from trainer.engine.encoder import Encoder
from trainer.methods.base import weighted_sum

BACKBONES = ("resnet18", "resnet50")
BATCH_SIZE, STEPS_BEFORE, BATCHES = 4, 5, 8


def gradient(learner, batch, precision, backbone=None):
    """Of the whole loss, for each of the backbone's parameters."""
    backbone, method = backbone or learner.backbone, learner.method
    encode = Encoder(backbone, dataclasses.replace(learner.runtime, precision=precision))
    scale = learner.state()["scaler"].get("scale", 1)  # fp16's, which no cosine sees
    (scale * weighted_sum(method(encode, batch), method.weights)).backward()
    found = {name: one.grad.flatten().double() for name, one in backbone.named_parameters()}
    backbone.zero_grad()
    learner.method.zero_grad()
    return found


def cosine(one, other):
    return F.cosine_similarity(*(torch.cat([*parts.values()]) for parts in (one, other)), 0).item()


def gradient_after_rounding(learner, batch, dtype):
    """All in fp32, but each convolution's operands and result are rounded on the way forward."""

    def rounded(values):
        return values + (values.to(dtype).float() - values).detach()

    def convolve(self, *operands):
        return rounded(torch.nn.Conv2d._conv_forward(self, *map(rounded, operands)))

    FoldedConvolution._conv_forward = convolve
    found = gradient(learner, batch, "fp32")
    del FoldedConvolution._conv_forward
    return found


def measure(dataset, name):
    network = {"dataset": dataset, "backbone": name, "device": "cpu", "precision": "bf16"}
    ours = OurStep(TrainSettings(**network, batch_size=BATCH_SIZE))
    for _ in range(STEPS_BEFORE):
        ours()
    learner, batch = ours.learner, ours.next_batch()
    unfolded = load_backbone(name, learner.backbone.image_size, folded=False)
    unfolded.load_state_dict(learner.backbone.state_dict())
    exact = gradient(learner, batch, "fp32")
    others = {
        "bf16": gradient(learner, batch, "bf16"),
        "bf16_unfolded": gradient(learner, batch, "bf16", unfolded),
        "forward_rounded_to_bf16": gradient_after_rounding(learner, batch, torch.bfloat16),
        "forward_rounded_to_fp16": gradient_after_rounding(learner, batch, torch.float16),
        "fp32_of_the_next_batch": gradient(learner, ours.next_batch(), "fp32"),
    }
    by_batch = [cosine(others["bf16"], exact)] + [
        cosine(gradient(learner, batch, "bf16"), gradient(learner, batch, "fp32"))
        for batch in (ours.next_batch() for _ in range(BATCHES - 1))
    ]
    squares = {key: values.square().sum().item() for key, values in exact.items()}
    early = sum(value for key, value in squares.items() if key.split(".")[1] in ("conv1", "layer1"))
    return {way: cosine(found, exact) for way, found in others.items()} | {
        "share_of_square_in_stem_and_first_stage": early / sum(squares.values()),
        "bf16_by_batch": by_batch,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True)
    dataset = parser.parse_args().dataset
    figures = {name: measure(dataset, name) for name in BACKBONES}
    keep("precision", {"dataset": dataset.name, "batch_size": BATCH_SIZE, **figures})


if __name__ == "__main__":
    main()
