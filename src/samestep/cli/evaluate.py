"""`samestep evaluate RUN DATA`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from samestep import arguments, recipes
from samestep.cli import console, signatures


def register(app: typer.Typer) -> None:
    app.command()(evaluate)


@signatures.with_recipe_options
def evaluate(
    run: console.RunArgument,
    data: Annotated[
        Path,
        typer.Argument(
            parser=arguments.data_path,
            help="The file or folder to evaluate on, in any form that training takes.",
        ),
    ],
    devices: arguments.Devices = None,
    output: console.FormatOption = console.Format.text,
    encoding: arguments.Encoding = None,
    **options: Any,
) -> None:
    """Print a trained model's loss and metrics on some data.

    Columns that were named for training are used again, unless you name others.
    """
    opened = console.load("samestep.recipes.run").Run.open(run)
    given = signatures.given_options(opened.recipe, "evaluate", options)
    recipe = recipes.module(opened.recipe, "recipe")
    console.print_figures(recipe.evaluate(opened, data, devices, encoding, **given), output)
