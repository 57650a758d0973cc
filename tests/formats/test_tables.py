import csv
import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.errors import InputError, SamestepWarning
from samestep.formats import contents, rows, tables
from samestep.formats.contents import decode
from samestep.formats.texts import read_column, read_labelled, read_lines, read_pairs, read_sources

guesses = pytest.mark.filterwarnings("ignore:.* not UTF-8, and:samestep.errors.SamestepWarning")


ROWS = [
    ["sport", "Won 3, lost 2; drew 1"],
    ["tech", 'She said "café"\nand left'],
    ["sport", "=A late goal"],
    ["tech", "<script>chips</script> for all"],
]
PAIRS = [["Hi.", "嗨。"], ['"Look," she said.', "“看啊！”她說道。"], ["Run, Tom.", "快跑，汤姆。"]]


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


CLEAN = as_csv([["category", "text"], *ROWS])
PLAIN_PAIRS = "".join(f"{a}\t{b}\n" for a, b in PAIRS)


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return save


def labelled(path, **options):
    found = read_labelled(path, **options)
    return [list(row) for row in zip(found.labels, found.texts, strict=True)]


def pairs(path, **options):
    found = read_pairs(path, **options)
    return [list(row) for row in zip(found.sources, found.targets, strict=True)]


SAVED_AGAIN = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": as_csv([["category", "text"], *ROWS], delimiter=";"),
    "tabs": as_csv([["category", "text"], *ROWS], delimiter="\t"),
    "bars": as_csv([["category", "text"], *ROWS], delimiter="|"),
    "backslashes": as_csv(ROWS, doublequote=False, escapechar="\\"),
    "backslashes in quotes": CLEAN.replace('""', '\\"'),
    "backslashes and tabs": as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL).replace(
        '""', '\\"'
    ),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "all quoted": as_csv([[" Category", "TEXT "], *ROWS], quoting=csv.QUOTE_ALL),
    "no header": as_csv(ROWS),
    "unusual names": as_csv([["Rubrik", "Artikel"], *ROWS]),
    "title": "News of the week\n\n" + CLEAN,
    "title with a comma": "News, week 3\nExported,2024-01-01\n" + CLEAN,
    "padded title": "News,\n,\n" + CLEAN + ",\n,\n",
    "sep line": "sep=|\n" + as_csv([["category", "text"], *ROWS], delimiter="|"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "empty rows": "\n" + CLEAN.replace("\nsport", "\n\n  \nsport"),
    "trailing separator": as_csv([[*row, ""] for row in [["category", "text"], *ROWS]]),
    "pandas index": as_csv([["", "category", "text"], *([n, *r] for n, r in enumerate(ROWS))]),
    "reversed": as_csv(row[::-1] for row in [["category", "text"], *ROWS]),
    "joined": as_csv([["category", "text"], *ROWS[:2], ["category", "text"], *ROWS[2:]]),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_table_saved_again_reads_the_same(saved, form):
    assert labelled(saved(SAVED_AGAIN[form])) == ROWS


UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@guesses
def test_western_encodings(saved, encoding):
    assert labelled(saved(CLEAN, encoding)) == ROWS


@pytest.mark.parametrize("encoding", [*UNICODE, "gb18030"])
@guesses
def test_chinese_encodings(saved, encoding):
    assert pairs(saved(PLAIN_PAIRS, encoding)) == PAIRS


@pytest.mark.parametrize(
    "text", ["Größe über alles", "l’été était là", "informações", "don’t", "Äpfel"]
)
@guesses
def test_short_western_text_is_not_taken_for_chinese(text):
    assert decode(text.encode("cp1252"), "f") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела у тебя сегодня", "cp1251"),
        ("今日はとても良い天気ですね", "shift_jis"),
        ("오늘은 날씨가 정말 좋네요 우리 같이 가요", "euc_kr"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Zażółć gęślą jaźń, to jest świetnie", "iso8859_2"),
        ("Takım önemli maçı kazandı, şirket büyüdü", "cp1254"),
        ("這是一個很好的比賽，我們贏了", "big5"),
    ],
)
def test_another_encoding_is_detected_and_named(saved, text, encoding):
    path = saved(f"Hello\t{text}\n", encoding)
    assert pairs(path, encoding=encoding) == [["Hello", text]]
    with pytest.warns(SamestepWarning, match="--encoding"):
        assert pairs(path) == [["Hello", text]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@guesses
def test_the_only_accent_may_come_late(encoding):
    text = "a plain sentence,x\n" * 20_000 + "café crème for £5,y\n"
    assert decode(text.encode(encoding), "f") == text


def test_control_characters_do_not_hide_utf_8():
    assert decode("\x1b[31mrouge é\x1b[0m\0".encode(), "f") == "\x1b[31mrouge é\x1b[0m\0"


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("你好世界\n再见了\n".encode() + b"caf\xe9\n", "utf-8", "line 3, is not utf-8 text"),
        (bytes(range(256)), None, "is not UTF-8 text. If it is a text file"),
    ],
)
def test_other_bytes_are_refused(data, encoding, message):
    with pytest.raises(InputError, match=message):
        decode(data, "f", encoding)


