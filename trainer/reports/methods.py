"""What the paper's tables call each method, and the order that they come in."""

from trainer.runs.folder import Record
from trainer.runs.run import Run
from trainer.runs.search import PAPER_GRID

TERMS = ("cdc", "pma", "gt")

_YOUR_OWN = None
_NAMES = {
    "erm": "ERM",
    "swad": "SWAD",
    "pcl": "PCL",
    "miro": "MIRO",
    "self-contrast": "Self-contrast",
    _YOUR_OWN: "",
    "dccl": "DCCL",
    "dccl-paper": "DCCL as printed",
}
_ABLATION = {
    (): "DCCL with no term",
    ("cdc",): "CDC only",
    ("pma",): "PMA only",
    ("gt",): "GT only",
    ("pma", "gt"): "PMA + GT",
    ("cdc", "pma"): "CDC + PMA",
    ("cdc", "gt"): "CDC + GT",
    TERMS: "DCCL",
}


def method_name(setup: Record) -> str:
    algorithm: str = setup["algorithm"]
    return _ABLATION[_terms(setup)] if algorithm == "dccl" else _NAMES.get(algorithm, algorithm)


def place(run: Run) -> tuple[object, ...]:
    """Rows that compare come together; among them baselines lead, and variants their method."""
    setup = run.setup
    algorithm = setup["algorithm"]
    return (
        setup["backbone"],
        setup["image_size"],
        _sortable(setup.get("label_ratio", 1.0)),
        list(_NAMES).index(algorithm if algorithm in _NAMES else _YOUR_OWN),
        algorithm,
        list(_ABLATION).index(_terms(setup)),
        not any(name in run.departures for name in ("augment", "positives")),
        [
            (name, _sortable(value))
            for name, value in sorted(run.departures.items())
            if name not in PAPER_GRID
        ],
        setup["anchors"],
        run.setup_key(*PAPER_GRID),
        [_sortable(setup.get(name)) for name in PAPER_GRID],
    )


def _sortable(value: object) -> tuple[float, str]:
    return value if isinstance(value, int | float) else 0, str(value)


def _terms(setup: Record) -> tuple[str, ...]:
    return tuple(term for term in TERMS if setup.get(term))
