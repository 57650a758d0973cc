"""The Tokenizer: text to ids and back, with the same ops in training and in an exported graph."""

import collections
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf

from samestep.errors import InputError
from samestep.storage.files import local_path
from samestep.text import ragged, splitting

FORMAT_VERSION = 2
"""Each format has its own rules for splitting text, and a stored tokenizer keeps those it had."""

Side = Literal["pre", "post"]
Punctuation = Literal["drop", "keep"]

_CHUNK_BYTES = 1 << 20


class Tokenizer:
    """A fixed vocabulary, and the rules that cut text into its tokens.

    Id 0 is padding. The words follow from 1, then the out-of-vocabulary token, then the reserved
    tokens, so neither of these moves a word's id. `len(tokenizer)` is the size for an `Embedding`.

    Given Python or NumPy values, the methods return such values, and do not start TensorFlow's
    runtime, so devices can still be chosen afterwards. Given tensors, they return tensors, and
    work in `tf.function`, `tf.data` and a SavedModel with no lookup table to track.
    """

    def __init__(
        self,
        words: Iterable[str],
        *,
        lower: bool = True,
        punctuation: Punctuation = "drop",
        oov_token: str | None = "<unk>",
        reserved: Sequence[str] = (),
        format_version: int = FORMAT_VERSION,
    ) -> None:
        _check_choice("punctuation", punctuation, ("drop", "keep"))
        if format_version not in (1, FORMAT_VERSION):
            raise InputError(
                f"format_version is {format_version!r}, and this samestep has 1 and "
                f"{FORMAT_VERSION}. A later one needs a later samestep."
            )
        self.format_version = format_version
        self.words = _distinct_strings("words", words)
        self.lower = bool(lower)
        self.punctuation = punctuation
        self.oov_token = oov_token
        self.reserved = _distinct_strings("reserved", reserved)
        self._special = _distinct_strings(
            "oov_token and reserved", ([] if oov_token is None else [oov_token]) + [*reserved]
        )

    @classmethod
    def fit(
        cls,
        texts: Iterable[str],
        *,
        max_size: int | None = None,
        min_count: int = 1,
        lower: bool = True,
        punctuation: Punctuation = "drop",
        oov_token: str | None = "<unk>",
        reserved: Sequence[str] = (),
        format_version: int = FORMAT_VERSION,
    ) -> Self:
        """Number the words of `texts` by frequency; of two equally frequent, the earlier first.

        Args:
            max_size: The most ids, counting padding and the special tokens.
            min_count: Words seen fewer times are left out.
            punctuation: "drop" it, as for classifying, or "keep" each mark as a token.
            oov_token: Stands for every unknown word. With None, unknown words are skipped.
            reserved: Tokens that no text can produce, such as "<start>" and "<end>".
            format_version: 1 splits text as samestep 0.1.0 did, for a model trained on its ids.
        """
        rules: dict[str, Any] = {
            "lower": lower,
            "punctuation": punctuation,
            "oov_token": oov_token,
            "reserved": reserved,
            "format_version": format_version,
        }
        empty = cls((), **rules)
        if max_size is not None and max_size <= len(empty):
            raise InputError(
                f"max_size={max_size} leaves no room for a word: padding and the special tokens "
                f"take {len(empty)} ids."
            )
        counts: collections.Counter[bytes] = collections.Counter()
        for chunk in _chunks(texts):
            counts.update(empty._split_chunk(chunk).values.tolist())
        ranked = counts.most_common(None if max_size is None else max_size - len(empty))
        return cls((word.decode() for word, count in ranked if count >= min_count), **rules)

    def __len__(self) -> int:
        return 1 + len(self.words) + len(self._special)

    @property
    def index(self) -> dict[str, int]:
        """The id of each word."""
        return {word: number for number, word in enumerate(self.words, 1)}

    @property
    def vocabulary(self) -> list[str]:
        """The token of each id, with "" for padding."""
        return ["", *self.words, *self._special]

    def special_id(self, token: str) -> int:
        """The id of the out-of-vocabulary token or of a reserved one."""
        if token not in self._special:
            raise InputError(
                f"{token!r} is not one of this tokenizer's special tokens {list(self._special)}. "
                "Name it in `reserved` when fitting."
            )
        return 1 + len(self.words) + self._special.index(token)

    def split(self, texts: Any) -> Any:
        """The tokens of each text, known or not: lists of strings, or a ragged tensor."""
        if tf.is_tensor(texts):
            return splitting.split(_vector(texts), **self._rules)
        rows = (row for chunk in _chunks(texts) for row in self._split_chunk(chunk).to_list())
        return [[token.decode() for token in row] for row in rows]

    def sequences(
        self,
        texts: Any,
        *,
        length: int | None = None,
        truncating: Side = "pre",
        start: str | None = None,
        end: str | None = None,
    ) -> Any:
        """As `encode`, without padding: lists of ids, or a ragged tensor."""
        options = self._checked_options(length, truncating, start, end)
        if tf.is_tensor(texts):
            return self._sequences(_vector(texts), **options)
        program = _program(self._sequences, tf.string, 1, **options)
        return [row for chunk in _chunks(texts) for row in program(chunk).to_list()]

    def encode(
        self,
        texts: Any,
        *,
        length: int | None = None,
        padding: Side = "pre",
        truncating: Side = "pre",
        start: str | None = None,
        end: str | None = None,
    ) -> Any:
        """An int32 matrix with one row of ids for each text.

        Args:
            length: The width of the matrix. By default, that of the longest row.
            padding: Whether zeros go before ("pre") or after ("post") a short row.
            truncating: Whether a long row loses its beginning ("pre") or its end ("post").
            start, end: Reserved tokens to put around each row. They count towards `length`,
                and are never truncated.
        """
        _check_choice("padding", padding, ("pre", "post"))
        options = self._checked_options(length, truncating, start, end) | {"padding": padding}
        if tf.is_tensor(texts):
            return self._padded(_vector(texts), **options)
        program = _program(self._padded, tf.string, 1, **options)
        blocks = [program(chunk) for chunk in _chunks(texts)]
        width = max(block.shape[1] for block in blocks)
        before, after = (1, 0) if padding == "pre" else (0, 1)
        gaps = (width - block.shape[1] for block in blocks)
        return np.concatenate(
            [
                np.pad(block, [(0, 0), (before * gap, after * gap)])
                for block, gap in zip(blocks, gaps, strict=True)
            ]
        )

    def decode(self, ids: Any, *, end: str | None = None) -> Any:
        """Readable text for each row of ids, without padding and reserved tokens.

        Args:
            end: A reserved token. Whatever follows it in a row is left out.
        """
        end_id = None if end is None else self.special_id(end)
        if tf.is_tensor(ids):
            dense = ids.to_tensor() if isinstance(ids, tf.RaggedTensor) else ids
            return self._texts(tf.cast(dense, tf.int32), end_id=end_id)
        program = _program(self._texts, tf.int32, 2, end_id=end_id)
        return [text.decode() for text in program(_id_matrix(ids, len(self)))]

    def get_config(self) -> dict[str, Any]:
        """What `save` writes, as a dictionary."""
        return {
            "format_version": self.format_version,
            "lower": self.lower,
            "punctuation": self.punctuation,
            "oov_token": self.oov_token,
            "reserved": list(self.reserved),
            "words": list(self.words),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The inverse of `get_config`."""
        options: dict[str, Any] = {"format_version": None, **config}
        return cls(**options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokenizer as JSON, atomically."""
        partial = Path(f"{local_path(path)}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(self.get_config(), ensure_ascii=False, indent=1), "utf-8")
            partial.replace(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        path = local_path(path)
        try:
            return cls.from_config(json.loads(path.read_bytes()))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not a file from Tokenizer.save: {error}") from error

    @property
    def _rules(self) -> dict[str, Any]:
        keep = self.punctuation == "keep"
        return {"lower": self.lower, "keep_punctuation": keep, "version": self.format_version}

    def _split_chunk(self, chunk: np.ndarray) -> Any:
        return _program(splitting.split, tf.string, 1, **self._rules)(chunk)

    def _checked_options(
        self, length: int | None, truncating: Side, start: str | None, end: str | None
    ) -> dict[str, Any]:
        _check_choice("truncating", truncating, ("pre", "post"))
        first, last = (() if token is None else (self.special_id(token),) for token in (start, end))
        if length is not None and length <= len(first + last):
            raise InputError(f"length={length} leaves no room for a word.")
        return {"length": length, "truncating": truncating, "first": first, "last": last}

    @functools.cached_property
    def _by_hash(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of padding and the words in rising order, and the id of each."""
        hashes = _program(_hash, tf.string, 1)(_byte_strings(["", *self.words]))
        order = np.argsort(hashes)
        return hashes[order], order.astype(np.int32)

    def _look_up(self, tokens: tf.Tensor) -> tf.Tensor:
        """The id of each token, or -1. A binary search in constants needs no table resource."""
        hashes, ids = self._by_hash
        places = tf.minimum(tf.searchsorted(hashes, _hash(tokens)), len(ids) - 1)
        found = tf.gather(ids, places)
        same = tf.equal(tf.gather(_byte_strings(["", *self.words]), found), tokens)
        return tf.where(same, found, -1)

    def _sequences(
        self,
        texts: tf.Tensor,
        *,
        length: int | None,
        truncating: Side,
        first: tuple[int, ...],
        last: tuple[int, ...],
    ) -> tf.RaggedTensor:
        tokens = splitting.split(texts, **self._rules)
        ids = tokens.with_flat_values(self._look_up(tokens.flat_values))
        if self.oov_token is None:
            ids = ragged.keep(ids, ids.values > 0)
        else:
            unknown = self.special_id(self.oov_token)
            ids = ids.with_values(tf.where(ids.values > 0, ids.values, unknown))
        if length is not None:
            ids = ragged.truncate(ids, length - len(first + last), before=truncating == "pre")
        return ragged.surround(ids, first, last)

    def _padded(self, texts: tf.Tensor, *, padding: Side, **options: Any) -> tf.Tensor:
        ids = self._sequences(texts, **options)
        return ragged.pad(ids, options["length"], before=padding == "pre")

    def _texts(self, ids: tf.Tensor, *, end_id: int | None) -> tf.Tensor:
        shown = (ids > 0) & (ids < len(self) - len(self.reserved))
        if end_id is not None:
            shown &= tf.equal(tf.cumsum(tf.cast(tf.equal(ids, end_id), tf.int32), axis=1), 0)
        tokens = tf.gather(_byte_strings(self.vocabulary), tf.boolean_mask(ids, shown))
        lengths = tf.reduce_sum(tf.cast(shown, tf.int64), axis=1)
        return splitting.join(tf.RaggedTensor.from_row_lengths(tokens, lengths, validate=False))


@functools.lru_cache(maxsize=32)
def _program(
    ops: Callable[..., Any], dtype: tf.DType, rank: int, **options: Any
) -> Callable[[np.ndarray], Any]:
    """`ops` as a function of arrays.

    It runs in a session of its own, because the first eager op fixes the process's devices, and
    text is usually tokenized before a Trainer asks for them.
    """
    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(dtype, [None] * rank)
        result = ops(given, **options)
    threads = tf.config.threading.get_intra_op_parallelism_threads()  # The first session sets it.
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, intra_op_parallelism_threads=threads)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    return lambda values: session.run(result, {given: values})


def _hash(tokens: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(tokens, np.iinfo(np.int64).max)


def _vector(texts: tf.Tensor) -> tf.Tensor:
    if texts.dtype != tf.string or texts.shape.rank not in (None, 1):
        raise InputError(
            f"Expected a vector of strings, not {texts.dtype.name} of shape {texts.shape}. "
            "Batch a dataset before encoding it, or pass `text[None]`."
        )
    return tf.ensure_shape(texts, [None])


def _byte_strings(texts: Iterable[str]) -> np.ndarray:
    return np.array([text.encode() for text in texts], dtype=object)


def _chunks(texts: Iterable[str]) -> Iterator[np.ndarray]:
    """At least one array of UTF-8 strings, each small enough to bound the ops' memory."""
    if isinstance(texts, str | bytes):
        raise InputError("Expected several texts, not one string. Pass a list: [text].")
    chunk: list[bytes] = []
    size = 0
    for position, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise InputError(f"Text {position} is a {type(text).__name__}, not a string.")
        if size > _CHUNK_BYTES:
            yield np.array(chunk, dtype=object)
            chunk, size = [], 0
        chunk.append(text.encode(errors="surrogatepass") if isinstance(text, str) else bytes(text))
        size += len(chunk[-1])
    yield np.array(chunk, dtype=object)


def _id_matrix(ids: Iterable[Sequence[int]], size: int) -> np.ndarray:
    rows = [np.asarray(row) for row in ids]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise InputError("Expected rows of whole numbers. For one row, pass [ids].")
    matrix = np.zeros((len(rows), max(map(len, rows), default=0)), np.int32)
    for padded, row in zip(matrix, rows, strict=True):
        if (outside := row[(row < 0) | (row >= size)]).size:
            raise InputError(f"Id {outside[0]} is outside this tokenizer's 0 to {size - 1}.")
        padded[: len(row)] = row
    return matrix


def _distinct_strings(name: str, values: Iterable[str]) -> tuple[str, ...]:
    strings = tuple(values)
    if isinstance(values, str) or not all(isinstance(item, str) and item for item in strings):
        raise InputError(f"{name} must be a list of strings, none of them empty.")
    if len(set(strings)) < len(strings):
        repeated = collections.Counter(strings).most_common(1)[0][0]
        raise InputError(f"{repeated!r} occurs twice in {name}.")
    return strings


def _check_choice(name: str, value: str, choices: tuple[str, str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}.")
