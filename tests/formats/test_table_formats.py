"""JSON Lines, Parquet, workbooks and gzip, as pandas and openpyxl write them."""

import gzip
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from samestep.errors import InputError, SamestepWarning
from samestep.formats import contents
from samestep.formats.texts import read_column, read_labelled, read_pairs

TEXTS = ["Won 3, lost 2", 'She said "café"\nand left', "2024-01-01", "快跑 😀"]
FRAME = pd.DataFrame({"id": [7, 8, 9, 10], "text": TEXTS, "label": [1.0, 0.0, 1.0, 0.0]})
WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "jsonl.txt": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.astype({"label": "category"}).to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    WRITERS[name](FRAME, path := tmp_path / name)
    found = read_labelled(path)
    assert (found.texts, found.labels) == (TEXTS, ["1", "0", "1", "0"])
    assert [one.ids for one in read_column(path)] == [{"id": str(n)} for n in FRAME["id"]]


@pytest.mark.parametrize(
    ("name", "place"), [("a.jsonl", "line 2"), ("a.parquet", "row 2"), ("a.xlsx", "row 5")]
)
def test_a_missing_value_is_named_where_the_user_sees_it(tmp_path, name, place):
    WRITERS[name](FRAME.assign(label=[1, None, 1, 0]), path := tmp_path / name)
    with pytest.warns(SamestepWarning, match=rf"{place} \(no label\)"):
        assert read_labelled(path).labels == ["1", "1", "0"]


words = st.text("ab é你,|\\\"'{}", min_size=1, max_size=9).map(str.strip).filter(bool)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(words, min_size=1, max_size=5), st.sampled_from(list(WRITERS)))
def test_whatever_pandas_writes_is_read_back(tmp_path_factory, texts, name):
    path = tmp_path_factory.getbasetemp() / name
    WRITERS[name](pd.DataFrame({"text": texts, "label": "x"}), path)
    assert read_labelled(path).texts == texts


def test_nested_columns_are_named_by_their_keys(tmp_path):
    records = [{"id": "a", "translation": {"en": "Hi there", "de": "Guten Tag"}}]
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text(json.dumps(records[0]))
    for name in "a.parquet", "a.jsonl":
        assert read_pairs(tmp_path / name).targets == ["Guten Tag"]
        assert read_pairs(tmp_path / name, source_column="translation.de").targets == ["Hi there"]


def test_choosing_a_sheet(tmp_path):
    def rows(word, count):
        return [["text", "label"], *[[word, "x"]] * count]

    path = workbook(tmp_path / "a.xlsx", notes=[["About", "us"]], data=rows("one", 3), empty=[])
    assert read_labelled(path).texts == ["one"] * 3
    workbook(path, train=rows("one", 80), test=rows("two", 20))
    with pytest.warns(SamestepWarning, match=r"read the sheet 'train', and not 'test'"):
        assert read_labelled(path).texts == ["one"] * 80
    assert read_labelled(f"{path}#Test").texts == ["two"] * 20
    with pytest.raises(InputError, match=r"no sheet 'other'\. It has 'train', 'test'"):
        read_labelled(f"{path}#other")
    with pytest.raises(InputError, match="'a', 'b' could each be the table"):
        read_labelled(workbook(path, a=rows("one", 3), b=rows("two", 3)))


def test_a_single_column_away_from_the_corner(tmp_path):
    path = workbook(tmp_path / "a.xlsx", data=[[None, "text"], [None, "one"], [None, "two"]])
    assert [one.text for one in read_column(path)] == ["one", "two"]


@pytest.mark.parametrize("name", [*WRITERS, "lists.parquet"])
def test_the_limit_is_on_the_unpacked_size(tmp_path, monkeypatch, name):
    long = "ab" * 10_000
    frame = pd.DataFrame({"text": [[long] if name == "lists.parquet" else long] * 99, "label": 1})
    WRITERS.get(name, pd.DataFrame.to_parquet)(frame, path := tmp_path / name)
    if path.stat().st_size > 100_000:
        path.write_bytes(gzip.compress(path.read_bytes()))
    monkeypatch.setattr(contents, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="over the limit of 1 MiB, unpacked"):
        read_labelled(path)


@pytest.mark.parametrize("name", WRITERS)
def test_half_a_file_is_refused(tmp_path, name):
    WRITERS[name](FRAME, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(InputError, match=rf"{name}.*(not valid JSON|not a whole|as a workbook)"):
        read_labelled(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRAME.to_json(), 'orient="records"'),
        ('{"text": "a"}\n\n3\n', "line 3: '3' is not an object"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps(dict.fromkeys(map(str, range(1001)), 1)), "limit is 1000"),
        ("[]", "is empty"),
    ],
    ids=range(5),
)
def test_json_that_is_no_table_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_labelled(tmp_path / "a.json")
