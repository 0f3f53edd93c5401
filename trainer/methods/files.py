"""A user's method file, with the modules beside it that it imports.

They run from the very bytes that were hashed, under names of their own. So `sys.path` stays as it
is, stale bytecode is never taken, and two methods may each have their own `helper.py`.
"""

import ast
import builtins
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from featcache.errors import SettingsError

_OUR_PACKAGES = ("cli", "featcache", "trainer")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class MethodFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise SettingsError(f"--algorithm {path}: there is no such file.")
        self.folder = path.resolve().parent
        self._name = path.name
        self._main = (
            "__method__" if "." in path.stem or self._is_installed(path.stem) else path.stem
        )
        self._sources: dict[str, tuple[Path, bytes]] = {"": (self.folder, b"")}
        self._gather(self._main, path.resolve())
        # A file with no helpers is named by the hash of its bytes alone.
        digest = hashlib.sha256(self._sources[self._main][1])
        for name in sorted(self._sources.keys() - {"", self._main}):
            digest.update(name.encode() + hashlib.sha256(self._sources[name][1]).digest())
        self.hash = digest.hexdigest()
        place = hashlib.sha256(bytes(path.resolve()) + digest.digest()).hexdigest()
        self._prefix = f"method_{place[:12]}_"

    @property
    def contents(self) -> dict[Path, bytes]:
        """The bytes that were hashed, of the main file and of its helpers."""
        return dict([self._sources[self._main], *self._helpers])

    @property
    def copy(self) -> dict[str, bytes]:
        """Those by their names in another folder, where they are the same method."""
        helpers = {path.relative_to(self.folder).as_posix(): text for path, text in self._helpers}
        # If a link leads to the main file, the link names the method.
        return {self._name: self._sources[self._main][1]} | helpers

    @property
    def _helpers(self) -> list[tuple[Path, bytes]]:
        """A package without an `__init__.py` is only a folder."""
        sources = (source for name, source in self._sources.items() if name not in ("", self._main))
        return [(path, text) for path, text in sources if path.suffix == ".py"]

    def module(self) -> ModuleType:
        """Run once in a process, unless its files change."""
        return self._load(self._main)

    def _gather(self, name: str, path: Path) -> None:
        text = path.read_bytes() if path.is_file() else b""
        self._sources[name] = path, text
        for imported, is_relative in _imports(text, path, _package(name, path)):
            parts = imported.split(".")
            if not is_relative and self._beside(parts[:1]) and self._is_installed(parts[0]):
                continue
            # A folder with no module in it that is imported is no package.
            names = [parts[: length + 1] for length in range(len(parts))]
            found = list(takewhile(bool, map(self._beside, names)))
            while found and found[-1] and found[-1].is_dir():
                found.pop()
            for helper, place in zip(map(".".join, names), found, strict=False):
                if place and helper not in self._sources:
                    self._gather(helper, place)

    def _beside(self, parts: list[str]) -> Path | None:
        base = self.folder.joinpath(*parts)
        files = (base / "__init__.py", base.parent / f"{base.name}.py")
        return next(filter(Path.is_file, files), base if base.is_dir() else None)

    def _is_installed(self, name: str) -> bool:
        """What is installed wins, so a user's `random.py` shadows nothing."""
        if name in _OUR_PACKAGES:
            return True
        spec = importlib.util.find_spec(name)
        beside = self._beside([name])
        if not (spec and spec.origin) or Path(spec.origin).resolve() == beside:
            return False
        if name in sys.stdlib_module_names or _INSTALL_FOLDERS & {*Path(spec.origin).parts}:
            return True
        # A script's folder is on the path too. Its `helper.py` must not replace that of a run's
        # copy. But `sam.py` may import a `sam` from there.
        return f"{name}.py" == self._name or not (beside and beside.is_file())

    def _load(self, name: str) -> ModuleType:
        key = self._prefix + name
        if key not in sys.modules:
            parent, _, last = name.rpartition(".")
            holder = self._load(parent) if name else None
            if key in sys.modules:  # its package imported it
                return sys.modules[key]
            path, text = self._sources[name]
            module = sys.modules[key] = ModuleType(key)
            importing = functools.partial(self._import, _package(name, path))
            vars(module).update(
                __file__=str(path), __builtins__=vars(builtins) | {"__import__": importing}
            )
            try:
                exec(compile(text, path, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[key]
                raise
            if holder:
                setattr(holder, last, module)
        return sys.modules[key]

    def _import(
        self,
        package: str,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        name = _absolute(name, package, level)
        if name not in self._sources or (not level and self._is_installed(name.partition(".")[0])):
            return builtins.__import__(name, fromlist=fromlist or ())
        module = self._load(name)
        for member in fromlist or ():
            if (inner := f"{name}.{member}".lstrip(".")) in self._sources:
                setattr(module, member, getattr(module, member, None) or self._load(inner))
        return module if fromlist else self._load(name.partition(".")[0])


@functools.lru_cache(maxsize=256)
def _imports(text: bytes, path: Path, package: str) -> list[tuple[str, bool]]:
    """Each name that may be a module, and whether its import was relative."""
    try:
        tree = ast.parse(text, path)
    except (SyntaxError, ValueError) as error:
        raise SettingsError(f"{path} is not valid Python: {error}") from error
    return [name for node in ast.walk(tree) for name in _imported_by(node, package)]


def _imported_by(node: ast.AST, package: str) -> Iterator[tuple[str, bool]]:
    if isinstance(node, ast.Import):
        yield from ((alias.name, False) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = _absolute(node.module or "", package, node.level)
        yield from ((f"{base}.{alias.name}".lstrip("."), node.level > 0) for alias in node.names)


def _package(name: str, path: Path) -> str:
    return name if path.name == "__init__.py" else name.rpartition(".")[0]


def _absolute(name: str, package: str, level: int) -> str:
    parts = package.split(".")
    return ".".join(filter(None, [*parts[: len(parts) + 1 - level], name])) if level else name
