"""A table in words and rounded figures, which the formats for people only have to set."""

from collections import defaultdict
from dataclasses import dataclass

from featcache.errors import one_line
from featcache.text import counted, percent, some
from trainer.recipe import CHOSEN_DOMAINS
from trainer.reports.comparison import LEVEL
from trainer.reports.labels import in_sentences
from trainer.reports.methods import block
from trainer.reports.metrics import ACCURACY, CALIBRATION_ERROR, METRICS, WORST_DOMAIN
from trainer.reports.published import SOURCE
from trainer.reports.report import Report
from trainer.reports.table import (
    SEEN_MARK,
    SEEN_NOTE,
    TEST_PART_PROTOCOLS,
    WORST_CLASS,
    Cells,
    Column,
    Difference,
    Estimate,
    PublishedRow,
    ReportRow,
    ReportTable,
    ScoreKind,
)
from trainer.runs.run import RunState
from trainer.runs.search import grouped

NOTHING = "-"

visible = one_line

_PROTOCOLS = {
    "leave-one-out": "leave one domain out",
    "official": "official split",
    "all-domains": "all domains, with the dataset's test split",
}
_FEWEST_SEEDS = 3
_OF_A_DIFFERENCE = ("difference", f"{1 - LEVEL:.0%} interval", "p")
_GAPS = {
    RunState.UNRECORDED: "not recorded",
    RunState.UNFINISHED: "unfinished",
    RunState.PLANNED: "not started",
    RunState.ABSENT: "no run",
}
_MARKED = {
    ScoreKind.VALIDATION: "(validation) marks a search's candidates, which show their score on the "
    "source domains. `dccl report --oracle` adds their held-out scores.",
    ScoreKind.ORACLE: "(oracle) marks a candidate's held-out scores, or a row that was chosen by "
    "them. To choose by them is to select on the test set.",
}


@dataclass(frozen=True)
class Line:
    label: str
    cells: list[str]
    kind: str  # a `ScoreKind`, "chosen" or "published"
    best: frozenset[int] = frozenset()  # places in `cells`


@dataclass(frozen=True)
class Sheet:
    title: str
    caption: str
    header: list[str]  # for the label too
    lines: list[Line]
    notes: list[str]
    missing: list[str]
    of_bold: str  # ends the caption in a format that has bold

    @property
    def grid(self) -> list[list[str]]:
        return [self.header, *([line.label, *line.cells] for line in self.lines)]


def sheets_of(report: Report) -> list[Sheet]:
    return [sheet_of(table) for table in (*report.tables, *report.overviews)]


def sheet_of(table: ReportTable) -> Sheet:
    # One published figure a row is a column; more need a line under ours.
    has_ours = any(row.published for row in table.rows) and not table.is_overview
    published = {column for row in _with_quoted(table) for column in row.published}
    beside = published.pop() if len(published) == 1 and has_ours else None
    header = ["method", "seeds", *(visible(column.title) for column in table.columns)]
    header += _OF_A_DIFFERENCE if table.against else ()
    blocks = grouped(table.rows, lambda row: block(row.description.example))
    best = {pair for rows in blocks for pair in _best(rows, table)}
    lines = []
    for row in table.rows:
        bold = frozenset(
            place for place, column in enumerate(table.columns, 1) if (row.label, column) in best
        )
        for kind, cells in row.figures.items():
            seeds = _seeds(cells)
            texts = [str(seeds), *(_cell(cells.get(column), seeds) for column in table.columns)]
            if table.against:
                texts += _difference(None if kind is ScoreKind.VALIDATION else row.difference)
            if beside:
                texts.append(_published_cell(row, beside))
            label = f"{row.label} ({kind})" if kind in _MARKED else row.label
            is_chosen = row.chosen is not None and kind is ScoreKind.MEASURED
            lines.append(Line(visible(label), texts, "chosen" if is_chosen else kind, bold))
        if row.in_paper and row.published and not beside:
            lines.append(_published_line(row.in_paper, table, None))
    lines += [_published_line(row, table, beside) for row in table.quoted]
    among = " among rows of one backbone, size and share of labels" if len(blocks) > 1 else ""
    return Sheet(
        title=visible(_title(table)),
        caption=visible(_caption(table)),
        header=[*header, f"published {beside.title}"] if beside else header,
        lines=lines,
        notes=[visible(note) for note in _notes(table)],
        missing=[visible(item) for item in _missing(table)],
        of_bold=f" Bold is the best measured figure of a column{among}." if best else "",
    )


def _with_quoted(table: ReportTable) -> list[ReportRow | PublishedRow]:
    return [*table.rows, *table.quoted]


def _best(rows: list[ReportRow], table: ReportTable) -> set[tuple[str, Column]]:
    """As rounded, so figures that read alike are marked alike. An oracle does not compete."""
    best, best_of = set(), min if table.compared.lower_is_better else max
    for column in table.columns:
        cells = {row.label: row.figures.get(ScoreKind.MEASURED, {}).get(column) for row in rows}
        shown = {label: float(percent(cell.mean)) for label, cell in cells.items() if cell}
        if len(shown) > 1:
            best |= {(label, column) for label in shown if shown[label] == best_of(shown.values())}
    return best


