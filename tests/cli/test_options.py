"""The command line as a whole: its start, its help, and the options that recipes declare."""

import inspect
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import samestep
from samestep import recipes
from samestep.cli import signatures
from samestep.cli.main import build_app

OF_RECIPES = [["train", name] for name in recipes.NAMES] + [["evaluate"], ["predict"], ["export"]]


@pytest.mark.parametrize("words", ["--help", "train image --help", "train image", "evaluate x y"])
def test_help_and_usage_errors_do_not_import_tensorflow(words):
    command = [sys.executable, "-X", "importtime", "-m", "samestep", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (0 if "--help" in words else 2)
    assert " typer" in result.stderr
    assert " tensorflow" not in result.stderr


@pytest.mark.parametrize("words", [*OF_RECIPES, ["launch"], ["doctor"], ["compare"]], ids=" ".join)
def test_every_option_says_what_it_is_and_its_default(words):
    command = typer.main.get_command(build_app())
    for word in words:
        command = command.commands[word]
    for parameter in command.params:
        assert len(parameter.help.split()) >= 5, parameter.name
        if parameter.opts[0].startswith("--") and not parameter.required:
            assert parameter.default is not None or isinstance(parameter.show_default, str), (
                parameter.name
            )


@pytest.mark.parametrize("words", ["-h", "train text -h", "serve -h", "run -h", "check -h"])
def test_short_help(words):
    result = CliRunner().invoke(build_app(), words.split())
    assert (result.exit_code, result.stdout[:6]) == (0, "Usage:")


def test_a_script_is_not_preceded_by_tensorflows_log(tmp_path):
    (tmp_path / "a.py").write_text("import os, tensorflow\nos.write(2, b'first\\n')")
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-m", "samestep", "run", "a.py"]
    done = subprocess.run(command, cwd=tmp_path, env=plain, capture_output=True, text=True)
    assert done.stderr.startswith("first\n")


def test_the_version():
    assert CliRunner().invoke(build_app(), ["--version"]).stdout.split() == [
        "samestep",
        samestep.__version__,
    ]


def test_the_shell_completes_commands_and_options():
    def complete(line):
        asking = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        environment = os.environ | asking | {"_SAMESTEP_COMPLETE": "complete_bash"}
        command = [sys.executable, "-m", "samestep"]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert complete("samestep ex") == ["export"]
    assert complete("samestep train text --lab") == ["--label-column"]


@pytest.mark.parametrize("name", recipes.NAMES)
@pytest.mark.parametrize("command", ["train", "evaluate", "predict"])
def test_a_recipe_takes_the_options_that_it_declares(name, command):
    function = getattr(recipes.module(name, "recipe"), command)
    parameters = inspect.signature(function).parameters.values()
    taken = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    declared = {p.name: p.default for p in signatures.declared(name, command)}
    assert declared == (taken if command == "train" else dict.fromkeys(taken))


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    result = CliRunner().invoke(build_app(), ["predict", ".", "--encoding", encoding])
    assert result.exit_code == 2
    assert "not a text encoding" in result.output
