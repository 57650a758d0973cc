"""What the stand-in cannot show, because it neither waits nor rounds, is read from the graph."""

import functools
import itertools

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


def out_of_order(program):
    """NCCL needs each device to wait for one collective before the next, in the same order."""
    complaints = []

    def meets(node):
        inner = (one for function in node.functions for one in function.walk())
        return any(one.op.startswith("Collective") for one in (node, *inner))

    def key_of(node):
        if node.functions:  # A loop or a branch that all devices share.
            return node
        key = node.inputs[3].node
        return (key if key.op == "Const" else key.inputs[0].node).attrs["value"]

    def visit(function):
        list(map(visit, (inner for node in function.nodes for inner in node.functions)))
        meetings, orders = list(filter(meets, function.nodes)), []
        for device in program.placement.mesh.devices:
            own = [node for node in meetings if node.device in ("", device)]
            if any(a not in b.after for a, b in itertools.pairwise(own)):
                complaints.append("collectives that do not wait for each other")
            orders.append(list(map(key_of, own)))
        complaints.extend("another order" for order in orders if order != orders[0])

    visit(program.lowered)
    return complaints


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ("gan", "translate"))) for n in JOBS]
)
def test_a_recipes_step(name, monkeypatch):
    def stop(program, *_):
        raise CompiledError(program)

    monkeypatch.setattr(spread.Program, "__call__", stop)
    data, job = JOBS[name]
    trainer = jobs.trainer(
        **{"optimizer": ADAM} | job, precision="float32", devices=2, jit_compile=True
    )
    with pytest.raises(CompiledError) as caught:
        trainer.fit(data, verbose=False)
    assert not out_of_order(caught.value.args[0])
    # What all replicas compute must round alike on all, so XLA does not choose its clusters.
    marked = [node for node in jobs.nodes(trainer) if "_XlaCompile" in node.attrs]
    assert bool(marked) == (name != "virtual")
    assert all(isinstance(node.tag, Slice) or not node.is_stateful for node in marked)


def test_collectives_that_do_not_wait_for_each_other_are_noticed():
    def step(x):
        return tf.reduce_sum((x - tf.reduce_mean(x, 0)) ** 2)

    program = spreading.compiled(step, [np.ones((7, 3))])[1]
    assert not out_of_order(program)
    for node in program.lowered.nodes:
        node.after = []
    assert out_of_order(program)
