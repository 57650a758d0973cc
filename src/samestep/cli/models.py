"""The trained model that `evaluate`, `predict`, `export` and `serve` are given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from samestep import arguments, recipes
from samestep.cli import console
from samestep.errors import InputError
from samestep.formats import model_files
from samestep.formats.model_files import ModelFile
from samestep.runs.description import read_description
from samestep.storage import remote, working_copy

ModelArgument = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        parser=arguments.existing_run_folder,
        help="The --out folder of `samestep run` or `samestep train`, or a .keras or .h5 file.",
    ),
]
Modules = Annotated[
    list[str] | None,
    typer.Option(
        "--module",
        metavar="FILE_OR_NAME",
        help="The .py file or the module that defines the model's custom layers. Of a training "
        "script, only those definitions are run. It may be repeated.",
        show_default="none",
    ),
]
Columns = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,C",
        help="For a model of your own, the table's columns that it takes, in its order.",
        show_default="all but the ids and the label",
    ),
]

_OPTIONS_OF_OWN_MODELS = ("columns", "header", "text_column", "label_column")


def own_model(path: Path) -> ModelFile | None:
    """The file of a model that no recipe made. For the run folder of a recipe, None."""
    if not path.is_file():
        if (path / "saved_model.pb").exists():
            raise InputError(
                f"{path} is a SavedModel, which is already exported. To serve it, move it to "
                "FOLDER/1 and run `samestep serve FOLDER`."
            )
        working_copy.fetch(path)
        if read_description(path)["job"].get("settings", {}).get("recipe") in recipes.NAMES:
            return None
        if not (path / "model.keras").exists():
            raise InputError(
                f"{path} holds no saved model. One is written when a script ends that has finished "
                "a `fit`, so run the same command again. If the script has a loop of its own, "
                "save the model there, and give that .keras file."
            )
        path = path / "model.keras"
    file = ModelFile.open(path)
    file.choose_keras()
    return file


def is_trained_model(name: str) -> bool:
    """Whether this is a model's file or a run folder, and not a folder of exported versions."""
    path = remote.folder(name)
    if isinstance(path, Path):
        is_file = path.is_file() or (path.suffix in model_files.SUFFIXES and not path.exists())
        return is_file or (path / "run.json").exists()
    return path / "run.json" in path.iterdir()


def export(
    path: Path,
    directory: remote.Folder,
    name: str | None,
    modules: Sequence[str] | None,
    example: Path | None = None,
) -> Any:
    if file := own_model(path):
        own = console.load("samestep.recipes.own_model")
        return own.export(file, directory, name, modules or [], example)
    refuse_for_recipes(module=modules, example=example)
    return console.load("samestep.recipes.export").export_run(path, directory, name)


def own_options(**options: Any) -> dict[str, Any]:
    """The options that the user gave for a model of their own. The recipes' others are refused."""
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := given.keys() - set(_OPTIONS_OF_OWN_MODELS):
        flag = min(foreign).replace("_", "-")
        raise InputError(f"--{flag} applies only to a run of `samestep train`. Leave it out.")
    return given


def refuse_for_recipes(**options: Any) -> None:
    if given := [name for name, value in options.items() if value]:
        raise InputError(f"--{given[0]} does not apply to a run of `samestep train`. Leave it out.")
