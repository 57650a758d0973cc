import keras
import pytest
import tensorflow as tf

from samestep.compat import older_errors

tf_keras = pytest.importorskip("tf_keras")


@pytest.mark.parametrize(
    ("code", "dialect"),
    [
        ("tf.placeholder", "tf1"),
        ("tf.train.AdamOptimizer", "tf1"),
        ("import tensorflow.contrib.slim", "tf1"),
        ("from tensorflow import ConfigProto", "tf1"),
        ("keras.backend.get_session", "tf1"),
        ("from keras.layers.core import Dense", "keras2"),
        ("model.save_weights('weights.h5')", "keras2"),
        ("model.save('folder')", "keras2"),
        ("model.predict_classes", "keras2"),
        ("keras.metrics.Mean().reset_states", "keras2"),
        ("model.fit([1], workers=2)", "keras2"),
        ("keras.optimizers.SGD(lr=0.1)", "keras2"),
        ("{}['val_acc']", "keras2"),
        ("model.sumary", ""),
        ("model.fit([1], epocs=2)", ""),
        ("model.evaluate([1], bach_size=2)", ""),
        ("model(tf.ones((1, 3)))", ""),
        ("tf.placehodler", ""),
        ("import keras_that_is_not_installed", ""),
        ("[].shape", ""),
    ],
)
def test_only_what_an_older_version_had_is_worth_training_again(code, dialect):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(Exception) as raised:
        exec(code, {"tf": tf, "keras": keras, "model": model})
    assert older_errors.dialect_after(raised.value, "", or_maybe=False) == dialect


@pytest.mark.parametrize(
    ("code", "is_worth_it"),
    [
        ("model(tf.ones((1, 3)))", False),
        ("model.compile('no such optimizer')", False),
        ("model.compile(keras.optimizers.SGD())", True),
        ("tf_keras.optimizers.SGD(decay=0.1)", True),
    ],
)
def test_an_error_of_keras_2_itself_is_not_worth_another_try(code, is_worth_it):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_dim=2)])
    with pytest.raises(ValueError) as raised:
        exec(code, {"tf": tf, "keras": keras, "tf_keras": tf_keras, "model": model})
    maybe = older_errors.involves_keras_3(raised.value)
    assert bool(older_errors.dialect_after(raised.value, "", or_maybe=maybe)) == is_worth_it
