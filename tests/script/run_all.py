"""run_all.py OUT [NAME...]: run the scripts in one process, to import TensorFlow once.

Under `samestep run`, each matrix product and convolution also writes down the rows that it gets.
"""

import json
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import common  # noqa: F401 (it sets float64)
import keras
import numpy as np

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

    prune = rewrite.prune
    rewrite.prune = lambda function: (prune(function), noted(function))


if rewrite := sys.modules.get("samestep.partition.rewrite"):
    note_rows(rewrite)
for path in sorted(Path(__file__).with_name("scripts").glob("*.py")):
    if (name := path.stem) not in (sys.argv[2:] or [name]):
        continue
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = runpy.run_path(str(path))
            values = np.concatenate([np.ravel(x) for x in keras.tree.flatten(found["result"])])
            outcome = {"values": values.tolist(), "plain": found.get("equals_plain_python", True)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
    outcome["warnings"] = [str(w.message) for w in caught if "samestep" in w.category.__module__]
    (OUT / f"{name}.json").write_text(json.dumps(outcome))
