"""The first call of each function is compared with one device, and `run` says what it did."""

import json
import textwrap

import forked_scripts
import numpy as np
import planted_faults
import pytest

slow = pytest.mark.slow
START = """\
import json
import keras, numpy as np, tensorflow as tf
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
keras.utils.set_random_seed(0)
X = np.random.normal(size=(14, 3))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *words):
        environment = {"SAMESTEP_VERIFY": "1", "TMPDIR": str(tmp_path)}
        return forked_scripts.run(tmp_path, script, *words, environment=environment)

    return run


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return forked_scripts.run(tmp_path_factory.mktemp("plain"), planted_faults.SCRIPT).result


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("rule_of_Cumsum", "Cumsum"),
        pytest.param("tanh_is_read_as_sigmoid", None, marks=slow),
        pytest.param("noise_has_a_wrong_offset", None, marks=slow),
    ],
)
def test_a_fault_of_ours_is_named_and_leaves_the_right_weights(tmp_path, plain, name, operation):
    warned, is_right, ended = planted_faults.trial(tmp_path, name, plain)
    assert (warned, is_right) == (True, True), ended.stderr
    assert "0 training steps were spread over 3 devices, and 3 were not" in ended.said
    assert "1 of 1 function checked against one device, and 1 differed" in ended.said
    if operation:
        lines = planted_faults.planted(name).splitlines()
        line = 1 + next(i for i, text in enumerate(lines) if "tf.cumsum" in text)
        assert f"train.py:{line}: " in ended.said
        assert f"the first operation that differs is {operation}" in ended.said
    (report,) = tmp_path.glob("samestep-fault-*.json")
    assert set(json.loads(report.read_text())) >= {"reason", "layout", "plan", "versions"}


@slow
def test_a_healthy_step_is_left_alone(tmp_path, plain):
    warned, is_right, ended = planted_faults.trial(tmp_path, None, plain)
    assert (warned, is_right) == (False, True), ended.stderr
    assert "1 of 1 function checked against one device." in ended.said


LONG_SUMS = """\
import numpy as np, tensorflow as tf
gamma = tf.Variable([1.0, 1.0])
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        y = tf.compat.v1.nn.fused_batch_norm(tf.nn.relu(x), gamma, tf.zeros(2))[0]
        loss = tf.reduce_mean(y[:, 0, 0] ** 2)
    gamma.assign_sub(0.1 * tape.gradient(loss, gamma))
    return y[:, 0, 0]
step(np.random.default_rng(0).normal(-1, 1, (8, 256, 256, 2)).astype("float32"))
"""


def test_the_rounding_of_a_batch_norms_long_sums_is_no_fault(run):
    said = run(LONG_SUMS, "run", "--devices", 2, "train.py").said
    assert "1 training steps were spread" in said
    assert "1 of 1 function checked against one device." in said


EFFECTS = (
    START
    + """
