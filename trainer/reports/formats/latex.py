"""LaTeX tables to \\input into a document that loads booktabs and graphicx."""

import re

from trainer.reports.formats.text import marked_up
from trainer.reports.report import Report
from trainer.reports.sheet import Sheet, left_out, sheets_of

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or a line break would take them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "→": r"$\to$",
        "†": r"\dag{}",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "≈": r"$\approx$",
        "∞": r"$\infty$",
        "\N{MINUS SIGN}": "$-$",
    }
)
# pdfLaTeX has these only as mathematics. A word in Greek is left to an engine that can set it.
_SMALL = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega"
)
_CAPITAL = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_GREEK = dict(
    zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", f"{_SMALL} {_CAPITAL}".split(), strict=True)
)
_LONE_GREEK = re.compile(rf"(?<![\u0370-\u03ff])[{''.join(_GREEK)}](?![\u0370-\u03ff])")
_MINUS = re.compile(r"(?:^|(?<= )|(?<=\{\[\}))-(?=\d+\.\d)")


def render(report: Report) -> str:
    lines = [r"% Needs \usepackage{booktabs, graphicx}."]
    for sheet in sheets_of(report):
        lines += _table(sheet)
    for title, items in left_out(report).items():
        lines += [f"% {title}: {item}" for item in items]
    return "\n".join(lines) + "\n"


def _table(sheet: Sheet) -> list[str]:
    escaped = marked_up(sheet, _escaped, r"\textbf{{{}}}")
    header, *body = (rf"    {' & '.join(row)} \\" for row in escaped)
    missing = [f"Missing from {item}." for item in sheet.missing]
    notes = [_escaped(note) for note in sheet.notes + missing]
    return [
        r"\begin{table}",
        r"  \centering",
        # A float cannot break, so what does not fit the page would be lost below its edge.
        r"  \resizebox*{!}{\ifdim\totalheight>.98\textheight.98\textheight\else\totalheight\fi}{%",
        r"  \begin{minipage}{\linewidth}\centering\small",
        rf"  \caption{{{_escaped(f'{sheet.title}. {sheet.caption}{sheet.of_bold}')}}}\smallskip",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{'l' * len(sheet.header)}}}",
        r"    \toprule",
        header,
        r"    \midrule",
        *body,
        r"    \bottomrule",
        r"  \end{tabular}}",
        *(rf"  \par\smallskip{{\footnotesize\raggedright {note}\par}}" for note in notes),
        r"  \end{minipage}}",
        r"\end{table}",
    ]


def _escaped(text: str) -> str:
    text = re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))  # or two hyphens make a dash
    text = _LONE_GREEK.sub(lambda letter: f"$\\{_GREEK[letter[0]]}$", text)
    return _MINUS.sub("$-$", text)