@pytest.mark.parametrize(
    ("classes", "stored_as", "named"),
    [
        (["狗", "猫"], "gbk", "gbk"),
        (["スポーツ", "経済"], "cp932", None),
        (["体育", "科技"], "gbk", None),
        (["кот", "пёс"], "cp866", "cp866"),
    ],
)
@guesses
def test_names_in_a_zip_from_windows(tmp_path, classes, stored_as, named):
    path, names = tmp_path / "a.zip", [name.encode(stored_as) for name in classes]
    with zipfile.ZipFile(path, "w") as archive:
        for letter, name in zip("QZ", names, strict=True):
            archive.writestr(f"{letter * len(name)}/1.txt", "words")
    data = path.read_bytes()
    for letter, name in zip((b"Q", b"Z"), names, strict=True):
        data = data.replace(letter * len(name) + b"/", name + b"/")
    path.write_bytes(data)
    assert read_labelled(path, encoding=named).labels == classes


@pytest.mark.parametrize(
    "content",
    [
        as_csv(PAIRS, delimiter="\t"),
        as_csv(PAIRS),
        "English\tChinese\n" + PLAIN_PAIRS,
        "My phrases\n\nsource\ttarget\n" + PLAIN_PAIRS,
        PLAIN_PAIRS.replace("\n", "\tby someone, 2020\n"),
        PLAIN_PAIRS.replace("。\n", "。\t\t\n", 1),
        "source\ttarget\tnote\n" + PLAIN_PAIRS.replace("。\n", "。\tby someone\n", 1),
        "".join(f"{n}\t{a}\t{b}\n" for n, (a, b) in enumerate(PAIRS)),
    ],
)
def test_pairs_saved_again_read_the_same(saved, content):
    assert pairs(saved(content)) == PAIRS


SENTENCES = [[f"good morning {word}", f"guten Morgen {word}"] for word in "abcdefghijkl"]
IDS = {
    "uid": lambda n: f"a{n}f",
    "pair_id": lambda n: "abcdefghijkl"[n] * 3,
    "ref": lambda n: f"{n * 2654435761:012x}",
    "added": lambda n: f"2024-01-{n + 1:02} 10:00",
    "link": lambda n: f"https://example.org/{'abcdefghijkl'[n]}",
    "split": lambda n: "train" if n % 4 else "test",
    "source": lambda n: "old phrase book",
}


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("has_header", [True, False])
def test_an_id_column_is_not_a_language(saved, name, has_header):
    header = [[name, "english", "german"]] * has_header
    path = saved(as_csv(header + [[IDS[name](n), *pair] for n, pair in enumerate(SENTENCES)]))
    if name == "pair_id" and not has_header:  # These could be words.
        with pytest.raises(InputError, match="--source-column"):
            pairs(path)
    else:
        assert pairs(path) == SENTENCES


def test_the_columns_of_training_are_found_in_any_order(saved):
    names = read_pairs(saved(as_csv([["English", "German"], *SENTENCES]))).names
    path = saved(as_csv(row[::-1] for row in [["english", "german"], *SENTENCES]))
    assert pairs(path, trained_names=names) == SENTENCES
    assert read_sources(path, trained_names=names)[0].text == SENTENCES[0][0]
    assert pairs(saved(as_csv(SENTENCES)), trained_names=names) == SENTENCES


def test_links_are_the_texts_if_nothing_else_is(saved):
    rows = [["xy"[n % 2], f"https://example.org/{n}"] for n in range(4)]
    assert labelled(saved(as_csv([["label", "url"], *rows]))) == rows


def test_ids_are_kept_for_predicting_and_are_never_the_text(saved):
    path = saved("ref,headline\n007-aaaaaaaaaaaaaaaa,Hi\n008-aaaaaaaaaaaaaaaa,\n009-aaaaaaaa,Go\n")
    for read in read_column, read_sources:
        with pytest.warns(SamestepWarning, match="line 3"):
            found = [(one.text, one.ids) for one in read(path)]
        assert found == [("Hi", {"ref": "007-aaaaaaaaaaaaaaaa"}), ("Go", {"ref": "009-aaaaaaaa"})]
    with pytest.raises(InputError, match="not clear which two columns"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("sport|Late goal, said a fan\n" * 3, ["sport", "Late goal, said a fan"]),
        ('sport|"Late" goal\n' * 3, ["sport", '"Late" goal']),
        ("Late goal | The News,sport\n" * 3, ["sport", "Late goal | The News"]),
        ("Late goal; a win,sport\n" * 3, ["sport", "Late goal; a win"]),
        ("| label | text |\n|---|:--|\n" + "| a | one, two |\n" * 3, ["a", "one, two"]),
        ('a,"C:\\new, old\\"\n' * 3, ["a", "C:\\new, old\\"]),
        ('a,"in C:\\new, \\"x\\",\\"y\\" \\\\"\n' * 3, ["a", 'in C:\\new, "x","y" \\']),
    ],
)
def test_a_mark_inside_a_text_is_not_taken_for_structure(saved, content, row):
    assert labelled(saved(content)) == [row] * 3


