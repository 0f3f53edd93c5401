import pytest

from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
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
        (CLEAN.replace("label", "class"), "no header.*path,domain,class"),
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_remedy(read, encoding):
    with pytest.raises(DatasetError, match="CSV UTF-8"):
        read(CLEAN, encoding)


def test_an_absent_image_is_an_unreadable_one(read):
    with pytest.raises(DatasetError, match=r"img/e\.png: No such file"):
        index_dataset(read(CLEAN + "img/e.png,field,dog\n"))
