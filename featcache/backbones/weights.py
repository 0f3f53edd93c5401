"""A timm network with exactly the weights asked for, or an error."""

import hashlib
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from torch import Tensor, nn

from featcache.backbones.description import CORRECTED, full_name, split_source, timm_name
from featcache.backbones.loading import (
    blank,
    learnt,
    still_blank,
    timm_loading_onto_blanks,
    unprefixed,
)
from featcache.backbones.lora import merged
from featcache.backbones.metadata import weights_metadata
from featcache.backbones.sources import blueprint, first_line
from featcache.errors import DcclError, SettingsError
from featcache.settings import several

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
_IN_A_RUN = "backbone."  # before the network's keys, in a run's model.safetensors

log = logging.getLogger(__name__)
_stood_in: ContextVar[set[str] | None] = ContextVar("stood_in", default=None)


def pretrained_network(backbone: str, weights: Path | None, image_size: int) -> nn.Module:
    """The network without its classifier."""
    name = full_name(backbone)
    options = network_options(name, image_size)
    if weights is not None:
        return _from_file(name, image_size, weights)
    stood_in = _stood_in.get()
    if stood_in and name in stood_in:
        return untrained_network(name, image_size)
    try:
        if timm_name(name) != "resnet18":
            return _published(name, options)
        file = huggingface_hub.hf_hub_download(_RESNET18_REPOSITORY, "model.safetensors")
    except SettingsError:
        raise
    except Exception as error:  # the hub's clients raise many kinds
        untrained = untrained_network(name, image_size)  # which may be what failed
        if misfit := re.search(r"in loading state_dict for .*\s+(.{1,160})", str(error)):
            learnt_at = vars(untrained)["pretrained_cfg"]["input_size"][-1]
            raise SettingsError(
                f"The weights of {name} do not fit the network that timm makes of that name at "
                f"--image-size {image_size}: {misfit[1]}\nCheck its config.json, which gives the "
                f"architecture and the size that it learnt at, {learnt_at} px."
            ) from error
        problem = f"The pre-trained weights of {name} could not be had: {first_line(error)}\n"
        if stood_in is None:
            remedy = "Get them on a machine that can, and name the file with --weights FILE."
            raise DcclError(problem + remedy) from error
        log.warning(f"{problem}The plan holds, but the hashes in its folders' names will differ.")
        stood_in.add(name)
        return untrained
    return _from_file(name, image_size, Path(file))


def _published(name: str, options: dict[str, Any]) -> nn.Module:
    with timm_loading_onto_blanks() as keys:
        network = _created(name, pretrained=True, **options)
    _refuse_blanks(network, f"The weights of {name}")
    if split_source(name)[0]:
        # A deeper network's weights fill this one too. Parts of a head are rightly left over.
        stacks = tuple(
            f"{child}."
            for child, module in network.named_children()
            if isinstance(module, nn.Sequential | nn.ModuleList) and learnt(module)
        )
        if extra := [key for key in _extra(network, keys) if key.startswith(stacks)]:
            raise SettingsError(
                f"The weights of {name} are of a larger network: {len(extra)} tensors have no "
                f"place, such as {extra[0]}. Check the architecture in its config.json."
            )
    return network


def _refuse_blanks(network: nn.Module, weights: str) -> None:
    if blanks := still_blank(network):
        raise SettingsError(
            f"{weights} do not fill the network: {len(blanks)} tensors are missing or NaN, such "
            f"as {blanks[0]}. Check that the file is whole, and of this architecture."
        )


@contextmanager
def only_planning() -> Iterator[None]:
    """Within this, untrained weights stand in for those that cannot be downloaded."""
    token = _stood_in.set(set())
    try:
        yield
    finally:
        _stood_in.reset(token)


def untrained_network(name: str, image_size: int) -> nn.Module:
    options = network_options(name, image_size)
    try:
        return _created(full_name(name), **options)
    except (AssertionError, RuntimeError, ValueError, TypeError, ZeroDivisionError) as error:
        raise SettingsError(
            f"timm cannot make {name} for --image-size {image_size}: {first_line(error)}"
        ) from error