def test_a_quote_in_a_pair_swallows_no_rows(saved):
    rows = [['"Go', "走"], ["on", "吧"], ['now"', "现在"]]
    assert pairs(saved("".join(f"{a}\t{b}\n" for a, b in rows))) == rows


def test_choosing_columns(saved):
    flipped = [pair[::-1] for pair in PAIRS]
    assert pairs(saved(PLAIN_PAIRS), source_column="2") == flipped
    assert pairs(saved("A\tB\n" + PLAIN_PAIRS), source_column="b", target_column=1) == flipped
    assert pairs(saved("A\tB\n" + PLAIN_PAIRS), header=True) == PAIRS
    assert labelled(saved(CLEAN), text_column=2, label_column=1, header=False)[1:] == ROWS
    assert [one.text for one in read_column(saved(CLEAN))] == [text for _, text in ROWS]
    assert read_lines(saved("a, b\r\n\r\nc")) == ["a, b", "c"]


def test_a_class_with_a_usual_column_name_is_no_header(saved):
    rows = [["comment", "nice work"], ["question", "why is that"], ["comment", "well done"]]
    rows.append(["question", "and who did it"])
    assert labelled(saved(as_csv(rows))) == rows


def test_unusable_rows_are_named_by_line(saved):
    path = saved(CLEAN + "sport,\n,no label\ntech,one, two\nsport\n")
    with pytest.warns(SamestepWarning, match=r"left out 4 of 8: line 7, line 10 \(no text\)"):
        found = read_labelled(path)
    assert [place for place, _ in found.skipped] == ["line 7", "line 8", "line 9", "line 10"]
    assert found.places == ["line 2", "line 3", "line 5", "line 6"]


ID_ROWS = [
    [f"{n}", f"word {'abc'[n % 3] * n}", f"{n + 500}", f"mot {'xyz'[n % 3] * n}"]
    for n in range(1, 31)
]
SLIPS = {
    "leading": lambda cells: ["", *cells],
    "doubled": lambda cells: [*cells[:2], "", *cells[2:]],
    "inside a sentence": lambda cells: [cells[0], *cells[1].split(), *cells[2:]],
    "missing": lambda cells: [cells[0] + cells[1], *cells[2:]],
}


@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("header", [[], [["id", "text", "number", "label"]]])
def test_no_cell_is_read_from_a_shifted_row(saved, slip, separator, header):
    bad = [0, 11, 29]
    rows = [SLIPS[slip](row) if n in bad else row for n, row in enumerate(ID_ROWS)]
    path = saved(as_csv(header + rows, delimiter=separator))
    good = [[row[1], row[3]] for n, row in enumerate(ID_ROWS) if n not in bad]
    named = ".*".join(rf"line {n + 1 + len(header)}\b" for n in bad)
    with pytest.warns(SamestepWarning, match=named):
        assert pairs(path, source_column=2, target_column=4) == good
    with pytest.warns(SamestepWarning, match=named):
        assert labelled(path, text_column=2, label_column=4) == [row[::-1] for row in good]
    with pytest.warns(SamestepWarning, match=named):
        assert [one.text for one in read_column(path, 2)] == [text for text, _ in good]


@pytest.mark.parametrize("with_note", [10, 20])
def test_a_last_column_that_many_rows_lack_is_optional(saved, with_note):
    rows = [row[1::2] + ["a note"] * (n < with_note) for n, row in enumerate(ID_ROWS)]
    assert pairs(saved(as_csv(rows, delimiter="\t"))) == [row[:2] for row in rows]


def test_a_header_decides_when_most_texts_have_commas_without_quotes(saved):
    path = saved("label,text\na,one, two\nb,three, four\na,five\nb,six, seven\n")
    with pytest.warns(SamestepWarning, match=r"line 2, line 3, line 5 \(more cells"):
        assert labelled(path) == [["a", "five"]]


def test_a_stray_tab_in_the_header_is_refused(saved):
    with pytest.raises(InputError, match="line 1: the header has an empty name"):
        read_pairs(saved("source\t\ttarget\n" + PLAIN_PAIRS))


