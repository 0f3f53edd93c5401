"""Each format, read back as its readers would."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

AWKWARD = [
    "<b>bold</b> &amp; [link](x)",
    "a|b *c* _d_ `e` ~~f~~ \\",
    "=1+1",
    "100% $x^2$ #1 {y}",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture
def awkward(runs):
    runs.finished(AWKWARD[0], domains=AWKWARD, dataset="@home\n\x1b[31m\udcff")


def test_markdown_shows_names_as_they_are(dccl, awkward):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = Page(parser.render(dccl("report", format="markdown").out))
    assert set(AWKWARD) <= set(page.texts)
    assert len(page.all("th")) == len(page.all("td")) == len(AWKWARD) + 3
    assert not {"b", "a", "em", "code", "s"} & {tag for tag, _ in page.tags}


def test_html_shows_names_as_they_are(dccl, awkward):
    page = Page(dccl("report", format="html").out)
    assert set(AWKWARD) <= set(page.texts)
    assert page.all("b") == []


def test_latex_escapes_names(dccl, awkward):
    out = dccl("report", format="latex").out
    assert r"100\% \$x\textasciicircum{}2\$ \#1 \{y\}" in out
    rows = [line for line in out.splitlines() if line.endswith(r" \\")]
    assert [len(re.findall(r"(?<!\\)&", row)) for row in rows] == [len(AWKWARD) + 2] * 2


def test_latex_makes_no_dash_or_quote_of_a_name(dccl, runs):
    runs.finished(dataset="day--night!`")
    assert r"day-{}-night!\textasciigrave{}" in dccl("report", format="latex").out


def test_csv_cells_are_no_formulas(dccl, awkward):
    lines = list(csv.DictReader(io.StringIO(dccl("report", format="csv").out)))
    assert [line["column"] for line in lines] == [*AWKWARD[:2], "'=1+1", AWKWARD[3], "mean"]
    assert not any(cell.startswith(tuple("=+-@")) for line in lines for cell in line.values())


@pytest.mark.parametrize("name", ["table", "markdown", "csv", "latex", "html"])
def test_control_characters_are_spelt_out(dccl, awkward, name):
    out = dccl("report", format=name).out
    assert "\x1b" not in out
    assert "x1b" in out


def test_csv_has_a_line_for_each_figure(dccl, runs):
    runs.finished("red", 0.5, seed=0)
    runs.finished("red", 0.7, seed=1)
    blue, _, red, _ = csv.DictReader(io.StringIO(dccl("report", format="csv").out))
    figures = ("percent", "standard_error", "seeds")
    assert [red[name] for name in figures] == ["60.0", "10.0", "2"]
    assert [blue[name] for name in figures] == ["", "", "0"]
    assert blue["note"] == "blue seed 0 absent; blue seed 1 absent"


def test_the_page_needs_nothing_else(dccl, real_run):
    out = dccl("report", real_run.path, format="html").out
    page = Page(out)
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert not re.search(r"https?:|url\(|@import", out)


def test_the_page_draws_every_term_of_a_real_run_and_labels_the_oracle(dccl, real_run):
    page = Page(dccl("report", real_run.path, format="html").out)
    charts = [svg["aria-label"] for svg in page.all("svg") if "aria-label" in svg]
    assert [re.split("[,:]", title)[0] for title in charts] == [
        *("Validation accuracy", "Validation loss", "Oracle"),
        *("Cross-entropy", "CDC", "PMA", "GT"),
    ]


def heights(page):
    """The values of the first chart's first line, read off its axis."""
    chart = page.split("<figure>")[1]
    (low_y, low), *_, (high_y, high) = re.findall(r'class="y" x="\d+" y="([\d.]+)">([^<]+)', chart)
    per_unit = (float(high) - float(low)) / (float(high_y) - float(low_y))
    points = Page(chart).all("polyline")[0]["points"].split()
    return [float(low) + per_unit * (float(xy.split(",")[1]) - float(low_y)) for xy in points]


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [([[0.2, 0.4, 0.9], [0.4, 0.8]], [30, 60]), ([[0.0, 0.0]], [0, 0]), ([[1.0]], [100])],
)
def test_a_curve_is_the_mean_over_seeds_as_far_as_all_go(dccl, runs, seeds, expected):
    for seed, values in enumerate(seeds):
        lines = [
            {"step": step, "val_accuracy": value, "losses": {"ce": 1.0}}
            for step, value in enumerate(values, 1)
        ]
        runs.log(runs.finished(seed=seed), lines)
    page = dccl("report", format="html").out
    assert heights(page) == pytest.approx(expected, abs=0.1)
    assert "Oracle" not in page


@pytest.mark.parametrize("log", ["", "{", "[1]", '{"step": 1, "val_loss": null, "losses": {}}'])
def test_a_damaged_log_costs_only_its_curve(dccl, runs, log):
    runs.finished("blue")
    (runs.finished("red", 0.123) / "metrics.jsonl").write_text(log)
    page = dccl("report", format="html").out
    assert "12.3" in page
    assert "metrics.jsonl is absent or damaged" in page
    assert "<figcaption>blue" in page


@pytest.mark.parametrize(
    ("file", "name"), [("a.html", "html"), ("new/a.tex", "latex"), ("a.txt", "table")]
)
def test_a_files_suffix_chooses_the_format(dccl, runs, file, name):
    runs.finished()
    assert dccl("report", out=file).out == ""
    assert Path(file).read_text(encoding="utf-8") == dccl("report", format=name).out


def test_json_goes_to_standard_output_beside_a_file(dccl, runs):
    runs.finished()
    assert dccl("report", "--json", format="csv", out="a.txt").json["tables"]
    assert Path("a.txt").read_text().startswith("dataset,")
    assert "Add --out" in dccl("report", "--json", format="csv", fails=True).err


def test_a_misspelt_format_is_refused(dccl):
    assert "Did you mean markdown?" in dccl("report", format="markdwn", fails=True).err


@pytest.mark.slow
def test_reporting_imports_no_torch(real_run):
    program = (
        "import sys; sys.modules['torch'] = None; from cli.main import main; "
        "main(['report', sys.argv[1], '--json', '--out', 'a.html'])"
    )
    done = subprocess.run([sys.executable, "-c", program, real_run.path], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tables"]


def test_a_line_under_another_is_drawn_wider(dccl, runs):
    runs.finished(algorithm="erm")
    runs.finished(algorithm="swad")
    lines = Page(dccl("report", format="html").out).all("g")
    assert {line["class"] for line in lines} == {"line n0 covered", "line n1"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_within_the_page(dccl, runs, awkward):
    runs.finished(algorithm="erm", images_hash="other", dataset="[x] & *y*")
    runs.as_in_paper("PACS")
    for steps in range(1, 60):
        runs.as_in_paper("PACS", steps=steps)
    dccl("report", "--published", out="tables.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert done.returncode == 0, done.stdout
    assert rb"Overfull \hbox" not in done.stdout
    assert b"Float too large" not in done.stdout
