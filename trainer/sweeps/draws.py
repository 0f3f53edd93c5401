"""The runs of one row under a selection rule: its draws, and the runs that only score those."""

import dataclasses
from collections.abc import Callable, Iterator

from featcache.errors import SettingsError
from featcache.hashing import digest
from trainer.config.settings import TrainSettings
from trainer.config.spec import RunSpec
from trainer.data.splits import OFFICIAL
from trainer.methods.spaces import drawn, space_of
from trainer.runs.run import key_of, setup_of
from trainer.runs.search import SearchMarker, SelectionRule
from trainer.sweeps.rows import SweepRow

Resolve = Callable[[TrainSettings], list[RunSpec]]


def under_rule(settings: TrainSettings, rule: SelectionRule | None) -> TrainSettings:
    """Two of the rules read held-out domains at each checkpoint."""
    if rule in (None, SelectionRule.TRAINING_DOMAIN):
        return settings
    if settings.track_test is False:
        raise SettingsError(f"The {rule} rule reads what --track-test logs. Leave that on.")
    if rule is SelectionRule.LEAVE_ONE_OUT and settings.epochs:
        raise SettingsError(
            f"The {rule} rule compares runs step by step, and --epochs gives each a length of its "
            "own. Give --steps."
        )
    return dataclasses.replace(settings, track_test=True)


def setup_key(spec: RunSpec) -> str:
    return key_of(setup_of(spec.record()))


def draws_of(
    row: SweepRow, at_defaults: list[RunSpec], rule: SelectionRule, count: int, resolve: Resolve
) -> Iterator[tuple[SearchMarker, list[RunSpec]]]:
    """A search is named for what it holds fixed, so more draws, seeds or domains widen it."""
    first = at_defaults[0]
    method, benchmark, seed = (
        first.objective.method,
        first.index.benchmark,
        first.objective.recipe.seed,
    )
    fixed = sorted(space_of(method, benchmark).keys() & row.values.keys())
    search = digest([setup_key(first), fixed])[:10]
    yield SearchMarker(search, rule, 0, is_drawn=True), at_defaults
    for draw in range(1, count):
        if values := row.taking(drawn(method, benchmark, draw, seed)):
            settings = dataclasses.replace(row.settings, options={**row.settings.options, **values})
            yield SearchMarker(search, rule, draw, is_drawn=True), resolve(settings)


def validators_of(specs: list[RunSpec], rule: SelectionRule, resolve: Resolve) -> list[RunSpec]:
    """The runs that go without one more source. One that holds out a pair serves both domains."""
    if rule is not SelectionRule.TRAINING_DOMAIN and specs[0].protocol == OFFICIAL:
        raise SettingsError(
            f"The {rule} rule needs held-out domains, and an official split has none. Choose by "
            f"{SelectionRule.TRAINING_DOMAIN}, or add --protocol leave-one-out."
        )
    for spec in specs if rule is SelectionRule.ORACLE else ():
        if not any(len(smaller) for _, smaller in spec.split.held_out.values()):
            raise SettingsError(
                f"The {rule} rule reads a fifth of the held-out domain, and {spec.holdout.name} "
                "has too few images for that."
            )
    if rule is not SelectionRule.LEAVE_ONE_OUT:
        return []
    if any(len(spec.split.sources) < 2 for spec in specs):
        raise SettingsError(f"The {rule} rule holds out each source in turn, so it needs two.")
    held_out = {
        tuple(name for name in spec.split.sources if name != source): (*spec.holdout.tests, source)
        for spec in specs
        for source in spec.split.sources
    }
    settings = TrainSettings.from_mapping(specs[0].given)
    try:
        validators = [
            spec
            for sources, tests in held_out.items()
            for spec in resolve(
                dataclasses.replace(settings, train_domain=sources, test_domain=tests)
            )
        ]
    except SettingsError as error:
        raise SettingsError(f"The {rule} rule trains on one source fewer. {error}") from error
    for spec in validators if specs[0].objective.recipe.label_ratio < 1 else ():
        for name, (_, smaller) in spec.split.held_out.items():
            if not len(smaller) and any(name in run.split.sources for run in specs):
                raise SettingsError(
                    f"With --label-ratio, the {rule} rule reads the validation images of each "
                    f"source, and {name} has too few images for that."
                )
    return validators