def _published_line(row: PublishedRow, table: ReportTable, beside: Column | None) -> Line:
    figures = [_published_cell(row, column) for column in table.columns]
    figures += _difference(None) if table.against else []
    if beside:
        figures = [*[""] * len(figures), _published_cell(row, beside)]
    return Line(visible(f"{row.label} (published)"), ["", *figures], "published")


def left_out(report: Report) -> dict[str, list[str]]:
    """The folders that are in no table, under their titles."""
    lists = {"Unreadable": report.unreadable, "Not counted twice": report.repeats}
    return {
        title: [visible(f"{folder.path}: {folder.reason}") for folder in folders]
        for title, folders in lists.items()
        if folders
    }


def published_note(*rows: ReportRow | PublishedRow) -> str:
    """What must be said wherever the rows' published figures are shown."""
    caveats = dict.fromkeys(caveat for row in rows for caveat in row.caveats)
    sentences = [f"Published figures are from {SOURCE}, and were not measured here."]
    if any(isinstance(row, PublishedRow) for row in rows):
        sentences.append("They are of the whole benchmark, whatever the settings above.")
    return " ".join([*sentences, *caveats])


def _seeds(cells: Cells) -> int:
    return max((len(cell.by_seed) for cell in cells.values()), default=0)


def _cell(estimate: Estimate | None, row_seeds: int) -> str:
    if estimate is None:
        return NOTHING
    text = percent(estimate.mean) + (SEEN_MARK if estimate.is_seen else "")
    if estimate.standard_error is not None:
        text += f" ± {percent(estimate.standard_error)}"
    if len(estimate.by_seed) != row_seeds:
        text += f" ({len(estimate.by_seed)})"
    return f"{text} on {some(estimate.classes, 3)}" if estimate.classes else text


def _difference(difference: Difference | None) -> list[str]:
    if difference is None:
        return [""] * len(_OF_A_DIFFERENCE)
    mean = f"{100 * difference.mean:+z.1f}"
    if difference.interval is None or difference.p_value is None:
        return [mean, NOTHING, NOTHING]
    low, high = difference.interval
    p_value = "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"
    return [mean, f"[{100 * low:+.1f}, {100 * high:+.1f}]", p_value]


def _published_cell(row: ReportRow | PublishedRow, column: Column) -> str:
    return f"{row.published[column]:.1f}" if column in row.published else ""


def _title(table: ReportTable) -> str:
    subject = "Datasets side by side" if table.is_overview else table.dataset
    if table.protocol != CHOSEN_DOMAINS:
        return f"{subject}, {_PROTOCOLS.get(table.protocol, table.protocol)}"
    if table.is_one_split:
        return f"{subject}, trained on {', '.join(table.rows[0].description.example.train_domains)}"
    return f"{subject}, trained on {counted(table.sources, 'domain')}"


def _caption(table: ReportTable) -> str:
    metric = table.shown or ACCURACY
    is_worst = metric is WORST_DOMAIN
    title = ACCURACY.title if is_worst else metric.title
    subject = f"{title[0].upper()}{title[1:]} on each held-out domain"
    if table.is_overview:
        subject = f"Each dataset's {'worst' if is_worst else 'mean'} held-out {title}"
    elif table.protocol in TEST_PART_PROTOCOLS:
        subject = "Scores on the test part"
    elif table.protocol == CHOSEN_DOMAINS and len(table.test_domains) > 1:
        subject = f"{'Worst' if is_worst else 'Mean'} {title} over each run's test domains"
        subject += " (sources → tests)"
    caption = f"{subject} in percent"
    if any(_seeds(cells) > 1 for row in table.rows for cells in row.figures.values()):
        caption += ": mean ± standard error over seeds"
    if not table.shared:
        return f"{caption}."
    has_published = any(row.published for row in _with_quoted(table))
    settings = "Settings of the measured rows" if has_published else "Settings"
    return f"{caption}. {settings}: {in_sentences(table.shared)}."


