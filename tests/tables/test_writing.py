"""What is written is checked by other readers than ours."""

import csv
import json

import conllu
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from distdispatch.tables import writing
from distdispatch.tables.opening import open_table
from distdispatch.tables.table import Dialect
from tests.tiny_job import write_rows

ROWS = [["007", "=1+1"], ["-1.0", '@a "b",\nc']]
ADDED = {"label": str, "score": float, "tags": list[str]}
ANSWERS = [["+x", 0.5, ["a", "b"]], [None, None, None]]
HEADER = ["id", "text", *ADDED]


@pytest.fixture
def table(tmp_path):
    return open_table(
        write_rows(tmp_path / "in.csv", [HEADER[:2], *ROWS]), Dialect(), ["text"], False
    )


def written(table, name, added=ADDED, answers=ANSWERS):
    writing.write(
        path := table.path.with_name(name), table, added, zip(table.rows(), answers, strict=True)
    )
    return path


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_formula_stays_text_in_csv_and_a_number_stays_a_number(table, name, delimiter):
    with written(table, name).open(newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter)) == [
            HEADER,
            ["007", "'=1+1", "'+x", "0.5", '["a","b"]'],
            ["-1.0", "'" + ROWS[1][1], "", "", ""],
        ]


def test_a_formula_stays_text_in_excel(table):
    sheet = openpyxl.load_workbook(written(table, "a.xlsx")).active
    expected = [HEADER, [*ROWS[0], "+x", 0.5, '["a","b"]'], [*ROWS[1], None, None, None]]
    assert list(map(list, sheet.values)) == expected and sheet["B2"].data_type == "s"


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.json", lambda path: json.loads(path.read_text())),
        ("a.jsonl", lambda path: list(map(json.loads, path.read_text().splitlines()))),
        ("a.parquet", lambda path: parquet.read_table(path).to_pylist()),
    ],
)
def test_records_keep_their_values(table, name, read):
    rows = map(list.__add__, ROWS, ANSWERS)
    assert read(written(table, name)) == [dict(zip(HEADER, row, strict=True)) for row in rows]


def test_json_keeps_numbers_as_typed_and_parquet_its_types(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"id":1.50,"n":12345678901234567890123}\n')
    assert (
        written(open_table(path, Dialect(), [], False), "a.jsonl", {}, [[]]).read_text()
        == path.read_text()
    )
    original = pyarrow.table({"id": pyarrow.array([7], pyarrow.int16()), "n": [[1.5]]})
    parquet.write_table(original, path := tmp_path / "in.parquet")
    assert (
        parquet.read_table(written(open_table(path, Dialect(), [], False), "a.parquet", {}, [[]]))
        == original
    )


def test_conll_keeps_its_lines_and_gains_a_column(tmp_path):
    (path := tmp_path / "in.txt").write_text("-DOCSTART- X\n\na X\nb X\n\nc X\nd X\n")
    found = written(
        open_table(path, Dialect(), [1], True),
        "a.txt",
        {"t": list[str]},
        [[["1", "2"]], [["3", "4"]]],
    )
    assert found.read_text() == "-DOCSTART- X\n\na X 1\nb X 2\n\nc X 3\nd X 4\n\n"


def test_conllu_stays_valid(tmp_path):
    lines = [
        "# text = au",
        "1-2\tau" + "\t_" * 8,
        "1\tà" + "\t_" * 8,
        "2\tle" + "\t_" * 7 + "\tA=b",
    ]
    (path := tmp_path / "in.conllu").write_text("\n".join([*lines, "", *lines]), "utf-8")
    found = written(
        open_table(path, Dialect(), [], True),
        "a.conllu",
        {"pos": list[str]},
        [[["ADP", "DET"]]] * 2,
    )
    first, second = conllu.parse(found.read_text("utf-8"))
    assert [word["misc"] for word in first] == [None, {"pos": "ADP"}, {"A": "b", "pos": "DET"}]
    assert first == second and second.metadata == {"text": "au"}


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.xlsx", "a.parquet"])
def test_a_failure_leaves_the_old_file_and_no_other(table, name):
    (path := table.path.with_name(name)).write_text("old")
    with pytest.raises(ValueError, match="zip"):
        written(table, name, answers=ANSWERS[:1])
    assert path.read_text() == "old" and len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("in.csv", "the file that is read"), ("a.xls", "names no format"), ("a.conll", "that layout")],
)
def test_a_wrong_output_is_refused(table, name, cause):
    with pytest.raises(ValueError, match=cause):
        written(table, name)


def test_a_cell_that_excel_would_cut_is_refused(table):
    with pytest.raises(ValueError, match="Row 2 does not fit in Excel"):
        written(table, "a.xlsx", {"a": str}, [["a" * 40_000], [""]])
