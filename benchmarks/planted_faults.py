"""Plant faults in samestep, one at a time, and see whether the first-call check catches them.

python benchmarks/planted_faults.py [--verify] [NAME...]

A fault is caught if the run warns of it, and ends with the weights of plain Python. With --verify,
`samestep verify` is asked too, with the first-call check off.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import forked_scripts
import numpy as np
import verified_scripts

SCRIPT = """\
import json, os, sys
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
layers, numbers = keras.layers, np.random.default_rng(0)
images, ids = numbers.normal(size=(33, 6, 6, 2)).astype("float32"), numbers.integers(0, 9, (33, 3))
labels = numbers.integers(0, 4, 33)
convolution, norm = layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization()
embedding, dense, head = layers.Embedding(9, 4), layers.Dense(8), layers.Dense(4)
dropout = layers.Dropout(0.3)
model = convolution, norm, embedding, dense, head
optimizer, warmth = keras.optimizers.Adam(0.01, global_clipnorm=5.0), tf.Variable(1.0)

@tf.function
def step(images, ids, labels):
    scale = tf.cond(warmth < 3, lambda: warmth * 0.5, lambda: warmth * 0.25)
    warmth.assign_add(1.0)
    with tf.GradientTape() as tape:
        x = tf.nn.max_pool2d(tf.nn.relu(norm(convolution(images), training=True)), 2, 2, "VALID")
        x = tf.concat([tf.reshape(x, [tf.shape(x)[0], 12]), tf.reduce_sum(embedding(ids), 1)], 1)
        x = dropout(tf.tanh(dense(x)), training=True)
        x += 0.3 * tf.random.normal(tf.shape(x))
        x = x / (1 + tf.reduce_max(tf.abs(x))) + 0.1 * tf.cumsum(x)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, head(x))
        pairs = tf.nn.log_softmax(tf.matmul(x, x, transpose_b=True))
        loss = scale * tf.reduce_mean(loss) - tf.reduce_mean(tf.linalg.diag_part(pairs))
    weights = [w for layer in model for w in layer.trainable_weights]
    optimizer.apply(tape.gradient(loss, weights), weights)
    return loss

for start in (0, 11, 22):
    step(images[start : start + 11], ids[start : start + 11], labels[start : start + 11])
