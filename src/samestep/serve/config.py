"""What to serve and how: the flags, and the files that they name. This imports no TensorFlow."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from samestep.errors import InputError
from samestep.formats.contents import decode
from samestep.serve import protos, storage
from samestep.storage import remote

PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")

_MAX_FILE_BYTES = 1 << 22
_METRICS_PATH = "/monitoring/prometheus/metrics"


@dataclass(frozen=True)
class ModelConfig:
    name: str
    base_path: remote.Folder
    latest: int | None = 1
    """How many of the highest versions to serve. None is all of them."""
    specific: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)

    def candidates(self, versions: Iterable[int]) -> list[int]:
        """The versions that the policy allows, highest first."""
        admitted = (v for v in versions if self.specific is None or v in self.specific)
        return sorted(admitted, reverse=True)


@dataclass(frozen=True)
class Batching:
    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    num_batch_threads: int = os.cpu_count() or 1
    allowed_batch_sizes: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `samestep serve`, each under the name that it has there."""

    host: str = "127.0.0.1"
    port: int = 0
    rest_api_port: int = 8501
    rest_api_num_threads: int = 4 * (os.cpu_count() or 1)
    rest_api_timeout_in_ms: int = 30_000
    rest_api_enable_cors_support: bool = False
    model_name: str = "default"
    model_base_path: str | Path | None = None
    model_config_file: Path | None = None
    model_config_file_poll_wait_seconds: float = 0
    file_system_poll_wait_seconds: float = 1
    allow_version_labels_for_unavailable_models: bool = False
    max_num_load_retries: int = 5
    load_retry_interval_micros: int = 60_000_000
    saved_model_tags: str = "serve"
    enable_model_warmup: bool = True
    tensorflow_intra_op_parallelism: int = 0
    tensorflow_inter_op_parallelism: int = 0
    enable_batching: bool = False
    batching_parameters_file: Path | None = None
    max_body_bytes: int = 64 << 20
    max_reply_bytes: int = 64 << 20
    max_queued_requests: int = 1024
    max_connections: int = 4096
    monitoring_config_file: Path | None = None
    allow_reload_config_requests: bool = False
    enable_serialization_as_tensor_content: bool = False

    def read_models(self) -> list[ModelConfig]:
        """The models to serve. As in TensorFlow Serving, a config file overrides the two flags."""
        if (path := self.model_config_file) is not None:
            return models_from_message(_read(path, "ModelServerConfig"), str(path))
        if self.model_base_path is None:
            raise InputError(
                "Say what to serve: a model, --model_base_path or --model_config_file."
            )
        return [_checked(ModelConfig(self.model_name, remote.folder(self.model_base_path)))]

    def read_metrics_path(self) -> str | None:
        """The URL path of the Prometheus metrics, or None if they are off."""
        if self.monitoring_config_file is None:
            return None
        prometheus = _read(self.monitoring_config_file, "MonitoringConfig").prometheus_config
        path = prometheus.path or _METRICS_PATH
        if not re.fullmatch(r"(/[\w.~-]+)+/?", path, re.ASCII):
            raise InputError(
                f"{self.monitoring_config_file}: the path {path[:100]!r} must be the path of a "
                f"URL, such as {_METRICS_PATH}."
            )
        return path if prometheus.enable else None

    def read_batching(self) -> Batching | None:
        path = self.batching_parameters_file
        if path is None:
            return Batching() if self.enable_batching else None
        if not self.enable_batching:
            raise InputError("--batching_parameters_file has no effect without --enable_batching.")
        return _read_batching(path)


def plain_name(text: str) -> str:
    """A name for a model that needs no quoting in a URL, a Dockerfile or a shell."""
    return "-".join(PLAIN_NAME.findall(text)) or "model"


def _checked(model: ModelConfig) -> ModelConfig:
    path = model.base_path
    if not model.name:
        raise InputError(f"The model at {path} needs a name.")
    if isinstance(path, Path) and not os.path.isdir(path):
        raise InputError(
            f"{path}, the base path of model '{model.name}', is not a folder. "
            "Give the folder that `samestep export` wrote."
        )
    if storage.is_one_version(path):
        raise InputError(
            f"{path} is one SavedModel, but a base path holds numbered versions, such as "
            "1/saved_model.pb. Give the folder above it, or move its contents into a folder `1`."
        )
    return model


def models_from_message(parsed: Any, source: str) -> list[ModelConfig]:
    """The models of a ModelServerConfig. Errors name `source` as the place that it came from."""
    # A file that is being rewritten is empty for a moment, and must not unload every model.
    if not parsed.HasField("model_config_list"):
        raise InputError(f"{source} has no model_config_list {{ config {{ name: ... }} }}.")
    models: dict[str, ModelConfig] = {}
    for entry in parsed.model_config_list.config:
        where = f"{source}: model '{entry.name}'"
        if entry.name in models:
            raise InputError(f"{where} is listed twice.")
        if not entry.base_path:
            raise InputError(f"{where} has no base_path.")
        if entry.model_platform not in ("", "tensorflow"):
            raise InputError(f"{where}: only the model_platform 'tensorflow' is supported.")
        for label in entry.version_labels:
            if not re.fullmatch("[A-Za-z0-9_]+", label):
                raise InputError(f"{where}: the label {label!r} may hold only A-Z, a-z, 0-9 and _.")
        policy = entry.model_version_policy
        if len(policy.ListFields()) > 1:
            raise InputError(f"{where}: choose one of latest, all and specific.")
        specific = frozenset(policy.specific.versions) if policy.HasField("specific") else None
        unlimited = specific is not None or policy.HasField("all")
        models[entry.name] = ModelConfig(
            entry.name,
            remote.folder(entry.base_path),
            latest=None if unlimited else max(1, policy.latest.num_versions),
            specific=specific,
            labels=dict(entry.version_labels),
        )
    return [_checked(model) for model in models.values()]


def _read_batching(path: Path) -> Batching:
    parsed = _read(path, "BatchingParameters")
    numbers = {
        described.name: value.value
        for described, value in parsed.ListFields()
        if described.name not in ("allowed_batch_sizes", "thread_pool_name")
    }
    for name, number in numbers.items():
        if number < (least := 0 if name == "batch_timeout_micros" else 1):
            raise InputError(f"{path}: {name} is {number}, and must be at least {least}.")
    batching = Batching(**numbers, allowed_batch_sizes=tuple(sorted(parsed.allowed_batch_sizes)))
    if batching.allowed_batch_sizes[-1:] not in ((), (batching.max_batch_size,)):
        raise InputError(
            f"{path}: the largest of allowed_batch_sizes must be max_batch_size, "
            f"{batching.max_batch_size}."
        )
    return batching


def _read(path: Path, message: str) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB.")
        return text_format.Parse(decode(data, str(path)), protos.message(message))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except text_format.ParseError as error:
        raise InputError(
            f"{path}:{str(error)[:400]} It must be a {message} in protobuf text format, with only "
            "the fields that samestep supports (docs/serving.md)."
        ) from error
