"""run_all.py OUT NAME...: run the scripts in one process, to import TensorFlow once.

Under `samestep run`, each matrix product and convolution also writes down the rows that it gets.
"""

import importlib
import json
import os
import re
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import common  # noqa: F401 (it sets float64)
import keras
import numpy as np
import tensorflow as tf

OUT = Path(
    sys.argv[1],
    str(json.loads(os.environ.get("TF_CONFIG", '{"task": {}}'))["task"].get("index", 0)),
)
OUT.mkdir(parents=True)


def note_rows(rewrite):
    from samestep.graph.building import Builder

    def noted(function):
        nodes, function.nodes = function.nodes, []
        for node in nodes:
            function.nodes.append(node)
            list(map(noted, node.functions))
            if node.op in ("MatMul", "BatchMatMulV2", "Conv2D") and "gradient" not in node.name:
                on = Builder(function, node.device)
                rows = on.op("Slice", on.op("Shape", node.outputs[0]), [0], [1])
                text = on.op("StringFormat", [rows], template=f"{node.device} %s")
                on.node("PrintV2", text, output_stream=f"file://{OUT / name}.rows")

    prune = rewrite.compiling.prune_and_cut_out_updates
    rewrite.compiling.prune_and_cut_out_updates = lambda own, *rest: (prune(own, *rest), noted(own))


def counted():
    """The training steps so far that were spread, and those that were not."""
    counts = sys.modules.get("samestep.script.counts")
    text = counts.counts.summary(1) if counts else "0 0 0"
    return np.array(re.findall(r"\d+", text), int)[[0, 2]]


if rewrite := sys.modules.get("samestep.partition.rewrite"):
    note_rows(rewrite)
if sys.argv[2].startswith("tf1/"):
    tf.compat.v1.disable_v2_behavior()
for name in sys.argv[2:]:
    path, before = Path(__file__).with_name("scripts") / f"{name}.py", counted()
    (OUT / name).parent.mkdir(exist_ok=True)
    if not tf.executing_eagerly():
        tf.compat.v1.reset_default_graph()
    keras.utils.set_random_seed(0)
    if "keras2" in path.read_text():
        importlib.import_module("older").keras2.utils.set_random_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = runpy.run_path(str(path))
            values = np.concatenate([np.ravel(x) for x in tf.nest.flatten(found["result"])])
            outcome = {"values": values.tolist(), "plain": found.get("equals_plain_python", True)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
    outcome["warnings"] = [str(w.message) for w in caught if "samestep" in w.category.__module__]
    outcome["spread"], outcome["not spread"] = (counted() - before).tolist()
    (OUT / f"{name}.json").write_text(json.dumps(outcome))
