import csv
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mssmplus_app.io import tables
from mssmplus_app.io.files import read_result, write_table
from mssmplus_app.io.scans import Scan, parse_id
from mssmplus_app.io.selection import read_people
from mssmplus_app.messages import InputError

CLEAN = "participant_id\tdiagnosis\tsite\nsub-01\tAD\tZürich\nsub-02\tCN\tn/a\n"
EXPECTED = [("01", {"diagnosis": "AD", "site": "Zürich"}), ("02", {"diagnosis": "CN"})]


def read(folder, content):
    path = folder / "table.tsv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = tables.read_table(path, tables.PERSON).rows
    cells = [{key: text for key in ("diagnosis", "site") if (text := row.text(key))} for row in rows]
    return [(parse_id(row.identifier).subject, own) for row, own in zip(rows, cells, strict=True)]


def workbook(text):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for line in text.splitlines():
        book.active.append([None if cell == "n/a" else cell for cell in line.split("\t")])
    book.save(saved)
    return saved.getvalue()


RESAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "workbook": workbook("Our study\n\n" + CLEAN),
    "invisible signs": CLEAN.replace("AD", "\u200bAD").replace("sub-02", "\ufeffsub-02"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "trailing tabs": CLEAN.replace("\n", "\t\t\n"),
    "blank rows": CLEAN.replace("\n", "\n\n\t\t\n"),
    "title": "Subject\nExported on Monday, by hand\n\n" + CLEAN,
    "comments": CLEAN + "# sub-03\tAD\tleft the study\n",
    "padding": CLEAN.replace("\t", " \t\xa0"),
    "header spelling": CLEAN.replace("participant_id\tdiagnosis", "Participant ID\tDIAGNOSIS"),
    "commas": CLEAN.replace("\t", ","),
    "semicolons": "sep=;\n" + CLEAN.replace("\t", ";"),
    "bare labels": CLEAN.replace("sub-01", "01").replace("sub-02", '="02"'),
    "short row": CLEAN.replace("\tn/a", ""),
    "repeated header": CLEAN.replace("sub-02", "participant_id\tdiagnosis\tsite\nsub-02"),
    "index column": "".join(
        f"{index}\t{line}\n" for index, line in zip(["", "#1", "#2"], CLEAN.splitlines(), strict=True)
    ),
    "800 unused columns": CLEAN.replace("\n", "\tx" * 800 + "\n"),
}


@pytest.mark.parametrize("kind", RESAVED)
def test_resaved_table_reads_as_the_clean_one(tmp_path, kind):
    assert read(tmp_path, RESAVED[kind]) == EXPECTED


FAULTY = {
    "empty": ("", "is empty"),
    "no identifier": ("name\tage\nAnn\t70\n", "no participant_id column.*name"),
    "old spreadsheet": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\x00\x00", "Save it as TSV or CSV"),
    "damaged workbook": (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00", "Save it as TSV or CSV"),
    "unquoted decimal comma": ("participant_id,age\n01,70\n02,71,5\n", "line 3: it has 3 cells"),
    "open quote": (CLEAN.replace("Zürich", '"Zürich'), "line 2: a quotation mark"),
    "two columns of one name": ("participant_id\tsite\tSite\nsub-01\tA\tB\n", "line 2.*'A' and 'B'"),
    "second table": (CLEAN + "participant_id\tsite\tdiagnosis\n", "line 4: a second table"),
    "endless cell": (CLEAN + "sub-03\t" + "x" * 200_000, "line 4: field larger"),
    "endless row": (CLEAN + "sub-03" + "\t1" * 20_000, "line 4.*20,000 columns"),
    "endless lines": ("\n" * 200_001, "200,000 lines"),
}


@pytest.mark.parametrize("kind", FAULTY)
def test_faulty_table_names_file_and_cause(tmp_path, kind):
    content, message = FAULTY[kind]
    with pytest.raises(InputError, match=f"table.tsv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("text", ["Ω", "≥89", "µ"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    assert read(tmp_path, f"participant_id\tsite\nsub-1\t{text}\n") == [("1", {"site": text})]


def test_huge_file_is_refused_by_its_size(tmp_path):
    with (tmp_path / "huge.tsv").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(InputError, match="64 MB"):
        tables.read_lines(tmp_path / "huge.tsv")


def test_unfetched_table_says_datalad_get(tmp_path):
    (tmp_path / "participants.tsv").symlink_to(".git/annex/objects/none")
    with pytest.raises(InputError, match="datalad get"):
        tables.read_lines(tmp_path / "participants.tsv")


@given(st.lists(st.text("aé北Ω<>=,;|\"'#1", max_size=8), min_size=1, max_size=5), st.sampled_from("\t,;"))
def test_text_stays_text(tmp_path_factory, texts, delimiter):
    rows = [(f"0{number}", f"x{text}x") for number, text in enumerate(texts)]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("participant_id", "site"), *rows])

    found = read(tmp_path_factory.mktemp("table"), content.getvalue())

    assert found == [(subject, {"site": text}) for subject, text in rows]


@given(st.integers(0, len(CLEAN)), st.binary(max_size=6))
def test_damage_gives_rows_or_a_message(tmp_path_factory, position, damage):
    try:
        found = read(tmp_path_factory.mktemp("table"), CLEAN[:position].encode() + damage + CLEAN[position:].encode())
    except InputError as error:
        assert "table.tsv" in str(error)
    else:
        assert all(isinstance(text, str) for _, cells in found for text in cells.values())


@pytest.mark.parametrize(
    "content",
    [
        "sub-01\nsub-02_ses-A\n",
        "# moved\n01\n\n02_ses-A  # blurred\n",
        "participant_id\nsub-01, sub-02/ses-A\n",
        "sub-01 moved 2 times\nsub-02\tses-A\n",
        "participant_id;session_id;reason\n01;n/a;sub-03 is the twin\n02;A;blurred\n",
    ],
)
def test_lists_of_people(tmp_path, content):
    (tmp_path / "list.txt").write_text(content)
    assert set(read_people(tmp_path / "list.txt")) == {Scan("01"), Scan("02", "A")}


def test_endless_list_is_refused(tmp_path):
    (tmp_path / "list.txt").write_text("1," * 600_000)
    with pytest.raises(InputError, match="1,000,000 characters"):
        read_people(tmp_path / "list.txt")


def test_illegal_label_in_a_list_is_not_cut(tmp_path):
    (tmp_path / "list.txt").write_text("sub-002_S_0001\n")
    assert set(read_people(tmp_path / "list.txt")) == {Scan("002S0001")}


@given(st.lists(st.text("=+-@' \t1a.", min_size=1, max_size=5), min_size=1, max_size=5))
def test_no_formula_reaches_a_written_table_and_the_text_comes_back(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "cohort.tsv"
    write_table(path, pd.DataFrame({"=name": "x", "site": texts, "slope": -1.5}))

    with path.open(newline="") as file:
        header, *rows = csv.reader(file, delimiter="\t")
    assert header[0] == "'=name" and {row[2] for row in rows} == {"-1.5"}
    assert all(float(row[1]) <= 0 for row in rows if row[1].lstrip().startswith(tuple("=+-@")))
    assert read_result(path).to_dict("list") == {
        "=name": ["x"] * len(texts),
        "site": texts,
        "slope": [-1.5] * len(texts),
    }
