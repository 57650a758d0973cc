"""The `samestep` command. Nothing imported here may import TensorFlow."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

import samestep
from samestep.cli import (
    check,
    compare,
    demo,
    doctor,
    evaluate,
    export,
    launch,
    predict,
    run,
    serve,
    startup,
    train,
    verify,
)
from samestep.errors import InputError, SamestepError, SamestepWarning
from samestep.storage import working_copy


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="TensorFlow training whose result does not depend on the number of devices.",
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for command in (
        run,
        verify,
        demo,
        train,
        evaluate,
        predict,
        compare,
        export,
        serve,
        check,
        launch,
        doctor,
    ):
        command.register(app)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"samestep {samestep.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None: ...


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    _show_own_warnings_plainly()
    startup.hide_onednn_notice()
    try:
        build_app()(prog_name="samestep")
    except SamestepError as error:
        print(working_copy.with_urls(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _show_own_warnings_plainly() -> None:
    stock = warnings.formatwarning

    def format_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        line: str | None = None,
    ) -> str:
        if issubclass(category, SamestepWarning):
            return working_copy.with_urls(f"warning: {message}\n")
        return stock(message, category, filename, lineno, line)

    warnings.formatwarning = format_warning
