"""Plain scripts, for `python` and for `samestep run`. Each case gives the counts of one epoch."""

import functools

import cases
import keras
import numpy as np
import stand_in
import tensorflow as tf
import tf_keras

ROWS, STEPS, CLASSES = 64, 2, 5
TABLE = 100_000, 16
LABELS = np.zeros(ROWS * STEPS, "int32")
PICTURES = np.ones((ROWS * STEPS, 8, 8, 3), "float32")
SEQUENCES = np.ones((ROWS * STEPS, 20, 3), "float32")
TOKENS = np.ones((ROWS * STEPS, 5), "int32")


def convolutional(library):
    layers = library.layers
    body = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    return PICTURES, [*body, layers.Flatten(), layers.Dropout(0.25)]


def lstm(library):
    return SEQUENCES, [library.layers.LSTM(8)]


def bidirectional_gru(library):
    return SEQUENCES, [library.layers.Bidirectional(library.layers.GRU(8))]


def attention(library):
    class SelfAttention(library.layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = library.layers.MultiHeadAttention(2, 4)

        def call(self, x):
            return self.attention(x, x)

    layers = library.layers
    body = [layers.Embedding(10, 8), SelfAttention(), layers.LayerNormalization()]
    return TOKENS, [*body, layers.GlobalAveragePooling1D()]


def pinned_table(library):
    with tf.device("CPU:0"):
        table = library.layers.Embedding(*TABLE)
        table.build((None, 5))
    if library is keras:  # It would choose on the GPU between an id and that id from the end.
        table.call = lambda ids: tf.gather(tf.convert_to_tensor(table.embeddings), ids)
    return TOKENS, [table, library.layers.Flatten()]


def counted(epoch, weights):
    epoch()
    with stand_in.counting() as counts:
        epoch()
    return counts | {"weights": sum(int(np.prod(weight.shape)) for weight in weights)}


def fit(library, body, policy="float32", jit_compile=False):
    library.mixed_precision.set_global_policy(policy)
    try:
        x, layers = body(library)
        given = library.Input(x.shape[1:], dtype=x.dtype.name)
        model = library.Sequential([given, *layers, library.layers.Dense(CLASSES, "softmax")])
        sparse_sgd = keras.optimizers.SGD if library is keras else tf_keras.optimizers.legacy.SGD
        optimizer = sparse_sgd() if body is pinned_table else "adam"
        model.compile(
            optimizer, "sparse_categorical_crossentropy", metrics=["acc"], jit_compile=jit_compile
        )
    finally:
        library.mixed_precision.set_global_policy("float32")
    return counted(lambda: model.fit(x, LABELS, ROWS, verbose=0), model.weights)


def own_loop(pinned):
    with tf.device("CPU:0" if pinned else None):
        table = tf.Variable(tf.ones(TABLE if pinned else (10, 16)))
    kernel = tf.Variable(tf.ones((16, CLASSES)))

    @tf.function
    def step(ids, labels):
        with tf.GradientTape() as tape:
            hidden = tf.nn.dropout(tf.reduce_mean(tf.nn.embedding_lookup(table, ids), 1), 0.1)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ kernel)
            loss = tf.reduce_mean(losses)
        rows, dense = tape.gradient(loss, [table, kernel])
        table.scatter_sub(tf.IndexedSlices(0.1 * rows.values, rows.indices))
        kernel.assign_sub(0.1 * dense)
        return loss

    batches = tf.data.Dataset.from_tensor_slices((TOKENS, LABELS)).shuffle(ROWS).batch(ROWS)
    return counted(lambda: [step(*batch) for batch in batches], [table, kernel])


def eager_loop():
    x, layers = convolutional(keras)
    model, optimizer = (
        keras.Sequential([*layers, keras.layers.Dense(CLASSES)]),
        keras.optimizers.Adam(),
    )

    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(rows, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return counted(lambda: list(map(step, np.split(x, STEPS))), [])


def deterministic(library):
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    return fit(library, convolutional)


LIBRARIES = {"keras": keras, "tf_keras": tf_keras}
FITS = {
    "float32": {"body": convolutional},
    "mixed_float16": {"body": convolutional, "policy": "mixed_float16"},
    "XLA": {"body": convolutional, "jit_compile": True},
    "LSTM": {"body": lstm},
    "GRU": {"body": bidirectional_gru},
    "attention": {"body": attention},
    "pinned table": {"body": pinned_table},
}
CASES = {
    f"{name}, {label}": functools.partial(fit, library, **options)
    for name, library in LIBRARIES.items()
    for label, options in FITS.items()
}
CASES["own loop"] = functools.partial(own_loop, pinned=False)
CASES["eager loop"] = eager_loop
CASES["own loop, pinned table"] = functools.partial(own_loop, pinned=True)
for name, library in LIBRARIES.items():  # Last, since it holds for the whole process.
    CASES[f"{name}, determinism"] = functools.partial(deterministic, library)

if __name__ == "__main__":
    cases.run(CASES)