def test_spellings_of_a_label_are_merged_aloud(saved):
    with pytest.warns(SamestepWarning, match="'Sport' as 'sport'"):
        assert read_labelled(saved(CLEAN + "Sport,a draw\n")).labels[-1] == "sport"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("category,text\n", {}, "no rows below"),
        ("one\ntwo\n", {}, "only one column"),
        (CLEAN, {"text_column": "body"}, "no column 'body'.*1 'category', 2 'text'"),
        (CLEAN, {"text_column": 0}, "no column 0"),
        (CLEAN, {"text_column": 1, "label_column": 1}, "both column 1"),
        ("label,class,text\na,b,c d\n", {}, "columns 1 and 2 could each be the label"),
        ("label,q,a\nx,why so,just so\n", {}, "columns 2 and 3 could each be the text"),
        ('label,text\na,"open\nb,next\nc,last\n', {}, "line 2: a cell opens with a quote"),
        ('label,text\na,"open\nb,next\nc,"last"\n', {}, "line 2: a cell opens with a quote"),
        ('label,text\na,"a \\"b\\" c"\nb,"d "e" f"\n', {}, "near line 3: it is not clear"),
        ("label,text\na,\n", {}, "nothing that can be used: line 2"),
        ("a," * 2000, {}, "limit is 1000"),
    ],
)
def test_refusals_name_the_cause(saved, content, options, message):
    with pytest.raises(InputError, match=message):
        read_labelled(saved(content), **options)


def test_limits(saved, monkeypatch):
    monkeypatch.setattr(rows, "MAX_CELL_CHARACTERS", 25)
    with pytest.raises(InputError, match="line 6: a cell is over the limit"):
        read_labelled(saved(CLEAN))
    monkeypatch.setattr(contents, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_labelled(saved(CLEAN))


cell = st.text("ab é你,;|\\\"'\n", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(cell, min_size=1, max_size=8), st.sampled_from(",;\t|"), st.sampled_from(UNICODE))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator, encoding):
    # As with a tab, a | and a line break in one cell look like two rows with stray quote marks.
    texts = [
        text.replace("|", "/") if separator == "|" and "\n" in text else text for text in texts
    ]
    rows = [["xy"[number % 2], text] for number, text in enumerate(texts)]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(as_csv([["label", "text"], *rows], delimiter=separator).encode(encoding))
    assert labelled(path) == rows


FILES = {
    "news/体育/1.txt": "一场比赛".encode("gb18030"),
    "news/tech/deep/2.TXT": b"caf\xe9\r\nchips",
    "news/tech/empty.txt": b" ",
    "news/tech/._2.txt": b"\0\5",
    "news/README.txt": b"about",
    "__MACOSX/news/tech/2.txt": b"\0\5",
}


@pytest.mark.parametrize("zipped", [False, True])
@guesses
def test_class_folders(tmp_path, zipped):
    path = tmp_path / "all.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
        if not zipped:
            archive.extractall(path := tmp_path / "all")
    with pytest.warns(SamestepWarning, match=r"README.txt \(not in a class.*empty.txt \(empty"):
        assert labelled(path) == [["tech", "café\nchips"], ["体育", "一场比赛"]]


def test_folders_without_classes_are_refused(tmp_path):
    (tmp_path / "1.txt").write_text("a")
    with pytest.raises(InputError, match="no class folders"):
        read_labelled(tmp_path)
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4")
    with pytest.raises(InputError, match="not a whole zip"):
        read_labelled(tmp_path / "cut.zip")


def test_csv_spectrum(shared_data):
    files = sorted((shared_data / "csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 12
    for path in files:
        if path.stem != "location_coordinates":  # its two files disagree
            header, *rows = tables.read_table(path).rows
            expected = json.loads((path.parents[1] / f"json/{path.stem}.json").read_bytes())
            assert [dict(zip(header.cells, row.cells, strict=True)) for row in rows] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
@guesses
def test_tatoeba(saved, encoding, shared_data):
    text = (shared_data / "tatoeba/cmn.txt").read_text("utf-8-sig")
    expected = [[c.strip() for c in line.split("\t")[:2]] for line in text.split("\n") if line]
    assert len(expected) == 29155
    assert pairs(saved(text, encoding)) == [[c.replace("\xa0", " ") for c in p] for p in expected]


@guesses
def test_bbc_as_a_table_and_as_folders(shared_data):
    table, folders = (
        labelled(shared_data / "bbc" / n) for n in ("bbc-text.csv", "bbc-fulltext.zip")
    )
    assert len(table) == 2225
    assert sorted(table) == sorted([label, " ".join(text.split())] for label, text in folders)
