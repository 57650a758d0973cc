"""The printer, on the step that the architecture page shows; and the verifier."""

import re
from pathlib import Path

import numpy as np
import pytest
import spreading
import tensorflow as tf

from samestep.graph import printing, reading
from samestep.graph.pruning import prune
from samestep.graph.verifying import MalformedGraph, verify

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_page_shows_what_the_printer_prints():
    blocks = re.findall(r"```\w*\n(.*?)\n```", PAGE.read_text().partition("## The plan")[2], re.S)
    names = {"tf": tf}
    exec(blocks[0], names)
    concrete, program, _ = spreading.compiled(names["step"], [np.ones((7, 4), np.float32)])
    prune(graph := reading.read(concrete))
    assert blocks[1:3] == [printing.text(graph), program.plan.text()]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: f.nodes.reverse(), "uses a tensor that is made later"),
        (lambda f: f.nodes[0].after.append(f.nodes[-1]), "waits for a node that comes later"),
        (lambda f: f.nodes.append(f.nodes[0]), "stands twice"),
        (lambda f: setattr(f.inputs[0], "dtype", tf.int32), "gets int32 for its input 'x'"),
        (lambda f: f.nodes[-1].functions[0].outputs.clear(), "disagrees with its functions"),
        (lambda f: f.outputs.extend(f.nodes[-1].functions[0].outputs), "returns a tensor that"),
    ],
)
def test_the_verifier_names_what_is_wrong(damage, words):
    step = tf.function(lambda x: tf.cond(x > 0, lambda: -x, lambda: x), autograph=False)
    prune(graph := reading.read(step.get_concrete_function(tf.TensorSpec([]))))
    verify(graph, "at first")
    damage(graph)
    with pytest.raises(MalformedGraph, match=f"{words}.*, after damage"):
        verify(graph, "after damage")
