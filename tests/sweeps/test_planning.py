"""Which jobs and caches a sweep comes to. No job starts here."""

import shutil
from pathlib import Path

import pytest

from featcache.cache.build.plan import plan_build
from featcache.settings import BuildSettings
from tests.datasets import miniatures
from tests.sweeps.pretend import pretend_finished
from trainer.config.resolver import resolve
from trainer.config.settings import TrainSettings
from trainer.method_table import METHODS
from trainer.sweeps.defaults import completed
from trainer.sweeps.definition import read_sweep
from trainer.sweeps.rows import fitted


@pytest.fixture
def dry_run(dccl, shapes, tiny):
    def plan(source, **flags):
        flags = {"dataset": "shapes"} | tiny | flags
        return dccl("sweep", source, "--dry-run", "--json", **flags).json

    return plan


def by_label(plan):
    return {job["label"]: job["settings"] for job in plan["jobs"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "rows", "seeds", "caches"),
    [
        ("main", 6, 3, [("aggressive", 4)]),
        ("ablation", 10, 3, [("aggressive", 4), ("standard", 4)]),
        ("label-ratio", 12, 3, [("aggressive", 64)]),
        ("positives", 3, 3, [("aggressive", 4)]),
        ("alignment", 4, 3, [("aggressive", 4)]),
        ("single-source", 5, 3, [("aggressive", 4)]),
        ("search", 12, 1, [("aggressive", 4)]),
    ],
)
def test_a_preset_plans_its_rows_and_writes_nothing(dry_run, tmp_path, preset, rows, seeds, caches):
    plan = dry_run(preset)
    assert len(by_label(plan)) == rows
    assert len({job["path"] for job in plan["jobs"]}) == rows * seeds * 3
    assert [(cache["augment"], cache["views"]) for cache in plan["caches"]] == caches
    assert all(cache["bytes"] > 0 and not cache["existed"] for cache in plan["caches"])
    assert [path.name for path in tmp_path.iterdir()] == ["shapes"]


def test_planned_caches_are_those_that_a_build_makes(dry_run, shapes, tiny):
    for cache in dry_run("ablation", seed=0)["caches"]:
        build = plan_build(BuildSettings(dataset=shapes, augment=cache["augment"], **tiny))
        assert (cache["path"], cache["bytes"]) == (str(build.folder.absolute()), build.size)


@pytest.mark.slow
def test_the_mismatch_row_reads_the_other_networks_cache(dry_run, random_weights):
    plan = dry_run("backbones", anchor_weights=random_weights("resnet50"), seed=0)
    mismatch = next(row for row in by_label(plan).values() if "anchor_backbone" in row)
    backbones = {cache["path"]: cache["backbone"] for cache in plan["caches"]}
    assert sorted(backbones.values()) == ["resnet50.tv_in1k", "test_resnet"]
    assert backbones[mismatch["cache"]] == "resnet50.tv_in1k"
    assert len(plan["jobs"]) == 7 * 3  # --backbone has made the other rows alike


def test_the_backbones_preset_names_the_papers_networks():
    rows = fitted(read_sweep("backbones", {"dataset": "any", "seed": 0}).combinations)
    assert {row.settings.backbone for row in rows} == {
        *("resnet18", "resnet50", "regnety_160.swag_lc_in1k")
    }


def test_the_presets_have_every_method_of_the_papers():
    def rows(preset):
        return fitted(read_sweep(preset, {"dataset": "any", "seed": 0}).combinations)

    presets = ("main", "baselines", "variants", "search")
    algorithms = {row.settings.algorithm for preset in presets for row in rows(preset)}
    assert METHODS.keys() - algorithms == {"erm++", "probe"}


def test_the_wilds_preset_leaves_hospitals_out_in_turn(dccl, tiny):
    miniatures.camelyon17(Path("data", "camelyon17_v1.0"))
    miniatures.iwildcam(Path("data", "iwildcam_v2.0"))
    jobs = dccl("sweep", "wilds", "--dry-run", "--json", algorithm="erm", seed=0, **tiny).json[
        "jobs"
    ]
    assert [(job["dataset"], job["test_domain"]) for job in jobs] == [
        *(("Camelyon17", f"hospital_{number}") for number in range(5)),
        ("iWildCam", "test"),
    ]


def test_a_method_with_a_backbone_of_its_own_keeps_it(sweep_file, shapes):
    path = sweep_file("use_cache = true\n[grid]\nalgorithm = ['erm', 'erm++']")
    for flags, backbones in [
        ({}, ["resnet50.tv_in1k", "resnet50.ram_in1k"]),
        ({"backbone": "resnet18"}, ["resnet18"] * 2),
    ]:
        combinations = completed(read_sweep(str(path), {"dataset": "shapes"} | flags).combinations)
        assert [one.values["backbone"] for one in combinations] == backbones


def test_a_cache_that_is_named_gives_every_method_its_backbone(dccl, sweep_file, shared_cache):
    path = sweep_file("test_domain = 'red'\n[grid]\nalgorithm = ['erm', 'erm++']")
    jobs = dccl("sweep", path, "--dry-run", "--json", cache=shared_cache).json["jobs"]
    assert [job["settings"]["backbone"] for job in jobs] == ["test_resnet"] * 2


def test_the_positives_preset_is_cdc_alone(dry_run):
    rows = by_label(dry_run("positives", seed=0)).values()
    assert {(row["pma"], row["gt"]) for row in rows} == {(False, False)}


