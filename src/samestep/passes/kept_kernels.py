"""Seeded samplers whose numbers no stateless operation can give, such as `tf.random.categorical`.

TensorFlow's own kernel draws them, once for the whole batch. One kernel serves all the graphs of a
function, which are several if its batches differ in size, so they call it through Python. A counter
says how much it has drawn. If that is set, as by a checkpoint, a new kernel draws up to there.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from samestep.compat import runtime
from samestep.graph import reading
from samestep.graph.nodes import Function, Node, Value

# The stateless stand-ins count in steps of this, which is nothing that a kernel has drawn.
STRIDE = 1 << 40
_MOST = 1 << 20  # Numbers that are drawn and dropped at a time.


class KeptKernel:
    def __init__(self, node: Node) -> None:
        self._op, self._graph = node.op, tf.Graph()
        with self._graph.as_default():
            self._inputs = [tf.compat.v1.placeholder(value.dtype) for value in node.inputs]
            self._outputs = self._graph.create_op(node.op, self._inputs, attrs=node.attrs).outputs
        self._kernel: Callable[..., list[np.ndarray]] | None = None
        self._position = 0
        types = [tf.int64, *(value.dtype for value in node.outputs)]
        specs = [tf.TensorSpec(None, one) for one in (tf.int64, *(v.dtype for v in node.inputs))]
        self._call = tf.function(
            lambda *given: tf.numpy_function(self._draw, given, types), autograph=False
        ).get_concrete_function(*specs)

    def call(self, position: Value, inputs: Sequence[Value], into: Function) -> list[Value]:
        """Append the call. It gives the counter's new value, and then the operation's outputs."""
        return reading.inline(self._call, [position, *inputs], into)

    def _draw(self, position: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        wanted = int(position) % STRIDE
        if self._kernel is None or wanted < self._position:
            # A session has kernels of its own. It runs them on this thread, since the step may hold
            # all of TensorFlow's.
            config = runtime.session_config()
            config.inter_op_parallelism_threads = -1
            session = tf.compat.v1.Session(graph=self._graph, config=config)
            self._kernel, self._position = session.make_callable(self._outputs, self._inputs), 0
        for dummies in self._fillers(wanted - self._position, inputs):
            self._kernel(*dummies)
        outputs = self._kernel(*inputs)
        self._position = wanted + self._amount(outputs[0])
        return [np.asarray(self._position, np.int64), *outputs]

    def _amount(self, drawn: np.ndarray) -> int:
        """How far a call moves the stream, in a unit of this operation's."""
        if self._op == "Multinomial":
            return len(drawn) * -(-drawn.shape[1] // 4)
        return drawn.size if self._op == "RandomPoissonV2" else 1

    def _fillers(self, amount: int, like: Sequence[np.ndarray]) -> Iterator[Sequence[np.ndarray]]:
        """The inputs of calls that move the stream by this much."""
        sizes = (min(_MOST, amount - start) for start in range(0, amount, _MOST))
        if self._op == "Multinomial":
            return ([np.zeros((n, 1), like[0].dtype), np.array(4, np.int32)] for n in sizes)
        if self._op == "RandomPoissonV2":
            return ([np.array([n], like[0].dtype), np.zeros((), like[1].dtype)] for n in sizes)
        return itertools.repeat(like, amount)
