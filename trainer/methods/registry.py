"""Methods by name, or from a user's own file, and the `Config` of each."""

import copy
import dataclasses
import functools
import inspect
import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

from featcache.datasets.catalogue import CATALOGUE
from featcache.errors import SettingsError
from featcache.settings import AUGMENTS, nearest
from trainer.method_table import METHODS
from trainer.methods.base import Method, overrides
from trainer.methods.dccl import Dccl
from trainer.methods.dccl_paper import DcclPaper
from trainer.methods.files import MethodFile
from trainer.methods.miro import Miro
from trainer.methods.options import options_of
from trainer.methods.pcl import Pcl
from trainer.methods.self_contrast import SelfContrast
from trainer.recipe import SELECTIONS

_HOOKS = ("forward", "train_step", "build_optimizers", "edit_backbone", "predict_logits")
_LENDERS = (Dccl, DcclPaper, Pcl)  # of the options that a method's `options` may name
_PUBLIC = (*_LENDERS, Miro, SelfContrast)


class FoundMethod(NamedTuple):
    name: str  # in results
    method: type[Method]
    title: str | None
    files: MethodFile | None = None  # a user's file and its helpers

    @property
    def files_hash(self) -> str | None:
        return self.files.hash if self.files else None


def find_method(algorithm: str) -> FoundMethod:
    if algorithm.endswith(".py"):
        return _from_file(Path(algorithm).expanduser())
    name = algorithm.lower()
    if name not in METHODS:
        raise SettingsError(
            f"--algorithm must be one of {', '.join(METHODS)} or a .py file, not {algorithm!r}."
            + nearest(name, METHODS)
        )
    title, path = METHODS[name]
    return FoundMethod(name, pkgutil.resolve_name(f"trainer.methods.{path}"), title)


def config_class(method: type[Method]) -> type:
    """Its `Config`, with the built-in options that it borrows."""
    lent = tuple((name, lender.Config) for name, lender in _borrowed(method).items())
    return _extended(method.Config, lent) if lent else method.Config


def benchmark_defaults(method: type[Method], benchmark: str | None) -> dict[str, Any]:
    """A borrowed option keeps its lender's, and a subclass adds to its parent's."""
    defaults = {
        name: value
        for option, lender in _borrowed(method).items()
        for name, value in benchmark_defaults(lender, benchmark).items()
        if name == option
    }
    for ancestor in reversed(method.__mro__):
        defaults |= vars(ancestor).get("benchmark_defaults", {}).get(benchmark, {})
    return defaults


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


@functools.cache
def _extended(config: type, lent: tuple[tuple[str, Any], ...]) -> type:
    fields = [copy.copy(lender.__dataclass_fields__[name]) for name, lender in lent]
    declared = [(field.name, field.type, field) for field in fields]
    return dataclasses.make_dataclass("Config", declared, bases=(config,), frozen=True)


def _borrowed(method: type[Method]) -> dict[str, type[Method]]:
    lenders = {name: lender for lender in _LENDERS[::-1] for name in options_of(lender.Config)}
    if unknown := [name for name in method.options if name not in lenders]:
        raise SettingsError(
            f"{method.__name__}.options may name {', '.join(lenders)}, and not {unknown[0]!r}. "
            "Declare that one in a Config."
        )
    return {name: lenders[name] for name in method.options if name not in options_of(method.Config)}


def _from_file(path: Path) -> FoundMethod:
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
    try:
        _check(method)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from error
    # The name changes with the code, so that an edited method is another run and another row.
    version = vars(method).get("results_version")
    suffix = file.hash[:6] if version is None else f"v{version}"
    return FoundMethod(f"{path.stem}@{suffix}", method, vars(method).get("title"), file)


def _check(method: type[Method]) -> None:
    if not (overrides(method, "forward") or overrides(method, "train_step")):
        raise SettingsError(f"{method.__name__} must define forward(self, encode, batch).")
    for name in _HOOKS:
        arguments = inspect.signature(getattr(Method, name)).parameters
        try:
            inspect.signature(getattr(method, name)).bind(*arguments)
        except TypeError as error:
            raise SettingsError(f"{name} must take ({', '.join(arguments)}).") from error
    for attribute, choices in (("augment", AUGMENTS), ("selection", SELECTIONS)):
        if getattr(method, attribute) not in choices:
            raise SettingsError(f"{attribute} must be {' or '.join(map(repr, choices))}.")
    if unknown := [name for name in method.benchmark_defaults if name not in CATALOGUE]:
        raise SettingsError(f"{unknown[0]!r} is none of {', '.join(CATALOGUE)}.")
    declared = options_of(config_class(method)).keys()
    for parent in _PUBLIC:
        if issubclass(method, parent) and not options_of(parent.Config).keys() <= declared:
            raise SettingsError(
                f"Its parent reads its own options, so write Config({parent.__name__}.Config)."
            )