def _notes(table: ReportTable) -> list[str]:
    kinds = {kind for row in table.rows for kind in row.figures}
    notes = [note for kind, note in _MARKED.items() if kind in kinds]
    every = (cell for row in table.rows for cell in (row.held_out or {}).values())
    if any(cell.is_seen for cell in every):
        notes.append(SEEN_NOTE)
    if WORST_CLASS in table.columns:
        notes.append(
            "Balanced accuracy is the mean recall of the classes. The worst class is each seed's "
            "lowest recall in any of its runs."
        )
        if ScoreKind.VALIDATION in kinds and table.protocol not in TEST_PART_PROTOCOLS:
            notes.append("A candidate's validation score on each domain is balanced.")
    if ScoreKind.VALIDATION in kinds and table.shown and table.shown.key != table.metric:
        (chosen_by,) = (metric.title for metric in METRICS.values() if metric.key == table.metric)
        notes.append(
            f"A search chooses by validation {chosen_by}, whatever the table shows. Its candidates "
            "have no figure in a metric that validation does not record."
        )
    if table.shown is CALIBRATION_ERROR:
        notes.append(
            "Calibration error is the ECE after temperature scaling on source validation. Lower "
            "is better."
        )
    if table.unswept:
        notes.append(f"Not swept, and so left out of every figure: {', '.join(table.unswept)}.")
    notes += _comparison_notes(table)
    lines = (cells for row in table.rows for cells in row.figures.values())
    if any(len({len(cell.by_seed) for cell in cells.values()}) > 1 for cells in lines):
        notes.append(
            "(n) is the number of seeds where it is below the row's. The mean takes only seeds "
            "that have every domain."
        )
    for row in table.rows:
        label = f"{row.label} (oracle)" if ScoreKind.ORACLE in row.figures else row.label
        skipped = skipped_note(row)
        if row.chosen is not None:
            choices = (
                f"{domain}: {row.chosen.get(domain, 'nothing to compare yet')}"
                for domain in table.test_domains
            )
            notes.append(f"{label}. {'; '.join(choices)}. {skipped}".rstrip())
        elif skipped:
            notes.append(f"{label}. {skipped}")
    if any(row.domainbed_rule for row in table.rows):
        notes.append("In a row that is the best of several, each seed chose its own.")
    if any("our definition" in row.label for row in table.rows):
        notes.append(
            "Our definition marks a method built without its authors' formulas or program."
        )
    published = [row for row in _with_quoted(table) if row.published]
    if published:
        mean = " Their mean over datasets is computed here." if table.is_overview else ""
        notes.append(published_note(*published) + mean)
    return notes


def _comparison_notes(table: ReportTable) -> list[str]:
    if not table.against:
        return []
    tests = sum(row.difference is not None for row in table.rows)
    corrected = f", with Bonferroni's correction for {tests} rows" if tests > 1 else ""
    notes = [
        f"Differences in {table.compared.title} are from {table.against}, in points. The interval "
        f"and p are of a two-sided paired t-test over seeds{corrected}. Where an interval holds 0, "
        "these seeds cannot tell the rows apart."
    ]
    remarked = [row for row in table.rows if difference_note(row, table)]
    for rows in grouped(remarked, lambda row: difference_note(row, table)):
        notes.append(f"{'; '.join(row.label for row in rows)}: {difference_note(rows[0], table)}")
    return notes


def difference_note(row: ReportRow, table: ReportTable) -> str:
    """What must be said wherever the row's difference is shown."""
    difference = row.difference
    if difference is None:
        is_expected = table.against and row.label != table.against and row.held_out is not None
        return f"No seed has the same domains as in {table.against}." if is_expected else ""
    seeds, sentences = len(difference.by_seed), []
    is_partial = len(difference.domains) < sum(column.is_domain for column in table.columns)
    if is_partial:
        sentences.append(f"Compared on {', '.join(difference.domains)} only.")
    if seeds < _FEWEST_SEEDS:
        sentences.append(
            f"Too few seeds to tell: {seeds} in common. Train {_FEWEST_SEEDS} or more."
        )
    elif difference.p_value is None:
        sentences.append("Every seed differs by the same amount, which leaves no spread to test.")
    elif seeds < _seeds(row.held_out or {}):
        sentences.append(f"Compared over {seeds} seeds.")
    return " ".join(sentences)


def skipped_note(row: ReportRow) -> str:
    """What must be said wherever the best of an unfinished search is shown."""
    if not (row.search and row.domainbed_rule):  # a row of `choose = true` says so in its choices
        return ""
    offered = len(row.search.candidates) * len(row.picks)
    skipped = offered - sum(pick.compared for pick in row.picks)
    return f"Skipped for want of a run or its log: {skipped:,} of {offered:,}." if skipped else ""


def _missing(table: ReportTable) -> list[str]:
    """Rows that lack the same runs share a line."""
    lines = []
    for rows in grouped([row for row in table.rows if row.gaps], lambda row: _gaps(row, table)):
        are_all = len(rows) == len(table.rows) > 1
        whose = "every row" if are_all else "; ".join(row.label for row in rows)
        lines.append(f"{whose}: {_gaps(rows[0], table)}")
    return lines


def _gaps(row: ReportRow, table: ReportTable) -> str:
    """Such as 'unfinished for seed 2 on sketch; no run for seeds 1, 2 on cartoon, photo'."""
    seeds = defaultdict(list)
    for gap in row.gaps:
        seeds[gap.state, gap.test_domain].append(str(gap.seed))
    domains = defaultdict(list)
    for (state, domain), numbers in seeds.items():
        noun = "seeds" if len(numbers) > 1 else "seed"
        domains[f"{_GAPS[state]} for {noun} {', '.join(numbers)}"].append(domain)
    return "; ".join(
        gap if names == table.test_domains else f"{gap} on {', '.join(names)}"
        for gap, names in domains.items()
    )
