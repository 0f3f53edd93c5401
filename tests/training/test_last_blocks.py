"""`dccl train --tune-last`, from a cache's tokens and live."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import Block
from torch.nn.modules.module import register_module_forward_pre_hook

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Frozen
from featcache.cache.build.builder import build_cache
from featcache.cache.pixels import cache_pixels
from featcache.errors import SettingsError
from featcache.settings import BuildSettings
from featcache.views.renderer import render
from tests.pictures import write_dataset
from tests.training.method_cases import CASES
from tests.training.test_lean_step import graphs  # noqa: F401
from trainer import TrainSettings
from trainer.config.memo import Memo
from trainer.config.resolver import resolve
from trainer.config.trial import why_not_from_tokens
from trainer.engine.assembly import assemble
from trainer.engine.linear import Examples, best_probe
from trainer.engine.probe import fitted_probe
from trainer.methods.base import Anchored

REFUSED = {"mixup", "eisnet", "arm", "mixstyle", "padain", "dmg", "dson", "comen"}
EXAMPLES = Path(__file__).parents[2] / "examples" / "methods"


@pytest.fixture(scope="module")
def vit(tiny, random_weights):
    return tiny | {"backbone": "test_vit", "weights": random_weights("test_vit")}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("last_blocks") / "shapes")


def built(images, folder, **flags):
    settings = BuildSettings(dataset=images, cache_dir=images.with_name(folder), **flags)
    return build_cache(settings).path


@pytest.fixture(scope="module")
def tokens(images, vit):
    return built(images, "vit", views=3, tune_last=2, **vit)


@pytest.fixture(scope="module")
def plain_tokens(images, vit):
    return built(images, "plain", views=0, tune_last=2, **vit)


@pytest.fixture(scope="module")
def resnet_tokens(images, tiny):
    return built(images, "resnet", views=2, tune_last=2, **tiny)


@pytest.fixture
def spec_of(brief, tokens):
    memo = Memo()

    def one(**flags):
        flags = brief | {"cache": tokens, "test_domain": "red"} | flags
        return resolve(TrainSettings(**flags), memo=memo)[0]

    return one


def first_terms(spec):
    learner, batches = assemble(spec)
    (batch,) = batches.stream([1])
    return {name: term.item() for name, term in learner.step(batch).items()}


@pytest.mark.slow
def test_no_frozen_block_runs_and_no_image_is_needed(train, shapes, vit):
    cache = built(shapes, "caches", views=2, tune_last=2, pixels=False, **vit)
    shutil.rmtree(shapes)
    is_trained = set()

    def note(module, inputs):
        if isinstance(module, Block) and len(inputs[0]) > 2:  # more than a check of the network
            is_trained.add(module.attn.qkv.weight.requires_grad)

    with register_module_forward_pre_hook(note):
        run = train(cache=cache)
    assert is_trained == {True}
    assert run.result["recipe"]["tune_last"] == 2
    assert set(run.metrics[-1]["losses"]) == {"ce", "cdc", "pma", "gt"}
    trained = {".".join(name.split(".")[1:3]) for name in run.weights if "backbone" in name}
    assert trained == {"blocks.4", "blocks.5", "norm.weight", "norm.bias"}


@pytest.mark.parametrize("network", ["vit", "tiny"])
def test_stored_tokens_give_the_loss_of_the_frozen_blocks(request, spec_of, images, network):
    """Of MIRO, whose one view is the anchored one. At the start GT is at its floor."""
    flags = request.getfixturevalue(network)
    stored = request.getfixturevalue("tokens" if network == "vit" else "resnet_tokens")
    miro = {"algorithm": "miro", "augment": "aggressive", "tune_last": 2, "probe_init": False}
    cached = spec_of(cache=stored, **miro)
    ordinary = built(images, f"ordinary-{network}", views=2, **flags)
    replayed = spec_of(cache=ordinary, **miro)
    live = spec_of(cache=None, dataset=images, **flags, **miro)
    assert len({spec.folder.path for spec in (cached, replayed, live)}) == 3
    assert "stored_views" in cached.record()["recipe"].keys() - replayed.record()["recipe"].keys()
    floor = first_terms(live)["gt"]
    assert first_terms(cached)["gt"] == pytest.approx(floor, abs=0.01)
    assert first_terms(replayed)["gt"] == pytest.approx(floor, abs=0.01)


def test_dccls_terms_from_the_cache_are_those_of_the_same_views_live(spec_of):
    spec = spec_of(probe_init=False)
    learner, batches = assemble(spec)
    (batch,) = batches.stream([1])
    cache, rows, backbone = spec.cache, batch.rows.numpy(), learner.backbone
    for weight in backbone.trained_layers().parameters():  # away from the anchors
        weight.detach().add_(0.02 * torch.randn_like(weight))

    def rendered(view):
        """The stored views of these rows that those tokens are nearest to."""
        canvases = torch.from_numpy(cache_pixels(cache)(rows))
        images = torch.stack([render(canvases, views[rows], 32) for views in cache.views])
        tokens = torch.stack([backbone.tokens(of_view) for of_view in images])
        return images[(tokens - view.tokens).norm(dim=(2, 3)).argmin(dim=0), range(len(rows))]

    second = rendered(batch.anchored.images)
    anchors = Anchors(*Frozen(spec.networks.frozen, spec.runtime)(second))
    anchored = Anchored(second, anchors.of_last(len(backbone.shapes.taps)))
    live = replace(batch, fresh=[rendered(batch.fresh[0])], anchored=anchored)
    stored_terms, live_terms = (learner.method(learner.encode, each) for each in (batch, live))
    assert stored_terms.keys() == {"ce", "cdc", "pma", "gt"}
    torch.testing.assert_close(stored_terms, live_terms, rtol=0.02, atol=0)


def test_a_half_precision_step_on_the_cpu_leaves_the_attention_fused(spec_of):
    learner, batches = assemble(spec_of(precision="bf16"))
    terms = {name: term.item() for name, term in learner.step(*batches.stream([1])).items()}
    assert terms == pytest.approx(first_terms(spec_of()), rel=0.03)
    assert [attention.fused_attn for attention in learner.unfused] == [True, True]


def test_an_images_two_views_differ(spec_of):
    for batch in assemble(spec_of())[1].stream(range(1, 9)):
        differences = batch.fresh[0].tokens - batch.anchored.images.tokens
        assert differences.flatten(1).any(dim=1).all()


@pytest.mark.slow
def test_every_method_takes_a_step_or_is_refused_with_a_reason(spec_of, resnet_tokens):
    for name, options in CASES.items():
        flags = {"cache": resnet_tokens, "algorithm": name, "options": options}
        if name in REFUSED:
            with pytest.raises(SettingsError, match=r"--tune-last 2, which its cache .*: it \w+s "):
                spec_of(**flags)
        else:
            spec = spec_of(**flags, batch_size=2, probe_init=False)
            assert torch.tensor(list(first_terms(spec).values())).isfinite().all(), name
            if name in ("dccl", "moco", "fish"):  # a user's may be like any of these
                assert why_not_from_tokens(spec) is None, name


METHOD = """
import torch
from torch.nn import functional as F
from trainer import Erm

