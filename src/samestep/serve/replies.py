"""Arrays to reply bodies, by TensorFlow Serving's JSON rules.

A reply is written in pieces, because a number takes about 150 bytes while it is being formatted.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus

import numpy as np

from samestep.serve import examples
from samestep.serve.codec import JSON_TYPES, Arrays
from samestep.serve.status import Code, RequestError

PIECE_VALUES = 1 << 14

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def size_of(outputs: Arrays) -> int:
    """The bytes that the outputs take, with those of their strings."""
    strings = (array.flat for array in outputs.values() if array.dtype == object)
    return sum(array.nbytes for array in outputs.values()) + sum(sum(map(len, s)) for s in strings)


def require_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(
            f"The reply would be over the limit of {limit} bytes (--max_reply_bytes). Send fewer "
            "rows in each request.",
            Code.RESOURCE_EXHAUSTED,
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def encode(pieces: Iterable[str], limit: int) -> bytearray:
    """The body, which is given up as soon as it passes `limit` bytes."""
    body = bytearray()
    for piece in pieces:
        body += piece.encode()
        require_size(len(body), limit)
    return body


def predictions(outputs: Arrays) -> Iterator[str]:
    """The reply in row form."""
    if len({array.shape[:1] for array in outputs.values()}) > 1 or not all(
        array.ndim for array in outputs.values()
    ):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        raise RequestError(
            f"The outputs do not share a first dimension ({shapes}), so they cannot be given as "
            "rows. Send 'inputs' instead of 'instances'."
        )

    def write(rows: slice) -> Iterator[str]:
        if rows.stop - rows.start == 1:
            yield from _tensors({name: array[rows.start, ...] for name, array in outputs.items()})
            return
        items = {name: _items(array[rows], name, rank=1) for name, array in outputs.items()}
        named = (dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=True))
        yield ", ".join(map(_named_if_several, named))

    yield '{"predictions": '
    yield from _rows_in_pieces(list(outputs.values()), write)
    yield "}"


def columns(outputs: Arrays) -> Iterator[str]:
    """The reply in columnar form."""
    yield '{"outputs": '
    yield from _tensors(outputs)
    yield "}"


def classifications(outputs: Arrays, count: int) -> Iterator[str]:
    """A list of `[label, score]` for each of `count` examples."""
    labels, scores = examples.labels_and_scores(outputs, count)

    def write(rows: slice) -> Iterator[str]:
        texts = _scalars(labels[rows], "classes"), _scalars(scores[rows], "scores")
        pairs = list(map(_list, zip(*texts, strict=True)))
        yield ", ".join(_nest(pairs, scores[rows].shape, rank=1))

    yield '{"results": '
    yield from _rows_in_pieces([labels, scores], write)
    yield "}"


def regressions(outputs: Arrays, count: int) -> Iterator[str]:
    """A number for each of `count` examples."""
    yield '{"results": '
    yield from _tensor(examples.regression_values(outputs, count).ravel(), "outputs")
    yield "}"


def _rows_in_pieces(
    arrays: list[np.ndarray], write: Callable[[slice], Iterator[str]]
) -> Iterator[str]:
    """A JSON list of the arrays' rows, of which `write` is given as many as fill a piece."""
    count = min(map(len, arrays), default=0)
    step = max(1, PIECE_VALUES // max(1, sum(math.prod(array.shape[1:]) for array in arrays)))
    yield "["
    for start in range(0, count, step):
        yield ", " * bool(start)
        yield from write(slice(start, min(start + step, count)))
    yield "]"


def _tensors(arrays: Arrays) -> Iterator[str]:
    """One tensor as it is, or several as an object."""
    is_named = len(arrays) != 1
    yield "{" * is_named
    for number, (name, array) in enumerate(arrays.items()):
        yield ", " * bool(number) + f"{json.dumps(name)}: " * is_named
        yield from _tensor(array, name)
    yield "}" * is_named


def _tensor(array: np.ndarray, name: str) -> Iterator[str]:
    def write(rows: slice) -> Iterator[str]:
        if rows.stop - rows.start == 1:
            yield from _tensor(array[rows.start, ...], name)
        else:
            yield ", ".join(_items(array[rows], name, rank=1))

    if math.prod(filter(None, array.shape)) <= PIECE_VALUES:
        yield _items(array, name, rank=0)[0]
    else:
        yield from _rows_in_pieces([array], write)


def _items(array: np.ndarray, name: str, *, rank: int) -> list[str]:
    return _nest(_scalars(array, name), array.shape, rank=rank)


def _nest(items: list[str], shape: tuple[int, ...], *, rank: int) -> list[str]:
    """Bracket flat items from the innermost axis outwards, until `rank` axes are left."""
    for axis in reversed(range(rank, len(shape))):
        size = shape[axis]
        items = [_list(items[n * size : (n + 1) * size]) for n in range(math.prod(shape[:axis]))]
    return items


def _scalars(array: np.ndarray, name: str) -> list[str]:
    values = array.ravel().tolist()
    if array.dtype == object:
        if name.endswith("_bytes"):
            return [f'{{"b64": "{base64.b64encode(value).decode()}"}}' for value in values]
        return [json.dumps(value.decode(errors="replace"), ensure_ascii=False) for value in values]
    if array.dtype.name not in JSON_TYPES:
        raise RequestError(
            f"Output '{name}' is {array.dtype.name}, which JSON replies cannot carry. "
            "Export the model with float32 outputs."
        )
    if array.dtype.kind == "f":
        return _decimals(values, array.dtype)
    return [str(value).lower() for value in values]


def _decimals(values: list[float], dtype: np.dtype) -> list[str]:
    """Each number with six digits if that reads back exactly, else with all that its type needs."""
    texts = [f"{value:g}" for value in values]
    with np.errstate(over="ignore"):
        inexact = np.array(list(map(float, texts)), dtype) != np.array(values, dtype)
    full = ".9g" if dtype == np.float32 else ".17g"
    for index in np.flatnonzero(inexact).tolist():
        texts[index] = format(values[index], full)
    return [t if "." in t or "e" in t else _NOT_FINITE.get(t, t + ".0") for t in texts]


def _list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _object(items: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{json.dumps(key)}: {item}" for key, item in items.items()) + "}"


def _named_if_several(items: Mapping[str, str]) -> str:
    return _object(items) if len(items) != 1 else next(iter(items.values()))
