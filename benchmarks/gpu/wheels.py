"""Wheels for a machine that has torch and torchvision, but no network.

python -m benchmarks.gpu.wheels
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".wheels"
WITH_THEIR_NEEDS = (
    "h5py",
    "huggingface_hub",
    "hypothesis",
    "psutil",
    "pydantic",
    "pytest",
    "rich",
    "safetensors",
    "scipy",
    "tensorstore",
    "typer",
    "xxhash",
)
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")


def gather(folder: Path, python_version: str, processor: str) -> None:
    """Replaces the folder's wheels, since two versions of a package cannot both be unpacked."""
    with tempfile.TemporaryDirectory() as fresh:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        download += [f"--dest={fresh}", f"--python-version={python_version}"]
        download += [f"--platform={platform}_{processor}" for platform in _PLATFORMS]
        subprocess.run([*download, *map(_as_declared, WITH_THEIR_NEEDS)], check=True)
        subprocess.run([*download, "--no-deps", _as_declared("timm")], check=True)  # needs torch
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.whl"):
            stale.unlink()
        for wheel in Path(fresh).glob("*.whl"):
            if _package(wheel) != "numpy":  # large, and torchvision brings it
                (folder / wheel.name).write_bytes(wheel.read_bytes())


def unpack_missing(folder: Path, site: Path) -> list[str]:
    """The machine's own packages fit each other, so no wheel replaces one."""
    missing = [one for one in sorted(folder.glob("*.whl")) if not _is_installed(_package(one))]
    for wheel in missing:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return [_package(wheel) for wheel in missing]


def _as_declared(package: str) -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["dev"]
    return next(line for line in declared if re.match(rf"{package}[<>=]", line))


def _package(wheel: Path) -> str:
    return wheel.name.partition("-")[0]


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python-version", default="3.12", help="of the machine")
    parser.add_argument("--processor", default="x86_64", help="of the machine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=WHEELS)
    add_target(parser)
    options = parser.parse_args()
    gather(options.folder, options.python_version, options.processor)
    sizes = [wheel.stat().st_size for wheel in options.folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB, in {options.folder}")


if __name__ == "__main__":
    main()
