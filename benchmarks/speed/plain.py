"""DCCL written the plain way, for a ResNet: the work of its authors' step, in code of our own.

Eager fp32, two tuned passes, a frozen pass with GT on whole maps, default Adam, a value read back
for each loss, and Pillow transforms an image at a time.
"""

import copy
import os

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from featcache.backbones.weights import pretrained_network
from featcache.views.parameters import JITTER_STRENGTHS
from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.transformation import Variances

LOADER_WORKERS = min(16, os.cpu_count())
EVALUATION_BATCH = 128


def as_torch_has_it():
    """A plain program leaves TF32 on for convolutions, and is much faster for it."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True)


def taps(resnet, images):
    maps = [resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(images))))]
    for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
        maps.append(stage(maps[-1]))
    return maps[-1].mean(dim=(2, 3)), maps


class PlainDccl(nn.Module):
    def __init__(self, spec):
        super().__init__()
        settings, shapes = spec.networks, spec.networks.pretrained.shapes
        self.recipe = spec.objective.recipe
        self.tuned = pretrained_network(settings.backbone, settings.weights, settings.image_size)
        self.frozen = copy.deepcopy(self.tuned).requires_grad_(False)
        self.classifier = nn.Linear(shapes.width, len(spec.index.classes))
        self.cdc_head, self.pma_head = (nn.Linear(shapes.width, shapes.width // 4) for _ in "12")
        self.variances = Variances(shapes.taps.values())
        self.to(spec.runtime.device).eval()
        factors = {"tuned": 1, "classifier": 10, "variances": 10, "cdc_head": 0.1, "pma_head": 0.1}
        self.optimizer = torch.optim.Adam(
            {"params": getattr(self, name).parameters(), "lr": factor * self.recipe.lr}
            for name, factor in factors.items()
        )

    @as_torch_has_it()
    def step(self, first, second, labels):
        config, related = self.recipe.config, same(labels)
        first_z, _ = taps(self.tuned, first)
        second_z, maps = taps(self.tuned, second)
        with torch.no_grad():
            frozen_z, frozen_maps = taps(self.frozen, second)
        ce = F.cross_entropy(self.classifier(first_z), labels)
        cdc = supervised_contrast(
            self.cdc_head(first_z), self.cdc_head(second_z), related, config.temperature
        )
        pma = supervised_contrast(
            self.pma_head(second_z), self.pma_head(frozen_z), related, config.pma_temperature
        )
        gt = sum(
            ((tuned - frozen).square() / v[:, None, None] + v.log()[:, None, None]).mean() / 2
            for tuned, frozen, v in zip(maps, frozen_maps, self.variances(), strict=True)
        )
        self.optimizer.zero_grad()
        (ce + config.w_cdc * cdc + config.w_pma * pma + config.w_gt * gt).backward()
        self.optimizer.step()
        return {"ce": ce.item(), "cdc": cdc.item(), "pma": pma.item(), "gt": gt.item()}

    def predicting_parameters(self):
        return [*self.tuned.parameters(), *self.classifier.parameters()]


class Files(Dataset):
    def __init__(self, spec, is_training):
        index, side = spec.index, spec.networks.image_size
        self.root, self.paths, self.labels = index.root, index.paths, index.labels.tolist()
        self.views = 2 if is_training else 1
        augmentation = [
            transforms.RandomResizedCrop(side, scale=(0.7, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(*JITTER_STRENGTHS["aggressive"]),
            transforms.RandomGrayscale(),
        ]
        self.transform = transforms.Compose(
            [
                *(augmentation if is_training else [transforms.Resize((side, side))]),
                transforms.ToTensor(),
                transforms.Normalize(**spec.networks.pretrained.normalization),
            ]
        )

    def __getitem__(self, row):
        image = Image.open(self.root / self.paths[row]).convert("RGB")
        return *(self.transform(image) for _ in range(self.views)), self.labels[row]


@as_torch_has_it()
def plain_run(spec, split):
    """Validates as often as ours does and tests once. It saves nothing, and averages every step."""
    model, recipe, device = (
        PlainDccl(spec),
        spec.objective.recipe,
        spec.runtime.device,
    )

    def loader(rows_of_each, is_training):
        return DataLoader(
            Files(spec, is_training),
            batch_sampler=rows_of_each,
            num_workers=LOADER_WORKERS,
            multiprocessing_context="fork",
            persistent_workers=True,
        )

    def loader_of(rows):
        return loader(np.split(rows, range(EVALUATION_BATCH, len(rows), EVALUATION_BATCH)), False)

    @torch.no_grad()
    def right_answers(batches):
        return sum(
            (model.classifier(taps(model.tuned, x.to(device))[0]).argmax(1).cpu() == y).sum().item()
            for x, y in batches
        )

    rng = np.random.default_rng(0)
    drawn = [
        np.concatenate([rng.choice(group, recipe.batch_size) for group in split.train])
        for _ in range(recipe.steps)
    ]
    weights = [parameter.detach() for parameter in model.predicting_parameters()]
    means = [weight.clone() for weight in weights]
    validation = loader_of(np.concatenate(split.validation))
    for step, batch in enumerate(loader(drawn, is_training=True), 1):
        model.step(*(tensor.to(device) for tensor in batch))
        for mean, weight in zip(means, weights, strict=True):
            mean.lerp_(weight, 1 / step)
        if step % recipe.eval_every == 0:
            right_answers(validation)
    for mean, weight in zip(means, weights, strict=True):
        weight.copy_(mean)
    return right_answers(loader_of(split.test)) / len(split.test)
