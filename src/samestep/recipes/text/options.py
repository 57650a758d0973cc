"""The command-line options of the text classifier. Each function declares those of a command."""

from typing import Annotated, Literal

import typer

from samestep.arguments import count
from samestep.recipes.options import Header, LabelColumn, Lora, Patience, Pretrained, TextColumn

DEFAULTS = {
    "validation": "a fifth of DATA",
    "batch_size": "32; 16 with --pretrained",
    "epochs": "10; 3 with --pretrained",
    "optimizer": "adam; adamw with --pretrained",
    "learning_rate": "0.05 for bag, 0.003 for cnn, 0.00005 with --pretrained and 0.001 with "
    "--lora; with sgd, 5 for bag, 0.1 for cnn and 0.002 with --pretrained",
}


def train(
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    header: Header = None,
    model: Annotated[
        Literal["bag", "cnn"],
        typer.Option(
            help="The architecture. bag is a linear model on TF-IDF. cnn also sees word order."
        ),
    ] = "bag",
    vocabulary_size: Annotated[
        int, count("The number of tokens in the vocabulary, at most.", min=8)
    ] = 30000,
    max_length: Annotated[
        int | None,
        count(
            "The number of tokens to read from the start of each text.",
            "1000; 256 with --pretrained",
            max=100_000,
        ),
    ] = None,
    patience: Patience = None,
    pretrained: Pretrained = None,
    lora: Lora = None,
) -> None:
    """Train a text classifier on a table, or on class folders of .txt files."""


def evaluate(
    text_column: TextColumn = None, label_column: LabelColumn = None, header: Header = None
) -> None: ...


def predict(text_column: TextColumn = None, header: Header = None) -> None: ...
