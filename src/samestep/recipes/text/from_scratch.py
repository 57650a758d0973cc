"""A text classifier that is trained from scratch, with a vocabulary made of its own data."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.errors import InputError
from samestep.recipes.run import Run
from samestep.recipes.text import models
from samestep.recipes.training import Training
from samestep.text import cutting
from samestep.text.tokenizer import FORMAT_VERSION, Tokenizer

TOKENIZER_FILE = "tokenizer.json"
_LEARNING_RATES = {"bag": {"sgd": 5.0, "adam": 0.05}, "cnn": {"sgd": 0.1, "adam": 3e-3}}


def encode(tokenizer: Tokenizer, strings: Any, max_length: int) -> Any:
    """The ids of the beginning of each text: lists for a list, a ragged tensor for a tensor."""
    return tokenizer.sequences(strings, length=max_length, truncating="post")


class Rows:
    """A source of `(ids, label)` for the Trainer. A row is padded only when it is asked for."""

    def __init__(self, ids: list[list[int]], labels: np.ndarray | None = None) -> None:
        self.ids, self.labels = ids, np.zeros(len(ids), np.int32) if labels is None else labels
        self._width = max(1, *map(len, ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        row = np.zeros(self._width, np.int32)
        row[: len(self.ids[index])] = self.ids[index]
        return row, self.labels[index]

    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.ids).encode() + self.labels.tobytes()).hexdigest()[:16]


class Encoder:
    """Turns texts into the model's input."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self.tokenizer, self._max_length = tokenizer, max_length

    @classmethod
    def load(cls, run: Run) -> "Encoder":
        return cls(Tokenizer.load(run.file(TOKENIZER_FILE)), run.settings["max_length"])

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder / TOKENIZER_FILE)

    def data(self, texts: Sequence[str], labels: np.ndarray) -> Rows:
        return Rows(encode(self.tokenizer, texts, self._max_length), labels)

    def inputs(self, texts: Sequence[str]) -> Rows:
        return Rows(encode(self.tokenizer, texts, self._max_length))

    def one_batch(self, texts: Sequence[str]) -> np.ndarray:
        rows = self.inputs(texts)
        return np.array([rows[index][0] for index in range(len(rows))])

    def in_graph(self, texts: tf.Tensor) -> tf.Tensor:
        ids = cutting.first_ids(self.tokenizer, texts, self._max_length).to_tensor()
        # One more column of padding, so that texts without a word still have a width.
        return tf.pad(ids, [(0, 0), (0, 1)])

    def examples(self) -> list[str]:
        """They skip the commonest words, which say little about a class."""
        words = len(self.tokenizer.words)
        ids = range(1 + words // 50, words + 1)
        return self.tokenizer.decode([ids[:3], ids[3:20]])


class FromScratch:
    def __init__(
        self, job: Training, texts: list[str], *, model: str, vocabulary_size: int, max_length: int
    ) -> None:
        stored_format = job.stored_or("tokenizer_format", FORMAT_VERSION)  # None in format 1.
        tokenizer = Tokenizer.fit(
            texts, max_size=vocabulary_size, format_version=stored_format or 1
        )
        if not tokenizer.words:
            raise InputError(f"The texts in {job.options.data} have no words. Check --text-column.")
        self.encoder = Encoder(tokenizer, max_length)
        self.optimizer = "adam", _LEARNING_RATES[model]
        self.settings: dict[str, Any] = {
            "model": model,
            "vocabulary_size": vocabulary_size,
            "tokenizer_format": stored_format,
            "max_length": max_length,
        }

    def model(self, data: Rows, classes: int) -> keras.Model:
        size = len(self.encoder.tokenizer)
        if self.settings["model"] == "cnn":
            return models.cnn(size, classes)
        return models.bag(models.inverse_document_frequency(data.ids, size), classes)
