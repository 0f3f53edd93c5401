import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
from featcache.text import cell_text, inert
from tests.datasets.miniatures import folders, listed, put, rows_of, write_csv

ROWS = [
    ("img/a 1.png", "Zürich", "cat"),
    ("img/b.png", "Zürich", "dog"),
    ("img/c.png", "field", "cat"),
    ("img/d.png", "field", "dog"),
]
CLEAN = "".join(",".join(row) + "\n" for row in [("path", "domain", "label"), *ROWS])
HEADER, *LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture
def read(tmp_path):
    for path, _, _ in ROWS:
        put(tmp_path, path)
    return lambda text, encoding="utf-8": listed(put(tmp_path, "pets.csv", text.encode(encoding)))


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "header case": CLEAN.replace(HEADER, " Path,DOMAIN ,Label\n"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": 'Our pets, "2024",\nby path; domain\n\n' + CLEAN,
    "windows": CLEAN.replace("/", "\\").replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "dots": CLEAN.replace("img/", "./img//"),
    "two files joined": CLEAN + CLEAN,
    "other order": "label,note,path,domain\n"
    + "".join(f'{label},"a,\nb",{path},{domain}\n' for path, domain, label in ROWS[::-1]),
    "file_name": CLEAN.replace("path", "file_name").replace("label", "Class"),
    "file_name beside id": "id,File Name,domain,label\n" + "".join(f"7,{one}" for one in LINES),
    "ids": CLEAN.replace("path", "image_id").replace(".png", ""),
    "site": "filepath,label,site\n" + "".join(f"{p},{label},{d}\n" for p, d, label in ROWS),
    "camera": CLEAN.replace("domain", "Camera ID"),
    "site beside camera": "camera,path,site,label\n" + "".join(f"7,{one}" for one in LINES),
    "domain beside site": "site,path,domain,label\n" + "".join(f"7,{one}" for one in LINES),
    "formulas past the last row": CLEAN + "#N/A,#N/A,\n",
    "other case": CLEAN.replace("img/", "IMG/").replace(".png", ".PNG"),
    "other spaces": CLEAN.replace("a 1", "a\xa01"),
    "as in an address": CLEAN.replace("a 1", "a%201"),
    "all at once": "\ufeffsep=;\r\nPets;;\r\n" + CLEAN.replace(",", ";").replace("/", "\\"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, form):
    assert rows_of(read(SAVED[form])) == ROWS


def test_a_table_of_absolute_paths_is_the_same_dataset_as_its_folder(tmp_path):
    folder = listed(folders(tmp_path / "images"))
    rows = [(folder.root / path, domain, label) for path, domain, label in rows_of(folder)]
    table = listed(write_csv(tmp_path / "list.csv", [("path", "domain", "label"), *rows]))
    assert index_dataset(table).fingerprint == index_dataset(folder).fingerprint


def test_one_file_spelt_two_ways_is_one_row(read, tmp_path):
    assert rows_of(read(CLEAN + f"{tmp_path}/img/b.png,Zürich,dog\n")) == ROWS


def test_names_stay_text(read):
    text = CLEAN.replace("cat", '"=SUM(1,2) ""[red]"""').replace("dog", "007")
    assert read(text).classes == ("007", '=SUM(1,2) "[red]"')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("".join(LINES), "no header.*img/a 1.png"),
        (CLEAN.replace("domain", "camera,clinic"), "two columns named camera and clinic"),
        (CLEAN + "img/e.png,#REF!,dog\n", "line 6, has no domain: #REF!"),
        (CLEAN + "img/e.png,NA,dog\n", "line 6, has no domain: NA .* write it as 'NA"),
        (CLEAN + "#N/A,field,dog\n", "line 6, has no path"),
        ("img/b.png cat\nimg/c.png #N/A\n", "line 2, has no label"),
        (CLEAN.replace("label", "class,category"), "two columns named class and category"),
        ("img/b.png 0 1\n", "no header"),
        ("img/b.png 0\nimg/c.png\n", "line 2, is not a path and a label"),
        (CLEAN.replace("label", "label,Label"), "two columns named label"),
        (HEADER, "found none"),
        (CLEAN + "img/e.png,field\n", "line 6, has no label"),
        ("Title\n" + CLEAN + "img/e.png,,dog\n", "line 7, has no domain"),
        (CLEAN + "img/e.png,field,dog, small\n", "line 6, has more cells"),
        (CLEAN.replace("Zürich,cat", 'Zürich,"cat'), "quote left open"),
        (CLEAN + "img/b.png,field,dog\n", "Zürich/dog on line 3 and as field/dog on line 6"),
        (CLEAN.replace("img/", "C:\\Users\\me\\"), "none is in"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(DatasetError, match=message):
        read(text)


@pytest.mark.parametrize(
    "mark",
    [
        *("#N/A", "#NAME?", "#DIV/0!", "#VALUE!", "#NV", "#¡REF!", "#ЗНАЧ!", "Err:502"),
        *("NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NULL", "\\N"),
    ],
)
def test_a_mark_for_a_missing_value_is_an_empty_cell(read, mark):
    with pytest.raises(DatasetError, match="line 3, has no label"):
        read(CLEAN.replace("Zürich,dog", f"Zürich,{mark}"))
    assert mark in read(CLEAN.replace("dog", f"'{mark}")).classes


@pytest.mark.parametrize("name", ["None", "none", "Na", "Nan", "#1", "#red", "#", "?", "-", "'tis"])
def test_a_name_that_is_only_like_such_a_mark_stays(read, name):
    assert name in read(CLEAN.replace("dog", name)).classes


def test_na_is_a_name_beside_other_codes_or_with_a_folder(read, tmp_path):
    assert read(CLEAN.replace("Zürich", "NA").replace("field", "EU")).domains == ("EU", "NA")
    put(tmp_path, "null/e.png")
    assert read(CLEAN + "null/e.png,field,null\n").classes == ("cat", "dog", "null")


@given(st.lists(st.sampled_from(["'", "-", "=", "1", " ", "NA", "#N/A", "a"])).map("".join))
def test_a_cell_that_we_write_is_no_formula_and_reads_back(text):
    assert cell_text(inert(text)) == text
    assert not inert(text).lstrip().startswith(("=", "-"))


def test_a_list_may_have_the_classes_minus_one_and_one(tmp_path):
    rows = [(f"{domain}/{n}.png", domain, str(n)) for domain in "ab" for n in (-1, 1)]
    for path, _, _ in rows:
        put(tmp_path, path)
    text = "".join(f"{path} {label}\n" for path, _, label in rows[::-1])
    assert rows_of(listed(put(tmp_path, "list.txt", text.encode()))) == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_remedy(read, encoding):
    with pytest.raises(DatasetError, match="CSV UTF-8"):
        read(CLEAN, encoding)


def test_an_absent_image_is_an_unreadable_one(read):
    with pytest.raises(DatasetError, match=r"img/e\.png: No such file"):
        index_dataset(read(CLEAN + "img/e.png,field,dog\n"))


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("café.png", unicodedata.normalize("NFD", "café.png")),
        ("e.jpg", "e.JPEG"),
        ("7", "007.jpg"),
        ("v1.2", "v1.2.jpg"),
    ],
)
def test_a_path_finds_the_file_that_a_person_would(read, tmp_path, written, name):
    put(tmp_path, f"img/{name}")
    put(tmp_path, "img/007.json", b"{}")
    assert (f"img/{name}", "field", "dog") in rows_of(read(CLEAN + f"img/{written},field,dog\n"))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("e", r"img/e: it could be any of img/e\.jpg, img/e\.png"),
        ("B", r"img/B: it is absent, and another row labels img/b\.png"),
        ("b.jpg", "No such file"),
    ],
)
def test_a_path_of_no_one_file_is_an_error(read, tmp_path, written, message):
    for name in ("e.jpg", "e.png"):
        put(tmp_path, f"img/{name}")
    with pytest.raises(DatasetError, match=message):
        index_dataset(read(CLEAN + f"img/{written},field,cat\n"))


