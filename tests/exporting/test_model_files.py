"""`export`, `evaluate`, `predict` and `serve` on models that no recipe made."""

import csv
import io
import json
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import keras
import numpy as np
import pytest
import tensorflow as tf
from commands import as_json, samestep

from samestep.compat import keras_files
from samestep.errors import InputError, SamestepWarning
from samestep.exporting import definitions
from samestep.exporting.keras_model import export

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
Y = np.array([0, 1, 1, 0, 1, 0])
SCRIPT = """
import sys
import numpy as np
{imports}

open("ran.log", "a").close()
POWER = 2

def squash(x):
    return x / (1 + x**POWER)

class Scale(keras.layers.Layer):
    def __init__(self, by, **kwargs):
        super().__init__(**kwargs)
        self.by = by
    def call(self, x):
        return squash(x) * self.by
    def get_config(self):
        return dict(super().get_config(), by=self.by)

with np.load("data.npz") as stored:
    data = dict(stored)
model = keras.Sequential([keras.Input((3,)), Scale(3.0), keras.layers.Dense(2, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.evaluate(data["x"], data["y"], verbose=0)
model.save({file!r})
np.save("expected.npy", model(data["x"]))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("data.npz", x=X, y=Y)
    yield
    for name in "train", "my_layers":
        sys.modules.pop(name, None)


@pytest.fixture(params=["keras", "tf_keras"])
def either(request):
    return pytest.importorskip(request.param)


def exported(*flags, **inputs):
    """What the export answers when TensorFlow alone loads it."""
    path = samestep("export", *flags, "served", "--quiet").stdout.strip()
    signature = tf.saved_model.load(path).signatures["serving_default"]
    names = list(signature.structured_input_signature[1])
    (output,) = signature(**(inputs or {names[0]: X})).values()
    return output.numpy()


def small(keras, *more):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), *more])


@pytest.mark.parametrize("file", ["best.keras", "best.h5"])
def test_a_scripts_custom_layer_is_exported_without_running_the_script(either, file):
    source = SCRIPT.format(imports=f"import {either.__name__} as keras", file=file)
    Path("train.py").write_text(source)
    runpy.run_path("train.py", run_name="__main__")
    Path("ran.log").unlink()
    Path("train.py").write_text(source.replace("import tf_keras as keras", "import keras"))
    with pytest.raises(InputError, match=r"uses `Scale`.*--module train\.py"):
        exported(file)
    expected = np.load("expected.npy")
    np.testing.assert_allclose(exported(file, "--module", "train.py"), expected, atol=1e-6)
    figures = as_json("evaluate", file, "data.npz", "--module", "train")
    assert figures["loss"] == pytest.approx(-np.log(expected[range(6), Y]).mean(), abs=1e-5)
    assert figures["accuracy"] == pytest.approx((expected.argmax(1) == Y).mean())
    assert not Path("ran.log").exists()


@pytest.mark.parametrize(
    "lines",
    [
        "BY = float(sys.argv[1])",
        "BY = np.random.rand()",
        "BY = 1\nfor _ in range(3):\n    BY *= 2",
        "BY = [1]\nBY[0] = 2",
        "BY = []\nBY.append(2)",
        "BY = 1\ndef tune():\n    global BY\n    BY = 2\ntune()",
    ],
)
def test_a_value_that_the_script_computes_is_never_guessed(lines):
    Path("train.py").write_text(
        f"import sys, numpy as np\n{lines}\ndef scale(x):\n    return x * BY\nprint('training')"
    )
    with pytest.raises(InputError, match=r"uses `BY`, which line \d computes or changes"):
        definitions.custom_objects("train.py", {"scale"})


def test_an_ordinary_module_is_imported_whole_and_gives_only_its_own_code():
    Path("my_layers.py").write_text(
        "from os import system\nimport json\nBY = json.loads('3')\ndef scale(x):\n"
        "    return x * BY\nif __name__ == '__main__':\n    raise SystemExit"
    )
    for module in "my_layers.py", "my_layers":
        found = definitions.custom_objects(module, {"scale", "system", "json"})
        assert (list(found), found["scale"](2)) == (["scale"], 6)
    with pytest.raises(InputError, match="--module absent cannot be loaded"):
        definitions.custom_objects("absent", set())


@pytest.mark.parametrize("file", ["a.keras", "a.h5"])
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_stored_code_is_not_run(either, file):
    small(either, either.layers.Lambda(lambda x: (open("ran", "w").close(), x)[1])).save(file)
    Path("ran").unlink(missing_ok=True)
    with pytest.raises(InputError, match="stored code is never run"):
        exported(file)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "layer",
    [
        {"module": "my_layers", "class_name": "A", "registered_name": "A", "config": {}},
        {"class_name": "TFOpLambda", "config": {"name": "w", "function": "io.write_file"}},
    ],
)
def test_a_keras_2_file_imports_and_calls_nothing_that_it_names(layer):
    small(pytest.importorskip("tf_keras")).save("a.keras")
    Path("my_layers.py").write_text("open('ran', 'w').close()")
    sys.path.insert(0, ".")
    with zipfile.ZipFile("a.keras") as old, zipfile.ZipFile("b.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"].append(layer)
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(InputError, match=r"uses `A`|calls io\.write_file"):
        exported("b.keras")
    assert not Path("ran").exists()


def test_keras_2_with_operations_lookups_and_an_rnn():
    keras = pytest.importorskip("tf_keras")
    words = keras.Input((2,), dtype="string", name="words")
    ids = keras.layers.StringLookup(vocabulary=["a", "b"])(words)
    states = keras.layers.GRU(2)(keras.layers.Embedding(3, 2)(ids))
    model = keras.Model(words, tf.concat([tf.nn.relu(states)[:, :1] * 2, tf.exp(states)], 1))
    model.save("a.keras")
    rows = tf.constant([["a", "b"], ["?", "a"]])
    np.testing.assert_allclose(exported("a.keras", words=rows), model(rows), atol=1e-6)


@pytest.mark.parametrize("file", ["a.keras", "a.h5"])
def test_tensorflows_own_activations_need_no_module(file):
    model = small(keras, *map(keras.layers.Activation, [tf.nn.leaky_relu, tf.nn.softmax]))
    model.save(file)
    np.testing.assert_allclose(exported(file), model(X), atol=1e-6)


def test_a_subclassed_model(either):
    Path("my_layers.py").write_text(
        f"import {either.__name__} as keras\nclass Net(keras.Model):\n"
        "    def __init__(self, units=1):\n        super().__init__()\n"
        "        self.dense = keras.layers.Dense(units)\n"
        "    def call(self, x):\n        return self.dense(x)\n"
        "UNITS = 2\nif __name__ == '__main__':\n    Net(UNITS)\n"
    )
    model = runpy.run_path("my_layers.py")["Net"](2)
    expected = model(X)
    model.save("a.keras")
    for more in [], ["--example", "data.npz"]:
        got = exported("a.keras", "--module", "my_layers", *more)
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_live_model_reloads_as_an_export_would_load_it():
    class Gate(keras.layers.Layer):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def call(self, x):
            return x * self.by

    def cube(x):
        return x**3

    model = small(keras, Gate(3.0), *map(keras.layers.Activation, [cube, tf.nn.softmax]))
    model.save("a.keras")
    np.testing.assert_array_equal(keras_files.reload(model, Path("a.keras"))(X), model(X))
    assert "from_config" not in vars(Gate)


def test_arguments_that_keras_did_not_save_are_never_guessed():
    Path("my_layers.py").write_text(
        "import keras\nclass Net(keras.Model):\n"
        "    def __init__(self, by=1.0):\n        super().__init__()\n        self.by = by\n"
        "    def call(self, x):\n        return x * self.by\n"
        "def make(by):\n    return Net(by)\n"
    )
    model = runpy.run_path("my_layers.py")["make"](3.0)
    model(X)
    model.save("a.keras")
    with pytest.raises(InputError, match="did not save the arguments of `Net`"):
        exported("a.keras", "--module", "my_layers")


def test_ragged_and_sparse_inputs_take_dense_rows_or_are_refused(either):
    x = either.Input((3,), sparse=True, name="x")
    model = either.Model(x, either.layers.Dense(2)(x))
    model.save("a.keras")
    np.testing.assert_allclose(exported("a.keras"), X @ model.get_weights()[0], atol=1e-6)

    ids = either.Input((None,), dtype="int32", sparse=True, name="ids")
    with pytest.raises(InputError, match="sparse tensor of int32"):
        export(either.Model(ids, either.layers.CategoryEncoding(4)(ids)), "served")

    ids = either.Input((None,), dtype="int32", ragged=True, name="ids")
    model = either.Model(ids, either.layers.Embedding(4, 2)(ids))
    with pytest.raises(InputError, match="outputs is ragged or sparse"):
        export(model, "served")
    with pytest.raises(InputError, match="`example` is ragged or sparse"):
        export(model, "served", example=tf.ragged.constant([[1], [2, 3]]))
    path = export(model, "served", postprocess=lambda y: tf.reduce_sum(y, 1)).path
    said = tf.saved_model.load(str(path)).signatures["serving_default"](ids=tf.constant([[0, 3]]))
    np.testing.assert_allclose(said["outputs"][0], model.get_weights()[0][[0, 3]].sum(0), atol=1e-6)


def test_a_scripts_run_folder_is_evaluated_and_predicts_on_a_table():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 1, "job": {"command": ["train.py"]}}')
    for words in ["export", "run", "m"], ["evaluate", "run", "data.npz"], ["predict", "run", "a"]:
        with pytest.raises(InputError, match="run holds no saved model"):
            samestep(*words)
    model = small(keras, keras.layers.Softmax())
    model.compile("sgd", "categorical_crossentropy")
    model.save("run/model.keras")
    expected = np.asarray(model(X))
    rows = [[f"00{n}", *X[n].tolist(), Y[n]] for n in range(6)]
    lines = (";".join(map(str, row)).replace(".", ",") for row in [["id", *"abcy"], *rows])
    Path("new.csv").write_text("\n".join(lines))

    loss = -np.log(expected[range(6), Y]).mean()
    with pytest.warns(SamestepWarning, match="in their order: 'a', 'b', 'c'"):
        assert as_json("evaluate", "run", "new.csv") == pytest.approx({"loss": loss, "examples": 6})
        printed = samestep("predict", "run", "new.csv", "--format", "csv").stdout
    header, *said = csv.reader(io.StringIO(printed))
    assert (header, said[5][0]) == (["id", "outputs_0", "outputs_1"], "005")
    np.testing.assert_allclose(np.float64(said)[:, 1:], expected, atol=1e-6)
    said = as_json("predict", "run", "new.csv", "--columns", "c,b,a")
    np.testing.assert_allclose([row["outputs"] for row in said], model(X[:, ::-1]), atol=1e-6)

    np.savez("pickled.npz", x=np.array([{}], object))
    np.save("wide.npy", np.zeros((2, 4)))
    Path("words.csv").write_text("0,1,2\n1,2,3\n4,five,6\n")
    Path("total.csv").write_text("id,a,b,c\n1,1,2,3\nTotal,1,2,3\n")
    Path("marks.csv").write_text("1,5;2;3\n1.200;2;3\n")
    Path("four.csv").write_text("a,b,c,d\n1,2,3,4\n")
    for name, message in {
        "pickled.npz": "pickled Python objects",
        "wide.npy": r"shape \(2, 4\) for input",
        "words.csv": "line 3: 'five' in column 2",
        "total.csv": "line 3, sums up",
        "marks.csv": "line 2: '1.200'",
        "four.csv": r"takes 3 value.*gives 4.*--columns",
        "cat.jpg": "as the model gets them",
    }.items():
        with pytest.raises(InputError, match=message):
            samestep("predict", "run", name)


def test_named_inputs_and_outputs_are_matched_with_columns():
    colour, size = keras.Input((1,), dtype="string", name="colour"), keras.Input((1,), name="size")
    number = keras.ops.cast(keras.layers.StringLookup(vocabulary=["red"])(colour), "float32")
    model = keras.Model([colour, size], {"sum": number + size, "twice": 2 * size})
    model.compile("sgd", {"sum": "mse", "twice": "mae"})
    model.save("a.keras")
    Path("a.csv").write_text("twice,size,colour,sum\n4,2,red,5\n7,3,blue,3\n")
    assert as_json("predict", "a.keras", "a.csv") == [
        {"sum": 3, "twice": 4},
        {"sum": 3, "twice": 6},
    ]
    assert as_json("evaluate", "a.keras", "a.csv")["loss"] == 2 + 0.5


def test_a_model_of_strings_takes_texts_and_a_regression_its_loss_from_h5():
    counts = keras.layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    keras.Sequential([keras.Input((1,), dtype="string"), counts]).save("a.keras")
    assert as_json("predict", "a.keras", "b a b") == [{"outputs": [0, 1, 2]}]
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    model.save("a.h5")
    errors = np.asarray(model(X))[:, 0] - Y
    assert as_json("evaluate", "a.h5", "data.npz")["loss"] == pytest.approx((errors**2).mean())


def test_what_is_no_model_is_explained():
    small(keras).save_weights("a.weights.h5")
    Path("cut.keras").write_bytes(b"PK\3\4")
    Path("1").mkdir()
    Path("1/saved_model.pb").touch()
    for name, message in {
        "a.weights.h5": "holds weights, but not",
        "cut.keras": "is damaged",
        "data.npz": "not a run folder, a .keras file",
        "1": "already exported",
    }.items():
        with pytest.raises(InputError, match=message):
            exported(name)


@pytest.mark.slow
@pytest.mark.parametrize("legacy", ["0", "1"])
def test_a_file_is_served_in_one_step_with_no_log_of_tensorflows(legacy):
    source = SCRIPT.format(imports="from tensorflow import keras", file="my model.keras")
    Path("train.py").write_text(source)
    plain = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    subprocess.run(
        [sys.executable, "train.py"], env=plain | {"TF_USE_LEGACY_KERAS": legacy}, check=True
    )
    command = [sys.executable, "-m", "samestep", "serve", "my model.keras", "--module", "train.py"]
    with subprocess.Popen(
        [*command, "--rest_api_port=0"], stderr=subprocess.PIPE, text=True, env=plain
    ) as server:
        try:
            assert server.stderr.readline() == "my-model: version 1 is available\n"
            url = re.fullmatch(r"serving at (\S+)\n", server.stderr.readline())[1]
            body = {"instances": X.tolist()}
            reply = httpx.post(f"{url}v1/models/my-model:predict", json=body, trust_env=False)
        finally:
            server.terminate()
    np.testing.assert_allclose(reply.json()["predictions"], np.load("expected.npy"), atol=1e-6)