class Mine(Erm):
    def edit_backbone(self, backbone):
        {edit}

    def forward(self, encode, batch):
        images = batch.fresh[0]
        {line}
        return {{"ce": F.cross_entropy(self.classifier(encode(images).embedding), batch.labels)}}
"""


@pytest.mark.parametrize(
    ("edit", "line", "reason"),
    [
        ("pass", "images = images + 0.1 * torch.randn(images.shape)", "as pixels, with `add`"),
        ("pass", "images = images.flip(-1) if batch.step > 2 else images", "with `flip`"),
        ("pass", "_, _, height, width = images.shape", "pixels or lower layers .ValueError"),
        ("pass", "encode(images).maps[3]", "pixels or lower layers .IndexError"),
        ("backbone.network.blocks[0].register_forward_hook(lambda *_: None)", "", "hooks blocks.0"),
    ],
)
def test_a_users_method_that_needs_more_is_refused_in_planning(spec_of, edit, line, reason):
    Path("mine.py").write_text(METHOD.format(edit=edit, line=line))
    with pytest.raises(SettingsError, match=reason):
        spec_of(algorithm="mine.py")


def test_the_example_methods(spec_of):
    with pytest.raises(SettingsError, match="below the trained blocks"):
        spec_of(algorithm=str(EXAMPLES / "tent.py"))
    assert set(first_terms(spec_of(algorithm=str(EXAMPLES / "sam.py")))) == {"ce", "worst"}


OF_MAPS = """
import torch
from torch import nn
from torch.nn import functional as F
from trainer import Method

