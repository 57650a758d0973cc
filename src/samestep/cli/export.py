"""`samestep export MODEL MODEL_DIR`."""

from pathlib import Path
from typing import Annotated

import typer

from samestep import arguments
from samestep.cli import models
from samestep.cluster.settings import hide_gpus, prepare_to_serve


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    model: models.ModelArgument,
    model_dir: Annotated[
        Path,
        typer.Argument(
            parser=arguments.folder,
            help="The model's folder: a local path, or an s3:// or gs:// URL. Each export adds a "
            "numbered version to it: 1, 2, ...",
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option(
            help="The model's name in the server's URLs.", show_default="the folder's name"
        ),
    ] = None,
    modules: models.Modules = None,
    example: Annotated[
        Path | None,
        typer.Option(
            parser=arguments.data_path,
            help="For a model of your own, a .npy or .npz file or a table with rows that it takes. "
            "The export is checked on the first of them.",
            show_default="made-up rows",
        ),
    ] = None,
    quiet: arguments.Quiet = False,
) -> None:
    """Export a trained model as a SavedModel for TensorFlow Serving, and check its outputs."""
    prepare_to_serve()
    hide_gpus()
    exported = models.export(model, model_dir, name, modules, example)
    print(exported.path if quiet else exported)
