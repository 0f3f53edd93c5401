"""A user's method: its options, its files, and the parts of a run that it may own."""

import json
import re
import signal
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from trainer import Dccl, TrainSettings
from trainer import train as train_from_python
from trainer.config.objective import resolve_objective

OPTIONS = """\
from __future__ import annotations
from dataclasses import dataclass
from typing import Literal
from trainer import Dccl, option

class Mine(Dccl):
    "DCCL, and a term of my own."
    @dataclass(frozen=True)
    class Config(Dccl.Config):
        alpha: float = option(0.1, "My term's weight.", minimum=0)
        norm: Literal["L1", "L2"] = "L2"
        note: str | None = None
    benchmark_defaults = {"PACS": {"alpha": 0.3}}

    def loss_terms(self, views, batch):
        size = views[0].embedding.norm(int(self.config.norm[1]), dim=1).mean()
        return super().loss_terms(views, batch) | {"mine": self.config.alpha * size}
"""
HELPED = """\
from trainer import Swad
import helper

class Helped(Swad):
    def forward(self, encode, batch):
        from parts.names import TERM
        return {TERM: helper.FACTOR * super().forward(encode, batch)["ce"]}
"""


@pytest.fixture
def mine():
    Path("mine.py").write_text(OPTIONS)
    return {"algorithm": "mine.py", "steps": 1}


def write_helped(folder, factor):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    Path(folder, "helped.py").write_text(HELPED)
    Path(folder, "helper.py").write_text(
        f"print('loaded', file=__import__('sys').stderr)\nFACTOR = {factor}"
    )
    Path(folder, "parts", "names.py").write_text("from .words import TERM")
    Path(folder, "parts", "words.py").write_text("TERM = 'scaled'")
    return {"algorithm": Path(folder, "helped.py"), "steps": 1}


def test_an_option_is_the_same_from_a_flag_a_file_and_python(train, mine, brief, shared_cache):
    usual, by_flag = train(**mine), train(**mine, set="alpha=2")
    assert list(usual.metrics[0]["losses"]) == ["ce", "cdc", "pma", "gt", "mine"]
    assert by_flag.metrics[0]["losses"]["mine"] == pytest.approx(
        20 * usual.metrics[0]["losses"]["mine"]
    )
    assert (usual.result["recipe"]["alpha"], by_flag.result["departures"]["alpha"]) == (0.1, 2.0)
    assert train(**mine, set="alpha=.1").result["path"] == usual.result["path"]

    Path("run.toml").write_text("alpha = 2.0")
    assert train(**mine, config="run.toml").result == by_flag.result
    settings = TrainSettings(
        **brief | mine, cache=shared_cache, test_domain="red", options={"alpha": 2}
    )
    assert train_from_python(settings) == [by_flag.result]


def test_a_short_form_and_set_reach_the_same_option(train, brief, shared_cache):
    by_flag = train(w_gt=0.5, steps=1).result
    assert train(set="w-gt=0.5", steps=1).result == by_flag
    by_keyword = TrainSettings(
        **brief | {"steps": 1}, cache=shared_cache, test_domain="red", w_gt=0.5
    )
    assert train_from_python(by_keyword) == [by_flag]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("alpah=1", "no setting 'alpah'. Did you mean alpha?"),
        ("alpha=-1", "alpha must be at least 0"),
        ("alpha=0,5", "alpha must be a number"),
        ("norm=L3", "norm must be one of L1, L2"),
        ("alpha", "--set takes NAME=VALUE"),
        ("steps=3", "steps is given twice"),
    ],
)
def test_a_bad_option_is_named(train, mine, assignment, message):
    assert message in train(fails=True, set=assignment, **mine)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("lr: float = 1", "lr is a setting already"),
        ("temperature = 0.7", "temperature would be ignored"),
        ("note: int = 0.5", "note must be a whole number"),
    ],
)
def test_a_bad_declaration_is_named(train, mine, declaration, message):
    Path("mine.py").write_text(OPTIONS.replace("note: str | None = None", declaration))
    assert message in train(fails=True, **mine)