class OfMaps(Method):
    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.classifier = nn.Linear(sum(sizes.backbone.taps.values()), sizes.classes)

    def predict_logits(self, encode, images):
        return self.classifier(torch.cat([one.mean(1) for one in encode(images).maps], 1))

    def forward(self, encode, batch):
        return {"ce": F.cross_entropy(self.predict_logits(encode, batch.fresh[0]), batch.labels)}
"""


@pytest.mark.slow
def test_a_saved_model_gives_its_method_the_maps_that_it_trained_on(train, dccl, resnet_tokens):
    Path("maps.py").write_text(OF_MAPS)
    run = train(cache=resnet_tokens, algorithm="maps.py")
    scores = dccl("evaluate", run.folder.path, "--json", algorithm="maps.py", device="cpu").json
    assert scores["accuracy"] == pytest.approx(run.result["test_accuracy"], abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dccl", "irm"])
def test_a_step_compiles_without_a_break(spec_of, graphs, algorithm):  # noqa: F811
    compiled = first_terms(spec_of(algorithm=algorithm, compile=True))
    assert len(graphs) == 1
    assert compiled == pytest.approx(first_terms(spec_of(algorithm=algorithm)), rel=1e-4)


@pytest.mark.slow
def test_a_cache_without_views_takes_a_method_of_one(train, plain_tokens):
    found = {"cache": None, "use_cache": True, "cache_dir": plain_tokens.parent}
    run = train(**found)
    assert run.result["algorithm"] == "swad"
    assert "DCCL needs two views" in run.messages
    for flags in ({"algorithm": "dccl"}, {"w_gt": 0.1}, {"algorithm": "self-contrast"}):
        assert "such as --views 4" in train(fails=True, **found, **flags)


def test_a_jitter_that_plain_tokens_lack_names_no_other_run(spec_of, plain_tokens, caplog):
    plain = {"cache": plain_tokens, "algorithm": "swad"}
    assert spec_of(**plain, augment="aggressive").folder.path == spec_of(**plain).folder.path
    assert "--augment aggressive is left out" in caplog.text
    assert spec_of(**plain, augment="none").objective.recipe.augment == "none"


@pytest.mark.parametrize("split", ["grouped", "domainbed"])
def test_the_start_is_a_softer_probe_than_the_best(spec_of, split):
    spec = spec_of(algorithm="swad", split=split)
    labels = spec.index.labels
    values = np.random.default_rng(0).normal(size=(len(labels), 16)) + 6 * np.eye(16)[labels]
    examples = Examples(values.__getitem__, spec.index, spec.runtime.device)
    best = best_probe(examples, spec.split, lambda scores: -scores.loss).classifier
    start = fitted_probe(spec, values.__getitem__)
    rows = np.concatenate(spec.split.validation)
    assert 0.005 < examples.score(start, rows).loss - examples.score(best, rows).loss < 0.05
    assert examples.score(start, rows).accuracy == 1


@pytest.mark.slow
def test_flips_choose_among_caches_of_tokens_for_a_method_of_one_view(spec_of, images, tiny):
    flags = tiny | {"views": 1, "tune_last": 1, "image_size": 16}
    caches = {flip: built(images, "flips", flip=flip, **flags) for flip in (True, False)}
    found = {"cache": None, "use_cache": True, "cache_dir": caches[True].parent}
    for flip in (True, False, None):
        spec = spec_of(algorithm="swad", flip=flip, **found)
        assert spec.cache.path == caches[flip is not False]


@pytest.mark.slow
def test_a_rerun_takes_no_cache_without_tokens_for_its_own(train, dccl, images, tiny):
    flags = tiny | {"dataset": images, "views": 1, "image_size": 16}
    own = dccl("cache", "build", "--json", tune_last=1, **flags).json["path"]
    run = train(cache=own, algorithm="swad", probe_init=False, steps=1)
    dccl("cache", "build", **flags)
    shutil.rmtree(own)
    assert "--tune-last 1" in dccl("rerun", run.folder.path, fails=True).err


@pytest.mark.slow
def test_a_refusal_says_that_the_blocks_are_those_of_the_start(train, spec_of, images, tokens):
    start = train(cache=tokens, algorithm="swad", probe_init=False, steps=1).folder.path
    flags = {"cache": None, "dataset": images, "init": start, "algorithm": "mixup"}
    with pytest.raises(SettingsError, match=r"keeps from --init.*--train-only '\*'"):
        spec_of(**flags)
    assert spec_of(**flags, train_only="*").objective.recipe.tune_last is None


@pytest.mark.slow
def test_defaults_give_way_to_flags_and_to_the_method(spec_of):
    def recipe(**flags):
        return spec_of(**flags).objective.recipe

    assert (recipe().probe_init, recipe().lr, recipe(lora=2).lr) == (True, 3e-5, 5e-4)
    assert recipe(lora=2, lr=0.1).lr == 0.1
    assert not recipe(probe_init=False).probe_init
    assert not recipe(algorithm="pcl").probe_init
    assert recipe(algorithm="swad").augment == "aggressive"  # as the tokens are
    for probe_init, factors in [(True, {}), (False, {"classifier": 10})]:
        learner, _ = assemble(spec_of(algorithm="swad", probe_init=probe_init))
        assert learner.method.rate_factors == factors
    for flags, problem in [
        ({"algorithm": "pcl", "probe_init": True}, "one linear layer"),
        ({"algorithm": "swad", "augment": "none"}, "cannot be augmented anew"),
        ({"lora": 2, "train_only": "attn"}, "both say what to train"),
        ({"train_only": "blocks.0"}, "no parameter of the blocks that --tune-last trains"),
    ]:
        with pytest.raises(SettingsError, match=problem):
            spec_of(**flags)


@pytest.mark.slow
def test_a_stopped_run_reaches_the_same_weights(train, at_step, tokens):
    flags = {"probe_init": False}
    unbroken = train(cache=tokens, out="unbroken", **flags)
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    train(cache=tokens, fails=True, **flags)
    assert train(cache=tokens, **flags).model_bytes == unbroken.model_bytes


def test_checkpointing_and_resident_tokens_change_no_update(spec_of):
    def weights(**flags):
        learner, batches = assemble(spec_of(optimizer="sgd", lr=0.1, **flags))
        learner.step(*batches.stream([1]))
        return learner.backbone.state_dict()

    torch.testing.assert_close(weights(grad_checkpointing=True, resident=True), weights())


@pytest.mark.slow
def test_a_live_run_starts_from_the_same_probe(train, dccl, images, vit, tokens):
    still = {"algorithm": "swad", "lr": 1e-9}
    cached = train(cache=tokens, **still)
    live = train(cache=None, dataset=images, **vit, **still, lora=2)
    assert live.result["val_loss"] == pytest.approx(cached.result["val_loss"], abs=0.05)
    assert "Nothing differs" in dccl("rerun", live.folder.path, out="again").out


@pytest.mark.slow
def test_a_start_whose_lower_blocks_were_trained_runs_them_live(
    train, spec_of, images, vit, tokens
):
    upper = train(cache=tokens, algorithm="swad", probe_init=False, steps=1)
    assert spec_of(init=upper.folder.path).networks.reads_tokens
    whole = train(cache=None, dataset=images, algorithm="swad", steps=1, **vit)
    assert "run live" in train(cache=tokens, init=whole.folder.path).messages


@pytest.mark.slow
def test_a_teacher_and_a_rerun(train, dccl, tokens, resnet_tokens):
    run = train(cache=resnet_tokens, teacher=tokens, train_only="layer4")
    assert run.metrics[-1]["losses"]["teacher"] > 0
    assert not any("layer3" in name for name in run.weights)
    dccl("rerun", run.folder.path, out="again")
    (again,) = Path("again").glob("*/model.safetensors")
    assert again.read_bytes() == run.model_bytes
