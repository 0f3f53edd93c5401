"""A comparison as tables on the screen, and as a picture."""

from pathlib import Path

from benchmarks.replication.comparison import AUTHORS, DOMAINS, authors_curve
from cli.terminal import print_table, say
from trainer.runs.folder import Record

_TITLES = {"ce": "CE", "cdc": "CDC", "pma": "PMA", "val_accuracy": "validation %"}


def show(comparison: Record) -> None:
    say(f"\nDCCL on PACS, with {_listed(comparison['settings'])}", "bold")
    unlike = comparison["unlike_the_authors"]
    if unlike:
        say(f"The curves need not agree, as these are not the authors' settings: {_listed(unlike)}")
    points = [
        (domain, point) for domain, run in comparison["domains"].items() for point in run["points"]
    ]
    if points:
        say("Each cell is ours / the authors'.")
        print_table(["held out", "step", *_TITLES.values(), "parted"], map(_line, points))
        parted = sum(bool(point["parted"]) for _, point in points)
        say(f"The curves part at {parted} of {len(points)} checkpoints.")
    else:
        say("No validation fell on a step that the authors logged: 100, 200 and so on.")
    columns = [*DOMAINS, "mean"]
    results = [
        [name, *(f"{percent[column]:.1f}" if column in percent else "" for column in columns)]
        for name, percent in comparison["held_out_percent"].items()
    ]
    print_table(["held-out %", *columns], results)
    say(f"The authors' figures: {AUTHORS['credit']}")


def draw(comparison: Record, out: Path) -> None:
    from trainer.analyses.figures import drawing  # a borrowed machine may lack matplotlib

    runs = comparison["domains"]
    with drawing(out, 2.2 * len(runs) + 0.5, 6) as figure:
        grid = figure.subplots(len(_TITLES), len(runs), sharex=True, sharey="row", squeeze=False)
        for column, (domain, run) in zip(grid.T, runs.items(), strict=True):
            column[0].set(title=f"{domain} held out", xscale="log", yscale="log")
            column[-1].set_xlabel("step")
            for axes, (name, title) in zip(column, _TITLES.items(), strict=True):
                axes.plot(*_series(run["curve"], name), label="ours")
                axes.plot(*_series(authors_curve(domain), name), "o", ms=4, label="the authors'")
                axes.set_ylabel(title)
                axes.label_outer()
        grid[0, 0].legend(frameon=False)


def _listed(settings: Record) -> str:
    return ", ".join(f"{name} {str(value)[:24]}" for name, value in settings.items())


def _line(domain_and_point: tuple[str, Record]) -> list[str]:
    domain, point = domain_and_point
    cells = [f"{_cell(point['ours'], name)} / {_cell(point['authors'], name)}" for name in _TITLES]
    parted = ", ".join(_TITLES[name].removesuffix(" %") for name in point["parted"])
    return [domain, str(point["ours"]["step"]), *cells, parted]


def _cell(point: Record, name: str) -> str:
    if name not in point:
        return "-"
    digits = {"val_accuracy": 1, "ce": 4}.get(name, 3)
    return f"{_shown(point, name):.{digits}f}"


def _shown(point: Record, name: str) -> float:
    return 100 * point[name] if name == "val_accuracy" else point[name]


def _series(curve: list[Record], name: str) -> tuple[list[int], list[float]]:
    points = [point for point in curve if name in point]
    return [point["step"] for point in points], [_shown(point, name) for point in points]
