"""With virtual devices, the weights have the same bytes on any number of real ones."""

import hashlib
import json
import subprocess
import sys

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import samestep
from samestep.cluster import mesh
from samestep.cluster import settings as machine
from samestep.graph.nodes import ancestors
from samestep.partition.placement import Placement


def convnet():
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((6, 6, 3)), *body, layers.Flatten(), layers.Dense(5)])


IMAGES = jobs.rows(37, (6, 6, 3))  # The last batch has fewer rows than there are slices.
JOB = {"model": convnet, "global_batch_size": 17, "virtual_devices": 5, "precision": "float32"}


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "precision",
    [
        "float32",
        *(pytest.param(f"mixed_{t}", marks=pytest.mark.slow) for t in ("float16", "bfloat16")),
    ],
)
def test_the_bytes_are_equal_on_any_count_and_across_a_resume(precision, tmp_path):
    job, fit = JOB | {"precision": precision}, {"epochs": 4, "verbose": False}
    one = jobs.trainer(devices=1, directory=tmp_path / "one", **job)
    one.fit(IMAGES, **fit)
    for devices, stop_after in ((4, 4), (3, 8), (2, None)):
        many = jobs.trainer(devices=devices, directory=tmp_path / "many", **job)
        many.fit(IMAGES, stop_after=stop_after, **fit)
    assert jobs.flat(many.model).tobytes() == jobs.flat(one.model).tobytes()
    digest = hashlib.sha256(b"".join(w.tobytes() for w in one.model.get_weights())).hexdigest()
    assert [lines(tmp_path / name)[-1]["weights_sha256"] for name in ("one", "many")] == [
        digest
    ] * 2


@pytest.mark.parametrize(
    ("parts", "slices"), [({"virtual_devices": 4}, 4), ({"micro_batches": 4}, 1)]
)
def test_only_virtual_devices_normalize_each_slice_by_itself(parts, slices):
    x, y = jobs.rows(31)
    trainer = jobs.trainer(
        model=jobs.mlp(layers.BatchNormalization), global_batch_size=17, devices=3, **parts
    )
    start = jobs.flat(trainer.model)
    weights = [tf.Variable(weight) for weight in trainer.model.get_weights()]
    trainer.fit((x, y), shuffle=False, verbose=False)

    w1, b1, gamma, beta, moving_mean, moving_variance, w2, b2 = weights
    trained = [w1, b1, gamma, beta, w2, b2]
    for batch in (slice(0, 17), slice(17, 31)):
        with tf.GradientTape() as tape:
            hidden = [tf.tanh(part @ w1 + b1) for part in np.array_split(x[batch], slices)]
            moments = [tf.nn.moments(part, 0) for part in hidden]
            normal = [
                (h - m) / tf.sqrt(v + 1e-3) for h, (m, v) in zip(hidden, moments, strict=True)
            ]
            logits = (tf.concat(normal, 0) * gamma + beta) @ w2 + b2
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y[batch], logits))
        for weight, gradient in zip(trained, tape.gradient(loss, trained), strict=True):
            weight.assign_sub(0.125 * gradient)
        means = np.average(moments, axis=0, weights=list(map(len, hidden)))
        for variable, mean in zip((moving_mean, moving_variance), means, strict=True):
            variable.assign(0.99 * variable + 0.01 * mean)
    expected = np.concatenate([weight.numpy().ravel() for weight in weights])
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9


def test_a_device_starts_a_micro_batch_only_when_it_has_the_last_ones_gradients():
    trainer = jobs.trainer(micro_batches=3)
    trainer.fit(jobs.rows(8), verbose=False)
    bodies = [node.functions[1] for node in jobs.nodes(trainer) if node.name == "slices"]
    products = {node for body in bodies for node in body.nodes if node.op == "MatMul"}
    assert len(products) == 5
    assert products <= ancestors([body.outputs[0].node for body in bodies])


@pytest.mark.skipif(machine.cores() < 2, reason="one core gives kernels one thread anyway")
@pytest.mark.parametrize("too_late", [True, False])
def test_what_makes_a_device_first_cannot_change_the_threads_in_silence(too_late):
    lines = ["devices.make_kernels_repeatable()", "tf.test.gpu_device_name()"]
    program = [
        "import numpy as np, tensorflow as tf; from samestep.cluster import devices",
        *(lines[::-1] if too_late else lines),
        "rows = np.random.default_rng(0).normal(size=(300_000, 3)).astype('float32')",
        "print(np.all(tf.raw_ops.BiasAddGrad(out_backprop=rows) == rows.cumsum(0)[-1]))",
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(program)], capture_output=True, text=True
    )
    assert done.stdout.split() == [str(not too_late)], done.stderr
    assert ("depend on the number of cores" in done.stderr) == too_late


def test_a_resume_on_another_processor_goes_on_with_a_warning(tmp_path):
    job = {"virtual_devices": 2, "directory": tmp_path}
    jobs.trainer(**job).fit(jobs.rows(), steps=1, verbose=False)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert stored["job"]["virtual_devices"] == 2
    stored["engine"]["arithmetic"]["processor"] = "Abacus"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.warns(samestep.SamestepWarning, match='processor: "Abacus" before'):
        jobs.trainer(**job).fit(jobs.rows(), steps=2, verbose=False)


def test_the_log_has_the_learning_rate_and_the_gradients_norm_before_clipping(tmp_path):
    def optimizer():
        return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5))

    start, end, _ = jobs.trained(jobs.rows(8), optimizer=optimizer, directory=tmp_path, devices=2)
    jobs.trainer(optimizer=optimizer, directory=tmp_path).fit(jobs.rows(8), epochs=2, verbose=False)
    first, second = lines(tmp_path)
    assert (first["learning_rate"], second["learning_rate"]) == (0.5, 0.25)
    assert first["gradient_norm"] == pytest.approx(np.linalg.norm(end - start) / 0.5, rel=1e-9)
    assert first["examples_per_second"] > 0


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 99), st.integers(1, 4), st.integers(4, 9), st.booleans())
def test_every_row_is_in_one_slice_and_no_slice_is_empty(rows, devices, parts, virtual):
    placement = Placement(mesh.connect(devices), parts, virtual).for_rows(rows)
    bounds = placement.bounds(rows)
    assert (bounds[0], bounds[-1], len(bounds)) == (0, rows, placement.count + 1)
    assert min(np.diff(bounds)) >= 1
    assert {one.device for one in placement.slices} == set(range(placement.mesh.size))
    runs = np.array_split(range(rows), min(parts if virtual else devices, rows))
    assert set(np.cumsum([len(run) for run in runs])) <= set(bounds)
