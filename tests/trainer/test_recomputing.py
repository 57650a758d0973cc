"""`keras.remat` saves memory, and changes nothing else."""

import contextlib
import functools
import subprocess
import sys

import jobs
import keras
import numpy as np
import pytest
from keras import layers

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(1, 6, (19, 1))
DATA = RANDOM.integers(1, 9, (19, 5)) * (np.arange(5) < LENGTHS), RANDOM.integers(5, size=19)


class Block(layers.Layer):
    """Its inner layers get `training` and the mask from Keras, and not as arguments."""

    def __init__(self, wrap):
        super().__init__(name="block")
        self.wrap, self.supports_masking = wrap, True
        self.attention = layers.MultiHeadAttention(2, 3, dropout=0.2)
        self.rest = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]

    def build(self, shape):
        self.attention.build(shape, shape)
        for layer in self.rest:
            layer.build(shape)

    def call(self, x):
        def body(x):
            return functools.reduce(lambda y, layer: layer(y), self.rest, self.attention(x, x))

        return self.wrap(body)(x)


def model(wrap=lambda body: body, scope=None):
    with keras.RematScope(**scope) if scope else contextlib.nullcontext():
        body = [layers.Embedding(9, 4, mask_zero=True), Block(wrap)]
        head = [layers.GlobalAveragePooling1D(), layers.Dense(5)]
        return keras.Sequential([keras.Input((5,), dtype="int32"), *body, *head])


@functools.cache
def plain(**job):
    return jobs.trained(DATA, model=model, **job)


@pytest.mark.parametrize(
    ("how", "job"),
    [
        ({"wrap": keras.remat}, {}),
        ({"scope": {"mode": "full"}}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"scope": {"mode": "activations"}}, {}),
                ({"scope": {"mode": "list_of_layers", "layer_names": ["block"]}}, {}),
                ({"wrap": keras.remat}, {"micro_batches": 2}),
                ({"scope": {"mode": "full"}}, {"virtual_devices": 4}),
            ]
        ),
    ],
)
def test_the_weights_are_those_of_the_plain_model(how, job):
    start, expected, _ = plain(**job)
    trainer = jobs.trainer(model=functools.partial(model, **how), devices=3, **job)
    trainer.fit(DATA, verbose=False)
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9

    # The gradient uses a second tanh, which is not computed until a gradient is there.
    for node in (node for node in jobs.nodes(trainer) if node.op == "TanhGrad"):
        assert waits_for_a_gradient(node.inputs[0].node)


@functools.cache
def waits_for_a_gradient(node):
    return node.name == "gate" or any(map(waits_for_a_gradient, node.predecessors()))


SCRIPT = """\
import sys, keras, numpy as np
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
keras.utils.set_random_seed(0)
with keras.RematScope(sys.argv[1] or None):
    body = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *body])
model.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(20, 3))
model.fit(x, x[:, :1], batch_size=7, shuffle=False, verbose=0)
print(*model.get_weights()[0].ravel())
"""


@pytest.mark.slow
def test_a_script_with_a_scope_gives_what_plain_python_gives_without_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    ways = ["train.py", ""], ["-m", "samestep", "run", "--devices", "3", "train.py", "full"]
    expected, actual = (
        np.array(subprocess.check_output([sys.executable, *way], cwd=tmp_path).split(), float)
        for way in ways
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
