"""`samestep train translate`: from sentence pairs to a translator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.data.buckets import Bucketed
from samestep.errors import InputError
from samestep.formats import contents, texts
from samestep.formats.texts import Input
from samestep.recipes import text_inputs
from samestep.recipes.divergence import loss_of_guessing
from samestep.recipes.optimizers import make_optimizer, warm_up_and_decay
from samestep.recipes.options import TrainingOptions
from samestep.recipes.prediction import Prediction
from samestep.recipes.run import Run
from samestep.recipes.training import Training, say, warn_of_skipped
from samestep.recipes.translate import report, split
from samestep.recipes.translate.decoding import BEAM_WIDTH, Translator
from samestep.recipes.translate.model import build, teacher_forced
from samestep.recipes.translate.vocabulary import END, Vocabulary
from samestep.report.page import Section
from samestep.text.tokenizer import FORMAT_VERSION, Tokenizer


def step(model: keras.Model, batch: Any, training: bool) -> dict[str, Any]:
    """A loss for each token, with a weight of 0 for padding."""
    source, target = batch
    logits, _ = teacher_forced(model, source, target, training)
    logits = tf.cast(logits, keras.config.floatx())
    smoothing, size = 0.1 if training else 0.0, logits.shape[-1]
    wanted = tf.one_hot(
        target, size, 1 - smoothing + smoothing / size, smoothing / size, dtype=logits.dtype
    )
    real = target != 0
    return {
        "loss": (tf.nn.softmax_cross_entropy_with_logits(wanted, logits), real),
        "accuracy": (tf.argmax(logits, -1) == tf.cast(target, tf.int64), real),
    }


def train(
    options: TrainingOptions,
    *,
    source_column: str | None = None,
    target_column: str | None = None,
    header: bool | None = None,
    attention: str = "general",
    units: int = 256,
    dropout: float = 0.25,
    vocabulary_size: int = 16000,
    max_length: int = 80,
) -> dict[str, Any] | None:
    job = Training("translate", options, batch_size=128, epochs=12)
    columns: dict[str, Any] = {
        "source_column": source_column,
        "target_column": target_column,
        "header": header,
    }
    tokenizer_format = job.stored_or(
        "tokenizer_format", FORMAT_VERSION
    )  # None in a run of format 1.
    data, held_out = _read(options, columns, max_length, tokenizer_format or 1)
    vocabulary = Vocabulary.fit(data.sources, data.targets, vocabulary_size, tokenizer_format or 1)
    rows = _rows(data, vocabulary, max_length, job.batch_size)
    validation = held_out and _rows(
        held_out, vocabulary, max_length, job.batch_size, most_buckets=2
    )
    sizes = len(vocabulary.source), len(vocabulary.target)
    say(
        options,
        f"{sizes[0]:,} source and {sizes[1]:,} target tokens. "
        f"In {len(rows.widths)} bucket(s) by length, {rows.padding:.1%} of a batch is padding.",
    )

    name, peak = job.choose_optimizer("adamw", {"sgd": 0.5, "adam": 4e-3 * min(1, 256 / units)})
    steps_per_epoch = int(np.ceil(np.bincount(rows.buckets) / job.batch_size).sum())
    schedule = warm_up_and_decay(peak, job.total_steps(steps_per_epoch), warm_up=0.06)
    tuning = {"sgd": {}, "adam": {"beta_2": 0.98}, "adamw": {"beta_2": 0.98, "weight_decay": 0.05}}
    architecture: dict[str, Any] = {"attention": attention, "units": units, "dropout": dropout}
    trainer = job.trainer(
        {
            **columns,
            **architecture,
            "tokenizer_format": tokenizer_format,
            "column_names": job.stored_or("column_names", data.names),
            "max_length": max_length,
            "learning_rate": peak,
        },
        model=lambda: build(*sizes, **architecture),
        optimizer=lambda: make_optimizer(name, schedule, global_clipnorm=1.0, **tuning[name]),
        step=step,
    )
    job.fit(trainer, rows, validation=validation, untrained_loss=loss_of_guessing(sizes[1]))
    if not trainer.is_chief:
        return None

    vocabulary.save(options.out)
    translator = Translator(trainer.model, vocabulary, max_length, BEAM_WIDTH)
    shown = held_out or _subset(data, report.spread(len(rows), split.MOST_HELD_OUT))
    said = [result["translation"] for result in translator(shown.sources)]
    figures = report.figures(said, shown.targets)
    job.report(
        f"Trained on {len(rows):,} pairs; figures are for {'held-out' if held_out else 'training'} "
        f"ones, with a beam of {BEAM_WIDTH}. sacreBLEU: {figures['bleu_signature']}",
        {
            "BLEU": f"{figures['bleu']:.1f}",
            "chrF": f"{figures['chrf']:.1f}",
            "examples": figures["examples"],
            "padding": f"{rows.padding:.1%}",
        },
        [report.samples(shown.sources, said, shown.targets), _attention(translator, shown)],
    )
    return figures


def evaluate(
    run: Run,
    data: Path,
    devices: int | None,
    encoding: str | None,
    *,
    source_column: str | None = None,
    target_column: str | None = None,
    header: bool | None = None,
    beam_width: int = BEAM_WIDTH,
) -> dict[str, Any]:
    """The loss and accuracy are per token, given the true tokens before it."""
    trainer, max_length = run.trainer(devices, step), run.settings["max_length"]
    columns = text_inputs.columns_of(
        run, source_column=source_column, target_column=target_column, header=header
    )
    names = run.settings.get("column_names")
    given = texts.read_pairs(data, trained_names=names, encoding=encoding, **columns)
    vocabulary = Vocabulary.load(run.path)
    translator = Translator(trainer.model, vocabulary, max_length, beam_width)
    said = [result["translation"] for result in translator(given.sources)]
    rows = _rows(given, vocabulary, max_length, run.job["global_batch_size"], most_buckets=2)
    return trainer.evaluate(rows) | report.figures(said, given.targets)


def predict(
    run: Run,
    inputs: Sequence[str],
    devices: int | None,
    encoding: str | None,
    *,
    source_column: str | None = None,
    header: bool | None = None,
    beam_width: int = BEAM_WIDTH,
) -> list[Prediction]:
    """Each input is a sentence, a .txt file with one on each line, or a table."""

    def read_file(path: Path) -> list[Input]:
        if contents.suffix(path) == ".txt" and source_column is None:
            if not (lines := texts.read_lines(path, encoding)):
                raise InputError(f"{path} is empty. Give it one sentence to a line.")
            if 2 * sum("\t" in line for line in lines) <= len(lines):  # Else they are pairs.
                return list(map(Input, lines))
        return texts.read_sources(
            path,
            source_column,
            trained_on=run.settings["source_column"],
            trained_names=run.settings.get("column_names"),
            target_column=run.settings["target_column"],
            header=header,
            encoding=encoding,
        )

    given = text_inputs.gather(inputs, read_file, encoding)
    said = Translator.open(run, beam_width)([one.text for one in given])
    return [Prediction(result, one.ids) for result, one in zip(said, given, strict=True)]


def _read(
    options: TrainingOptions, columns: dict[str, Any], max_length: int, tokenizer_format: int
) -> tuple[texts.Pairs, texts.Pairs | None]:
    data = texts.read_pairs(options.data, encoding=options.encoding, **columns)
    if data.names:
        say(options, f"Translating the column {data.names[0]!r} into {data.names[1]!r}.")
    data = _short_enough(data, max_length, options.data, tokenizer_format)
    if options.validation is not None:
        held_out = texts.read_pairs(
            options.validation, trained_names=data.names, encoding=options.encoding, **columns
        )
    else:
        # Sentences that differ only in case or punctuation count as one.
        sources, targets = (
            [tuple(words) for words in Tokenizer((), format_version=tokenizer_format).split(side)]
            for side in (data.sources, data.targets)
        )
        kept, apart = split.split(sources, targets, options.seed)
        data, held_out = _subset(data, kept), _subset(data, apart)
    say(
        options,
        f"{len(data.sources):,} pairs to train on and {len(held_out.sources):,} to validate.",
    )
    return data, held_out if held_out.sources else None


def _short_enough(
    data: texts.Pairs, max_length: int, path: Path, tokenizer_format: int
) -> texts.Pairs:
    tokenizer = Tokenizer((), punctuation="keep", format_version=tokenizer_format)
    lengths = np.max(
        [list(map(len, tokenizer.split(side))) for side in (data.sources, data.targets)], axis=0
    )
    if lengths.min() > max_length:
        raise InputError(
            f"Every pair in {path} is longer than {max_length} tokens. Give one sentence to a row, "
            "or raise --max-length."
        )
    too_long = np.flatnonzero(lengths > max_length)
    warn_of_skipped(
        path, [f"{data.places[i]}: {lengths[i]} tokens, over --max-length" for i in too_long]
    )
    return _subset(data, np.flatnonzero(lengths <= max_length))


def _subset(data: texts.Pairs, rows: Sequence[int] | np.ndarray) -> texts.Pairs:
    sources, targets, places = (
        [column[row] for row in rows] for column in (data.sources, data.targets, data.places)
    )
    return texts.Pairs(sources, targets, places, data.skipped, data.names)


def _rows(
    data: texts.Pairs, vocabulary: Vocabulary, max_length: int, batch_size: int, **limits: int
) -> Bucketed:
    sides = (vocabulary.source, data.sources), (vocabulary.target, data.targets)
    ids = [
        tokenizer.sequences(side, length=max_length + 1, truncating="post", end=END)
        for tokenizer, side in sides
    ]
    return Bucketed(*ids, least_rows=batch_size, **limits)


def _attention(translator: Translator, shown: texts.Pairs) -> Section:
    by_length = sorted(shown.sources, key=len)
    middling = by_length[len(by_length) // 4 : len(by_length) * 9 // 10 + 1]
    maps = [
        report.attention_map(*translator.attention(middling[i]))
        for i in report.spread(len(middling), 4)
    ]
    note = "Each row is a written token; the darker a cell, the more it drew on that source token."
    return Section("Attention", note, figures=maps)
