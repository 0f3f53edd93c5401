"""Why this build of torch cannot use a GPU that is there, and which build could."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

import torch

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
# Each build's CUDA, and the compute capabilities that it has kernels for. The newest comes first.
_BUILDS = {"cu130": (13, 75, 129), "cu126": (12, 50, 90)}
_SECONDS_TO_ANSWER = 20


class Card(NamedTuple):
    name: str
    driver: int  # its major version
    capability: int  # 7.0 is 70


def why_unusable(number: int) -> str | None:
    """None if the GPU works, or if there is none to miss."""
    if torch.cuda.is_available():
        if number >= torch.cuda.device_count():
            return None
        major, minor = torch.cuda.get_device_capability(number)
        if _has_kernels(10 * major + minor):
            return None
        driver = max((card.driver for card in _cards()), default=_oldest_driver())
        card = Card(torch.cuda.get_device_name(number), driver, 10 * major + minor)
        cause = f"has no kernels for its compute capability, {major}.{minor}"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := _cards()):
        return None
    else:
        card = cards[min(number, len(cards) - 1)]
        if torch.version.cuda is None:
            cause = "was built without CUDA"
        elif card.driver < _oldest_driver():
            cause = f"needs driver {_oldest_driver()} or later"
        else:
            cause = "does not find it"
    return (
        f"The {card.name} (driver {card.driver}) cannot be used: torch {torch.__version__} "
        f"{cause}. {_remedy(card)}"
    )


def _remedy(card: Card) -> str:
    fitting = {
        build: _OLDEST_DRIVERS[cuda]
        for build, (cuda, oldest, newest) in _BUILDS.items()
        if oldest <= card.capability <= newest
    }
    if not fitting:
        return "No build of torch that dccl knows has kernels for it."
    build = next((name for name in fitting if fitting[name] <= card.driver), list(fitting)[-1])
    if card.driver < fitting[build]:
        return f"Install driver {fitting[build]} or later, and the {build} build of torch."
    if build == f"cu{torch.version.cuda}".replace(".", ""):
        return f"The {build} build suits it, so check CUDA_VISIBLE_DEVICES and the driver."
    return f"Install the {build} builds of torch and torchvision, as PyTorch's website shows."


def _has_kernels(capability: int) -> bool:
    """Machine code serves later cards of its own generation, and PTX all later ones."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        int(target) <= capability and (kind == "compute" or int(target) // 10 == capability // 10)
        for kind, target in targets
    )


def _oldest_driver() -> int:
    return _OLDEST_DRIVERS.get(int(float(torch.version.cuda or 0)), 0)


def _cards() -> list[Card]:
    """Asks the driver, which sees a card that torch cannot."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired):
        return []
    found = re.findall(r"^(.+), (\d+)[\d.]*, (\d+)\.(\d)$", answer.stdout, re.M)
    return [Card(name, int(driver), int(major + minor)) for name, driver, major, minor in found]
