"""An audit from its settings to its files."""

from pathlib import Path

from featcache.datasets.own_split import TEST
from featcache.durable import write_whole
from featcache.errors import SettingsError
from trainer.analyses.audit.corrections import MODEL_LABELLED, Corrections, parts_of
from trainer.analyses.audit.findings import Findings
from trainer.analyses.audit.page import render_page
from trainer.config.settings import TrainSettings
from trainer.models.settings import check_output

SURE = 0.9  # under this, many suggestions are the model's own mistakes


def audit(settings: TrainSettings, page: Path | None, table: Path | None) -> tuple[Findings, int]:
    """With the number of labels that `table` changes."""
    check_output("--corrections", table, ".csv")
    check_output("--out", page, ".html")
    findings = Findings.of(settings)
    if not (page or table):
        return findings, 0
    suggestions = {suspect.row: suspect.suggested for suspect in findings.verdict.suspects}
    corrections = Corrections.of(findings.index, suggestions)
    taken = _sure_suggestions(findings) if table else {}
    if table:
        _write_table(table, corrections.with_labels(taken, MODEL_LABELLED), findings)
    if page:
        write_whole(page, render_page(findings, corrections).encode())
    return findings, len(taken)


def _sure_suggestions(findings: Findings) -> dict[int, str]:
    """Never of a test image: a label that a model gave would flatter the next one."""
    parts = parts_of(findings.index)
    return {
        suspect.row: suspect.suggested
        for suspect in findings.verdict.suspects
        if suspect.confidence >= SURE and parts[suspect.row] != TEST
    }


def _write_table(path: Path, content: bytes, findings: Findings) -> None:
    source = findings.index.source
    if path.exists() and source.exists() and path.samefile(source):
        raise SettingsError(f"{path} is the dataset. Give --corrections another name.")
    if path.exists() and path.read_bytes() != content:
        raise SettingsError(
            f"{path} exists, and may hold labels that you corrected. Remove it, or give "
            "--corrections another name."
        )
    write_whole(path, content)
