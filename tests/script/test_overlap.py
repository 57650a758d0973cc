"""`fit` queues its steps where no callback can tell, and ends as under plain Python."""

import sys

import forked_scripts
import numpy as np
import pytest

SCRIPT = """\
import json, sys
import numpy as np, tensorflow as tf
import LIBRARY as keras
keras.backend.set_floatx("float64")
keras.mixed_precision.set_global_policy("float64")
keras.utils.set_random_seed(0)
X, Y = np.random.normal(size=(100, 3)), np.random.randint(0, 4, 100)
queued, result = [], {}
if runtime := sys.modules.get("samestep.compat.runtime"):
    taking_calls = runtime.Queue.taking_calls
    runtime.Queue.taking_calls = lambda queue: (queued.append(1), taking_calls(queue))[1]

def loss(labels, logits):
    with tf.control_dependencies([tf.debugging.assert_less(tf.cast(labels, tf.int32), 4)]):
        return keras.losses.sparse_categorical_crossentropy(labels, tf.identity(logits), True)

body = [keras.layers.Dense(5, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(4)]
model = keras.Sequential([keras.Input((3,)), *body])
model.compile(keras.optimizers.SGD(0.125, momentum=0.5), loss)

def weights():
    return np.concatenate(model.get_weights(), None).tolist()

def fit(name, labels=Y, verbose=0, callbacks=(), **options):
    queued.clear()
    try:
        history = model.fit(X, labels, 8, 2, verbose, list(callbacks), shuffle=False, **options)
        found = sum(history.history.values(), [])
    except tf.errors.InvalidArgumentError:
        found = [-1.0]
    result[name] = {"values": found + weights(), "queued": len(queued)}

halving = keras.callbacks.LearningRateScheduler(lambda epoch: 0.125 / 2**epoch)
fit("quiet", callbacks=[halving], validation_data=(X[:20], Y[:20]))
shown, update = [], keras.utils.Progbar.update
def noting(bar, step, values=None, finalize=None):
    shown.extend([step, *(float(value) for _, value in values)])
    update(bar, step, values, finalize)
keras.utils.Progbar.update = noting
fit("progress bar", verbose=1)
result["progress bar"]["values"] += shown
seen = []
reading = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: seen.extend(weights()))
fit("callback", callbacks=[reading])
result["callback"]["values"] += seen
trained = model.trainable_weights
for name, row in (("error", 60), ("error in the last full batch", 90)):
    fit(name, np.where(np.arange(100) == row, 7, Y), verbose=int(row < 90))
    # TensorFlow does not say whether batch norm's averages move in the step that fails.
    result[name]["values"][1:] = np.concatenate([w.numpy() for w in trained], None).tolist()
    for average in model.non_trainable_weights:
        average.assign(np.ones(5))
fit("after the errors")
clock = model.optimizer.iterations
rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
for name, read in (("free pipeline", lambda: 0), ("pipeline that reads the step", lambda: clock)):
    queued.clear()
    shifted = rows.map(lambda x, y: (x + 0 * tf.cast(read(), x.dtype), y))
    model.fit(shifted.prefetch(1), verbose=0, shuffle=False)
    result[name] = {"values": weights(), "queued": len(queued)}
print()
print(json.dumps(result))
"""


PIPELINES = """\
import json, os, time
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
model.compile("sgd", "mse")
rows = tf.data.Dataset.from_tensor_slices((np.ones((40, 3)), np.ones((40, 3)))).batch(4)
model.fit(rows.cache("cache").take(3).prefetch(1), epochs=20, verbose=0, shuffle=False)

def threads():
    time.sleep(1)
    return len(os.listdir("/proc/self/task"))

model.fit(rows.prefetch(tf.data.AUTOTUNE), epochs=3, verbose=0, shuffle=False)
before = threads()
model.fit(rows.prefetch(tf.data.AUTOTUNE), epochs=30, verbose=0, shuffle=False)
print(json.dumps([int(model.optimizer.iterations), threads() - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_each_epochs_iterator_is_closed_and_a_cache_is_unlocked_in_time(tmp_path):
    steps, new_threads = forked_scripts.run(tmp_path, PIPELINES, "run", "train.py").result
    assert steps == 20 * 3 + 33 * 10
    assert new_threads < 10  # An open iterator has two.


@pytest.mark.parametrize("library", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_queued_steps_give_the_result_of_plain_python(tmp_path, library):
    pytest.importorskip(library)
    script = SCRIPT.replace("LIBRARY", library)
    plain = forked_scripts.run(tmp_path, script).result
    ours = forked_scripts.run(tmp_path, script, "run", "--devices", 3, "train.py").result
    for name, expected in plain.items():
        np.testing.assert_allclose(
            ours[name]["values"], expected["values"], rtol=1e-6, atol=1e-6, err_msg=name
        )
    assert plain["error"]["values"][0] == -1
    assert ours["callback"]["queued"] == 0
    assert ours["progress bar"]["queued"] > 15
    assert ours["quiet"]["queued"] > 15
    assert ours["after the errors"]["queued"] > 15
    assert ours["error"]["queued"] > 3
    assert ours["free pipeline"]["queued"] > 40
    assert ours["pipeline that reads the step"]["queued"] == 0
