"""Print a digest of each graph that some tests lower, to show that a refactoring changes none.

    python benchmarks/lowered_digests.py before.txt tests/partition
    python benchmarks/lowered_digests.py after.txt tests/partition
    diff before.txt after.txt

A digest covers operations, attributes, devices and edges, but not names or the order of the nodes.
"""

import hashlib
import os
import sys

import pytest

from samestep.graph.writing import Executable


def digest(function, known):
    def hashed(*parts):
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    depth = sum(isinstance(key, type(function)) for key in known)
    known = known | {function: ""}
    known |= {value: hashed(depth, i) for i, value in enumerate(function.inputs)}
    for node in function.nodes:
        # A collective's keys count those that the process has made before it.
        inputs = node.inputs[:2] if "communication_hint" in node.attrs else node.inputs
        known[node] = hashed(
            node.op,
            node.device,
            sorted((k, v.SerializeToString(deterministic=True)) for k, v in node.attrs.items()),
            [known[value] for value in inputs],
            sorted({known[other] for other in node.after}),
            [digest(inner, known) for inner in node.functions],
        )
        known |= {value: hashed(known[node], value.index) for value in node.outputs}
    effects = sorted(known[node] for node in function.nodes if node.has_effect)
    return hashed([known[value] for value in function.outputs], effects)


def main(path, *tests):
    stock = Executable.__init__
    with open(path, "w") as out:

        def noting(executable, function, *rest):
            test = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            print(test, digest(function, {}), file=out, flush=True)
            stock(executable, function, *rest)

        Executable.__init__ = noting
        return pytest.main(["-q", *tests])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
