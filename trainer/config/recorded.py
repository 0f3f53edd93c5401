"""From a run's record back to the settings that train it again."""

import shlex
from pathlib import Path

from featcache.backbones.sources import given_name
from featcache.cache.select import select_cache
from featcache.datasets.catalogue import DIGITS, bare, benchmark_named
from featcache.datasets.sources import find_dataset
from featcache.durable import is_vacant
from featcache.errors import CacheError, SettingsError
from featcache.settings import flag
from trainer.config.objective import unused_settings
from trainer.config.resolver import cache_request
from trainer.config.settings import TrainSettings, is_probe
from trainer.data.splits import DOMAINBED
from trainer.method_table import METHODS
from trainer.runs.copies import UnnamedCodeError, method_copy
from trainer.runs.folder import Record, RunError
from trainer.runs.inputs import RunInputs

# Keys of a recipe that describe an input, and are no setting of that value.
_FACTS = (
    "algorithm",
    "init",
    "teacher",
    "teacher_hash",
    "model_labelled",
    "stored_views",
    "groups_hash",
)
# These are looked for anew. `options` could name a file of code, and no run records that key.
_PLACES = (
    *("out", "dataset", "data_dir", "cache", "use_cache", "cache_dir", "weights", "anchor_weights"),
    *("init", "teacher", "options"),
)


def recorded_settings(inputs: RunInputs, flags: Record) -> TrainSettings:
    """`flags` override the record. Only they can name a file of code."""
    record, given = inputs.settings, inputs.settings["given"]
    # The recipe holds the defaults of its day, which may have changed since.
    recipe = {name: value for name, value in record["recipe"].items() if name not in _FACTS}
    recipe.setdefault("flip", True)  # which a recipe leaves out, and a cache would then decide
    if "stored_views" in record["recipe"]:
        recipe.setdefault("drop_patches", 0.0)  # likewise
    if "group_by" not in flags:
        recipe.setdefault("split", DOMAINBED)
    values = {name: value for name, value in (given | recipe).items() if name not in _PLACES}
    values |= {
        "test_domain": record.get("test_domains", record["test_domain"]),
        "train_domain": record.get("train_domains"),
        "backbone": given_name(record["backbone"]),
        "image_size": record["image_size"],
        "precision": record["precision"],
        "device": "cpu" if given.get("device") == "cpu" else "auto",  # its GPU may not be here
    }
    values |= flags | {"algorithm": _algorithm(inputs, flags.get("algorithm"))}
    for name in ("init", "teacher"):
        if name in given and name not in flags:
            values[name] = inputs.require(name, flag(name))
    values = _images_and_weights(inputs, values) | values
    # What an edited method no longer takes is told among the differences.
    unused = unused_settings(values, record["benchmark"]).keys() - flags.keys()
    values = {name: value for name, value in values.items() if name not in unused}
    if values.get("use_cache"):
        values["cache"] = _cache_like_its_own(inputs, TrainSettings.from_mapping(values))
    return TrainSettings.from_mapping(values)


def _algorithm(inputs: RunInputs, named: str | None) -> str:
    run, name = inputs.folder.path, str(inputs.settings["algorithm"])
    if name in METHODS:
        if named and named.lower() != name:
            raise SettingsError(f"{run} is a run of the built-in {name}. Leave --algorithm out.")
        return name
    if named:
        return named
    reason = f"{run} was trained with {name}, and no code is loaded from a run unless you name it."
    if copy := method_copy(inputs.folder, name):
        reason += " It keeps a copy of that method. If you trust that code, run:"
        raise UnnamedCodeError(reason, ["rerun", str(run)], copy)
    raise UnnamedCodeError(
        f"{reason} It has no copy of that method, as runs of an older dccl have none. Name the "
        "file as it was then; any difference will be told. It was given as:",
        ["rerun", str(run)],
        Path(inputs.settings["given"].get("algorithm", "FILE.py")),
    )


def _images_and_weights(inputs: RunInputs, values: Record) -> Record:
    record, found = inputs.settings, Record()
    if "cache" not in values:
        if cache := inputs.find("cache"):
            found["cache"] = cache
        elif record["cache_identity"] or is_probe(values):  # else it gave only pixels
            found["use_cache"] = True
            found["cache_dir"] = _cache_dir(inputs)
    takes_cache = "cache" in values or bool(found)
    # A cache that the user names brings its own images and weights.
    if "dataset" not in values and "cache" not in values:
        found |= _dataset(inputs, values.get("data_dir"), is_needed=not takes_cache)
    cached = "anchor_weights" if values.get("anchor_backbone") else "weights"
    for name in ("weights", "anchor_weights"):
        if name in values or not inputs.recorded(name):
            continue
        if takes_cache and name == cached:
            if "cache" not in values and (place := inputs.find(name)):
                found[name] = place
        elif "init" not in values or record["anchors"] != "none":
            found[name] = inputs.require(name, flag(name))
    return found


def _cache_dir(inputs: RunInputs) -> Path:
    return inputs.find("cache_dir") or TrainSettings(use_cache=True).cache_dir


def _dataset(inputs: RunInputs, data_dir: Path | None, *, is_needed: bool) -> Record:
    name = inputs.settings["dataset"]
    place = (data_dir and find_dataset(name, data_dir)) or inputs.find("dataset")
    if benchmark_named(name) or bare(name) == bare(DIGITS):
        # The name stays where it leads there, since it names the run too.
        data_dir = place.parent if place else inputs.find("data_dir")
        if data_dir is None:
            return {"dataset": name}
        if place is None or find_dataset(name, data_dir) == place:
            return {"dataset": name, "data_dir": data_dir}
    if place is None and (data_dir := inputs.find("data_dir")):
        place = find_dataset(name, data_dir)
    if not is_needed and (place is None or is_vacant(place)):
        return {}  # the cache may hold the pixels
    return {"dataset": str(place or inputs.require("dataset", "--dataset"))}


def _cache_like_its_own(inputs: RunInputs, settings: TrainSettings) -> Path:
    """In place of one that is gone. A probe's can be any of that network."""
    request, facts = cache_request(settings), inputs.settings["cache"]
    keys = ("views", "probes", "precision") if inputs.settings["cache_identity"] else ("precision",)
    stored = {key: facts[key] for key in keys}
    if "tune_last" in request.unsaid:  # a cache of tokens would make it another run
        stored["tune_last"] = None
    elif "stored_views" in inputs.settings["recipe"]:  # and so would one without its tokens
        stored["tune_last"] = settings.tune_last
    try:
        return select_cache(request, stored=stored).path
    except CacheError as error:
        more = shlex.join(word for key in keys for word in (flag(key), str(stored[key])))
        raise RunError(
            f"{inputs.folder.path} read the cache {inputs.recorded('cache')}, which is not to be "
            f"found from here. Name its place with --cache, or build it again:\n"
            f"  {request.build_command} {more}"
        ) from error
