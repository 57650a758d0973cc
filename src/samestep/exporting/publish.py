"""Write a model's next version under a hidden name, check it, and only then give it its number."""

import errno
import os
import shutil
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.errors import InputError, SamestepError, SamestepWarning
from samestep.exporting import deployment, names, saving, uploading
from samestep.exporting.deployment import Export
from samestep.exporting.endpoint import Endpoint
from samestep.serve import codec, replies, warmup
from samestep.serve.codec import DEFAULT_SIGNATURE, Arrays
from samestep.serve.config import Settings
from samestep.serve.servable import Servable, describe
from samestep.serve.status import RequestError
from samestep.serve.storage import is_one_version, version_folders
from samestep.storage import files
from samestep.storage.remote import Folder

# How far a graph may be from eager execution, as a fraction of an output's largest value. Fused
# kernels round differently, and float16 and bfloat16 have only 11 and 8 bits of precision.
_TOLERANCE = 1e-4
_HALF_TOLERANCES = {tf.float16.as_datatype_enum: 1e-2, tf.bfloat16.as_datatype_enum: 5e-2}
_LONGEST_CHECK_MS = 600_000
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def publish(endpoint: Endpoint, directory: Folder, name: str | None) -> Export:
    if is_one_version(directory):
        raise InputError(f"{directory} is itself a SavedModel. Give a folder for its versions.")
    if isinstance(directory, Path):
        return _publish_locally(endpoint, directory, name)
    with uploading.local_stand_in(directory) as local:
        checked = _publish_locally(endpoint, local, name)
        assert isinstance(checked.path, Path)
        return Export(uploading.upload(checked.path, directory), checked.name, checked.request)


def _publish_locally(endpoint: Endpoint, directory: Path, name: str | None) -> Export:
    name = deployment.model_name(directory, name)
    first_row = {key: rows[:1] for key, rows in endpoint.example.items()}
    takes_one_row = all(spec.shape[0] in (None, 1) for spec in endpoint.specs.values())
    requests = [first_row, endpoint.example] if takes_one_row else [endpoint.example]
    expected = [_reference(endpoint, request) for request in requests]

    staging = directory / f".exporting-{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
        with saving.without_cudnn(endpoint.owners):
            nodes = saving.save(endpoint, staging, _earlier_names(directory, list(expected[0])))
        saving.require_stock_ops(nodes)
        warmup.write(staging, name, requests)
        tolerance = max(endpoint.least_tolerance, _tolerance(nodes))
        _check_answers(endpoint, staging, requests, expected, tolerance)
        body = deployment.write_request(staging, requests[0])
        deployment.write_docker_files(directory, name, scratch=staging)
        return Export(_take_next_number(staging), name, body)
    except (OSError, tf.errors.OpError) as error:
        raise _explained(error, directory) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _reference(endpoint: Endpoint, request: Arrays) -> Arrays:
    """The model's answer on the CPU, since TF32 on a GPU is coarser than the tolerance."""
    with tf.device("CPU:0"), saving.without_cudnn(endpoint.owners):
        return endpoint.reference(request)


def _earlier_names(directory: Path, outputs: list[str]) -> dict[str, str]:
    """If the newest version numbers its outputs, the next answers to those names too.

    A server switches to a new version by itself, and its clients must go on working.
    """
    versions, numbers = version_folders(directory), names.numbered("output", len(outputs))
    served = saving.output_names(versions[max(versions)]) if versions else set()
    if len(outputs) == 1 or not served >= set(numbers):
        return {}
    return {old: new for old, new in zip(numbers, outputs, strict=True) if old not in outputs}


def _explained(error: Exception, directory: Path) -> SamestepError:
    # TensorFlow's errors have no errno, but they quote the system's text for it.
    if full := [text for text in map(os.strerror, _DISK_FULL) if text in str(error)]:
        return SamestepError(
            f"Cannot export to {directory}: {full[0]}. Nothing was published, and the earlier "
            "versions are intact. Free some disk space and export again."
        )
    if isinstance(error, OSError):
        return InputError(f"Cannot write to {directory}: {error.strerror}.")
    return SamestepError(f"Cannot export to {directory}: {describe(error)}")


def _check_answers(
    endpoint: Endpoint, path: Path, requests: list[Arrays], expected: list[Arrays], tolerance: float
) -> None:
    """Send the example through the server's own code, on the CPU, and compare with the model."""
    again = _reference(endpoint, requests[-1])
    random = {key for key in again if _difference(again[key], expected[-1][key], tolerance)}
    if random:
        warnings.warn(
            f"The model draws random numbers when it predicts, so the exported values of "
            f"{sorted(random)} were not checked.",
            SamestepWarning,
            stacklevel=5,
        )
    try:
        servable = Servable(path, Settings(rest_api_timeout_in_ms=_LONGEST_CHECK_MS), gpus=False)
        signature = servable.signature(DEFAULT_SIGNATURE)
        for request, wanted in zip(requests, expected, strict=True):
            document = codec.parse(deployment.request_body(request).encode())
            outputs = signature(codec.predict_inputs(document, signature.input_dtypes))
            "".join(replies.columns(outputs))  # It fails on what JSON cannot carry.
            outputs = endpoint.comparable(outputs)
            for key in wanted.keys() - random:
                if difference := _difference(outputs[key], wanted[key], tolerance):
                    raise SamestepError(
                        f"Nothing was published: the exported output '{key}' differs from the "
                        f"model's, {difference}. Look for Python state or NumPy in a layer's call."
                    )
    except RequestError as error:
        raise InputError(f"Nothing was published, because a server would fail: {error}") from error


def _tolerance(nodes: Sequence[Any]) -> float:
    """By the least precise type that any op computes in."""
    types = {node.attr["T"].type for node in nodes if "T" in node.attr}
    return max(_HALF_TOLERANCES.get(kind, _TOLERANCE) for kind in types)


def _difference(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if got.shape != wanted.shape:
        return f"with shape {got.shape} instead of {wanted.shape}"
    if got.dtype.kind != "f":
        unequal = got != wanted
    else:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        unequal = ~np.isclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
    if not np.any(unequal):
        return None
    return f"with {str(got[unequal][0])[:80]} instead of {str(wanted[unequal][0])[:80]}"


def _take_next_number(staging: Path) -> Path:
    files.sync(*staging.rglob("*"), staging)
    while True:
        version = staging.with_name(str(max(version_folders(staging.parent), default=0) + 1))
        try:
            staging.rename(version)
        except OSError as error:
            # Unless another export has just taken this number.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            files.sync(version.parent)
            return version
