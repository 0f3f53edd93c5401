"""An audit as one page that holds its pictures, and saves the corrections that a user picks."""

import base64
import hashlib

import numpy as np

from featcache.cache.pixels import cache_pixels
from featcache.stores.table import Rows
from featcache.text import counted
from trainer.analyses.audit.copies import domains_differ, labels_differ
from trainer.analyses.audit.corrections import ACCEPTED, CORRECTED, Corrections, as_cells
from trainer.analyses.audit.findings import RARE_NOTE, Findings
from trainer.models.page_parts import page_environment, thumbnail
from trainer.runs.folder import Record

_SUSPECTS = 150
_GROUPS = 30
_OF_A_GROUP = 6


def render_page(findings: Findings, corrections: Corrections) -> str:
    index, read = findings.index, cache_pixels(findings.cache)
    suspects = {suspect.row: suspect for suspect in findings.verdict.suspects}
    groups = [
        (_title(findings, rows), _varied(findings, rows)) for rows in findings.copies[:_GROUPS]
    ]
    first = list(suspects)[:_SUSPECTS]
    shown = {*first, *(row for _, rows in groups for row in rows)}

    def card(row: int) -> Record:
        suspect = suspects[row]._asdict() if row in suspects else {"suggested": None}
        return findings.image(row) | suspect | {"row": row, "name": index.paths[row]}

    def choices(row: int) -> Record:
        return {
            "start": corrections.starts[row],
            "label": int(index.labels[row]),
            "suggested": index.classes.index(suspects[row].suggested) if row in suspects else None,
        }

    environment = page_environment("analyses/audit")
    environment.filters["counted"] = counted
    script = environment.get_template("audit.js.jinja").render()
    return environment.get_template("audit.html.jinja").render(
        record=findings.record,
        summary=findings.summary,
        rare_note=RARE_NOTE,
        suspects=[card(row) for row in first],
        copies=[(title, [card(row) for row in rows]) for title, rows in groups],
        pictures={
            row: thumbnail(index, row, lambda row: read(np.array([row]))[0]) for row in shown
        },
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        table={
            "header": corrections.header,
            "lines": corrections.lines,
            "classes": index.classes,
            "cells": [as_cells([name]) for name in index.classes],
            "shown": {row: choices(row) for row in shown},
            "accepted": ACCEPTED,
            "corrected": CORRECTED,
        },
    )


def _title(findings: Findings, rows: Rows) -> str:
    words = [counted(len(rows), "image")]
    words += ["with differing labels"] if labels_differ(findings.labelled, rows) else []
    words += ["in several domains"] if domains_differ(findings.labelled, rows) else []
    return ", ".join(words)


def _varied(findings: Findings, rows: Rows) -> list[int]:
    """The few that are shown, with one of each label and domain first."""
    index = findings.index
    kinds = np.stack([index.labels[rows], index.domain_ids[rows]])
    firsts = rows[np.unique(kinds, axis=1, return_index=True)[1]]
    return list(dict.fromkeys([*firsts.tolist(), *rows.tolist()]))[:_OF_A_GROUP]
