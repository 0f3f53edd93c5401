"""The one way in: flags, a TOML file, a sweep's row, a job and Python all come through here."""

from featcache.cache.library import known_indexes
from featcache.cache.reader import Cache
from featcache.cache.select import CacheRequest, select_cache
from featcache.datasets.index import Index, Listing
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import list_dataset
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from trainer.config.checks import check_run
from trainer.config.memo import Memo
from trainer.config.networks import Networks
from trainer.config.objective import resolve_objective
from trainer.config.settings import TrainSettings
from trainer.config.spec import Machine, RunSpec
from trainer.data.splits import ALL_DOMAINS, Splits, choose_protocol, held_out_domains


def resolve(
    settings: TrainSettings, cache: Cache | None = None, memo: Memo | None = None
) -> list[RunSpec]:
    """A run for each held-out domain, or the reason why not. It trains and writes nothing.

    A sweep brings its `cache`, which may be yet to be built, and one `memo` for all of its rows.
    """
    memo = memo or Memo()
    runtime = Runtime.choose(settings.device, settings.precision)
    request = cache_request(settings)
    if settings.takes_cache and cache is None:
        cache = select_cache(request, settings.cache)
    images = (settings.dataset, settings.data_dir, settings.skip_unreadable)
    listing = cache.index if cache else memo.once(("listing", images), lambda: _listed(settings))
    protocol = choose_protocol(listing, settings.protocol)
    test_domains = held_out_domains(listing, protocol, settings.test_domain)
    index = (
        cache.index if cache else memo.once(("index", images), lambda: _indexed(listing, settings))
    )
    objective = resolve_objective(settings, index.benchmark)
    networks = Networks(
        cache,
        settings.backbone or DEFAULT_BACKBONE,
        settings.weights,
        settings.anchor_backbone,
        settings.anchor_weights,
        cache.identity.image_size if cache else settings.image_size or DEFAULT_IMAGE_SIZE,
    )
    machine = Machine(
        settings.compile,
        settings.cuda_graphs,
        settings.grad_checkpointing,
        settings.resident,
        settings.loader_threads or loader_threads(),
    )
    drawn_by = (index, protocol, objective.recipe.seed, objective.recipe.label_ratio)
    splits = memo.once(drawn_by, lambda: Splits(*drawn_by))
    specs = [
        RunSpec(
            objective=objective,
            index=index,
            cache=cache,
            networks=memo.once(networks, lambda: networks),
            protocol=protocol,
            test_domain=domain,
            split=splits.holding_out(domain),
            runtime=runtime,
            machine=machine,
            out=settings.out,
            given=settings.as_mapping(),
        )
        for domain in test_domains
    ]
    for spec in specs:
        check_run(spec, splits, memo)
    return specs


def cache_request(settings: TrainSettings) -> CacheRequest:
    """What a cache must be to serve these settings."""
    objective = resolve_objective(settings)
    is_other = settings.anchor_backbone is not None
    return CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=settings.cache_dir,
        backbone=settings.anchor_backbone if is_other else settings.backbone,
        weights=settings.anchor_weights if is_other else settings.weights,
        image_size=settings.image_size,
        augment=objective.recipe.augment if objective.needs.anchors else None,
        flip=objective.recipe.flip if objective.needs.anchors else None,
    )


def _listed(settings: TrainSettings) -> Listing:
    assert settings.dataset is not None
    use = Use.DEPLOY if settings.protocol == ALL_DOMAINS else Use.TRAIN
    return list_dataset(settings.dataset, settings.data_dir, use=use)


def _indexed(listing: Listing, settings: TrainSettings) -> Index:
    known = known_indexes(settings.cache_dir, listing)
    return index_dataset(listing, skip_unreadable=settings.skip_unreadable, known=known)
