"""The check can fail: each of these mistakes is refused, on a pretended GPU as on a real one."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.rehearsal.steps import waits_refused, waits_refused_in_steps

pytestmark = pytest.mark.cuda

MIXES = RuntimeError, "same device"
WAITS = RuntimeError, "synchronizing CUDA operation"
IS_NO_ARRAY = TypeError, "device type tensor to numpy"

METHOD = """
import torch
from torch.nn import functional as F

from trainer import Method


class Faulty(Method):
    def forward(self, encode, batch):
        logits = self.classifier(encode(batch.fresh[0]).embedding)
        {fault}
        return dict(ce=F.cross_entropy(logits, batch.labels))
"""


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [
        ("logits = logits + torch.ones(3)", MIXES),
        ("logits.sum().item()", WAITS),
        ("logits.register_hook(lambda gradient: gradient / gradient.norm().item())", WAITS),
        ("logits.detach().numpy()", IS_NO_ARRAY),
    ],
    ids=["host tensor", "item", "item in backward", "numpy"],
)
def test_a_fault_in_a_step_is_caught(train, fault, refusal):
    Path("faulty.py").write_text(METHOD.format(fault=fault))
    kind, words = refusal
    with pytest.raises(kind, match=words), waits_refused_in_steps():
        train(algorithm="faulty.py")


FAULTS = {
    "cat with the host's": (lambda x: torch.cat([x, torch.ones(3)]), MIXES),
    "stack with a host number": (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), MIXES),
    "sum kept on the host": (lambda x: torch.tensor(0.0).add_(x.sum()), MIXES),
    "layer left on the host": (lambda x: torch.nn.Linear(3, 2)(x[None]), MIXES),
    "host indexed by the device": (lambda x: torch.ones(3)[x.long()], MIXES),
    "branch on a value": (lambda x: bool(x.any()), WAITS),
    "cpu": (lambda x: x.cpu(), WAITS),
    "tolist": (lambda x: x.tolist(), WAITS),
    "mask": (lambda x: x[x > 0], WAITS),
    "nonzero": (lambda x: x.nonzero(), WAITS),
    "unique": (lambda x: x.unique(), WAITS),
    "one_hot of unknown width": (lambda x: F.one_hot(x.long()), WAITS),
    "indices on the host": (lambda x: x[torch.tensor([0, 2])], WAITS),
    "blocking upload": (lambda x: torch.ones(3).to(x.device), WAITS),
    "tensor from a list": (lambda x: torch.tensor([1.0, 2.0], device=x.device), WAITS),
    "new_tensor": (lambda x: x.new_tensor([1.0, 2.0]), WAITS),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_operation_is_caught(name):
    fault, (kind, words) = FAULTS[name]
    values = torch.arange(3.0, device="cuda")
    with pytest.raises(kind, match=words), waits_refused():
        fault(values)


def test_what_cuda_allows_is_not_refused():
    with waits_refused():
        values = torch.arange(3.0).pin_memory().to("cuda", non_blocking=True)
        values = values * torch.tensor(2.0) + torch.ones_like(values)
        values[values > 4] = 0
        picked = values[torch.arange(1, 3, device="cuda")]
        marks = F.one_hot(picked.long(), 4) * picked[:, None]
    assert marks.is_cuda
    assert marks.tolist() == [[0, 0, 0, 3], [0, 0, 0, 0]]
