"""A timm network with exactly the weights asked for, or an error."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import timm
import torch
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from featcache.backbones.description import full_name
from featcache.errors import DcclError, SettingsError
from featcache.settings import nearest

# The papers' ResNet-18, which is torchvision's, under the names that `transformers` uses.
_RESNET18_REPOSITORY = "microsoft/resnet-18"
_TRANSFORMERS_TO_TIMM = (
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    (r"^resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)
_CLASSIFIER_PREFIXES = ("fc.", "head.", "classifier.")

log = logging.getLogger(__name__)
_stood_in: ContextVar[set[str] | None] = ContextVar("stood_in", default=None)


def pretrained_network(backbone: str, weights: Path | None, image_size: int) -> nn.Module:
    """The network without its classifier."""
    name = full_name(backbone)
    options = network_options(name, image_size)
    if weights is not None:
        return _with_weights(name, image_size, _read_file(weights), str(weights))
    stood_in = _stood_in.get()
    if stood_in and name in stood_in:
        return untrained_network(name, image_size)
    try:
        if name != "resnet18":
            return _created(name, pretrained=True, **options)
        file = huggingface_hub.hf_hub_download(_RESNET18_REPOSITORY, "model.safetensors")
    except Exception as error:  # the hub's clients raise many kinds
        problem = f"The pre-trained weights of {name} could not be had: {_first_line(error)}\n"
        if stood_in is None:
            remedy = "Get them on a machine that can, and name the file with --weights FILE."
            raise DcclError(problem + remedy) from error
        log.warning(f"{problem}The plan holds, but the hashes in its folders' names will differ.")
        stood_in.add(name)
        return untrained_network(name, image_size)
    return _with_weights(name, image_size, _read_file(Path(file)), _RESNET18_REPOSITORY)


@contextmanager
def only_planning() -> Iterator[None]:
    """Within this, untrained weights stand in for those that cannot be downloaded."""
    token = _stood_in.set(set())
    try:
        yield
    finally:
        _stood_in.reset(token)


def untrained_network(name: str, image_size: int) -> nn.Module:
    return _created(name, **network_options(name, image_size))


def network_with(name: str, state: dict[str, Tensor], image_size: int) -> nn.Module:
    return _with_weights(name, image_size, state, "of the saved model")


def _created(name: str, **options: Any) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return timm.create_model(name, **options)


def weights_hash(network: nn.Module) -> str:
    """A hash of the values, whatever file they came from."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(name.encode() + tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def network_options(name: str, image_size: int) -> dict[str, Any]:
    if not timm.is_model(name):
        raise SettingsError(f"timm has no model {name!r}.{nearest(name, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SettingsError(f"--backbone {name}: {error}") from error
    sized = config is not None and config.fixed_input_size
    return {"num_classes": 0} | ({"img_size": image_size} if sized else {})


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            state: Any = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        return {_timm_key(key): value for key, value in state.get("state_dict", state).items()}
    except Exception as error:  # an unpickler raises many kinds
        cause = _first_line(error) if path.is_file() else "there is no such file"
        raise SettingsError(
            f"--weights {path} is no readable state dict (.safetensors or .pth): {cause}"
        ) from error


def _timm_key(key: str) -> str:
    key = key.removeprefix("module.")
    for pattern, replacement in _TRANSFORMERS_TO_TIMM:
        key = re.sub(pattern, replacement, key)
    return key


def _with_weights(name: str, image_size: int, state: dict[str, Tensor], origin: str) -> nn.Module:
    network = untrained_network(name, image_size)
    own = network.state_dict()
    if isinstance(network, VisionTransformer) and "pos_embed" in state:
        # Positions were learnt at one input size; timm resamples them to this one.
        state = checkpoint_filter_fn(state, network)
    needed = [key for key, value in own.items() if value.is_floating_point()]
    wrong = [key for key in needed if getattr(state.get(key), "shape", None) != own[key].shape]
    wrong += [key for key in state if key not in own and not key.startswith(_CLASSIFIER_PREFIXES)]
    if wrong:
        raise SettingsError(
            f"--weights {origin} does not fit {name}: {len(wrong)} tensors are missing, extra or "
            f"of another shape, such as {wrong[0]}. Name its architecture with --backbone."
        )
    network.load_state_dict({key: state[key] for key in needed}, strict=False)
    return network


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
