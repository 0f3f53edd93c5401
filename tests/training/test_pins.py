"""What must not move: the names of runs and caches, first losses, and stopped checkpoints.

In `samples/pinned`, `names.json` was recorded with the release at commit 92e322e, and the rest with
that at 6c33e83. Never record them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from featcache.datasets.catalogue import CATALOGUE
from featcache.hashing import digest
from tests.training import sample_network  # noqa: F401
from trainer.config.objective import resolve_objective
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.rows import fitted

PINNED = Path(__file__).with_name("samples") / "pinned"
PINS = json.loads((PINNED / "pins.json").read_text())
NAMES = json.loads((PINNED / "names.json").read_text())
NETWORK = PINS["network"] | {"split": "domainbed"}


@pytest.fixture(autouse=True)
def _project(_own_folder):
    shutil.copytree(PINNED, ".", dirs_exist_ok=True)


def build(dccl, augment):
    return dccl("cache", "build", "--json", augment=augment, views=2, **PINS["network"]).json


def trained_as_pinned(dccl, pin, out):
    if pin["flags"].get("use_cache"):
        for augment in PINS["caches"]:
            build(dccl, augment)
    (result,) = dccl("train", "--json", out=out, **NETWORK, **PINS["run"], **pin["flags"]).json
    folder = Path(result["path"])
    assert (folder.name, result["departures"]) == (pin["folder"], pin["departures"])
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    for line, losses in zip(lines, pin["losses"], strict=True):
        assert line["losses"] == pytest.approx(losses, rel=1e-3)
    return result


@pytest.mark.parametrize("augment", PINS["caches"])
def test_a_cache_keeps_its_identity(dccl, augment):
    built = build(dccl, augment)
    found = {"folder": Path(built["path"]).name, "identity": built["identity"]}
    assert found == PINS["caches"][augment]


@pytest.mark.slow
@pytest.mark.parametrize("pin", [*PINS["runs"], NAMES["borrower"]], ids=lambda pin: pin["folder"])
def test_a_run_keeps_its_name_and_its_first_losses(dccl, pin):
    trained_as_pinned(dccl, pin, "runs")


@pytest.mark.parametrize("name", sorted(path.name for path in (PINNED / "stopped").iterdir()))
def test_a_stopped_run_resumes(dccl, name):
    (pin,) = [pin for pin in PINS["runs"] if pin["folder"] == name]
    assert trained_as_pinned(dccl, pin, "stopped")["resumed_from"] == 2


@pytest.mark.parametrize("algorithm", PINS["recipes"])
def test_each_benchmark_keeps_its_defaults(algorithm):
    settings = TrainSettings(dataset="any", algorithm=algorithm)
    usual = resolve_objective(settings).in_effect
    for benchmark, differences in PINS["recipes"][algorithm].items():
        assert resolve_objective(settings, benchmark).in_effect == usual | differences


@pytest.mark.slow
def test_every_method_keeps_its_names(dccl):
    build(dccl, "aggressive")
    for flags, name in NAMES["methods"]:
        (spec,) = resolve(TrainSettings(**NETWORK, **flags, test_domain="red"))
        assert spec.folder.path.name == name, flags


@pytest.mark.parametrize("algorithm", NAMES["benchmarks"])
def test_a_method_keeps_its_hashed_recipe_on_every_benchmark(algorithm):
    settings = TrainSettings(dataset="any", algorithm=algorithm)
    recipes = [resolve_objective(settings, benchmark).hashed for benchmark in sorted(CATALOGUE)]
    assert digest(recipes)[:10] == NAMES["benchmarks"][algorithm]


@pytest.mark.slow
@pytest.mark.parametrize("preset", NAMES["presets"])
def test_a_preset_keeps_its_rows_and_their_names(dccl, preset):
    pinned = NAMES["presets"][preset]
    flags = NETWORK | pinned["flags"]
    jobs = dccl("sweep", preset, "--dry-run", "--json", seed=0, **flags).json["jobs"]
    planned = [[job["label"], job["name"]] for job in jobs]
    assert [job for job in planned if job in pinned["jobs"]] == pinned["jobs"]  # rows may be added


@pytest.mark.parametrize("preset", NAMES["preset_recipes"])
def test_a_preset_of_other_weights_or_images_keeps_its_hashed_recipes(preset):
    rows = fitted(read_sweep(preset, {"dataset": "any", "seed": 0}).combinations)
    found = [[row.label, digest(resolve_objective(row.settings).hashed)[:10]] for row in rows]
    pinned = NAMES["preset_recipes"][preset]
    assert [row for row in found if row in pinned] == pinned
