"""`samestep predict MODEL INPUT...`."""

from typing import Annotated, Any

import typer

from samestep import arguments, recipes
from samestep.cli import console, models, signatures


def register(app: typer.Typer) -> None:
    app.command()(predict)


@signatures.with_recipe_options
def predict(
    model: models.ModelArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Picture files, texts in quotes, or files or folders of them. For a model of your "
            "own, tables, .npy or .npz files. With none, a text model reads one text from each "
            "line of standard input."
        ),
    ] = None,
    devices: arguments.Devices = None,
    gpus: arguments.Gpus = None,
    output: Annotated[
        console.RowFormat,
        typer.Option(
            "--format",
            help="Print the results as text, or as JSON or CSV, which keep a table's id columns.",
        ),
    ] = console.RowFormat.text,
    encoding: arguments.Encoding = None,
    modules: models.Modules = None,
    columns: models.Columns = None,
    **options: Any,
) -> None:
    """Classify, translate or generate with a trained model."""
    if file := models.own_model(model):
        given = models.own_options(columns=columns, devices=devices, **options)
        own = console.load_for_devices("samestep.recipes.own_model", devices)
        results = own.predict(file, inputs or [], modules or [], encoding=encoding, **given)
    else:
        models.refuse_for_recipes(module=modules, columns=columns)
        run = console.load_for_devices("samestep.recipes.run", devices).Run.open(model)
        given = signatures.given_options(run.recipe, "predict", options)
        recipe = recipes.module(run.recipe, "recipe")
        results = recipe.predict(run, inputs or [], devices, encoding, **given)
    console.print_predictions(results, output)
