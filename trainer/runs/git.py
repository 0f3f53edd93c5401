"""The git commit of the folder that a method or a sweep file came from."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class GitState(NamedTuple):
    """Both are None outside a repository. Its remotes, branches and other files stay unsaid."""

    git_commit: str | None = None
    git_modified: bool | None = None  # whether the files are other than in that commit


def git_state(folder: Path, files: Mapping[Path, bytes]) -> GitState:
    """`files` are the bytes that are in use, which the folder may no longer hold."""
    head = _git(folder, "rev-parse", "--verify", "HEAD")
    if head is None:
        return GitState()
    commit = head.decode().strip()
    is_modified = any(
        _git(folder, "cat-file", "blob", f"{commit}:./{path.relative_to(folder)}") != content
        for path, content in files.items()
    )
    return GitState(commit, is_modified)


def _git(folder: Path, *words: str) -> bytes | None:
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):  # git need not be installed
        return None
