"""What the paper's tables call each method, and the order that they come in."""

from featcache.backbones.description import full_name
from trainer.method_table import METHODS
from trainer.reports.soups import is_soup
from trainer.runs.folder import Record
from trainer.runs.run import Run
from trainer.runs.search import PAPER_GRID

TERMS = ("cdc", "pma", "gt")

# The paper's appendix names these and gives no formula.
APPENDIX_VARIANTS = ("moco", "byol", "swav", "hfvae", "introvae")
# Of the last three, no program by their authors was found.
OUR_DEFINITIONS = (*APPENDIX_VARIANTS, "metareg", "dson", "comen")

# Where a method's default is not that of the rows beside it, a table says so.
ALWAYS_SPELT = {"arm": ("batch_size",), "metareg": ("steps",)}

_TITLES = {name: method.title for name, method in METHODS.items()}
_YOUR_OWN = None
_LAST = (_YOUR_OWN, "dccl", "dccl-paper")
_ORDER = [*(name for name in METHODS if name not in _LAST), *_LAST]
_BACKBONES = {
    "resnet18": "ResNet-18",
    "resnet50.tv_in1k": "ResNet-50",
    "regnety_160.swag_lc_in1k": "RegNetY-16GF",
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


def method_name(setup: Record, title: str | None = None) -> str:
    """`title` is the one that a user's method recorded."""
    algorithm: str = setup["algorithm"]
    if algorithm == "dccl":
        return _ABLATION[_terms(setup)]
    return _TITLES.get(algorithm, title or algorithm)


def backbone_name(backbone: str) -> str:
    """The papers' networks go by the papers' names, and any other by timm's."""
    return _BACKBONES.get(full_name(backbone), backbone)


def place(run: Run) -> tuple[object, ...]:
    """Rows that compare come together; among them baselines lead, and variants their method."""
    setup = run.setup
    algorithm = setup["algorithm"]
    return (
        *block(run),
        is_soup(run),
        _ORDER.index(algorithm if algorithm in METHODS else _YOUR_OWN),
        algorithm,
        list(_ABLATION).index(_terms(setup)),
        "teacher" in setup,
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


def block(run: Run) -> tuple[object, ...]:
    """The same for rows that compete on equal terms."""
    setup = run.setup
    return setup["backbone"], setup["image_size"], _sortable(setup.get("label_ratio", 1.0))


def _sortable(value: object) -> tuple[float, str]:
    return value if isinstance(value, int | float) else 0, str(value)


def _terms(setup: Record) -> tuple[str, ...]:
    return tuple(term for term in TERMS if setup.get(term))
