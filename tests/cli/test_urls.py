"""A URL is never taken for a local folder that is named after its scheme."""

import os
from pathlib import Path

import keras
import pytest
from typer.testing import CliRunner

import samestep
from samestep.cli.main import build_app
from samestep.recipes import text_inputs
from samestep.storage.files import local_path

URL = "nosuch://bucket/run.keras"
REFUSAL = f"{URL} is a URL, but a local path is needed"


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not os.listdir()


def model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "use",
    [
        lambda url: samestep.Trainer(model=model, global_batch_size=2, directory=url),
        lambda url: samestep.Trainer(model=model, global_batch_size=2).save(url),
        lambda url: samestep.export(model(), url),
        lambda url: samestep.Tokenizer(["a"]).save(url),
        lambda url: samestep.Tokenizer.load(url),
        lambda url: text_inputs.gather([str(url)], read=list),
    ],
)
def test_python_refuses_a_url(use, kind):
    with pytest.raises(samestep.InputError, match=REFUSAL):
        use(kind(URL))


@pytest.mark.parametrize(
    "command",
    [
        "train image URL --out run",
        "train text . --out URL",
        "train gan . --out run --validation URL",
        "train image . --out run --init-from URL",
        "evaluate URL .",
        "evaluate . URL",
        "predict URL",
        "predict . --out URL",
        "export URL model",
        "compare . URL",
        "compare . . --out URL",
        "demo --out URL",
    ],
)
def test_commands_refuse_a_url(command):
    result = CliRunner().invoke(build_app(), command.replace("URL", URL).split())
    assert result.exit_code == 2
    assert REFUSAL in result.output


@pytest.mark.parametrize("path", ["runs/a:/b", "run:1", "C:/runs", "./s3:/run", "/s3:/run"])
def test_a_colon_is_allowed_in_a_local_path(path):
    assert local_path(local_path(path)).resolve() == Path(path).resolve()