print(json.dumps([float(x) for layer in model for w in layer.weights for x in np.ravel(w)]))
"""
FAULTS = {}


def wrong_rule(op, axes):
    def plant():
        from samestep.graph import operations

        operations.TABLE[op] = dataclasses.replace(operations.of(op), axes=axes)
        operations.of.cache_clear()

    FAULTS[f"rule_of_{op}"] = plant


def in_the_graph(name, module, function, op, change, which=0):
    """Change the `which`th node of this type in the graph that `function` returns or is given."""

    def plant():
        import importlib

        from samestep.graph.building import Builder
        from samestep.graph.nodes import Function

        owner = importlib.import_module(f"samestep.{module}")
        stock = getattr(owner, function)

        def faulty(*args, **kwargs):
            result = stock(*args, **kwargs)
            graph = result if isinstance(result, Function) else args[0]
            found = [node for node in graph.nodes if node.op == op]
            for node in found if which is None else found[which:][:1]:
                before, place = Function(), graph.nodes.index(node)
                change(node, Builder(before, node.device), graph)
                graph.nodes[place:place] = before.nodes
            return result

        setattr(owner, function, faulty)

    FAULTS[name] = plant


def misread(name, op, change, which=0):
    in_the_graph(name, "graph.reading", "read", op, change, which)


def lowered(name, op, change, which=0):
    in_the_graph(name, "partition.rewrite", "lower", op, change, which)


def become(op):
    return lambda node, *_: setattr(node, "op", op)


def scaled(position, factor):
    def change(node, builder, _):
        value = node.inputs[position]
        node.inputs[position] = builder.op("Mul", value, builder.constant(factor, value.dtype))
        node.inputs[position].shape = value.shape

    return change


def with_attribute(name, value):
    def change(node, *_):
        from samestep.graph.building import attribute

        node.attrs[name] = attribute(value)

    return change


def swapped(node, *_):
    node.inputs[:2] = node.inputs[1::-1]


def reversed_rows(position):
    def change(node, builder, _):
        node.inputs[position] = builder.op(
            "ReverseV2", node.inputs[position], builder.constant([0])
        )

    return change


def reversed_ids(node, *rest):
    if node.tag.number == 1:
        reversed_rows(1)(node, *rest)


def shifted(position, amount):
    def change(node, builder, _):
        value = node.inputs[position]
        node.inputs[position] = builder.op("AddV2", value, builder.constant(amount, value.dtype))

    return change


def not_summed(node, *_):
    node.op, node.inputs, node.tag = "Identity", node.inputs[:1], None
    node.attrs = {"T": node.attrs["T"]}


def before_the_branch(node, _, graph):
    """The assignment overtakes the read in the `tf.cond`."""
    branch = next(one for one in graph.nodes if one.op == "If")
    delta = node.inputs[1].node
    for one in (node, delta):
        graph.nodes.remove(one)
        graph.nodes.insert(graph.nodes.index(branch) - (one is delta), one)
    node.after, branch.after = [], [*branch.after, node]


# Wrong rules: an operation whose rows mix is said to treat each row by itself.
wrong_rule("Cumsum", "*,.->*")
wrong_rule("MatrixDiagPartV3", "n_,.,.->n")
wrong_rule("Max", "*,.->")
# Wrong sums.
lowered("no_sums", "CollectiveReduceV2", not_summed, None)
lowered("mean_of_means", "CollectiveReduceV2", scaled(0, 1 / 3), None)
lowered("first_device_counts_twice", "CollectiveReduceV2", scaled(0, 2))
lowered("one_addend_is_lost", "CollectiveReduceV2", scaled(0, 0), -1)
lowered("one_addend_is_off_by_a_hundredth", "CollectiveReduceV2", scaled(0, 1.01), -1)
lowered("maximum_in_place_of_sum", "CollectiveReduceV2", with_attribute("merge_op", "Max"), None)
lowered("one_slice_has_no_filter_gradient", "Conv2DBackpropFilter", scaled(2, 0), 1)
lowered("bias_gradient_of_one_slice_is_doubled", "BiasAddGrad", scaled(0, 2), 2)
# Wrong rows.
lowered(
    "labels_of_one_slice_are_reversed", "SparseSoftmaxCrossEntropyWithLogits", reversed_rows(1), 1
)
lowered("images_of_one_slice_are_reversed", "Conv2D", reversed_rows(0), 2)
lowered("gathered_rows_are_reversed", "Cumsum", reversed_rows(0), None)
lowered("ids_of_one_slice_are_reversed", "UnsortedSegmentSum", reversed_ids, None)
# Wrong random numbers.
lowered("noise_has_a_wrong_offset", "StatelessRandomNormalV2", shifted(2, 1), 1)
lowered("dropout_has_a_wrong_offset", "StatelessRandomUniformV2", shifted(2, 1), 1)
lowered("dropout_has_a_wrong_key", "StatelessRandomUniformV2", shifted(1, 1), None)
misread("seed_is_misread", "RandomStandardNormal", with_attribute("seed2", 77))
# A lost order, and lost or repeated effects.
misread("assignment_overtakes_a_read", "AssignAddVariableOp", before_the_branch)
misread("assignment_is_lost", "AssignAddVariableOp", scaled(1, 0))
lowered("moving_mean_is_wrong", "AssignVariableOp", scaled(1, 2), None)
lowered("update_has_a_doubled_rate", "ResourceApplyAdam", scaled(5, 2), None)
lowered("one_copy_of_a_weight_is_stale", "BiasAdd", shifted(1, 0.05), 1)
# Misread graphs.
misread("tanh_is_read_as_sigmoid", "Tanh", become("Sigmoid"))
misread("branches_are_swapped", "If", lambda node, *_: node.functions.reverse())
misread("operands_are_swapped", "Sub", swapped, 2)
misread("epsilon_is_misread", "FusedBatchNormV3", with_attribute("epsilon", 0.1))
misread("reverse_is_misread", "Cumsum", with_attribute("reverse", True))
misread("relu_gradient_is_halved", "ReluGrad", scaled(0, 0.5))


def planted(name):
    """The script, with samestep broken before its first step."""
    here = str(Path(__file__).parent)
    plant = (
        f"import sys; sys.path.append({here!r}); import planted_faults as p; p.FAULTS[{name!r}]()"
    )
    return f"{plant}\n{SCRIPT}"


def trial(folder, name, plain):
    """Whether the check warned, whether the weights are right, and the warning."""
    words = "run", "--devices", 3, "train.py"
    environment = {"SAMESTEP_VERIFY": "1", "TMPDIR": str(folder)}
    ended = forked_scripts.run(
        folder, planted(name) if name else SCRIPT, *words, environment=environment
    )
    is_right = not ended.code and np.allclose(ended.result, plain, rtol=1e-3, atol=1e-4)
    return "its own result differs" in ended.stderr, is_right, ended


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAULTS))
    parser.add_argument("--verify", action="store_true")
    arguments, caught, refused = parser.parse_args(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        plain = forked_scripts.run(Path(folder), SCRIPT).result
        for name in arguments.names:
            warned, is_right, ended = trial(Path(folder), name, plain)
            caught += warned and is_right
            how = "caught" if warned else "has no effect" if is_right else "MISSED"
            how += (
                ""
                if is_right
                else f", and the weights are WRONG {ended.stderr[-300:] * bool(ended.code)}"
            )
            if arguments.verify:
                found = verified_scripts.verify(Path(folder, "train.py"), devices=3)
                refused += found.exit_code == 1
                how += f"; verify exits with {found.exit_code}. {found.sentence} {found.output}"
            print(f"{name}: {how}", flush=True)
    print(f"{caught} of {len(arguments.names)} were caught, and ended with plain Python's weights")
    if arguments.verify:
        print(f"verify refused {refused} of them")
    return caught < 0.93 * len(arguments.names)


if __name__ == "__main__":
    sys.exit(main())
