"""Translate strings with a trained model."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import tracing
from samestep.errors import SamestepWarning
from samestep.recipes.run import Run
from samestep.recipes.translate.model import beam_search, teacher_forced
from samestep.recipes.translate.vocabulary import END, UNKNOWN, Vocabulary
from samestep.runtime import tuning

BEAM_WIDTH = 5
_BEAMS_AT_ONCE = 320


class Translator:
    """A trained model with its vocabulary. `in_graph` is all stock ops, so it can be exported."""

    def __init__(
        self, model: keras.Model, vocabulary: Vocabulary, max_length: int, beam_width: int
    ) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.max_length, self.beam_width = max_length, beam_width
        strings = tf.TensorSpec([None], tf.string)
        self._traced = tf.function(self.in_graph, input_signature=[strings], autograph=False)

    @classmethod
    def open(cls, run: Run, beam_width: int | None = None) -> Self:
        model, vocabulary = run.model(), Vocabulary.load(run.path)
        return cls(model, vocabulary, run.settings["max_length"], beam_width or BEAM_WIDTH)

    def in_graph(self, sentences: tf.Tensor) -> dict[str, tf.Tensor]:
        """For each string of a vector: a `translation`, and a `score`, its mean log-probability."""
        return self.from_ids(self._encode(sentences))

    def from_ids(self, source: tf.Tensor) -> dict[str, tf.Tensor]:
        """The same for padded rows of source ids, each ending with the id of END."""
        ids, scores = self._search(source)
        return {"translation": self.vocabulary.write(ids), "score": scores}

    def __call__(self, sentences: Sequence[str]) -> list[dict[str, Any]]:
        """Sentences of like length are decoded together; the results are in the given order."""
        lengths = np.array([len(ids) for ids in self.vocabulary.source.sequences(sentences)])
        if too_long := np.count_nonzero(lengths > self.max_length):
            warnings.warn(
                f"{too_long} input(s) are longer than the {self.max_length} tokens that this model "
                "reads, so only their beginning was translated. Give one sentence at a time.",
                SamestepWarning,
                stacklevel=2,
            )
        order = np.argsort(lengths, kind="stable")
        results: list[dict[str, Any]] = [{"input": sentence} for sentence in sentences]
        size = max(1, _BEAMS_AT_ONCE // self.beam_width)
        for rows in np.split(order, range(size, len(order), size)):
            batch = [sentences[row].encode(errors="replace") for row in rows]
            with tracing.calling_with(tuning.graph_settings(optimize=False)):
                found = self._traced(tf.constant(batch, tf.string))
            for row, text, score in zip(
                rows, found["translation"].numpy(), found["score"].numpy(), strict=True
            ):
                results[row] |= {"translation": text.decode(), "score": float(score)}
        return results

    def attention(self, sentence: str) -> tuple[np.ndarray, list[str], list[str]]:
        """The weights with which each token was written, the tokens read, and those written."""
        source = self._encode(tf.constant([sentence]))
        ids, _ = self._search(source)
        ids = ids[:, : np.count_nonzero(ids)]
        _, weights = teacher_forced(self.model, source, ids)
        read = [*self.vocabulary.source.split([sentence])[0][: source.shape[1] - 1], END]
        words = self.vocabulary.spelled.vocabulary
        return np.asarray(weights[0], float), read, [words[i] for i in ids[0].numpy()]

    def _encode(self, sentences: tf.Tensor) -> tf.Tensor:
        ids = self.vocabulary.source.sequences(
            sentences, length=self.max_length + 1, truncating="post", end=END
        )
        return tf.ensure_shape(ids.to_tensor(), [None, None])

    def _search(self, source: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        end, unknown = map(self.vocabulary.target.special_id, (END, UNKNOWN))
        return beam_search(self.model, source, width=self.beam_width, end=end, banned=[unknown])
