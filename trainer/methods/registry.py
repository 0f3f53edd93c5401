"""Methods by name, or from a user's own file."""

import functools
import inspect
import logging
from pathlib import Path
from typing import NamedTuple

from featcache.datasets.catalogue import CATALOGUE
from featcache.errors import SettingsError
from featcache.settings import AUGMENTS, nearest
from trainer.methods.base import HOOKS, Method, overrides
from trainer.methods.baselines.arm import Arm
from trainer.methods.baselines.cdann import Cdann
from trainer.methods.baselines.coral import Coral
from trainer.methods.baselines.dann import Dann
from trainer.methods.baselines.dmg import Dmg
from trainer.methods.baselines.eisnet import EisNet
from trainer.methods.baselines.er import EntropyRegularization
from trainer.methods.baselines.erm_plus_plus import ErmPlusPlus
from trainer.methods.baselines.fish import Fish
from trainer.methods.baselines.groupdro import GroupDro
from trainer.methods.baselines.irm import Irm
from trainer.methods.baselines.mixstyle import MixStyle
from trainer.methods.baselines.mixup import Mixup
from trainer.methods.baselines.mldg import Mldg
from trainer.methods.baselines.mmd import Mmd
from trainer.methods.baselines.mtl import Mtl
from trainer.methods.baselines.padain import PermutedAdaIn
from trainer.methods.baselines.rsc import Rsc
from trainer.methods.baselines.sagnet import SagNet
from trainer.methods.baselines.selfreg import SelfReg
from trainer.methods.baselines.vrex import Vrex
from trainer.methods.dccl import Dccl
from trainer.methods.dccl_paper import DcclPaper
from trainer.methods.erm import Erm, Swad
from trainer.methods.files import MethodFile
from trainer.methods.miro import Miro
from trainer.methods.options import options_of
from trainer.methods.pcl import Pcl
from trainer.methods.probe import Probe
from trainer.methods.self_contrast import SelfContrast
from trainer.methods.variants.byol import Byol
from trainer.methods.variants.hfvae import Hfvae
from trainer.methods.variants.introvae import IntroVae
from trainer.methods.variants.moco import Moco
from trainer.methods.variants.swav import Swav
from trainer.recipe import SELECTIONS

log = logging.getLogger(__name__)

METHODS: dict[str, type[Method]] = {
    "dccl": Dccl,
    "dccl-paper": DcclPaper,
    "erm": Erm,
    "miro": Miro,
    "pcl": Pcl,
    "probe": Probe,
    "self-contrast": SelfContrast,
    "swad": Swad,
    # Baselines
    "irm": Irm,
    "vrex": Vrex,
    "groupdro": GroupDro,
    "mixup": Mixup,
    "mldg": Mldg,
    "fish": Fish,
    "mmd": Mmd,
    "coral": Coral,
    "dann": Dann,
    "cdann": Cdann,
    "mtl": Mtl,
    "sagnet": SagNet,
    "arm": Arm,
    "rsc": Rsc,
    "selfreg": SelfReg,
    "mixstyle": MixStyle,
    "er": EntropyRegularization,
    "padain": PermutedAdaIn,
    "eisnet": EisNet,
    "dmg": Dmg,
    "erm++": ErmPlusPlus,
    # The appendix's variants
    "moco": Moco,
    "byol": Byol,
    "swav": Swav,
    "hfvae": Hfvae,
    "introvae": IntroVae,
}


class Found(NamedTuple):
    name: str  # in results
    method: type[Method]
    files_hash: str | None = None  # of a user's file and its helpers


def find_method(algorithm: str) -> Found:
    if algorithm.endswith(".py"):
        return _from_file(Path(algorithm).expanduser())
    name = algorithm.lower()
    if name not in METHODS:
        raise SettingsError(
            f"--algorithm must be one of {', '.join(METHODS)} or a .py file, not {algorithm!r}."
            + nearest(name, METHODS)
        )
    return Found(name, METHODS[name])


def was_edited(algorithm: str, name: str, files_hash: str | None) -> bool:
    """Whether a file no longer holds the method that had this name and hash."""
    if not (algorithm.endswith(".py") and Path(algorithm).is_file()):
        return False
    try:
        return (
            MethodFile(Path(algorithm)).hash != files_hash and find_method(algorithm).name != name
        )
    except Exception:  # an edit in progress may raise anything
        return True


def _from_file(path: Path) -> Found:
    file = MethodFile(path)
    module = file.module()
    methods = {
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Method)
        and value.__module__ == module.__name__
    }
    if len(methods) != 1:
        raise SettingsError(f"{path} must define one subclass of Method, and has {len(methods)}.")
    (method,) = methods
    if not (overrides(method, "forward") or overrides(method, "train_step")):
        raise SettingsError(f"{path}: {method.__name__} must define forward(self, encode, batch).")
    for attribute, choices in (("augment", AUGMENTS), ("selection", SELECTIONS)):
        if getattr(method, attribute) not in choices:
            raise SettingsError(f"{path}: {attribute} must be {' or '.join(map(repr, choices))}.")
    if unknown := [name for name in method.benchmark_defaults if name not in CATALOGUE]:
        raise SettingsError(f"{path}: {unknown[0]!r} is none of {', '.join(CATALOGUE)}.")
    _warn_of_what_is_ignored(path, method)  # type: ignore[arg-type]
    # The name changes with the code, so that an edited method is another run and another row.
    version = vars(method).get("results_version")
    return Found(
        f"{path.stem}@{file.hash[:6] if version is None else f'v{version}'}", method, file.hash
    )


@functools.cache
def _warn_of_what_is_ignored(path: Path, method: type[Method]) -> None:
    if method.Config is not Method.Config and not options_of(method.Config):
        log.warning(f"{path}: Config declares no options. That takes a frozen dataclass.")
    for name in HOOKS:
        if getattr(method, name) is not getattr(Method, name) and not overrides(method, name):
            arguments = ", ".join(inspect.signature(getattr(Method, name)).parameters)
            log.warning(
                f"{path}: the loop does not call {name}, as it does not take ({arguments})."
            )
