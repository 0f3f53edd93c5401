"""Nested state of tensors and plain values, in one checksummed safetensors file: no pickle."""

import json
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from featcache.durable import replacing, scratch_for
from trainer.runs.folder import FORMAT_VERSION, refuse_newer

log = logging.getLogger(__name__)

_TENSOR = "$tensor"
_SYSTEM_ERROR = re.compile(r"os error (\d+)")


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return {_TENSOR: name}

    text = json.dumps(state, default=set_aside)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "state": text,
        "checksum": checksum(text, tensors),
    }
    save_tensors(path, tensors, metadata)


def load_checkpoint(path: Path, device: torch.device) -> dict[str, Any] | None:
    """None if there is none to trust. The run then starts over, and reaches the same weights."""
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        refuse_newer(int(metadata["format_version"]), path)
        is_intact = metadata["checksum"] == checksum(metadata["state"], tensors)
    except (safetensors.SafetensorError, KeyError, ValueError):
        is_intact = False
    if not is_intact:
        log.warning(f"{path} is damaged, so this run starts again from its first step.")
        return None

    def put_back(value: dict[str, Any]) -> Any:
        return tensors[value[_TENSOR]].to(device, copy=True) if _TENSOR in value else value

    state: dict[str, Any] = json.loads(metadata["state"], object_hook=put_back)
    return state


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial, scratch_for(path) as scratch:
        written = scratch / path.name  # safetensors makes a temporary file of its own beside it
        written.touch()
        usual_mode = written.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, written, metadata)
        except safetensors.SafetensorError as error:
            if code := _SYSTEM_ERROR.search(str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise
        written.chmod(usual_mode)  # safetensors writes files that only their owner can read
        shutil.move(written, partial)


def checksum(text: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