w, calls = tf.Variable(np.ones((3, 1))), []
rows = iter(tf.data.Dataset.from_tensor_slices(X).shuffle(14).repeat().batch(7))
def descend(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((x @ w + tf.random.normal([7, 1], dtype=w.dtype)) ** 2)
    w.assign_sub(0.1 * tape.gradient(loss, w))
@tf.function
def from_iterator(rows):
    tf.print("a step", output_stream="file://printed")
    descend(next(rows))
@tf.function
def with_python(x):
    tf.py_function(lambda: calls.append(1), [], [])
    descend(x)
for _ in range(3):
    from_iterator(rows)
    with_python(next(rows))
print(json.dumps([len(calls), *w.numpy().ravel(), *next(rows).numpy().ravel()]))
"""
)


def test_the_check_leaves_no_trace_and_names_what_it_could_not_check(run, tmp_path):
    ours = run(EFFECTS, "run", "--devices", 3, "train.py")
    assert (tmp_path / "printed").read_text() == "a step\n" * 3
    assert "was not checked, because it calls Python" in ours.said
    assert "1 of 2 functions checked against one device." in ours.said
    np.testing.assert_allclose(ours.result, run(EFFECTS).result, rtol=1e-9)


@slow
def test_a_large_batch_is_checked_on_a_few_rows(run):
    script = START + textwrap.dedent("""
    from samestep.runtime.checking import whole
    rows, call = [], whole.Whole.__call__
    whole.Whole.__call__ = lambda self, inputs: rows.append(len(inputs[0])) or call(self, inputs)
    wide = keras.layers.Dense(4096, "tanh")
    model = keras.Sequential([keras.Input((3,)), wide, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.normal(size=(4096, 3))
    loss = model.fit(x, x[:, :1], batch_size=4096, epochs=2, verbose=0).history["loss"]
    print(json.dumps([max(rows, default=0), *loss]))
    """)
    ours = run(script, "run", "--devices", 2, "train.py")
    assert (ours.result[0], "1 of 1 function checked" in ours.said) == (33, True)
    np.testing.assert_allclose(ours.result[1:], run(script).result[1:], rtol=1e-6)


MOSTLY_WHOLE = (
    START
    + """
import samestep
w, v = tf.Variable(np.ones((3, 64))), tf.Variable(np.ones((64, 1)))
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.sort(x @ w, axis=0) @ v)
    w.assign_sub(tape.gradient(loss, w))
for _ in range(4):
    step(X[:2])
print(repr(samestep.status()))
"""
)


def test_it_explains_each_function_and_names_idle_devices(run, tmp_path):
    ended = run(
        MOSTLY_WHOLE, "run", "--devices", 3, "--explain", "--profile", "--out", "run", "train.py"
    )
    assert "Device 2 stayed idle. 1 of 1 function checked" in ended.stderr.splitlines()[-1]
    assert "train.py:16: training, 4 calls, batches of up to 2 rows" in ended.stderr
    assert "train.py:13: a gather (1 KiB), because" in ended.stderr
    assert "A step takes" in ended.stderr
    assert ended.stdout.splitlines()[0] in ended.stderr
    (account,) = json.loads((tmp_path / "run/explain.json").read_text())
    assert (account["check"], account["variable_bytes"]) == ("the same", 8 * (3 * 64 + 64))
    assert "a gather" in (tmp_path / "run/report.html").read_text()


@slow
def test_the_memory_estimate_is_near_the_activations(run, tmp_path):
    script = """\
import keras, numpy as np
layers = [keras.layers.Dense(32), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((2,)), *layers])
model.compile("sgd", "mse")
model.fit(np.ones((1040, 2)), np.ones(1040), batch_size=1024, verbose=0)
"""
    run(script, "run", "--devices", 2, "--out", "run", "train.py")
    for account in json.loads((tmp_path / "run/explain.json").read_text()):
        one_layer = account["batch"] // 2 * 32 * 4
        assert 2 * one_layer <= account["activation_bytes"][1] <= 12 * one_layer


@slow
def test_quiet_and_no_verify(run):
    ended = run(MOSTLY_WHOLE, "run", "--quiet", "--no-verify", "train.py")
    assert not ended.said
    assert "It was not checked, because the check is turned off." in ended.stdout


@pytest.mark.parametrize(("rows", "warns"), [(13, False), pytest.param(1, True, marks=slow)])
def test_only_batches_that_all_have_one_row_get_a_warning(run, rows, warns):
    script = f"""\
        w = tf.Variable(np.ones((3, 3)))
        @tf.function(autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ w) ** 2)
            w.assign_sub(tape.gradient(loss, w))
        for start in range(0, 14, {rows}):
            step(X[start : start + {rows}])
    """
    ended = run(START + textwrap.dedent(script), "run", "--devices", 2, "train.py")
    assert ended.code == 0
    assert ("its batch has one row" in ended.stderr) == warns


@pytest.mark.parametrize(("budget", "checked"), [("4MiB", 0), pytest.param("1GiB", 1, marks=slow)])
def test_a_fixed_batch_is_run_whole_only_within_the_budget(run, budget, checked):
    script = """\
        w = tf.Variable(np.ones((3, 256)))
        @tf.function(autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.tanh(tf.tanh(x @ w)) ** 2)
            w.assign_sub(tape.gradient(loss, w))
        step(np.ones((2048, 3)))
    """
    words = "run", "--devices", 2, "--memory-per-device", budget, "train.py"
    ended = run(START + textwrap.dedent(script), *words)
    assert f"{checked} of 1 function checked" in ended.said
    assert ("its batch does not fit one device" in ended.said) != checked
