"""A translator's two vocabularies: from sentences to ids, and from ids to a written sentence."""

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from samestep.errors import InputError
from samestep.storage import files
from samestep.text.tokenizer import FORMAT_VERSION, Tokenizer

FILE = "vocabulary.json"
END, UNKNOWN = "<end>", "<unk>"
_FEW_SENTENCES = 2000  # With more, words seen once are left out, which trains the unknown token.


@dataclass(frozen=True)
class Vocabulary:
    """The model sees lower case only. Capitals are put back as the training targets had them."""

    source: Tokenizer
    target: Tokenizer
    spelled: Tokenizer  # The target's ids, with each word as it is usually written: "Tom", "I".
    capitalize: bool

    @classmethod
    def fit(
        cls,
        sources: Sequence[str],
        targets: Sequence[str],
        max_size: int,
        format_version: int = FORMAT_VERSION,
    ) -> Self:
        rules: dict[str, Any] = {
            "punctuation": "keep",
            "oov_token": UNKNOWN,
            "reserved": [END],
            "format_version": format_version,
        }
        min_count = 2 if len(sources) > _FEW_SENTENCES else 1
        source, target = (
            Tokenizer.fit(side, max_size=max_size, min_count=min_count, **rules)
            for side in (sources, targets)
        )
        written = Tokenizer((), lower=False, **rules).split(targets)
        # A sentence's first word says little about how that word is written.
        counts = collections.Counter(word for words in written for word in words[1:])
        rarest_first = [word for word, _ in reversed(counts.most_common())]
        usual = dict(zip(map(" ".join, target.split(rarest_first)), rarest_first, strict=True))
        spelled = Tokenizer([usual.get(word, word) for word in target.words], lower=False, **rules)
        capitals = sum(text[0].isupper() - text[0].islower() for text in targets)
        return cls(source, target, spelled, capitals > 0)

    def write(self, ids: tf.Tensor) -> tf.Tensor:
        """The sentence for each row of target ids, in stock ops."""
        texts = self.spelled.decode(ids, end=END)
        if not self.capitalize:
            return texts
        first = tf.strings.regex_replace(texts, r"^([¿¡\"'(]*.?).*", r"\1")
        rest = tf.strings.regex_replace(texts, r"^[¿¡\"'(]*.?(.*)", r"\1")
        return tf.strings.upper(first, encoding="utf-8") + rest

    def save(self, run: Path) -> None:
        config = {
            name: getattr(self, name).get_config() for name in ("source", "target", "spelled")
        }
        text = json.dumps(config | {"capitalize": self.capitalize}, ensure_ascii=False)
        files.write_text(run / FILE, text)

    @classmethod
    def load(cls, run: Path) -> Self:
        try:
            config = json.loads((run / FILE).read_bytes())
            source, target, spelled = (
                Tokenizer.from_config(config[name]) for name in ("source", "target", "spelled")
            )
            return cls(source, target, spelled, config["capitalize"])
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{run / FILE} is missing or damaged. Run the training command again to write it."
            ) from None
