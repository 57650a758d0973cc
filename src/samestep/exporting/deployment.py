"""Write the Docker files and a sample request for an export, and the commands to try it."""

import base64
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.serve.codec import Arrays
from samestep.serve.config import PLAIN_NAME, plain_name
from samestep.storage.remote import Folder

_REQUEST_FILE = "assets.extra/request.json"
_LONGEST_INLINE_BODY = 200

SERVING_TAG = "2.20.0"

_DOCKERFILE = """\
# To use another version of TensorFlow Serving: docker build --build-arg TAG=...
ARG TAG={tag}
FROM tensorflow/serving:${{TAG}}
ENV MODEL_NAME={name}
COPY . /models/{name}
"""
_COMPOSE = """\
# The folder is mounted, so a newly exported version takes over without a restart.
# To use another version of TensorFlow Serving, set TAG.
services:
  serving:
    image: tensorflow/serving:${{TAG:-{tag}}}
    environment:
      MODEL_NAME: "{name}"
    volumes:
      - .:/models/{name}:ro
    ports:
      # There is no login. Remove 127.0.0.1 only behind something that has one.
      - "127.0.0.1:8501:8501"
"""
_DOCKERIGNORE = """\
.exporting-*
.dockerignore
Dockerfile
compose.yaml
"""


@dataclass(frozen=True)
class Export:
    """A published version. Printed, it gives the commands that serve and call it."""

    path: Folder
    """The version's folder. For a remote one, `str(path)` is its URL."""
    name: str
    """The model's name in URLs."""
    request: str = field(repr=False)
    """A JSON body that the model answers."""

    @property
    def version(self) -> int:
        return int(self.path.name)

    @property
    def curl(self) -> str:
        inline = len(self.request) <= _LONGEST_INLINE_BODY or not isinstance(self.path, Path)
        data = self.request if inline else f"@{self.path / _REQUEST_FILE}"
        url = f"http://localhost:8501/v1/models/{self.name}:predict"
        return shlex.join(["curl", "-d", data, url])

    def __str__(self) -> str:
        folder = self.path.parent
        serve = ["samestep", "serve", "--model_base_path", str(folder), "--model_name", self.name]
        docker = ["docker", "compose", "-f", str(folder / "compose.yaml"), "up"]
        ways = f"with either of:\n  {shlex.join(serve)}\n  {shlex.join(docker)}"
        if not isinstance(folder, Path):  # Docker cannot mount it.
            ways = f"with:\n  {shlex.join(serve)}"
        return (
            f"Exported version {self.version} to {self.path}\n"
            f"Serve it {ways}\n"
            f"Then call it:\n  {self.curl}"
        )


def model_name(directory: Path, name: str | None) -> str:
    """A name that needs no quoting in a URL, a Dockerfile or a shell."""
    if name is None:
        return plain_name(directory.resolve().name)
    if not PLAIN_NAME.fullmatch(name):
        raise InputError(
            f"The model's name {name!r} must begin with a letter or a digit, and may hold only "
            "those, '_', '.' and '-'."
        )
    return name


def request_body(inputs: Arrays) -> str:
    """A predict request, in row form where the inputs allow it."""
    columns = {name: _jsonable(array.tolist(), name) for name, array in inputs.items()}
    if len(columns) == 1:
        body: dict[str, Any] = {"instances": next(iter(columns.values()))}
    elif len(set(map(len, columns.values()))) == 1:
        rows = zip(*columns.values(), strict=True)
        body = {"instances": [dict(zip(columns, row, strict=True)) for row in rows]}
    else:
        body = {"inputs": columns}
    return json.dumps(body, ensure_ascii=False)


def write_request(version: Path, inputs: Arrays) -> str:
    body = request_body(inputs)
    (version / _REQUEST_FILE).write_text(body, "utf-8")
    return body


def write_docker_files(directory: Path, name: str, *, scratch: Path) -> None:
    """Write or update the Docker files, but keep any that the user has edited.

    Each is written in `scratch` first, so that a full disk cannot leave half of one.
    """
    files = {"Dockerfile": _DOCKERFILE, "compose.yaml": _COMPOSE, ".dockerignore": _DOCKERIGNORE}
    for file_name, template in files.items():
        path = directory / file_name
        if not path.exists() or _is_unedited(path.read_text("utf-8", "replace"), template):
            (scratch / file_name).write_text(template.format(name=name, tag=SERVING_TAG), "utf-8")
            (scratch / file_name).replace(path)


def _is_unedited(text: str, template: str) -> bool:
    """Whether `text` is the template with any model's name, as this version or 0.1.0 wrote it."""
    comment = "# Choose a tag at least as new as the TensorFlow that exported the model.\n"
    earlier = re.sub(r"# To use another .*\n", comment if template is _DOCKERFILE else "", template)
    forms = template.format(name="\0", tag=SERVING_TAG), earlier.format(name="\0", tag="latest")
    return any(
        re.fullmatch(re.escape(form).replace("\0", PLAIN_NAME.pattern), text) for form in forms
    )


def _jsonable(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_jsonable(item, name) for item in value]
    if isinstance(value, complex):
        raise InputError(f"Input '{name}' is complex, which JSON requests cannot carry.")
    if not isinstance(value, bytes):
        return value
    if not name.endswith("_bytes") and (text := value.decode(errors="replace")).encode() == value:
        return text
    return {"b64": base64.b64encode(value).decode()}
