"""`dccl data audit`: wrong labels, near-copies and rare classes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import Answer, given, with_json, with_options
from cli.terminal import print_table, say, tell
from featcache.errors import one_line
from featcache.text import counted, some
from trainer.config.settings import TrainSettings
from trainer.method_table import PROBE

if TYPE_CHECKING:
    from trainer.analyses.audit.findings import Findings

_OF_AN_AUDIT = (
    *("dataset", "data_dir", "cache_dir", "cache", "backbone", "weights", "image_size"),
    *("unlabelled", "group_by", "device"),
)
_LINES_SHOWN = 20


@with_options(TrainSettings, only=_OF_AN_AUDIT)
@with_json
def audit(
    out: Annotated[
        Path | None, typer.Option(help="An .html page that shows the images and saves corrections.")
    ] = None,
    corrections: Annotated[
        Path | None,
        typer.Option(help="A .csv of the dataset, with the surest suggestions as its labels."),
    ] = None,
    **flags: Any,
) -> Answer:
    """Find likely wrong labels, near-copies and rare classes, from a cache's embeddings."""
    settings = TrainSettings(algorithm=PROBE, **given(flags))
    from trainer.analyses.audit import outputs

    findings, changed = outputs.audit(settings, out, corrections)
    if out:
        tell(f"Wrote {out}")
    if corrections:
        tell(f"Wrote {corrections}, with {counted(changed, 'image')} model-labelled.")
    yield findings.record
    _show(findings)
    if (findings.verdict.suspects or findings.copies) and not out:
        say("--out audit.html shows the images, and saves your corrections.")


def _show(findings: "Findings") -> None:
    from trainer.analyses.audit.findings import RARE_NOTE

    say(f"\n{one_line(findings.summary)}", "bold")
    paths, suspects, copies = findings.index.paths, findings.verdict.suspects, findings.copies
    lines = []
    for suspect in suspects[:_LINES_SHOWN]:
        label = findings.image(suspect.row)["label"]
        lines.append([paths[suspect.row], label, suspect.suggested, f"{suspect.probability:.3f}"])
    if lines:
        print_table(["image", "label", "suggested", "label's probability"], lines, text_columns=3)
    for rows, group in zip(copies[:_LINES_SHOWN], findings.record["copies"], strict=False):
        differing = [kind for kind in ("labels", "domains") if group[f"{kind}_differ"]]
        note = f" with differing {' and '.join(differing)}" if differing else ""
        say(f"Near-copies{note}: {some([paths[row] for row in rows], 4)}")
    if rare := findings.verdict.rare:
        names = [f"{name} ({counted(groups, 'group')})" for name, _, groups in rare]
        say(f"Too rare to judge: {some(names, _LINES_SHOWN)}. {RARE_NOTE}")
    if max(len(suspects), len(copies)) > _LINES_SHOWN:
        say("--json lists them all.")
