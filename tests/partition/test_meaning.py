"""What a step means besides its numbers: order, errors, random streams, and old graphs."""

import time

import numpy as np
import pytest
import spreading
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(7, 4))
v1 = tf.compat.v1


def test_a_read_in_a_branch_comes_before_a_later_assignment():
    weight, rate = tf.Variable(np.eye(4)), tf.Variable(0.0, dtype=tf.float64)

    def step(x):
        slow = tf.reduce_sum(tf.linalg.expm(x[:, :, None] * x[:, None] @ weight))
        result = tf.cond(slow > 0, lambda: rate * slow, lambda: slow)
        rate.assign_add(0.5)
        return result

    spreading.assert_as_on_one_device(step, [X], [rate], calls=3)


def test_host_calls_keep_their_order_around_a_proved_assertion():
    calls = []

    def step(x):
        tf.numpy_function(lambda _: (time.sleep(0.1), calls.append("first"))[1], [x], [])
        tf.debugging.assert_shapes([(x, ("N", 4)), (2 * x, ("N", 4))])
        tf.numpy_function(lambda: calls.append("second"), [], [])

    spreading.compiled(step, [X])[2]()
    assert calls == ["first", "second"]


def test_what_python_assigns_in_a_step_reaches_every_device():
    scale = tf.Variable(1.0, dtype=tf.float64)

    def step(x):
        done = tf.py_function(lambda: scale.assign_add(1).numpy(), [], tf.float64)
        with tf.control_dependencies([done]):
            return x * scale.read_value()

    spreading.assert_as_on_one_device(step, [X], [scale], calls=3)


@pytest.mark.parametrize("devices", [1, 3])
def test_at_the_end_of_the_data_all_happens_that_does_not_wait_for_it(devices):
    before, after, weight = tf.Variable(0), tf.Variable(0), tf.Variable(np.eye(4))
    batches = iter(tf.data.Dataset.from_tensor_slices(X).batch(4))

    def step(_):
        loss = tf.reduce_sum(next(batches) @ weight)
        before.assign_add(1)
        with tf.control_dependencies([loss]):
            after.assign_add(1)

    call = spreading.compiled(step, [X], devices=devices)[2]
    call(), call()
    with pytest.raises(tf.errors.OutOfRangeError):
        call()
    assert (int(before), int(after)) == (3, 2)


def of_unknown_length(rows):
    made = tf.numpy_function(lambda: np.ones((rows, 4)), [], tf.float64, stateful=False)
    return tf.ensure_shape(made, [None, 4])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x - of_unknown_length(10),
        lambda x: x - of_unknown_length(14),
        lambda x: x - np.ones((8, 4)),
        lambda x: tf.matmul(x, of_unknown_length(1), transpose_a=True),
        lambda x: tf.ensure_shape(x, [8, 4]),
        lambda x: tf.reshape(x, [8, 2, 2]),
        lambda x: tf.reshape(x, [tf.shape(x)[0] // 2, 2, 2]),
    ],
)
def test_sizes_that_tensorflow_refuses_are_refused(step):
    concrete, _, call = spreading.compiled(step, [X])
    for run in (lambda: concrete(tf.constant(X)), call):
        with pytest.raises(tf.errors.InvalidArgumentError):
            run()


def test_sizes_are_worked_out_in_their_own_width():
    def step(x):
        wide, narrow = tf.shape(x, tf.int64)[0], tf.shape(x)[0]
        return wide * 10**9, tf.cast(narrow * 10**9, tf.int64), wide * 10**12

    spreading.assert_as_on_one_device(step, [X], tolerance=0)


def test_a_sum_overflows_float16_as_it_does_on_one_device():
    def step(x):
        return tf.cast(tf.reduce_sum(tf.cast(x, tf.float16), 0), tf.float32)

    (total,) = spreading.compiled(step, [np.tile([1e4, 1.0], (7, 1))])[2]()
    assert total.numpy().tolist() == [np.inf, 7]


