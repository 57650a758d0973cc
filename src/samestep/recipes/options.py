"""Command-line options that several recipes share. Nothing here imports TensorFlow."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from samestep.arguments import (
    Devices,
    Encoding,
    Gpus,
    MemoryPerDevice,
    MicroBatches,
    Quiet,
    ShardOptimizer,
    ShardWeights,
    VirtualDevices,
    count,
    data_path,
    run_folder,
)


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a positive number")
    return value


@dataclass(frozen=True)
class TrainingOptions:
    """The options of every `samestep train`. Each field is one, and None asks for its default.

    A recipe describes its own defaults for --help in the `DEFAULTS` of its `options.py`.
    """

    data: Annotated[Path, typer.Argument(parser=data_path, help="The file or folder to train on.")]
    out: Annotated[
        Path,
        typer.Option(
            parser=run_folder,
            help="The run folder, for checkpoints, the model and the report: a local path, or an "
            "s3:// or gs:// URL. If it already holds this job, training resumes.",
        ),
    ]
    validation: Annotated[
        Path | None,
        typer.Option(parser=data_path, help="Validation data, in the same form as DATA."),
    ] = None
    devices: Devices = None
    gpus: Gpus = None
    batch_size: Annotated[
        int | None, count("The number of examples in a step, over all devices and workers.")
    ] = None
    micro_batches: MicroBatches = 1
    virtual_devices: VirtualDevices = None
    shard_optimizer: ShardOptimizer = False
    shard_weights: ShardWeights = False
    memory_per_device: MemoryPerDevice = None
    epochs: Annotated[
        int | None, count("The number of epochs to train for, including those already done.")
    ] = None
    steps: Annotated[
        int | None,
        count("The number of steps to train for, including those already done.", "use --epochs"),
    ] = None
    precision: Annotated[
        Literal["float32", "mixed_float16", "mixed_bfloat16", "float64"],
        typer.Option(help="The Keras dtype policy to compute in."),
    ] = "float32"
    optimizer: Annotated[
        Literal["sgd", "adam", "adamw"] | None,
        typer.Option(help="The optimizer. sgd has Nesterov momentum of 0.9."),
    ] = None
    learning_rate: Annotated[
        float | None,
        typer.Option(
            callback=_positive,
            help="The highest learning rate. It is reached after a warm-up, and then falls to 0 "
            "along a cosine.",
        ),
    ] = None
    seed: Annotated[
        int,
        count(
            "The random seed for the initial weights, the validation split, shuffling, "
            "augmentation and dropout.",
            min=0,
        ),
    ] = 0
    checkpoint_every: Annotated[
        int | None,
        count(
            "The number of steps between checkpoints. One is also saved after each epoch.",
            "every ten minutes",
        ),
    ] = None
    stop_after: Annotated[
        int | None,
        count(
            "Save and pause after this step. The same command without it continues the run.",
            "no pause",
        ),
    ] = None
    profile: Annotated[
        bool,
        typer.Option(
            "--profile",
            help="Write a TensorBoard trace, and print where a step's time goes.",
            show_default="off",
        ),
    ] = False
    encoding: Encoding = None
    quiet: Quiet = False


def _column(holds: str) -> typer.models.OptionInfo:
    return typer.Option(
        help=f"The table's column that holds {holds}: its name, or its number counted from 1.",
        show_default="detected",
    )


TextColumn = Annotated[str | None, _column("the texts")]
LabelColumn = Annotated[str | None, _column("the class labels")]
SourceColumn = Annotated[str | None, _column("the sentences to translate")]
TargetColumn = Annotated[str | None, _column("the translations")]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether the table has a row of column names.",
        show_default="detected",
    ),
]
Pretrained = Annotated[
    str | None,
    typer.Option(
        metavar="PRESET_OR_FILE",
        help="A model to fine-tune: a KerasHub preset such as hf://OWNER/NAME, a preset's folder, "
        "or a backbone in a .keras file.",
        show_default="train from scratch",
    ),
]
Lora = Annotated[
    int | None,
    count(
        "Freeze the pretrained model, and train low-rank adapters (LoRA) of this rank.",
        "train all weights",
        metavar="RANK",
    ),
]
Patience = Annotated[
    int | None,
    count(
        "Stop after this many epochs without a better validation accuracy, and keep the best "
        "weights.",
        "no early stopping",
    ),
]