def test_a_benchmark_brings_the_methods_own_defaults(mine):
    resolved = resolve_objective(TrainSettings(dataset="any", algorithm="mine.py"), "PACS")
    assert (resolved.recipe.config.alpha, resolved.hashed["alpha"]) == (0.3, 0.3)
    assert resolved.recipe.config.w_gt == 0.01
    assert not resolved.departures


def test_methods_lists_the_options(dccl, mine):
    listed = {method["name"]: method["options"] for method in dccl("methods", "--json").json}
    assert [(one["name"], one["default"]) for one in listed["miro"]] == [("w_gt", 0.1)]
    shown = dccl("methods", "mine.py").out
    assert "DCCL, and a term of my own." in shown
    assert re.search(r"alpha +0.1 +My term's weight. PACS: 0.3.", shown)


@pytest.mark.slow
def test_helpers_are_loaded_once_and_name_the_run(train):
    path_before = list(sys.path)
    once = train(**write_helped("a", 1), test_domain=None)
    assert once.messages.count("loaded") == 1
    elsewhere, edited = train(**write_helped("b", 3)), train(**write_helped("a", 2))
    base = train(**write_helped("a", 1)).metrics[0]["losses"]["scaled"]
    assert edited.metrics[0]["losses"]["scaled"] == pytest.approx(2 * base)
    assert elsewhere.metrics[0]["losses"]["scaled"] == pytest.approx(3 * base)
    Path("a/parts/words.py").write_text("TERM = 'renamed'")
    assert "renamed" in train(algorithm="a/helped.py", steps=1).metrics[0]["losses"]
    assert (sys.path, "helper" in sys.modules) == (path_before, False)


def test_a_version_keeps_runs_through_a_comment_or_a_new_option(train, mine):
    versioned = OPTIONS + "    results_version = 1\n"
    Path("mine.py").write_text(versioned)
    assert train(**mine).result["algorithm"] == "mine@v1"
    Path("mine.py").write_text(
        "# why\n" + versioned.replace("        note:", "        new: int = 0\n        note:")
    )
    assert "Already finished" in train(**mine).messages
    Path("mine.py").write_text(versioned.replace("option(0.1", "option(0.2"))
    assert "Raise the method's results_version" in train(fails=True, **mine)
    Path("mine.py").write_text(versioned.replace("version = 1", "version = 2"))
    assert "Already finished" not in train(**mine).messages