def test_paths_may_start_from_one_folder_beside_the_table(read, tmp_path):
    ids = CLEAN.replace("img/", "").replace(".png", "")
    assert rows_of(read(ids)) == [(path[4:], *rest) for path, *rest in ROWS]
    put(tmp_path, "masks/b.png")
    with pytest.raises(DatasetError, match=r"any of .*img, .*masks"):
        read(ids)


@pytest.mark.parametrize(
    ("table", "header", "line"),
    [
        ("list.txt", "", "{path} {number}"),
        ("list.txt", "# path, then class\n", "{path}\t{number}\r"),
        ("list.csv", "", "{path},{label}"),
        ("splits/all.txt", "", "{path} {number}"),
        ("metadata.csv", "file_name,label\n", "{path},{label}"),
    ],
)
def test_a_list_without_domains_is_the_same_dataset_as_its_folder(tmp_path, table, header, line):
    folder = listed(folders(tmp_path / "pets", ["by day", "night"]))
    lines = [
        line.format(path=path, label=label, number=int(label == "cat")) + "\n"
        for path, _, label in rows_of(folder)
    ]
    listing = listed(put(folder.root, table, "".join([header, *lines]).encode()))
    assert index_dataset(listing).fingerprint == index_dataset(folder).fingerprint


def test_numbers_stay_the_classes_where_folders_do_not_name_them(tmp_path):
    rows = [(f"all/{domain}/{n}.png", domain, str(n)) for domain in "ab" for n in (2, 10)]
    for path, _, _ in rows:
        put(tmp_path, path)
    text = "".join(f"{path} {label}\n" for path, _, label in rows)
    assert rows_of(listed(put(tmp_path, "list.txt", text.encode()))) == rows


def test_classes_are_not_taken_for_the_domains_of_a_list(tmp_path):
    folders(tmp_path, ["day"])
    with pytest.raises(DatasetError, match="two or more domains"):
        listed(put(tmp_path, "day.txt", b"day/cat/0.png 0\nday/dog/0.png 1\n"))


def test_a_list_may_have_its_classes_above_its_domains(tmp_path):
    rows = [(f"{label}/{d}/0.png", d, label) for d in ("day", "night") for label in ("cat", "dog")]
    for path, _, _ in rows:
        put(tmp_path, path)
    text = "".join(f"{path} {label}\n" for path, _, label in rows)
    assert rows_of(listed(put(tmp_path, "list.txt", text.encode()))) == rows
