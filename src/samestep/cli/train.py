"""`samestep train RECIPE DATA --out RUN`."""

from typing import Any

import typer

from samestep import recipes
from samestep.cli import console, signatures, startup
from samestep.recipes.options import TrainingOptions


def register(app: typer.Typer) -> None:
    train = typer.Typer(help="Train a model on your files.", no_args_is_help=True)
    for recipe in recipes.NAMES:
        description = recipes.module(recipe, "options").train.__doc__
        train.command(recipe, help=description)(_command(recipe))
    app.add_typer(train, name="train")


def _command(recipe: str) -> signatures.Command:
    """A command with the common options and the recipe's own, which calls its `train`."""
    defaults = recipes.module(recipe, "options").DEFAULTS
    common = [
        signatures.reworded(parameter, show_default=defaults[parameter.name])
        if parameter.name in defaults
        else parameter
        for parameter in signatures.parameters_of(TrainingOptions)
    ]

    def command(output: console.FormatOption = console.Format.text, **given: Any) -> None:
        options = TrainingOptions(**{option.name: given.pop(option.name) for option in common})
        if options.epochs and options.steps:
            raise typer.BadParameter("give --epochs or --steps, not both")
        startup.start_tensorflow()
        if figures := recipes.module(recipe, "recipe").train(options, **given):
            console.print_figures(figures, output)

    own = signatures.declared(recipe, "train")
    return signatures.with_parameters(command, common + own + signatures.parameters_of(command))
