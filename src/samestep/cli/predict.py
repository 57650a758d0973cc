"""`samestep predict RUN INPUT...`."""

from typing import Annotated, Any

import typer

from samestep import arguments, recipes
from samestep.cli import console, signatures


def register(app: typer.Typer) -> None:
    app.command()(predict)


@signatures.with_recipe_options
def predict(
    run: console.RunArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Picture files, texts in quotes, or files or folders of them. With none, a text "
            "model reads one text from each line of standard input."
        ),
    ] = None,
    devices: arguments.Devices = None,
    output: Annotated[
        console.RowFormat,
        typer.Option(
            "--format",
            help="Print the results as text, or as JSON or CSV, which keep a table's id columns.",
        ),
    ] = console.RowFormat.text,
    encoding: arguments.Encoding = None,
    **options: Any,
) -> None:
    """Classify, translate or generate with a trained model."""
    opened = console.load("samestep.recipes.run").Run.open(run)
    given = signatures.given_options(opened.recipe, "predict", options)
    recipe = recipes.module(opened.recipe, "recipe")
    console.print_predictions(
        recipe.predict(opened, inputs or [], devices, encoding, **given), output
    )
