"""`samestep evaluate MODEL DATA`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from samestep import arguments, recipes
from samestep.cli import console, models, signatures


def register(app: typer.Typer) -> None:
    app.command()(evaluate)


@signatures.with_recipe_options
def evaluate(
    model: models.ModelArgument,
    data: Annotated[
        Path,
        typer.Argument(
            parser=arguments.data_path,
            help="The file or folder to evaluate on, in any form that training takes. For a model "
            "of your own, a table or a .npz file with x and y.",
        ),
    ],
    devices: arguments.Devices = None,
    gpus: arguments.Gpus = None,
    output: console.FormatOption = console.Format.text,
    encoding: arguments.Encoding = None,
    modules: models.Modules = None,
    columns: models.Columns = None,
    **options: Any,
) -> None:
    """Print a trained model's loss and metrics on some data.

    Columns that were named for training are used again, unless you name others.
    """
    if file := models.own_model(model):
        given = models.own_options(columns=columns, devices=devices, **options)
        own = console.load_for_devices("samestep.recipes.own_model", devices)
        figures = own.evaluate(file, data, modules or [], encoding=encoding, **given)
    else:
        models.refuse_for_recipes(module=modules, columns=columns)
        run = console.load_for_devices("samestep.recipes.run", devices).Run.open(model)
        given = signatures.given_options(run.recipe, "evaluate", options)
        recipe = recipes.module(run.recipe, "recipe")
        figures = recipe.evaluate(run, data, devices, encoding, **given)
    console.print_figures(figures, output)
