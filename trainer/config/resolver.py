"""The one way in: flags, a TOML file, a sweep's row, a job and Python all come through here."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from featcache.cache.freshness import warn_if_dark
from featcache.cache.library import known_indexes
from featcache.cache.reader import Cache
from featcache.cache.request import RESTRAINTS, CacheRequest, imposed
from featcache.datasets.index import Index, Listing
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import list_dataset
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, several
from trainer.config.checks import check_fine_tuning, check_splits, with_fitting_start
from trainer.config.leaks import Leaks
from trainer.config.length import with_fitted_length
from trainer.config.memo import Memo
from trainer.config.networks import Networks
from trainer.config.objective import Objective, resolve_objective, unused_settings
from trainer.config.origins import origins_of
from trainer.config.settings import TEACHER_WEIGHT, TrainSettings, is_probe
from trainer.config.spec import Machine, RunSpec, images_a_step
from trainer.config.splitting import cached_images, draw_splits, is_grouped, protocol_for
from trainer.config.start import like_the_start, load_init, with_classes_of, with_unlabelled
from trainer.config.teacher import Teacher, teacher_cache
from trainer.config.tokens import (
    like_the_tokens,
    may_take_tokens,
    with_dropping_method,
    with_its_cache,
    with_plain_tokens,
)
from trainer.data.labels import without_label
from trainer.data.splits import ALL_DOMAINS, Split, holdouts
from trainer.models.model import Model
from trainer.models.start import start_hash


def resolve(
    settings: TrainSettings,
    cache: Cache | None = None,
    memo: Memo | None = None,
    teacher: Cache | None = None,
) -> list[RunSpec]:
    """A run for each held-out domain, or the reason why not. It trains and writes nothing.

    A sweep brings its `cache` and `teacher`, which may be yet to be built, and one `memo` for all
    of its rows.
    """
    memo = memo or Memo()
    runtime = Runtime.choose(settings.device, settings.precision)
    given, start = settings.as_mapping(), load_init(settings, memo)
    settings = with_dropping_method(settings)
    if start:
        settings, given["init"] = like_the_start(settings, start, memo), str(start.path)
    unsaid = cache_request(settings).unsaid  # which refuses bad settings before images are read
    if cache:
        # A sweep settles these for all rows. Its job names the cache, and must not take them.
        recipe = resolve_objective(settings, cache.index.benchmark).recipe
        given |= {name: getattr(recipe, name) for name in imposed(cache.identity, unsaid)}
    elif settings.takes_cache:
        settings, cache = with_its_cache(settings, cache_request)
    settings = like_the_tokens(settings, cache)

    images = (settings.dataset, settings.data_dir, settings.skip_unreadable)
    cached = cached_images(cache, settings, memo) if cache else None
    listing = cached or memo.once(("listing", images), lambda: _listed(settings))
    is_own_data = is_grouped(listing, settings)
    if is_own_data:
        settings = with_unlabelled(settings, listing, start, memo)
    protocol = protocol_for(listing, settings, memo)
    tests, sources = several(settings.test_domain), several(settings.train_domain)
    runs = holdouts(without_label(listing, settings.unlabelled), protocol, tests, sources)
    whole = cached or memo.once(("index", images), lambda: _indexed(listing, settings))
    index = memo.once(
        (whole, settings.unlabelled), lambda: without_label(whole, settings.unlabelled)
    )
    if start and is_own_data:
        index = memo.once((index, start.path), lambda: with_classes_of(start, index))

    taught_by = _teacher(settings, teacher, whole, index, memo)
    if taught_by:
        given["teacher"] = str(taught_by.cache.path)
    settings = with_fitted_length(settings, index, cache, is_own_data=is_own_data)
    objective = resolve_objective(settings, index.benchmark)
    networks = _networks(settings, objective, cache, start)
    networks = memo.once(networks, lambda: networks)
    settings = with_plain_tokens(settings, objective, networks, memo)
    objective = resolve_objective(settings, index.benchmark).with_facts(
        unlabelled=settings.unlabelled,
        init=start and start_hash(start),
        **(taught_by.facts if taught_by else {}),
        stored_views=networks.stored_views,
    )

    leaks = memo.once(
        ("leaks", networks, index, settings.teacher),
        lambda: Leaks(origins_of(start, networks, taught_by, whole), index),
    )
    draw = partial(draw_splits, whole, index, protocol, objective, settings, memo=memo)
    if leaks.origins:  # first, since such a model may also leave nothing to validate on
        leaks.refuse_tests({run: draw(frozenset())[0].of(run) for run in runs})
    splits, objective = draw(leaks.never_validate)
    honest = [leaks.with_honest_validation(splits.of(run)) for run in runs]
    specs = [
        RunSpec(
            objective=_on_split(objective, settings, split),
            index=index,
            images_hash=whole.fingerprint,
            teacher=taught_by,
            cache=cache,
            networks=networks,
            holdout=holdout,
            split=split,
            runtime=runtime,
            machine=_machine(settings),
            out=settings.out,
            given=given,
            start=start,
            inherited=leaks.inherited(split),
            seen_test_domains=leaks.doubtful_tests(holdout, split),
            refits_classifier=leaks.probe_saw_validation(split),
        )
        for holdout, split in zip(runs, honest, strict=True)
    ]
    if cache and is_probe(given):  # its precision is that of the cached embeddings
        runtime = dataclasses.replace(runtime, precision=cache.identity.precision)
        specs = [dataclasses.replace(spec, runtime=runtime) for spec in specs]
    else:
        specs = with_fitting_start(specs, memo)
        check_fine_tuning(specs, memo)
    check_splits(specs, splits, memo)
    for message in leaks.warnings:
        memo.warn(message)
    return specs


def _networks(
    settings: TrainSettings, objective: Objective, cache: Cache | None, start: Model | None
) -> Networks:
    return Networks(
        cache,
        settings.backbone or objective.method.default_backbone or DEFAULT_BACKBONE,
        settings.weights,
        objective.anchor_backbone,
        settings.anchor_weights,
        cache.identity.image_size if cache else settings.image_size or DEFAULT_IMAGE_SIZE,
        start.network.backbone if start else None,
        start is None or objective.needs.anchors,
        objective.recipe.tune_last,
    )


def _machine(settings: TrainSettings) -> Machine:
    return Machine(
        settings.compile,
        settings.cuda_graphs,
        settings.grad_checkpointing,
        settings.resident,
        settings.loader_threads or loader_threads(),
    )


def _on_split(objective: Objective, settings: TrainSettings, split: Split) -> Objective:
    # By the settings and not by this split, so that all runs of a row have one recipe.
    if settings.teacher and (settings.unlabelled or objective.recipe.label_ratio < 1):
        objective = objective.with_facts(model_labelled=True)
    if settings.epochs:
        steps_an_epoch = sum(map(len, split.train)) / images_a_step(objective.recipe, split)
        objective = objective.in_epochs(settings.epochs, steps_an_epoch, settings.eval_every)
    return objective


def _teacher(
    settings: TrainSettings, cache: Cache | None, whole: Index, index: Index, memo: Memo
) -> Teacher | None:
    if (path := settings.teacher) is None:
        return None
    weight = settings.w_teacher or TEACHER_WEIGHT
    teacher = memo.once(
        (path, index, weight),
        lambda: Teacher(cache or teacher_cache(settings, whole), index, weight),
    )
    memo.once(("dark", path), lambda: warn_if_dark(teacher.cache))
    return teacher


def cache_request(settings: TrainSettings) -> CacheRequest:
    """What a cache must be to serve these settings."""
    objective = resolve_objective(settings)
    is_other = objective.anchor_backbone is not None
    backbone = settings.backbone or (None if settings.cache else objective.method.default_backbone)
    given = settings.as_mapping()
    takes_tokens = may_take_tokens(given)
    open_cut = ("tune_last",) if takes_tokens and not settings.tune_last else ()
    return CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=settings.cache_dir,
        backbone=objective.anchor_backbone if is_other else backbone,
        weights=settings.anchor_weights if is_other else settings.weights,
        image_size=settings.image_size,
        augment=objective.recipe.augment if objective.needs.anchors else None,
        flip=objective.recipe.flip if objective.needs.anchors else None,
        views=0 if is_probe(given) else None,
        tune_last=settings.tune_last if takes_tokens else None,
        unsaid=unsaid_restraints(given) + open_cut,
        of_views=tuple((name, given[name]) for name in RESTRAINTS if name in given),
        needs_probes=objective.needs.anchors and objective.takes_gt,
    )


def unsaid_restraints(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Of --no-flip and --augment none, those that these settings leave to a cache."""
    unused = unused_settings({**values, **RESTRAINTS})
    return tuple(name for name in RESTRAINTS if name not in values and name not in unused)


def _listed(settings: TrainSettings) -> Listing:
    assert settings.dataset is not None
    use = Use.DEPLOY if settings.protocol == ALL_DOMAINS else Use.TRAIN
    return list_dataset(settings.dataset, settings.data_dir, use=use)


def _indexed(listing: Listing, settings: TrainSettings) -> Index:
    known = known_indexes(settings.cache_dir, listing)
    return index_dataset(listing, skip_unreadable=settings.skip_unreadable, known=known)
