"""Methods by name, or from a user's own file."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path

from featcache.errors import SettingsError
from featcache.settings import AUGMENTS, nearest
from trainer.methods.base import Method
from trainer.methods.dccl import Dccl
from trainer.methods.dccl_paper import DcclPaper
from trainer.methods.erm import Erm, Swad
from trainer.methods.miro import Miro
from trainer.methods.pcl import Pcl
from trainer.methods.self_contrast import SelfContrast

METHODS: dict[str, type[Method]] = {
    "dccl": Dccl,
    "dccl-paper": DcclPaper,
    "erm": Erm,
    "miro": Miro,
    "pcl": Pcl,
    "self-contrast": SelfContrast,
    "swad": Swad,
}


def find_method(algorithm: str) -> tuple[str, type[Method]]:
    """The method's name in results, and its class."""
    if algorithm.endswith(".py"):
        return _from_file(Path(algorithm).expanduser())
    name = algorithm.lower()
    if name not in METHODS:
        raise SettingsError(
            f"--algorithm must be one of {', '.join(METHODS)} or a .py file, not {algorithm!r}."
            + nearest(name, METHODS)
        )
    return name, METHODS[name]


def _from_file(path: Path) -> tuple[str, type[Method]]:
    if not path.is_file():
        raise SettingsError(f"--algorithm {path}: there is no such file.")
    # The name changes with the code, so that an edited method is another run and another row.
    name = f"{path.stem}@{hashlib.sha256(path.read_bytes()).hexdigest()[:6]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    methods = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Method) and value.__module__ == name
    ]
    if len(methods) != 1:
        raise SettingsError(f"{path} must define one subclass of Method, and has {len(methods)}.")
    (method,) = methods
    if inspect.isabstract(method):
        raise SettingsError(f"{path}: {method.__name__} must define forward(self, encode, batch).")
    for attribute, choices in (("augment", AUGMENTS), ("selection", ("swad", "best-validation"))):
        if getattr(method, attribute) not in choices:
            raise SettingsError(f"{path}: {attribute} must be {' or '.join(map(repr, choices))}.")
    return name, method
