"""A table in words and rounded figures, which the formats for people only have to set."""

import re
from collections import defaultdict
from dataclasses import dataclass

from trainer.reports.published import SOURCE
from trainer.reports.report import Report
from trainer.reports.table import Cells, Column, Estimate, Row, Source, Table
from trainer.runs.run import State

NOTHING = "-"

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PROTOCOLS = {"leave-one-out": "leave one domain out", "official": "official split"}
_GAPS = {State.UNFINISHED: "unfinished", State.PLANNED: "not started", State.ABSENT: "no run"}
_MARKED = {
    Source.VALIDATION: "(validation) marks a search's candidates, which show their score on the "
    "source domains. `dccl report --oracle` adds their held-out scores.",
    Source.ORACLE: "(oracle) marks a candidate's held-out scores. To choose by them is to select "
    "on the test set.",
}


@dataclass(frozen=True)
class Line:
    label: str
    cells: list[str]
    kind: str  # a `Source`, "chosen" or "published"


@dataclass(frozen=True)
class Sheet:
    title: str
    caption: str
    header: list[str]  # for the label too
    lines: list[Line]
    notes: list[str]
    missing: list[str]

    @property
    def grid(self) -> list[list[str]]:
        return [self.header, *([line.label, *line.cells] for line in self.lines)]


def sheet_of(table: Table) -> Sheet:
    # One published figure a row is a column; more need a line under ours.
    published = {column for row in table.rows for column in row.published}
    beside = published.pop() if len(published) == 1 else None
    header = ["method", "seeds", *(visible(column.title) for column in table.columns)]
    lines = []
    for row in table.rows:
        for source, cells in row.figures.items():
            seeds = _seeds(cells)
            texts = [str(seeds), *(_cell(cells.get(it), seeds) for it in table.columns)]
            if beside:
                texts.append(_published_cell(row, beside))
            label = f"{row.label} ({source})" if source in _MARKED else row.label
            lines.append(Line(visible(label), texts, source if row.chosen is None else "chosen"))
        if row.published and not beside:
            figures = ["", *(_published_cell(row, column) for column in table.columns)]
            lines.append(Line(visible(f"{row.label} (published)"), figures, "published"))
    return Sheet(
        title=visible(f"{table.dataset}, {_PROTOCOLS.get(table.protocol, table.protocol)}"),
        caption=visible(_caption(table)),
        header=[*header, f"published {beside.title}"] if beside else header,
        lines=lines,
        notes=[visible(note) for note in _notes(table)],
        missing=[visible(f"{row.label}: {_gaps(row, table)}") for row in table.rows if row.gaps],
    )


def left_out(report: Report) -> dict[str, list[str]]:
    """The folders that are in no table, under their headings."""
    lists = {"Unreadable": report.unreadable, "Not counted twice": report.repeats}
    return {
        heading: [visible(f"{folder.path}: {folder.reason}") for folder in folders]
        for heading, folders in lists.items()
        if folders
    }


def published_note(row: Row) -> str:
    """What must be said wherever the row's published figures are shown."""
    note = f"Published figures are from {SOURCE}, and were not measured here."
    if _is_dccl(row):
        note += (
            " For DCCL, the authors' program applies GT to the other view; dccl applies it to the"
            " same view unless told otherwise."
        )
    return note


def visible(text: str) -> str:
    """With line breaks and other control characters spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _seeds(cells: Cells) -> int:
    return max((len(cell.by_seed) for cell in cells.values()), default=0)


def _cell(estimate: Estimate | None, row_seeds: int) -> str:
    if estimate is None:
        return NOTHING
    text = percent(estimate.mean)
    if estimate.standard_error is not None:
        text += f" ± {percent(estimate.standard_error)}"
    return text if len(estimate.by_seed) == row_seeds else f"{text} ({len(estimate.by_seed)})"


def _published_cell(row: Row, column: Column) -> str:
    return f"{row.published[column]:.1f}" if column in row.published else ""


def _is_dccl(row: Row) -> bool:
    return bool(row.runs[0].setup["algorithm"] == "dccl")


def _caption(table: Table) -> str:
    is_official = table.protocol == "official"
    subject = "Scores on the test part" if is_official else "Accuracy on each held-out domain"
    return (
        f"{subject} in percent: mean ± standard error over seeds. "
        f"Settings: {', '.join(table.shared)}."
    )


def _notes(table: Table) -> list[str]:
    notes = [_MARKED[it] for it in _MARKED if any(it in row.figures for row in table.rows)]
    lines = (cells for row in table.rows for cells in row.figures.values())
    if any(len({len(cell.by_seed) for cell in cells.values()}) > 1 for cells in lines):
        notes.append(
            "(n) is the number of seeds where it is below the row's. The mean takes only seeds "
            "that have every domain."
        )
    for row in table.rows:
        if row.chosen is not None:
            choices = (
                f"{domain}: {row.chosen.get(domain, 'nothing to compare yet')}"
                for domain in table.test_domains
            )
            notes.append(f"{row.label}. {'; '.join(choices)}.")
    if published := [row for row in table.rows if row.published]:
        notes.append(published_note(max(published, key=_is_dccl)))
    return notes


def _gaps(row: Row, table: Table) -> str:
    """Such as 'unfinished for seed 2 on sketch; no run for seeds 1, 2 on cartoon, photo'."""
    seeds = defaultdict(list)
    for gap in row.gaps:
        seeds[gap.state, gap.test_domain].append(str(gap.seed))
    domains = defaultdict(list)
    for (state, domain), its in seeds.items():
        domains[f"{_GAPS[state]} for seed{'s' * (len(its) > 1)} {', '.join(its)}"].append(domain)
    return "; ".join(
        gap if names == table.test_domains else f"{gap} on {', '.join(names)}"
        for gap, names in domains.items()
    )
