"""Stand-ins for S3 (moto) and Cloud Storage (gcp-storage-emulator), on loopback.

Their clients get dummy credentials and these endpoints from the environment, which child processes
inherit, so that none looks for real credentials or asks a cloud's metadata address.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys

import pytest

from samestep.storage import remote

BUCKET = "bucket"
_SERVERS = {
    "s3": """
import boto3
from moto.server import ThreadedMotoServer
ThreadedMotoServer("127.0.0.1", port, verbose=False).start()
boto3.client("s3").create_bucket(Bucket=bucket)
""",
    "gs": """
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", port, in_memory=True, default_bucket=bucket).start()
""",
}
_PROGRAM = (
    "import os, sys\nport, bucket = {}, {!r}\n{}\nprint(flush=True)\nsys.stdin.read()\nos._exit(0)"
)


@contextlib.contextmanager
def running(scheme):
    """Yields the URL of an empty bucket."""
    for module in {"s3": ["s3fs", "moto"], "gs": ["gcsfs", "gcp_storage_emulator"]}[scheme]:
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "s3": {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        },
        "gs": {"STORAGE_EMULATOR_HOST": endpoint, "NO_GCE_CHECK": "true", "DO_NOT_TRACK": "1"},
    }[scheme]
    command = [sys.executable, "-c", _PROGRAM.format(port, BUCKET, _SERVERS[scheme])]
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith({"s3": "AWS_", "gs": "GOOGLE_"}[scheme]):
                patch.delenv(name)
        for name, value in (settings | {"no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **pipes) as server:  # It ends when its stdin is closed.
            assert server.stdout.readline(), f"the stand-in for {scheme} did not start"
            yield f"{scheme}://{BUCKET}"


def upload(folder, url, but=()):
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (name := path.relative_to(folder).as_posix()) not in but:
            (remote.folder(url) / name).upload(path)
