import csv
import gzip
import io
import json

import keras
import numpy as np
import pytest
from commands import as_json, drift_of, samestep
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from samestep import InputError, Tokenizer
from samestep.recipes.options import TrainingOptions
from samestep.recipes.text import models, recipe

TOPICS = {"体育": "球赛跑队胜", "=money": "钱股市银税", "weather": "雨雪风晴冷"}


def rows(count, seed=0):
    """Chinese without spaces: a few characters of the topic among common ones."""
    random = np.random.default_rng(seed)
    for number in range(count):
        label = list(TOPICS)[number % 3]
        characters = [
            *random.choice(list(TOPICS[label]), 3),
            *random.choice(list("的了是在我有"), 6),
        ]
        yield label, "".join(random.permutation(characters)[: 7 + number % 3]) + "，好。"


def table(path, found, header=("label", "text"), encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *found])
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return table(tmp_path_factory.mktemp("data") / "news.csv", rows(90))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    samestep("train", "text", data, "--out", out, "--devices", 2)
    return out


def test_it_learns_chinese_and_agrees_with_plain_keras_and_scikit_learn(run, tmp_path):
    labels, texts = zip(*rows(30, seed=1), strict=True)
    said = as_json("predict", run, *texts)
    classes = json.loads((run / "run.json").read_text())["job"]["settings"]["classes"]
    ids = Tokenizer.load(run / "tokenizer.json").encode(texts, length=50)
    probabilities = np.asarray(keras.ops.softmax(keras.saving.load_model(run / "model.keras")(ids)))
    assert [row["input"] for row in said] == list(texts)
    assert [row["label"] for row in said] == [classes[i] for i in probabilities.argmax(1)]
    np.testing.assert_allclose([r["probability"] for r in said], probabilities.max(1), atol=1e-6)

    figures = as_json("evaluate", run, table(tmp_path / "new.csv", rows(30, seed=1)))
    assert figures["accuracy"] == metrics.accuracy_score(labels, [r["label"] for r in said]) > 0.9
    assert figures["loss"] == pytest.approx(metrics.log_loss(labels, probabilities), abs=1e-5)


@pytest.mark.parametrize(
    "saved", [{"encoding": "utf-16", "delimiter": "\t"}, {"encoding": "gb18030", "delimiter": ";"}]
)
def test_a_table_saved_by_a_spreadsheet_gives_the_same_figures(run, data, tmp_path, saved):
    again = table(tmp_path / "again.csv", [*rows(90), ("", "")], **saved)
    named = "--encoding", saved["encoding"]
    assert as_json("evaluate", run, again, *named) == as_json("evaluate", run, data)


def test_predict_reads_files_folders_tables_and_standard_input(run, tmp_path):
    (tmp_path / "box").mkdir()
    (file := tmp_path / "box" / "a.txt").write_text("球赛\r\n跑队", encoding="utf-16")
    unlabelled = table(tmp_path / "t.csv", [(1, "雨雪"), (2, "=钱股")], header=("id", "text"))
    said = as_json("predict", run, file, file.parent, unlabelled)
    assert [(row["input"], row["label"]) for row in said] == [
        *[(str(file), "体育")] * 2,
        ("雨雪", "weather"),
        ("=钱股", "=money"),
    ]
    piped = samestep("predict", run, stdin="\ufeff=钱股\r\n\r\n".encode()).stdout
    assert piped.split()[:2] == ["'=钱股", "'=money"]


