"""The steps of every recipe, and of a script, are fit for GPUs as far as a graph can show."""

import functools
import subprocess
import sys
from pathlib import Path

import gpu_guards
import jobs
import keras
import numpy as np
import pytest
import spreading
import tensorflow as tf
from keras.layers import BatchNormalization

from samestep.partition.placement import Slice
from samestep.recipes.gan import models as gan_models
from samestep.recipes.gan import recipe as gan
from samestep.recipes.image import models as image_models
from samestep.recipes.image import recipe as image
from samestep.recipes.text import models as text_models
from samestep.recipes.text import recipe as text
from samestep.recipes.translate import model as translate_model
from samestep.recipes.translate import recipe as translate
from samestep.runtime import spread

PIXELS, IDS = np.zeros((4, 32, 32, 3), "uint8"), np.ones((4, 5), "int32")
ADAM = keras.optimizers.Adam
JOBS = {
    "image": (
        (PIXELS[:, :8, :8], IDS[:, 0]),
        {
            "model": lambda: image_models.build("cnn", 4, 8, 3, 5),
            "step": functools.partial(image.step, augment="flip"),
        },
    ),
    "bag": ((IDS, IDS[:, 0]), {"model": lambda: text_models.bag(np.ones(5), 2), "step": text.step}),
    "cnn": ((IDS, IDS[:, 0]), {"model": lambda: text_models.cnn(5, 2), "step": text.step}),
    "sharded": (jobs.rows(4), {"model": jobs.wide, "shard_optimizer": True}),
    "virtual": (jobs.rows(4), {"model": jobs.mlp(BatchNormalization), "virtual_devices": 3}),
    "gan": (
        PIXELS,
        {
            "model": lambda: gan_models.build(32, 3, 2),
            "step": gan.step,
            "optimizer": {"generator": ADAM, "discriminator": ADAM},
        },
    ),
    "translate": (
        (IDS, IDS),
        {
            "model": lambda: translate_model.build(5, 5, units=4, attention="general", dropout=0.1),
            "step": translate.step,
        },
    ),
}


class CompiledError(Exception):
    """Raised in place of a program's first call, which would take longer than all the rest."""


HALVES = "mixed_float16", "mixed_bfloat16"
IN_PARTS = "bag", "translate"  # XLA gets what lies between their loops and counts, so they are run.


@pytest.mark.parametrize(
    "precision", ["float32", *(pytest.param(p, marks=pytest.mark.slow) for p in HALVES)]
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ("gan", "translate"))) for n in JOBS]
)
def test_a_recipes_step(name, precision, monkeypatch):
    def stop(program, *_):
        raise CompiledError(program)

    monkeypatch.setattr(spread.Program, "__call__", stop)
    data, job = JOBS[name]
    trainer = jobs.trainer(
        **{"optimizer": ADAM} | job, precision=precision, devices=2, jit_compile=True
    )
    with pytest.raises(CompiledError) as caught:
        trainer.fit(data, verbose=False)
    assert gpu_guards.complaints(caught.value.args[0]) == {}
    # What all replicas compute must round alike on all, so only a slice's own work goes to XLA.
    marked = [node for node in jobs.nodes(trainer) if "_XlaCompile" in node.attrs]
    assert {type(node.tag) for node in marked} == (set() if name == "virtual" else {Slice})
    if name in IN_PARTS:
        monkeypatch.undo()
        assert np.isfinite(trainer.fit(data, verbose=False).history["loss"]).all()
        return
    (traced,) = trainer._steps._traced["train"]
    rows = tf.nest.map_structure(lambda x: tf.ones([1, 2, *x.shape[2:]], x.dtype), traced.specs)
    assert not gpu_guards.not_lowered(traced.concrete, [tf.constant(0, tf.int64), rows])


SCRIPT = """\
import gc, sys
sys.path.append(sys.argv[1])
import gpu_guards, keras, numpy as np, tensorflow as tf
from keras import layers
from samestep.script.functions import Function

x, y, kept = np.ones((4, 6, 6, 1), "float32"), np.zeros(4, "int32"), []
for precision in ("float32", "mixed_float16", "mixed_bfloat16"):
    keras.config.set_dtype_policy(precision)
    body = [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.Dropout(0.1), layers.Flatten()]
    kept.append(keras.Sequential([keras.Input((6, 6, 1)), *body, layers.Dense(3, "softmax")]))
    kept[-1].compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    kept[-1].fit(x, y, verbose=0)
for step in [one for one in gc.get_objects() if type(one) is Function and one.trains]:
    (program,) = step.engine._programs.values()
    rows = tf.constant(x), tf.constant(y)
    print(gpu_guards.complaints(program), gpu_guards.not_lowered(step.concrete, [rows]))
"""


@pytest.mark.slow
def test_a_scripts_step_in_each_precision(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["run", "--devices", "2", "train.py", Path(gpu_guards.__file__).parent]
    printed = subprocess.check_output([sys.executable, "-m", "samestep", *words], cwd=tmp_path)
    assert printed.decode().splitlines() == ["{} []"] * 3


def test_each_guard_fails_on_its_fault():
    weight = tf.Variable(np.ones((3, 3)))

    def step(x):
        centred = x - tf.reduce_mean(x, 0)
        return tf.reduce_sum(tf.cumsum(centred @ weight) @ weight), tf.linalg.sqrtm(weight)

    program = spreading.compiled(step, [np.ones((7, 3))])[1]
    assert "MatrixSquareRoot(float64)" in gpu_guards.without_a_gpu_kernel(program)
    assert gpu_guards.crossing_devices(program)
    assert not gpu_guards.out_of_order(program)
    for node in program.lowered.nodes:
        node.after, node.attrs["_XlaCompile"] = [], None
    assert gpu_guards.out_of_order(program)
    assert "MatrixSquareRoot" in gpu_guards.without_an_xla_kernel(program)


def test_a_size_that_depends_on_the_data_stalls_a_gpu_and_does_not_lower():
    def step(x):
        return tf.reduce_sum(tf.fill([tf.cast(tf.reduce_sum(x * weight), tf.int32)], 1.0) ** 2)

    weight, x = tf.Variable(1.0), tf.ones((7, 3))
    assert gpu_guards.stalling(spreading.compiled(step, [x.numpy()])[1])
    concrete = tf.function(lambda: step(tf.random.uniform((7, 3)))).get_concrete_function()
    assert gpu_guards.not_lowered(concrete, [])
