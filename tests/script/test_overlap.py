"""`fit` queues its steps where no callback can tell, and ends as under plain Python."""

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
print()
print(json.dumps(result))
"""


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