def test_predict_writes_csv_with_the_ids_and_no_formula(run, tmp_path):
    ids, texts = ["007", "-5", "=1+1"], ['雨雪, "风"\n晴', "=钱股", "球赛"]
    lines = (json.dumps({"review_id": a, "text": b}) for a, b in zip(ids, texts, strict=True))
    (path := tmp_path / "new.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    printed = samestep("predict", run, path, "--format", "csv").stdout
    header, *found = csv.reader(io.StringIO(printed))
    assert header == ["review_id", "input", "label", "probability"]
    assert [row[:3] for row in found] == [
        ["007", texts[0], "weather"],
        ["-5", "'=钱股", "'=money"],
        ["'=1+1", "球赛", "体育"],
    ]
    said = as_json("predict", run, path)
    assert [row["review_id"] for row in said] == ids
    assert [row["probability"] for row in said] == [float(row[3]) for row in found]


def test_copies_stay_on_one_side_of_the_split(tmp_path):
    found = [(label, f"Item {text}") for label, text in rows(30)]
    copied = table(
        tmp_path / "d.csv", [*found, *((a, b.upper().replace(" ", "  ")) for a, b in found)]
    )
    _, data, held_out = recipe.read(TrainingOptions(copied, tmp_path), {})
    assert (len(data.texts), len(held_out.texts)) == (48, 12)
    assert not {t[-9:].strip() for t in data.texts} & {t[-9:].strip() for t in held_out.texts}


def test_class_folders_train_and_rows_in_both_splits_are_counted(tmp_path):
    for number, (label, words) in enumerate(rows(3)):
        (tmp_path / "news" / label).mkdir(parents=True)
        (tmp_path / "news" / label / f"{number}.txt").write_text(words, encoding="utf-8")
    validation = table(tmp_path / "v.csv", [*rows(2), *rows(4, seed=1)])
    flags = "--out", tmp_path / "run", "--validation", validation, "--steps", 1
    done = samestep("train", "text", tmp_path / "news", *flags, "--quiet", "--format", "json")
    assert (json.loads(done.stdout)["in_both_splits"], done.stderr) == (2, "")


def test_another_job_leaves_the_tokenizer_as_it_was(run, tmp_path):
    before = (run / "tokenizer.json").read_bytes()
    with pytest.raises(InputError, match="training data has changed"):
        samestep(
            "train", "text", table(tmp_path / "d.csv", [("a", "x"), ("b", "y")] * 2), "--out", run
        )
    assert (run / "tokenizer.json").read_bytes() == before


@pytest.mark.parametrize("model", ["bag", "cnn"])
@pytest.mark.slow
def test_the_same_step_on_four_devices_and_across_a_pause(data, tmp_path, model):
    assert drift_of("text", data, tmp_path, "--model", model, "--batch-size", 14) <= 1e-9


def test_the_bag_is_tf_idf_as_scikit_learn_weighs_it():
    ids = np.random.default_rng(0).integers(1, 19, (12, 9))
    counts = np.stack([np.bincount(row, minlength=20) for row in ids])
    expected = normalize(np.sqrt(counts) * TfidfTransformer().fit(counts).idf_)
    model = models.bag(models.inverse_document_frequency(ids.tolist(), 20), 2)
    features = keras.Model(model.input, model.layers[-1].input)
    padded_and_unknown = np.pad(np.pad(ids, [(0, 0), (0, 3)]), [(0, 0), (1, 0)], constant_values=19)
    np.testing.assert_allclose(features(padded_and_unknown), expected, atol=1e-6)


def test_the_cnn_reads_order_and_not_padding():
    model, ids = models.cnn(9, 2), np.array([[1, 2, 3], [3, 2, 1]])
    np.testing.assert_allclose(model(np.pad(ids, [(0, 0), (0, 7)])), model(ids), atol=1e-6)
    assert np.abs(model(ids)[0] - model(ids)[1]).max() > 1e-5


def test_bad_input_is_explained(run, tmp_path):
    def train(found, *flags):
        samestep(
            "train", "text", table(tmp_path / "d.csv", found), "--out", tmp_path / "run", *flags
        )

    with pytest.raises(InputError, match="has only the class 'a'"):
        train([("a", "one"), ("a", "two")])
    with pytest.raises(InputError, match="have no words"):
        train([("a", "?"), ("b", "!")] * 2)
    with pytest.raises(InputError, match=r"300 classes in 300 rows.*--label-column"):
        train([(f"n{i}", "words") for i in range(300)])
    with pytest.raises(InputError, match="5 classes in 5 rows"):
        train([(letter, "words") for letter in "abcde"])
    for name in "my data.xlsx", "新闻.parquet", "new.csv.gz", "a.pdf", tmp_path / "new", __file__:
        with pytest.raises(InputError, match=r"Cannot read|no such file|does not say what kind"):
            samestep("predict", run, name)
    with pytest.raises(InputError, match=r"Cannot read nwes\.csv"):
        samestep("predict", run, "nwes.csv")
    with pytest.raises(InputError, match="Give texts in quotes"):
        samestep("predict", run)
    with pytest.raises(InputError, match="--count does not apply to a run of `train text`"):
        samestep("predict", run, "words", "--count", 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_bbc_news_reaches_97_percent(shared_data, tmp_path):
    figures = recipe.train(TrainingOptions(shared_data / "bbc" / "bbc-text.csv", tmp_path))
    assert figures["accuracy"] >= 0.97
    assert figures["in_both_splits"] == 0