SAMPLERS = {
    "shuffle": lambda x: tf.random.shuffle(x, seed=1),
    "gamma": lambda x: tf.random.gamma([2], 1 + x * x, dtype=x.dtype, seed=2),
    "poisson": lambda x: tf.random.poisson([2], 20 * x * x, seed=3),
    "categorical": lambda x: tf.random.categorical(x, 5, seed=4),
    "candidates": lambda x: tf.random.log_uniform_candidate_sampler(
        tf.argmax(x, 1)[:, None], 1, 5, True, 100, seed=5
    )[0],
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_keeps_its_stream_over_batches_of_any_size_and_a_resume(name):
    def engine():
        concrete = tf.function(SAMPLERS[name]).get_concrete_function(
            tf.TensorSpec([None, 4], X.dtype)
        )
        return concrete, spreading.engine_of(concrete)

    (concrete, first), (_, resumed) = engine(), engine()
    for turn, rows in enumerate([7, 1, 2, 7, 5]):
        if turn == 3:
            resumed.counters[0].assign(first.counters[0])
        x = tf.constant(X[:rows])
        program = (first if turn < 3 else resumed).program((spreading.Input(0),), rows)
        np.testing.assert_array_equal(program([x], rows)[0], concrete(x))


def test_under_xla_stateless_draws_are_those_of_xla():
    @tf.function(jit_compile=True)
    def draw(x):
        shape, seed, random = tf.shape(x[:, :3]), [1, 2], tf.random
        draws = random.stateless_uniform, random.stateless_normal, random.stateless_truncated_normal
        return [x[:, :3] + one(shape, seed, dtype=x.dtype) for one in draws]

    spreading.assert_as_on_one_device(draw, [X])


def test_an_assignment_waits_for_the_check_of_every_devices_rows():
    count = tf.Variable(0.0)

    def step(x):
        with tf.control_dependencies([tf.debugging.check_numerics(x, "rows")]):
            count.assign_add(1.0)

    _, program, call = spreading.compiled(step, [np.array([*X[:-1], [np.nan] * 4])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        call()
    assert count.numpy() == 0
    writes = [node for node in program.lowered.nodes if node.op == "AssignAddVariableOp"]
    assert [len({check.device for check in node.after}) for node in writes] == [3, 3, 3]


def test_under_xla_checks_are_left_out_as_xla_leaves_them_out():
    @tf.function(jit_compile=True, autograph=False)
    def step(x):
        tf.debugging.assert_positive(x)
        return tf.debugging.check_numerics(tf.sqrt(x), "root")

    spreading.assert_as_on_one_device(step, [X])


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_fused_batch_norm_whose_channels_are_as_many_as_its_rows(layout):
    def step(x, gamma):
        with tf.GradientTape() as tape:
            tape.watch([x, gamma])
            y = v1.nn.fused_batch_norm(x, gamma, -gamma, data_format=layout)[0]
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, gamma])

    x = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype(np.float32)
    spreading.assert_as_on_one_device(step, [x, x[0, 0, 0]], tolerance=1e-4)


def test_a_variable_of_tensorflow_1_is_read_and_assigned():
    def build():
        x = v1.placeholder(tf.float64, [None, 4], "x")
        w = v1.get_variable("old_weight", initializer=np.eye(4), use_resource=False)
        w.op._set_attr("shared_name", v1.AttrValue(s=b"old_weight"))  # As a loaded SavedModel has.
        tf.identity(w.initializer.outputs[0], "start")
        tf.identity(x @ v1.assign_add(w, X[:4]), "y")

    with tf.Graph().as_default() as graph:
        build()
    whole = imported(graph)
    whole.prune([], "start:0")()
    call = spreading.compiled(whole.prune("x:0", "y:0").__call__, [X])[2]
    for count in (1, 2):
        np.testing.assert_allclose(call()[0], X @ (np.eye(4) + count * X[:4]), rtol=1e-12)


def imported(graph):
    return v1.wrap_function(lambda: tf.import_graph_def(graph.as_graph_def(), name=""), [])


def old_loop(x, w):
    def body(i, h):
        inner = tf.while_loop(lambda j, _: j < i, lambda j, g: (j + 1, tf.tanh(g @ w)), (0, h))[1]
        return i + 1, tf.cond(tf.equal(i, 1), lambda: inner @ w, lambda: inner + x)

    return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]


def old_branches(x, w):
    holds = tf.reduce_sum(w) > 0
    first = tf.cond(holds, lambda: tf.cond(~holds, lambda: x, lambda: x @ w), lambda: x)
    return tf.cond(holds, lambda: tf.constant(2.0, x.dtype), lambda: w[0, 0]) * first @ w


def old_scan(x, w):
    return tf.scan(lambda h, step: tf.tanh(h @ w + step), tf.stack([x, 2 * x, -x]))[-1]


@pytest.mark.parametrize("build", [old_loop, old_branches, old_scan])
def test_control_flow_of_tensorflow_1_is_right_and_spread(build):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float64, [None, 4], "x")
            scale = v1.placeholder_with_default(np.float64(9), [], "scale")
            tf.identity(build(x * scale, tf.constant(np.eye(4) + X[:4] / 4)), "y")
    finally:
        v1.enable_control_flow_v2()
    old = imported(graph).prune(["x:0", "scale:0"], "y:0")
    program = spreading.assert_as_on_one_device(lambda x: old(x, tf.constant(0.5, x.dtype)), [X])
    # `prune` copies a loop in any order, and sometimes loses the shape of a TensorArray's rows.
    if build is not old_scan:
        assert program.plan.estimate(7).split == 1

    def with_its_shapes(x):
        fed = {"x:0": x, "scale:0": tf.constant(0.5, x.dtype)}
        return tf.import_graph_def(graph.as_graph_def(), fed, ["y:0"])[0]

    whole = v1.wrap_function(with_its_shapes, [tf.TensorSpec([None, 4], tf.float64)])
    assert spreading.assert_as_on_one_device(lambda x: whole(x), [X]).plan.estimate(7).split == 1