def network_with(name: str, state: dict[str, Tensor], image_size: int) -> nn.Module:
    return _filled(untrained_network(name, image_size), name, state, "of the saved model")


def _created(name: str, **options: Any) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return timm.create_model(timm_name(name), **options)


def weights_hash(network: nn.Module) -> str:
    """A hash of the values, whatever file they came from."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(name.encode() + tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def network_options(name: str, image_size: int) -> dict[str, Any]:
    """The arguments that make the network from timm's architecture."""
    _, arguments, has_fixed_size, authors_arguments = blueprint(full_name(name))
    if name.endswith(CORRECTED):
        arguments = arguments | authors_arguments
    return arguments | {"num_classes": 0} | ({"img_size": image_size} if has_fixed_size else {})


def _from_file(name: str, image_size: int, path: Path) -> nn.Module:
    network = untrained_network(name, image_size)
    if not path.is_file():
        raise SettingsError(f"--weights {path}: there is no such file.")
    if _names_its_weights(weights_metadata(name, path)):
        raise SettingsError(
            f"--weights {path} holds only what its run trained. Start from that run with --init, "
            "or `dccl export` it and name the export's model.safetensors."
        )
    blank(network)
    state = None
    try:
        if path.suffix == ".npz":  # from JAX, which each family reads in its own way
            timm.models.load_checkpoint(network, str(path))
        else:
            state = _read_state(path)
    except Exception as error:  # an unpickler raises many kinds
        raise SettingsError(
            f"--weights {path} is no readable state dict (.safetensors, .pth or .npz) of {name}: "
            + first_line(error).partition(" No automatic")[0]
        ) from error
    if state is not None:
        _filled(network, name, unprefixed(state, network), str(path))
    _refuse_blanks(network, f"The weights in {path}")
    return network


def _names_its_weights(metadata: str | None) -> bool:
    with suppress(TypeError, ValueError):  # a damaged description says nothing of the tensors
        return "frozen" in json.loads(metadata or "{}")
    return False


def _read_state(path: Path) -> dict[str, Tensor]:
    """Averaged weights are taken from a checkpoint that has no others."""
    state = timm.models.load_state_dict(str(path), use_ema=False, weights_only=True)
    if state.keys() & {"state_dict_ema", "model_ema"}:
        state = timm.models.load_state_dict(str(path), use_ema=True, weights_only=True)
    of_a_run = {key: value for key, value in state.items() if key.startswith(_IN_A_RUN)}
    return {_timm_key(key): value for key, value in (of_a_run or state).items()}


def _timm_key(key: str) -> str:
    key = key.removeprefix(_IN_A_RUN).replace("_orig_mod.", "")  # of parts compiled one by one
    for pattern, replacement in _TRANSFORMERS_TO_TIMM:
        key = re.sub(pattern, replacement, key)
    return key


def _filled(network: nn.Module, name: str, state: dict[str, Tensor], origin: str) -> nn.Module:
    state = merged(state)
    if wrong := _misfits(network, state):
        # timm renames the tensors of a family's authors, and resamples positions to this size.
        with suppress(Exception):  # a family may have no such function, and its failures vary
            state = sys.modules[type(network).__module__].checkpoint_filter_fn(state, network)
            wrong = _misfits(network, state)
    if wrong:
        raise SettingsError(
            f"--weights {origin} does not fit {name}: {len(wrong)} tensors are missing, extra or "
            f"of another shape, such as {wrong[0]}. Name its architecture with --backbone."
        )
    network.load_state_dict({key: state[key] for key in learnt(network)}, strict=False)
    return network


def _misfits(network: nn.Module, state: dict[str, Tensor]) -> list[str]:
    return [
        key
        for key, value in learnt(network).items()
        if getattr(state.get(key), "shape", None) != value.shape
    ] + _extra(network, state)


def _extra(network: Any, keys: Iterable[str]) -> list[str]:
    """The keys that are neither the network's nor a classifier's."""
    own = network.state_dict().keys() | dict(network.named_buffers()).keys()
    heads = several(network.pretrained_cfg.get("classifier"))
    classifiers = (*_CLASSIFIER_PREFIXES, *(f"{head}." for head in heads))
    return [key for key in keys if key not in own and not key.startswith(classifiers)]
