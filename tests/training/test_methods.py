from pathlib import Path

import numpy as np
import pytest
import torch

from featcache.cache.reader import open_cache
from trainer.config.objective import resolve_objective
from trainer.config.settings import SHORT_FORMS, TrainSettings
from trainer.engine.probe import start_from_probe
from trainer.method_table import METHODS
from trainer.methods.options import options_of
from trainer.methods.registry import find_method


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "terms", "anchors"),
    [
        ({"cdc": False}, "ce pma gt", "online"),
        ({"pma": False, "gt": False}, "ce cdc", "none"),
        ({"algorithm": "pcl", "pcl_alignment": True}, "ce pcl alignment", "none"),
    ],
)
def test_a_switch_decides_the_terms(train, live, flags, terms, anchors):
    run = train(**live, **flags)
    assert [list(line["losses"]) for line in run.metrics] == [terms.split()] * 2
    assert run.result["anchors"] == anchors


SWITCHES = {
    "dccl": [
        *({term: False} for term in ("cdc", "pma", "gt")),
        *({name: 0.7} for name in ("w_cdc", "w_pma", "w_gt", "temperature", "pma_temperature")),
        {"head_layers": 2},
        {"positives": "same-domain"},
        {"positives": "other-domains"},
        {"gt_view": "other"},
        {"probe_init": True},
        {"label_ratio": 0.5},
        {"lr": 1e-3},
        {"seed": 1},
        {"precision": "bf16"},
    ],
    "dccl-paper": [{"paper_lambda": 5}, {"paper_beta": 0.5}, {"temperature": 0.5}],
    "swad": [
        {"augment": "aggressive"},
        {"algorithm": "erm"},
        {"algorithm": "self-contrast"},
        {"optimizer": "sgd"},
        {"weight_decay": 0.5},
        {"weight_decay": 0.5, "optimizer": "adamw"},
        {"dropout": 0.5},
    ],
    "self-contrast": [{"w_cdc": 3}, {"temperature": 0.5}, {"head_layers": 2}],
    "pcl": [{"pcl_alignment": True}, {"pcl_width": 8}],
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", SWITCHES)
def test_every_switch_changes_the_trained_model(train, algorithm):
    runs = [
        train(**{"algorithm": algorithm, "steps": 2} | flags)
        for flags in [{}, *SWITCHES[algorithm]]
    ]
    stems = {run.weights["backbone.conv1.0.weight"].numpy().tobytes() for run in runs}
    assert len(stems) == len(runs)


@pytest.mark.slow
def test_the_tolerance_decides_when_swad_stops(train):
    flags = {"algorithm": "swad", "steps": 30, "eval_every": 1, "lr": 0.01}
    patient, strict = train(**flags, tolerance=1e6), train(**flags, tolerance=0)
    assert strict.result["selected_steps"] != patient.result["selected_steps"]
    assert patient.result["selected_steps"][1] == 30


@pytest.mark.slow
def test_miro_trains_from_a_cache_of_standard_views(dccl, train, shapes, tiny):
    cache = dccl("cache", "build", "--json", dataset=shapes, augment="standard", views=1, **tiny)
    flags = {"algorithm": "miro", "cache": cache.json["path"], "steps": 2, "batch_size": 96}
    light, heavy = train(**flags), train(**flags, w_gt=5)
    assert light.model_bytes != heavy.model_bytes
    assert "13 times each" in light.messages
    assert "--views 2" in light.messages


def test_dccl_without_its_terms_is_swad_with_its_own_rates(train):
    bare = train(cdc=False, pma=False, gt=False, steps=1)
    swad = train(algorithm="swad", augment="aggressive", steps=1)
    for name, weight in bare.weights.items():
        assert torch.equal(weight, swad.weights[name]) == name.startswith("backbone")


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["regnetx_002", "test_vit"])
def test_other_families_give_the_same_first_losses_cached_and_live(
    dccl, train, shapes, tiny, random_weights, backbone
):
    network = tiny | {"backbone": backbone, "weights": random_weights(backbone)}
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, **network).json["path"]
    cached = train(cache=cache, steps=2, eval_every=1).metrics[0]["losses"]
    live = train(cache=None, dataset=shapes, steps=2, eval_every=1, **network).metrics[0]["losses"]
    # The tuned network has not moved yet, so GT is at its floor only if the anchors are its own.
    assert cached["gt"] == pytest.approx(live["gt"], abs=1e-3)
    assert cached["ce"] == live["ce"]


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [True, False])
def test_anchors_can_come_from_another_backbone(train, live, tiny, random_weights, is_cached):
    flags = ({} if is_cached else live) | {
        "backbone": "regnetx_002",
        "weights": random_weights("regnetx_002"),
        "anchor_backbone": tiny["backbone"],
        "anchor_weights": tiny["weights"],
    }
    run = train(**flags, steps=2)
    assert list(run.metrics[0]["losses"]) == ["ce", "cdc", "pma"]
    assert run.result["backbone"] == "regnetx_002"
    assert run.result["anchor_weights_hash"] not in (None, run.result["weights_hash"])


def test_a_probe_fits_the_cached_embeddings_of_its_rows(shared_cache):
    cache = open_cache(shared_cache)
    classifier, rows = torch.nn.Linear(cache.manifest.shapes.width, 3), np.arange(36)
    start_from_probe(classifier, cache, np.split(rows, 2))
    predictions = classifier(torch.from_numpy(cache.embeddings(rows)).float()).argmax(dim=1)
    assert predictions.tolist() == cache.index.labels[rows].tolist()


@pytest.mark.slow
def test_pcl_recomputes_its_batch_norm_for_the_averaged_weights(train):
    weights = train(algorithm="pcl", steps=52, eval_every=26, batch_size=1).weights
    assert weights["classifier.0.1.num_batches_tracked"] == 50


def test_a_method_without_forward_is_refused_before_it_trains(train, tmp_path):
    (tmp_path / "bare.py").write_text("from trainer import Method\nclass Bare(Method): pass\n")
    assert "Bare must define forward" in train(algorithm="bare.py", fails=True)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("benchmark", "algorithm", "expected"),
    [
        ("PACS", "dccl", {"w_gt": 0.01, "w_pma": 1, "steps": 5000, "augment": "aggressive"}),
        ("VLCS", "dccl", {"w_gt": 0.05, "eval_every": 50, "tolerance": 0.2}),
        ("OfficeHome", "dccl", {"w_pma": 5, "pma_temperature": 0.3, "head_layers": 1}),
        ("DomainNet", "dccl", {"w_pma": 0.1, "head_layers": 2, "steps": 15000, "eval_every": 500}),
        ("VLCS", "miro", {"w_gt": 0.01, "augment": "standard"}),
        ("OfficeHome", "miro", {"w_gt": 0.1}),
        ("PACS", "pcl", {"pcl_width": 256}),
    ],
)
def test_benchmarks_get_the_papers_settings(benchmark, algorithm, expected):
    objective = resolve_objective(TrainSettings(dataset="any", algorithm=algorithm), benchmark)
    assert expected.items() <= objective.in_effect.items()
    assert not objective.departures


def test_each_short_form_is_a_built_in_option_of_its_type():
    kinds = {
        (name, option.kind)
        for algorithm in METHODS
        for name, option in options_of(find_method(algorithm).method.Config).items()
        if name in SHORT_FORMS
    }
    assert kinds == set(SHORT_FORMS.items())
