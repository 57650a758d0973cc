"""Each recipe, from a tiny run to answers over HTTP, against its own `predict`."""

import base64
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samestep import recipes
from samestep.formats import pictures
from samestep.recipes.export import export_run
from samestep.recipes.options import TrainingOptions
from samestep.recipes.run import Run

NUMBERS = dict(zip("一二三四五", ["one", "two", "three", "four", "five"], strict=True))
SENTENCES = ["一二。", "五四三 and ＡＢＣ", "?", "三", "<script>二</script>", "二一" * 30_000]
TINY = {
    "image": {"model": "cnn", "width": 4, "image_size": 16},
    "gan": {"width": 2, "image_size": 32},
    "text": {},
    "translate": {"units": 16, "max_length": 6},
}
PRECISIONS = [
    "float32",
    *(
        pytest.param(p, marks=pytest.mark.slow)
        for p in ("mixed_float16", "mixed_bfloat16", "float64")
    ),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    generator = np.random.default_rng(0)
    for number in range(8):
        path = (
            folder
            / "pictures"
            / ["<b>dark", "=亮"][number % 2]
            / f"{number}.{['jpg', 'png'][number // 4]}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(120, size=(20 + 9 * number, 40, 3)) + 130 * (number % 2)
        exif = Image.Exif()
        exif[0x0112] = number + 1
        Image.fromarray(pixels.astype(np.uint8)).save(path, exif=exif)
    pairs = [(a + b + "。", f"{NUMBERS[a]} {NUMBERS[b]}.") for a in NUMBERS for b in NUMBERS]
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    rows = "".join(f"{source},{NUMBERS[source[0]]}\n" for source, _ in pairs)
    (folder / "texts.csv").write_text(f"text,label\n{rows}", "utf-8")
    tables = {"text": folder / "texts.csv", "translate": folder / "pairs.tsv"}
    return {"image": folder / "pictures", "gan": folder / "pictures", **tables}


@pytest.fixture(scope="module")
def exported(data, tmp_path_factory):
    @functools.cache
    def train_and_export(recipe, precision):
        folder = tmp_path_factory.mktemp(recipe)
        options = TrainingOptions(
            data=data[recipe],
            out=folder / "run",
            devices=2,
            batch_size=8,
            steps=40 if recipe in ("text", "translate") else 6,
            learning_rate=0.03,
            precision=precision,
        )
        recipes.module(recipe, "recipe").train(options, **TINY[recipe])
        return Run.open(options.out), export_run(options.out, folder / "m")

    return train_and_export


def predict(run, inputs, **options):
    found = recipes.module(run.recipe, "recipe").predict(run, inputs, None, None, **options)
    return [prediction.values for prediction in found]


def served(serving, export, instances):
    """The answers for all the rows in one request, and for each in its own."""
    with serving(model_base_path=export.path.parent) as client:

        def ask(rows):
            return client.post("/v1/models/m:predict", json={"instances": rows})

        assert "from 1 to 1024 rows" in ask(instances[:1] * 1025).json()["error"]
        assert ask([instances]).status_code == 400
        together = ask(instances).json()["predictions"]
        return together + [ask([row]).json()["predictions"][0] for row in instances]


def assert_same_classes(answers, wanted):
    assert len({row["probability"] for row in wanted}) > 2
    for answer, row in zip(answers, 2 * wanted, strict=True):
        assert answer["label"] == row["label"]
        assert answer["probability"] == pytest.approx(row["probability"], abs=1e-4)
        assert (
            answer["probabilities"][answer["classes"].index(row["label"])] == answer["probability"]
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_image(exported, serving, data, precision):
    run, export = exported("image", precision)
    wanted = predict(run, [str(data["image"])])
    files = [{"b64": base64.b64encode(Path(row["input"]).read_bytes()).decode()} for row in wanted]
    assert_same_classes(served(serving, export, files), wanted)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_text(exported, serving, precision):
    run, export = exported("text", precision)
    wanted = predict(run, SENTENCES)
    assert_same_classes(served(serving, export, SENTENCES), wanted)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.slow
def test_translate(exported, serving, precision):
    run, export = exported("translate", precision)
    with pytest.warns(UserWarning, match="only their beginning was translated"):
        wanted = predict(run, SENTENCES)
    assert len({row["translation"] for row in wanted}) > 1
    for answer, row in zip(served(serving, export, SENTENCES), 2 * wanted, strict=True):
        assert answer["translation"] == row["translation"]
        assert answer["score"] == pytest.approx(row["score"], abs=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gan(exported, serving, tmp_path, precision):
    run, export = exported("gan", precision)
    written = predict(run, [], out=tmp_path, count=3, seed=7)
    wanted = [pictures.decode(Path(row["path"]).read_bytes()) for row in written]
    assert (wanted[0] != wanted[1]).any()
    answers = [
        pictures.decode(base64.b64decode(a["b64"])) for a in served(serving, export, [7, 8, 9])
    ]
    np.testing.assert_array_equal(answers, 2 * wanted)


@pytest.mark.slow
def test_the_official_grpc_client_gets_the_rest_answers(
    exported, serving, official_client, tmp_path
):
    exports = {recipe: exported(recipe, "float32")[1] for recipe in TINY}
    rows = {name: json.loads(export.request)["instances"] for name, export in exports.items()}
    rows |= {"text": SENTENCES, "translate": SENTENCES, "gan": [7, 8]}
    entries = [f"config {{ name: '{n}' base_path: '{e.path.parent}' }}" for n, e in exports.items()]
    (tmp_path / "config").write_text(f"model_config_list {{ {' '.join(entries)} }}")
    with serving(model_config_file=tmp_path / "config") as client:
        answers = json.loads(official_client(client, stdin=json.dumps(rows)))
        for name in TINY:
            reply = client.post(f"/v1/models/{name}:predict", json={"inputs": rows[name]})
            wanted = reply.json()["outputs"]
            wanted = {"image_bytes": wanted} if name == "gan" else wanted
            assert answers[name].keys() == wanted.keys()
            for key, values in wanted.items():
                is_float = np.array(values).dtype.kind == "f"
                assert answers[name][key] == (np.float32(values).tolist() if is_float else values)


STRANGER = """
import base64, json, sys
sys.modules["samestep"] = None
import tensorflow as tf
for path in sys.argv[1:]:
    model = tf.saved_model.load(path)
    function = model.signatures["serving_default"]
    ((name, spec),) = function.structured_input_signature[1].items()
    (row,) = json.load(open(path + "/assets.extra/request.json", "rb"))["instances"]
    row = base64.b64decode(row["b64"]) if isinstance(row, dict) else row
    outputs = function(**{name: tf.constant([row], spec.dtype)})
    print(json.dumps({key: value.dtype.name for key, value in outputs.items()}))
"""


@pytest.mark.slow
def test_exports_load_where_samestep_cannot_be_imported(exported, tmp_path):
    moved = [shutil.copytree(exported(r, "float32")[1].path, tmp_path / r) for r in TINY]
    printed = subprocess.check_output([sys.executable, "-c", STRANGER, *moved], text=True)
    classes = {"label": "string", "classes": "string"}
    classes |= {"probability": "float32", "probabilities": "float32"}
    assert [json.loads(line) for line in printed.splitlines()] == [
        classes,
        {"image_bytes": "string"},
        classes,
        {"translation": "string", "score": "float32"},
    ]


@pytest.mark.slow
def test_the_command(exported, tmp_path):
    run, _ = exported("text", "float32")
    command = [sys.executable, "-m", "samestep", "export", run.path, tmp_path / "news"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("http://localhost:8501/v1/models/news:predict\n")
    assert (tmp_path / "news/1/saved_model.pb").exists()
