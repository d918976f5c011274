"""However a file was saved, it gives the clean file's rows, or a message that names the cause."""

import csv
import io
import json

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from distdispatch.tables import values
from distdispatch.tables.opening import open_table
from distdispatch.tables.table import MOST_CHARACTERS, Dialect, as_text

HEADER = ["id", "text", "label"]
ROWS = [
    ["007", 'He said "no", twice', "NA"],
    ["1.0", "two\nlines; and\ta tab", "null"],
    ["3", "naïve 東京", "1.0"],
]
COLUMNS = ["text", "label"]


def text_of(rows, **options):
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return file.getvalue()


@pytest.fixture
def table(tmp_path):
    def opened(name, content, columns=COLUMNS, of_words=False, **dialect):
        if content is not None:
            content = content if isinstance(content, bytes) else content.encode()
            (tmp_path / name).write_bytes(content)
        return open_table(tmp_path / name, Dialect(**dialect), columns, of_words)

    return opened


def cells(table, columns=HEADER):
    indices = list(map(table.index_of, columns))
    return [[as_text(row.cells[index]) for index in indices] for row in table.rows()]


CLEAN = text_of([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + text_of([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "windows.CSV": CLEAN.replace("\n", "\r\n"),
    "old_mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + text_of([HEADER, *ROWS], delimiter=";"),
    "tabs.csv": text_of([HEADER, *ROWS], delimiter="\t"),
    "quoted.tsv": text_of([HEADER, *ROWS], delimiter="\t"),
    "tabs.txt": text_of([HEADER, *ROWS], delimiter="\t"),
    "empty_rows.csv": text_of([[], HEADER, ["", "", ""], ROWS[0], [], *ROWS[1:], [" ", ""]]),
    "title.csv": text_of([["Tickets, 2024", "", ""], ["by text"], [], HEADER, *ROWS]),
    "header.csv": text_of([["ID", "  TEXT ", "La bel"], *ROWS]),
    "trailing.csv": text_of([HEADER, *([*row, "", ""] for row in ROWS)]),
    "list.json": json.dumps(RECORDS, indent=2),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "numbers.json": json.dumps(RECORDS).replace('"1.0"', "1.0").replace('"3"', "3"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_clean_files_rows(table, name):
    assert cells(table(name, SAVED[name])) == ROWS


_CELLS = st.text(st.sampled_from("ab ,;\t\n\"'|é"), max_size=6).map(lambda text: f"x{text}")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(_CELLS, min_size=3, max_size=3), max_size=6), st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text_of([HEADER, *rows], delimiter=delimiter), "utf-8")
    assert cells(open_table(path, Dialect(), COLUMNS, False)) == rows


def test_a_workbook_gives_the_sheet_with_the_columns(table, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in [[], [None, "Tickets"], *([None, *row] for row in [HEADER, *ROWS[:2]]), []]:
        sheet.append(row)
    sheet.append([None, 3, *ROWS[2][1:]])
    book.save(tmp_path / "a.xlsx")
    assert cells(found := table("a.xlsx", None)) == ROWS
    assert [row.line for row in found.rows()] == [4, 5, 7]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match='sheet = "data" or sheet = "data Copy"'):
        table("a.xlsx", None)
    assert cells(table("a.xlsx", None, sheet="data")) == ROWS


def test_parquet_gives_its_rows(table, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert cells(table("a.parquet", None)) == ROWS


def test_spaces_after_commas_do_not_undo_the_quotes(table):
    assert cells(table("a.csv", 'id, text, label\n1, "a, b", c\n')) == [["1", "a, b", "c"]]


def test_a_file_of_one_column_is_not_split(table):
    found = table("a.csv", 'text\nHello, you; all\n""\n"a ""b"""\n', ["text"])
    assert cells(found, ["text"]) == [["Hello, you; all"], [""], ['a "b"']]


@pytest.mark.parametrize("text", ['"Go," he said', '"Never closed', 'A 5" nail'])
def test_a_bare_quote_in_a_tsv_is_text(table, text):
    rows = [["1", text, "a"], ["2", "next", "b"], ["3", '"More" here', "c"]]
    found = table("a.tsv", "".join("\t".join(row) + "\n" for row in rows), [2, 3])
    assert cells(found, [1, 2, 3]) == rows


def test_half_an_emoji_is_no_error(table):
    found = table("a.jsonl", r'{"text": "\ud83d\ude00 \\ud83d \ud83d"}')
    assert cells(found, ["text"]) == [["😀 \\ud83d \ufffd"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(table, encoding):
    content = "id,text,label\n1,plain,a\n2,café,b\n".encode(encoding)
    line = 3 if encoding == "cp1252" else 1
    with pytest.raises(ValueError, match=f'Line {line} of .*a.csv is not UTF-8.*encoding = "'):
        table("a.csv", content)
    assert cells(table("a.csv", content, encoding=encoding))[1] == ["2", "café", "b"]


@pytest.mark.parametrize(
    ("name", "content", "columns", "cause"),
    [
        ("a.csv", CLEAN, ["txet"], "no column 'txet'. Did you mean 'text'"),
        ("a.csv", CLEAN, ["text", "lable"], "no column 'lable'. Did you mean 'label'"),
        ("a.csv", "a,b\nc,d\n", [3], "Line 1 of .* has 2 column.*no column 3"),
        ("a.csv", "text,Text\na,b\n", ["TEXT"], "Columns 1 and 2 .* both named"),
        ("a.csv", CLEAN + "4,a, b,c\n", COLUMNS, "Line 6 of .* has 4 cells.*Put quotes"),
        ("a.csv", CLEAN + '4,"a,c\n5,b,c\n', COLUMNS, "Line 6 of .* not closed.*quotes = false"),
        ("a.csv", "1,5;a\n2,5;b\n", [1, 2], 'delimiter = "," or delimiter = ";"'),
        ("a.csv", "", COLUMNS, "has no rows"),
        ("a.tsv", '1\t"a\n2\tb"\n', [1, 2], "Line 1 .* quotes = false or quotes = true"),
        ("a.json", '[{"text": "a"},\n{"text" "b"}]', ["text"], "Line 2 of .* is not JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', ["text"], "cut short"),
        ("a.json", '{"text": {"0": "a"}}', ["text"], 'orient="records"'),
        ("a.jsonl", '{"text": "a"}\n\n"b"', ["text"], "Line 3 of .* in place of a record"),
        ("a.jsonl", "[" * 100_000, ["text"], "Line 1 .* nested too deep"),
        ("a.xlsx", CLEAN, COLUMNS, "cannot be read as a workbook"),
        ("a.parquet", CLEAN, COLUMNS, "cannot be read as Parquet"),
        ("a.conll", "a O\nb O\nc\n", [1, 2], "Line 3 of .* has 1 column"),
        ("a.conllu", "1\t_\t_\tX\n2\t_\t_\tX\n3\t_\t_\tX\n", [2], "line 1 of .* has no words"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_wrong_or_ambiguous_file_is_explained(table, name, content, columns, cause):
    with pytest.raises(ValueError, match=cause):
        cells(table(name, content, columns), columns)


def test_a_cell_past_the_limit_is_refused(table):
    longest = "a" * MOST_CHARACTERS
    assert cells(table("a.csv", f"id,text,label\n1,{longest},b\n")) == [["1", longest, "b"]]
    with pytest.raises(ValueError, match=r"Line 2 .* over 1,000,000 characters"):
        cells(table("a.csv", f"id,text,label\n1,{longest}a,b\n"))


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "eng.testa"])
@pytest.mark.parametrize("gap", [" ", "\t", "  "])
def test_conll_keeps_hash_signs_and_quotes_and_skips_comments(table, name, gap):
    lines = ["-DOCSTART- O", "", "# sent_id = 1", "# O", '" O', "", " ", "#Paris B-LOC", ". O"]
    found = table(name, "\n".join(lines).replace(" ", gap), [1, 2], of_words=True)
    expected = [(4, [["#", '"'], ["O", "O"]]), (8, [["#Paris", "."], ["B-LOC", "O"]])]
    assert [row[:2] for row in found.rows()] == expected


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["4.40", "-3", "1e3", ".5", " 1,234.5 "], [4.4, -3, 1000, 0.5, 1234.5]),
        (["4,40", "\u22123", "1.234,5", "1 234"], [4.4, -3, 1234.5, 1234]),
        (["1.234", 2.5], [1.234, 2.5]),
        (["0,125", "1,250"], [0.125, 1.25]),
    ],
)
def test_numbers_are_read_by_their_column(table, typed, expected):
    assert values.numbers(table("a.csv", CLEAN), range(len(typed)), typed) == expected


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["1", "1,234"], 'Line 2 .* decimal = "." or decimal = ","'),
        (["1.5", "2,5"], "Line 2 .* either decimal points or decimal commas"),
        (["1", "2", "NA"], "Line 3 .* 'NA', which is not a number"),
        (["1", "nan"], "Line 2 .* not a number"),
        (["1", "1e99"], "Line 2 .* too large"),
    ],
)
def test_a_doubtful_number_is_refused(table, typed, cause):
    with pytest.raises(ValueError, match=cause):
        values.numbers(table("a.csv", CLEAN), range(1, len(typed) + 1), typed)


def test_beside_semicolons_a_point_may_separate_thousands(table):
    with pytest.raises(ValueError, match="decimals or thousands"):
        values.numbers(table("a.csv", SAVED["semicolons.csv"]), [1], ["1.234"])
    assert values.numbers(table("a.csv", None, decimal=","), [1], ["1.234"]) == [1234]


@pytest.mark.parametrize(
    "cell",
    [
        ["a b", 1],
        "a b;1",
        "a b, 1,",
        "a b | 1",
        '["a b", 1]',
        "['a b', '1']",
        "['a b' 1]",
        "[a b, 1]",
        "{a b,1}",
        "{'a b', '1'}",
    ],
)
def test_a_list_of_labels_is_read_however_it_is_written(table, cell):
    found = values.label_lists(table("a.csv", CLEAN), range(4), [cell, "", None, "[]"])
    assert found == [["a b", "1"], [], [], []]


def test_two_separators_are_refused(table):
    with pytest.raises(ValueError, match=r'Line 1 .* line 2 .*separator = "," or separator = ";"'):
        values.label_lists(table("a.csv", CLEAN), [1, 2], ["a,b", "a;b"])


def test_lines_of_equally_many_words_are_not_taken_for_conll(table):
    found = table("a.txt", "card lost\nnew pin\n\n", ["text"], of_words=True)
    assert cells(found, [1]) == [["card lost"], ["new pin"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,type,body\n1,text,a\n2,text,b\n"),
        ("a.csv", "id,type,body\n1,mail,a\n2,mail,b\n3,mail,c\n4,text,d\n"),
        ("a.txt", "Hello\nText\nBye\n"),
    ],
)
def test_a_value_that_is_a_columns_name_is_no_header(table, name, content):
    found = table(name, content, ["text"])
    assert found.names is None and len(list(found.rows())) == content.count("\n")
