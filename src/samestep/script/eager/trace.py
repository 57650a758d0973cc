"""The eager operations that have been put off, and the two ways of running them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from samestep.compat import eager
from samestep.compat.pending import Pending
from samestep.graph import operations
from samestep.graph.operations import Operation, Sizes
from samestep.graph.reading import Concrete
from samestep.script.eager.forms import RESOURCE, Form


class Entry(NamedTuple):
    form: Form
    # For each input: the number of one of the trace's tensors, or ~n for the nth from outside.
    sources: tuple[int | None, ...]  # A setting has None.
    is_gradient: bool


class Trace:
    def __init__(self, compute: Callable[[], None]) -> None:
        """`compute` runs this trace, when one of its tensors is read."""
        self._compute = compute
        self.entries: list[Entry] = []
        self.given: list[tf.Tensor] = []  # The tensors and variables from outside.
        self._places: dict[int, int] = {}
        self._tensors: list[weakref.ref[Pending]] = []
        self.has_writes = False

    def has(self, tensor: Any) -> bool:
        return type(tensor) is Pending and tensor.compute is self._compute

    def uses(self, handle: tf.Tensor) -> bool:
        return id(handle) in self._places

    def add(self, form: Form, inputs: Sequence[Any], is_gradient: bool) -> list[Pending]:
        sources: list[int | None] = []
        for place, given in enumerate(inputs):
            if type(given) is Pending:
                sources.append(given.number)
            elif place in form.settings:
                sources.append(None)
            else:
                if id(given) not in self._places:
                    self._places[id(given)] = len(self.given)
                    self.given.append(given)
                sources.append(~self._places[id(given)])
        self.entries.append(Entry(form, tuple(sources), is_gradient))
        kinds = enumerate(form.results or (), len(self._tensors))
        outputs = [Pending(kind, number, self._compute) for number, kind in kinds]
        self._tensors += map(weakref.ref, outputs)
        self.has_writes |= not outputs
        return outputs

    def wanted(self) -> list[Pending]:
        """Its tensors that anything still refers to."""
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    @property
    def arguments(self) -> list[tf.Tensor]:
        return [x for x in self.given if x.dtype.as_datatype_enum != RESOURCE]

    def run(self, wanted: Sequence[int]) -> list[tf.Tensor]:
        """One operation after the other, as eager execution would have."""

        def execute(entry: Entry, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            form = entry.form
            return eager.execute(form.device, form.op, inputs, form.attrs, len(form.results or ()))

        return self._follow(execute, self.given, wanted)

    def function(self, wanted: Sequence[int], loss: int | None, weights: Sequence[Any]) -> Concrete:
        """It takes the `arguments`, and returns any loss, and then all that is `wanted`."""

        def add(entry: Entry, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            settings = entry.form.settings
            inputs = [tf.constant(x.numpy()) if i in settings else x for i, x in enumerate(inputs)]
            with tf.name_scope("gradient_tape/" if entry.is_gradient else "forward/"):
                return eager.add_operation(entry.form.op, inputs, entry.form.attrs)

        def step(*arguments: tf.Tensor) -> dict[str, Any]:
            own = iter(arguments)
            given = [x if x.dtype == tf.resource else next(own) for x in self.given]
            for weight in weights:
                eager.variable_accessed(weight)
            first = [] if loss is None else [loss]
            outputs = self._follow(add, given, [*first, *wanted])
            return {"loss": outputs[0] if first else None, "wanted": outputs[len(first) :]}

        specs = map(tf.TensorSpec.from_tensor, self.arguments)
        return tf.function(step, autograph=False).get_concrete_function(*specs)

    def is_closed(self, wanted: Sequence[int]) -> bool:
        """Whether what an operation keeps for its own gradient stays inside it."""
        private: set[int] = set()
        made = 0
        for form, sources, _ in self.entries:
            entry, count = operations.of(form.op), len(form.results or ())
            if entry.workspace and private.isdisjoint(sources):
                return False
            private.update(range(made, made + count)[entry.private_from or count :])
            made += count
        return private.isdisjoint(wanted)

    def flops(self) -> float:
        return sum(entry.cost(*shapes) for entry, *shapes in self._costly() if entry.cost)

    def roles(self) -> list[str]:
        """Of the arguments. The batch's size divides the rows of the first costly operation."""
        firsts = (inputs[entry.rows or 0][0] for entry, inputs, _ in self._costly())
        rows = next(firsts, 0)
        lengths = [x.shape[0] if x.shape.rank else 0 for x in self.arguments]
        fitting = Counter(n for n in lengths if n > 1 and not rows % n)
        batch = rows if rows in fitting else max(fitting, key=fitting.__getitem__, default=None)
        return ["dense" if batch in (length, None) else "other" for length in lengths]

    def _costly(self) -> Iterator[tuple[Operation, Sizes, Sizes]]:
        """Each with the shapes of its inputs and of its outputs."""
        shapes = [kind[0] for entry in self.entries for kind in entry.form.results or ()]
        for form, sources, _ in self.entries:
            if (entry := operations.of(form.op)).cost:
                inputs = [
                    () if s is None else shapes[s] if s >= 0 else self.given[~s].shape.as_list()
                    for s in sources
                ]
                yield entry, inputs, [kind[0] for kind in form.results or ()]

    def _follow(
        self,
        make: Callable[[Entry, list[tf.Tensor]], list[tf.Tensor]],
        given: Sequence[tf.Tensor],
        wanted: Sequence[int],
    ) -> list[tf.Tensor]:
        uses = Counter([*wanted, *(source for entry in self.entries for source in entry.sources)])
        tensors: list[tf.Tensor | None] = []

        def take(source: int) -> tf.Tensor:
            if source < 0:
                return given[~source]
            tensor = tensors[source]
            uses[source] -= 1
            if not uses[source]:
                tensors[source] = None
            return tensor

        for entry in self.entries:
            places = enumerate(entry.sources)
            tensors += make(
                entry, [entry.form.settings[i] if s is None else take(s) for i, s in places]
            )
        return list(map(take, wanted))
