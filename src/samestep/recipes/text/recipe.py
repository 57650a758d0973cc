"""`samestep train text`: from labelled texts to a classifier."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from samestep.data import splits
from samestep.errors import InputError
from samestep.formats import contents, text_folders, texts
from samestep.formats.texts import Input
from samestep.recipes import classifier, text_inputs
from samestep.recipes.divergence import loss_of_guessing
from samestep.recipes.optimizers import make_optimizer, warm_up_and_decay
from samestep.recipes.options import TrainingOptions
from samestep.recipes.prediction import Prediction
from samestep.recipes.pretrained import Pretrained, refuse_options
from samestep.recipes.run import Run
from samestep.recipes.text import fine_tuning, from_scratch
from samestep.recipes.text.fine_tuning import FineTuning
from samestep.recipes.text.from_scratch import FromScratch
from samestep.recipes.training import Training, say
from samestep.report.classification import Scores
from samestep.report.page import Section, Table

_QUOTED = 300


def step(model: keras.Model, batch: Any, training: bool) -> dict[str, Any]:
    inputs, labels = batch
    return classifier.losses(model(inputs, training=training), labels, smoothing=0.0)


@dataclass(frozen=True)
class Part:
    """The texts to train on, or those to validate with."""

    texts: list[str]
    labels: np.ndarray
    places: list[str]

    def subset(self, rows: np.ndarray) -> "Part":
        return Part(
            [self.texts[i] for i in rows], self.labels[rows], [self.places[i] for i in rows]
        )

    def contents(self) -> list[str]:
        """Texts that differ only in case or spacing are copies of one another."""
        return [" ".join(text.casefold().split()) for text in self.texts]


def train(
    options: TrainingOptions,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    header: bool | None = None,
    model: str = "bag",
    vocabulary_size: int = 30000,
    max_length: int | None = None,
    patience: int | None = None,
    pretrained: str | None = None,
    lora: int | None = None,
) -> dict[str, Any] | None:
    refuse_options(pretrained, lora, model=model != "bag", vocabulary_size=vocabulary_size != 30000)
    batch_size, epochs = (16, 3) if pretrained else (32, 10)
    job = Training("text", options, batch_size=batch_size, epochs=epochs)
    columns = {"text_column": text_column, "label_column": label_column, "header": header}
    classes, data, held_out = read(options, columns)
    if patience is not None and held_out is None:
        raise InputError(f"{options.data} is too small to split, so --patience needs --validation.")
    start: FromScratch | FineTuning
    if pretrained is None:
        sizes = {"vocabulary_size": vocabulary_size, "max_length": max_length or 1000}
        start = FromScratch(job, data.texts, model=model, **sizes)
    else:
        start = FineTuning(Pretrained(pretrained, lora), max_length)
    rows: Any = start.encoder.data(data.texts, data.labels)
    validation = held_out and start.encoder.data(held_out.texts, held_out.labels)

    name, peak = job.choose_optimizer(*start.optimizer)
    schedule = warm_up_and_decay(peak, job.total_steps(-(-len(data.texts) // job.batch_size)))
    clipping = {"global_clipnorm": 1.0} if pretrained else {}
    trainer = job.trainer(
        {
            **columns,
            **start.settings,
            "classes": classes,
            "learning_rate": peak,
            "patience": patience,
        },
        model=lambda: start.model(rows, len(classes)),
        optimizer=lambda: make_optimizer(name, schedule, **clipping),
        step=step,
    )
    job.fit(
        trainer,
        rows,
        validation=validation,
        callbacks=classifier.early_stopping(patience),
        untrained_loss=loss_of_guessing(len(classes)),
    )
    if not trainer.is_chief:
        return None

    start.encoder.save(options.out)
    shown = held_out or data
    scores = Scores(shown.labels, trainer.predict(start.encoder.inputs(shown.texts)), classes)
    trained_on = set(data.contents())
    in_both = sum(text in trained_on for text in held_out.contents()) if held_out else 0
    which = "held-out" if held_out else "training"
    what = f"{start.settings['model']} fine-tuned" if pretrained else f"A {model} model trained"
    subtitle = f"{what} on {len(data.texts):,} texts; figures are for {which} ones."
    if in_both:
        overlap = f"{in_both:,} validation text(s) are trained on too, which inflates the scores."
        say(options, overlap)
        subtitle += f" {overlap}"
    headline = scores.headline() | {"in both splits": in_both}
    job.report(subtitle, headline, [_mistakes(scores, shown), *scores.sections()])
    return scores.figures() | {"in_both_splits": in_both}


def evaluate(
    run: Run,
    data: Path,
    devices: int | None,
    encoding: str | None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    header: bool | None = None,
) -> dict[str, Any]:
    columns = text_inputs.columns_of(
        run, text_column=text_column, label_column=label_column, header=header
    )
    classes = run.settings["classes"]
    part = _part(texts.read_labelled(data, encoding=encoding, **columns), classes, data)
    return Scores(part.labels, _logits(run, part.texts, devices), classes).figures()


def predict(
    run: Run,
    inputs: Sequence[str],
    devices: int | None,
    encoding: str | None,
    *,
    text_column: str | None = None,
    header: bool | None = None,
) -> list[Prediction]:
    """Each input is a text, a .txt file of one, a folder of those, or a table of them."""

    def read_file(path: Path) -> list[Input]:
        is_one_text = contents.suffix(path) == ".txt" and text_column is None
        if is_one_text or text_folders.is_collection(path):
            return text_inputs.whole_files(path, encoding)
        trained_on = run.settings["text_column"]
        return texts.read_column(
            path, text_column, trained_on=trained_on, header=header, encoding=encoding
        )

    given = text_inputs.gather(inputs, read_file, encoding)
    logits = _logits(run, [one.text for one in given], devices)
    names = [one.file or one.text for one in given]
    said = classifier.predictions(names, logits, run.settings["classes"])
    return [Prediction(result, one.ids) for result, one in zip(said, given, strict=True)]


def load_encoder(run: Run) -> from_scratch.Encoder | fine_tuning.Encoder:
    return (fine_tuning if run.settings.get("pretrained") else from_scratch).Encoder.load(run)


def read(options: TrainingOptions, columns: dict[str, Any]) -> tuple[list[str], Part, Part | None]:
    """The classes, the texts to train on, and those to validate with, if there are any."""
    found = texts.read_labelled(options.data, encoding=options.encoding, **columns)
    classes = sorted(set(found.labels))
    classifier.require_classes(classes, options.data)
    _require_repeated_classes(found.labels, options.data)
    data = _part(found, classes, options.data)
    if options.validation is not None:
        given = texts.read_labelled(options.validation, encoding=options.encoding, **columns)
        held_out = _part(given, classes, options.validation)
    else:
        data, held_out = map(
            data.subset, splits.stratified(data.labels, options.seed, data.contents())
        )
    say(
        options,
        f"{len(data.texts):,} texts to train on and {len(held_out.texts):,} to validate, "
        f"in {len(classes)} classes.",
    )
    return classes, data, held_out if held_out.texts else None


def _require_repeated_classes(labels: list[str], path: Path) -> None:
    """Refuse labels that are really ids, or pieces of the texts."""
    counts = collections.Counter(labels)
    alone = 0 if text_folders.is_collection(path) else list(counts.values()).count(1)
    if alone > len(labels) / 2 or len(counts) > max(100, len(labels) / 2):
        raise InputError(
            f"{path} has {len(counts):,} classes in {len(labels):,} rows, such as "
            f"{labels[0][:40]!r}. A classifier needs several texts of each class. If the classes "
            "are in another column, choose it with --label-column."
        )


def _part(found: texts.LabelledTexts, classes: list[str], path: Path) -> Part:
    names = {name: number for number, name in enumerate(dict.fromkeys(found.labels))}
    numbers = classifier.class_numbers(list(names), classes, path)
    return Part(found.texts, numbers[[names[label] for label in found.labels]], found.places)


def _logits(run: Run, strings: Sequence[str], devices: int | None) -> np.ndarray:
    trainer = run.trainer(devices)
    return trainer.predict(load_encoder(run).inputs(strings))


def _mistakes(scores: Scores, part: Part) -> Section:
    rows = [
        [
            part.places[row],
            scores.classes[scores.labels[row]],
            f"{scores.classes[scores.predicted[row]]} ({scores.probabilities[row].max():.0%})",
            part.texts[row][:_QUOTED] + "…" * (len(part.texts[row]) > _QUOTED),
        ]
        for row in scores.most_confident_mistakes(16)
    ]
    note = "Wrong labels in the data tend to show up here." if rows else "There are none."
    return Section(
        "The most confident mistakes",
        note,
        table=Table(["where", "label", "predicted", "text"], rows),
    )