OWN_WAYS = {
    "prediction": """
    def predict_logits(self, encode, images):
        return -self.classifier(encode(images).embedding)
""",
    "backbone": """
    def edit_backbone(self, backbone):
        backbone.network.bn1 = torch.nn.GroupNorm(1, backbone.network.bn1.num_features)
""",
    "hook": """
    def edit_backbone(self, backbone):
        backbone.network.layer1.register_forward_hook(lambda _, __, maps: -3 * maps)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_model_with_its_own_code_is_used_only_with_that_code(dccl, train, way):
    Path("own.py").write_text(
        "import torch\nfrom trainer import Swad\nclass Own(Swad):" + OWN_WAYS[way]
    )
    own, plain = train(algorithm="own.py").result, train(algorithm="swad").result
    assert own["val_loss"] != pytest.approx(plain["val_loss"], rel=1e-4)
    assert "--algorithm" in dccl("evaluate", own["path"], fails=True).err
    assert "--algorithm" in dccl("evaluate", own["path"], algorithm="swad", fails=True).err
    assert "its own way" in dccl("analyze", "cam", own["path"], algorithm="own.py", fails=True).err
    ensemble = dccl(
        "soup", own["path"], plain["path"], "--ensemble", "--json", out="soup", algorithm="own.py"
    )
    assert ensemble.json["runs"][0]["val_accuracy"] == own["val_accuracy"]
    found = dccl("evaluate", own["path"], "--json", algorithm="own.py").json
    assert found["accuracy"] == own["test_accuracy"]


def test_a_method_knows_the_step_the_domains_and_the_classes(train):
    Path("own.py").write_text(
        "import json\nfrom trainer import Swad\n"
        "class Own(Swad):\n"
        "    def __init__(self, recipe, sizes):\n"
        "        super().__init__(recipe, sizes)\n"
        "        self.seen = [sizes.sources, sizes.classes]\n"
        "    def forward(self, encode, batch):\n"
        "        self.seen += [[batch.step, batch.domains.tolist(), batch.sources.tolist()]]\n"
        "        __import__('pathlib').Path('seen').write_text(json.dumps(self.seen))\n"
        "        return super().forward(encode, batch)\n"
    )
    train(algorithm="own.py", test_domain="green", steps=2, batch_size=1)
    steps = [[step, [0, 2], [0, 1]] for step in range(2)]
    assert json.loads(Path("seen").read_text()) == [["blue", "red"], 3, *steps]


def test_a_config_without_its_decorator_is_refused(train, mine):
    Path("mine.py").write_text(OPTIONS.replace("@dataclass(frozen=True)", ""))
    assert "alpha would be ignored" in train(fails=True, **mine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        "CosineAnnealingLR(adam, 4)",
        "MultiStepLR(adam, [2])",
        "LambdaLR(adam, lambda step: 1 + step)",
    ],
)
def test_a_scheduler_and_an_idle_optimizer_resume_exactly(train, at_step, schedule):
    Path("own.py").write_text(f"""\
import torch
from trainer import Swad
class Own(Swad):
    def build_optimizers(self, backbone):
        (adam,) = super().build_optimizers(backbone).values()
        self.schedule = torch.optim.lr_scheduler.{schedule}
        self.unused = torch.nn.Parameter(torch.zeros(1))
        return {{"adam": adam, "idle": torch.optim.SGD([self.unused])}}
    def train_step(self, *given):
        terms = super().train_step(*given)
        self.schedule.step()
        return terms | {{"lr": self.schedule.get_last_lr()[0]}}
""")
    flags = {"algorithm": "own.py", "precision": "fp16", "batch_size": 1}
    unbroken = train(out="unbroken", **flags)
    at_step(1, lambda: signal.raise_signal(signal.SIGTERM))
    train(fails=True, **flags)
    resumed = train(**flags)
    assert (resumed.metrics, resumed.model_bytes) == (unbroken.metrics, unbroken.model_bytes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "def train_step(self, images, labels): pass",
            "train_step must take (self, encode, batch,",
        ),
        ("class Config: pass", "Config must be a @dataclass(frozen=True)"),
        ("Config = Miro.Config", "write Config(Dccl.Config)"),
        ("options = ('gamma',)", "and not 'gamma'. Declare that one"),
    ],
)
def test_what_the_loop_could_not_use_is_refused(train, line, message):
    Path("own.py").write_text(f"from trainer import Dccl, Miro\nclass Own(Dccl):\n    {line}")
    assert message in train(fails=True, algorithm="own.py")


def test_a_new_option_of_dccl_needs_only_its_field(train, monkeypatch):
    usual = train(steps=1).result["path"]
    wider = make_dataclass("Config", [("w_new", float, 0.0)], bases=(Dccl.Config,), frozen=True)
    monkeypatch.setattr(Dccl, "Config", wider)
    assert train(steps=1).result["path"] == usual
    assert train(steps=1, set="w_new=2").result["departures"]["w_new"] == 2


def test_a_neighbour_shadows_nothing_that_is_installed(train):
    Path("queue.py").write_text("FACTOR = 2")
    Path("json").mkdir()
    Path("statistics.py").write_text("""\
import json, queue, statistics
from .queue import FACTOR
from trainer import Swad
class Own(Swad):
    def forward(self, encode, batch):
        assert queue.Queue and json.dumps
        mean = batch.labels.sum() * 0.0 + statistics.mean([FACTOR])
        return super().forward(encode, batch) | {"mean": mean}
""")
    assert train(algorithm="statistics.py", steps=1).metrics[0]["losses"]["mean"] == 2
