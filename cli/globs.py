"""`runs/probe/*` or `caches/photos-*` where one folder is wanted: of several, the newest."""

from itertools import takewhile
from pathlib import Path
from typing import Any

from featcache.errors import SettingsError
from trainer.runs.folder import RunError, RunFolder
from trainer.runs.newest import newest_run

_OF_ONE_MODEL = ("evaluate", "predict", "export", "cam", "connectivity")
_REMEDIES = {
    "--teacher": "give the backbone's name, which means its current cache of these images",
    "--cache": "leave it to --use-cache, with --backbone",
    "--init": "give the folder that holds the runs, which means the newest",
}


def with_one_folder_each(command: Any, words: list[str]) -> list[str]:
    for flag in ("--teacher", "--cache"):
        words = _with_one_cache(flag, words)
    words = _with_one_run(command, words)
    for flag, remedy in _REMEDIES.items():
        if len(folders := _folders_after(flag, words)) > 1:
            raise SettingsError(
                f"{flag} takes one folder, and was given {folders[0]} and {folders[1]}. Name one, "
                f"or {remedy}."
            )
    return words


def _folders_after(flag: str, words: list[str]) -> list[Path]:
    """As a shell gives them for a wildcard: side by side, and from one place."""
    paths = list(map(Path, words[words.index(flag) + 1 :] if flag in words else ()))
    folders = takewhile(lambda path: path.is_dir() and path.parent == paths[0].parent, paths)
    # An argument may follow, as in `evaluate --cache CACHE RUN`.
    return list(folders if flag == "--init" else takewhile(_is_cache, folders))


def _is_cache(folder: Path) -> bool:
    from featcache.cache.format.layout import MANIFEST

    return (folder / MANIFEST).is_file()


def _with_one_cache(flag: str, words: list[str]) -> list[str]:
    folders = _folders_after(flag, words)
    if len(folders) < 2:
        return words
    from featcache.cache.newest import current_version
    from featcache.cache.reader import open_cache

    cache = current_version([open_cache(folder) for folder in folders])
    if cache is None:
        return words
    first = words.index(flag) + 1
    return [*words[:first], str(cache.path), *words[first + len(folders) :]]


def _with_one_run(command: Any, words: list[str]) -> list[str]:
    """The words of a command line, in which the newest run stands for all that a glob matched."""
    subcommands = getattr(command, "commands", {})
    if words and words[0] in subcommands:
        return [words[0], *_with_one_run(subcommands[words[0]], words[1:])]
    arguments = _arguments(command, words)
    if command.name in _OF_ONE_MODEL:
        runs = [place for place in arguments if _is_run(words[place])]
        if runs and runs[0] != arguments[0]:  # it would be taken for images, or for the output
            raise SettingsError(
                f"The model comes first, but {words[arguments[0]]} stands before the run "
                f"{words[runs[0]]}. Name one run, or one folder of runs for its newest."
            )
        return _collapsed(words, runs)
    # Only in `train` can the words after --init be no arguments of their own.
    if command.name == "train" and "--init" in words[:-1]:
        matched = [words.index("--init") + 1, *arguments]
        if all(_is_run(words[place]) for place in matched):
            return _collapsed(words, matched)
    return words


def _arguments(command: Any, words: list[str]) -> list[int]:
    """The places of the words that are neither a flag nor its value."""
    options = [option for option in command.params if not getattr(option, "is_flag", False)]
    with_value = {name for option in options for name in option.opts if name.startswith("-")}
    places, numbered = [], enumerate(words)
    for place, word in numbered:
        if word in with_value:
            next(numbered, None)
        elif not word.startswith("-"):
            places.append(place)
    return places


def _is_run(word: str) -> bool:
    """A folder of images or an export may hold a `settings.json` of someone else's."""
    folder = RunFolder(Path(word))
    try:
        return "algorithm" in (folder.read_result if folder.is_finished else folder.read_settings)()
    except (RunError, OSError):
        return False


def _collapsed(words: list[str], places: list[int]) -> list[str]:
    runs = [Path(words[place]) for place in places]
    if len(set(runs)) < 2:  # no glob gives one folder twice
        return words
    if apart := [run for run in runs if run.absolute().parent != runs[0].absolute().parent]:
        raise SettingsError(
            f"{runs[0]} and {apart[0]} are both runs, and this takes one model. Name one run, or "
            "one folder of runs for its newest."
        )
    chosen = [*words[: places[0]], str(newest_run(runs)), *words[places[0] + 1 :]]
    return [word for place, word in enumerate(chosen) if place not in places[1:]]