def test_a_flag_may_take_away_the_term_that_a_variant_changes(dry_run):
    assert by_label(dry_run("main", seed=0))["DCCL, GT on the other view"]["gt_view"] == "other"
    assert len(dry_run("main", seed=0, gt=False, test_domain="red")["jobs"]) == 5


def test_repeated_flags_are_each_in_turn_but_domains_are_one_set(dccl, shapes, tiny):
    words = "--algorithm erm --algorithm pcl --seed 3 --seed 4 --test-domain red --test-domain blue"
    plan = dccl("sweep", "main", *words.split(), "--dry-run", "--json", dataset=shapes, **tiny).json
    assert sorted((job["algorithm"], job["seed"], job["test_domain"]) for job in plan["jobs"]) == [
        (algorithm, seed, "blue+red") for algorithm in ("erm", "pcl") for seed in (3, 4)
    ]


@pytest.mark.parametrize("place", ["", "[grid]\n", "[[variant]]\n"])
def test_a_list_of_domains_is_each_in_turn_and_a_nested_one_a_set(dry_run, sweep_file, place):
    path = sweep_file(f"algorithm = 'erm'\n{place}train_domain = ['red', ['red', 'blue']]")
    jobs = dry_run(path)["jobs"]
    assert [job["test_domain"] for job in jobs] == ["blue+green", "green"]
    for job in jobs:
        (spec,) = resolve(TrainSettings.from_mapping(job["settings"]))
        assert spec.folder.path.name == job["name"]


def test_later_flags_are_left_out_of_a_probes_row(dry_run, sweep_file):
    path = sweep_file("dropout = 0.1\nepochs = 2\n[grid]\nalgorithm = ['probe', 'erm']")
    plan = dry_run(path)
    probe, erm = by_label(plan).values()
    assert (erm["dropout"], erm["epochs"]) == (0.1, 2)
    assert not {"dropout", "epochs"} & probe.keys()
    assert [cache["views"] for cache in plan["caches"]] == [0]


@pytest.mark.slow
def test_a_flag_reaches_the_rows_that_can_use_it(dry_run):
    rows = by_label(dry_run("ablation", w_gt=0.5, seed=0))
    assert {label for label, settings in rows.items() if settings.get("w_gt") == 0.5} == {
        *("GT", "PMA + GT", "CDC + GT", "all", "all, standard jitter")
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pcl_width = 8\n[grid]\nalgorithm = ['erm', 'dccl']", "--pcl-width would have no effect"),
        ("[[variant]]\n[[variant]]\nname = 'b'\ngt = false\nw_gt = 1", "variant 'b': --w-gt"),
        ("[grid]\nalgorithm = ['erm', 'dcl']", "Did you mean dccl"),
        ("[grid]\ntest_domain = ['red', 'pink']", "not 'pink'"),
        ("views = 2", "needs --use-cache"),
    ],
)
def test_one_bad_job_stops_all_before_any_work(dccl, shapes, tiny, sweep_file, text, message):
    assert message in dccl("sweep", sweep_file(text), dataset=shapes, fails=True, **tiny).err
    assert not Path("runs").exists()


def test_a_row_that_the_domains_rule_out_is_refused_before_any_work(dccl, shapes, tiny):
    shutil.rmtree(shapes / "blue")
    error = dccl("sweep", "positives", "--dry-run", dataset=shapes, fails=True, **tiny).err
    assert "--positives same-domain needs two source domains" in error


def test_what_the_runs_would_warn_of_is_said_once_beforehand(dccl, shapes, tiny):
    messages = dccl("sweep", "main", "--dry-run", dataset=shapes, split="domainbed", **tiny).err
    assert messages.count("begins to fit them") == 1


def test_a_cache_that_fits_is_used_and_says_what_the_sweep_does_not(dccl, shared_cache):
    flags = {"cache_dir": shared_cache.parent, "seed": 0, "test_domain": "red", "device": "cpu"}
    plan = dccl("sweep", "ablation", "--dry-run", "--json", **flags).json
    used, built = plan["caches"]
    assert (used["path"], used["existed"]) == (str(shared_cache), True)
    assert (built["backbone"], built["augment"]) == ("test_resnet", "standard")

    alone = resolve(TrainSettings(use_cache=True, **flags))[-1].folder
    assert plan["jobs"][-1]["name"] == alone.path.name


def test_a_named_cache_serves_the_rows_that_it_fits(dccl, shared_cache):
    plan = dccl("sweep", "main", "--dry-run", "--json", cache=shared_cache, seed=0).json
    caches = {label: settings.get("cache") for label, settings in by_label(plan).items()}
    served = ("ERM", "SWAD", "PCL", "DCCL", "DCCL, GT on the other view")
    assert caches == dict.fromkeys(served, str(shared_cache)) | {"MIRO": None}


@pytest.mark.slow
def test_a_larger_cache_built_later_starts_no_run_over(dccl, dry_run, shapes, tiny, sweep_file):
    path = sweep_file("use_cache = true")
    dccl("cache", "build", dataset=shapes, views=1, **tiny)
    pretend_finished(path, dataset="shapes", seed=0, **tiny)
    dccl("sweep", path, dataset=shapes, seed=0, **tiny)
    dccl("cache", "build", dataset=shapes, views=2, **tiny)

    assert all(job["finished"] for job in dry_run(path, seed=0)["jobs"])
    assert dry_run(path, seed=0, out="elsewhere")["caches"][0]["views"] == 2
