"""`samestep serve`, with the flags of `tensorflow_model_server`."""

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from samestep import arguments
from samestep.cli import console, models
from samestep.cluster.settings import prepare_to_serve
from samestep.errors import InputError
from samestep.serve import config
from samestep.serve.config import Settings

_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class _ServingFlags(TyperCommand):
    """Also accepts a switch written as `--name=true`, and names any flag that is not supported."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name: option for option in self.get_params(ctx) for name in option.opts}
        kept = []
        for argument in args:
            name, equals, value = argument.partition("=")
            if name.startswith("--") and name not in options:
                raise InputError(
                    f"The flag {name} is not supported. "
                    "`samestep serve --help` lists those that are."
                )
            if equals and getattr(options.get(name), "is_flag", False):
                if value.lower() not in _TRUTH:
                    raise InputError(f"{name} is true or false, not {value!r}.")
                kept += [name] if _TRUTH[value.lower()] else options[name].secondary_opts
            else:
                kept.append(argument)
        return super().parse_args(ctx, kept)


def register(app: typer.Typer) -> None:
    app.command(cls=_ServingFlags)(serve)


def _flag(name: str, text: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", help=text, **options)


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A folder that `samestep export` wrote. Or a .keras file, an .h5 file or a run "
            "folder, which is first exported to a temporary folder.",
        ),
    ] = None,
    modules: models.Modules = None,
    quiet: arguments.Quiet = False,
    model_base_path: Annotated[
        str | None,
        _flag(
            "model_base_path",
            "The folder that holds the model's numbered versions, such as 1/saved_model.pb: a "
            "local path, or an s3:// or gs:// URL. Give this, MODEL or --model_config_file.",
            metavar="FOLDER",
        ),
    ] = None,
    model_name: Annotated[
        str | None,
        _flag(
            "model_name",
            "The name by which clients ask for the model.",
            show_default="MODEL's name without its extension, else default",
        ),
    ] = None,
    rest_api_port: Annotated[
        int,
        _flag(
            "rest_api_port",
            "The port for the REST API, the health URLs and the metrics. 0 picks a free port.",
            min=0,
            max=65535,
        ),
    ] = Settings.rest_api_port,
    port: Annotated[
        int,
        _flag("port", "The port for gRPC, usually 8500. With 0, gRPC is off.", min=0, max=65535),
    ] = Settings.port,
    host: Annotated[
        str,
        _flag(
            "host",
            "The address to listen on. With 0.0.0.0, other machines can connect, without a login.",
        ),
    ] = Settings.host,
    model_config_file: Annotated[
        Path | None,
        _flag(
            "model_config_file",
            "A file that lists several models, with the versions and labels of each. It replaces "
            "--model_base_path and --model_name.  [default: none]",
        ),
    ] = None,
    model_config_file_poll_wait_seconds: Annotated[
        float,
        _flag(
            "model_config_file_poll_wait_seconds",
            "Seconds between readings of --model_config_file. With 0, it is read only once.",
            min=0,
            max=1e6,
        ),
    ] = Settings.model_config_file_poll_wait_seconds,
    file_system_poll_wait_seconds: Annotated[
        float,
        _flag(
            "file_system_poll_wait_seconds",
            "Seconds between checks for new versions. With 0, it checks only at the start.",
            max=1e6,
        ),
    ] = Settings.file_system_poll_wait_seconds,
    allow_version_labels_for_unavailable_models: Annotated[
        bool,
        _flag(
            "allow_version_labels_for_unavailable_models",
            "Let a label in the config name a version that is not loaded.  [default: off]",
        ),
    ] = False,
    allow_reload_config_requests: Annotated[
        bool,
        _flag(
            "allow_reload_config_requests",
            "Let any gRPC client replace the served models with HandleReloadConfigRequest. It can "
            "then load any model that this process can read.  [default: off]",
        ),
    ] = False,
    monitoring_config_file: Annotated[
        Path | None,
        _flag(
            "monitoring_config_file",
            "A file that turns on Prometheus metrics, by holding "
            "`prometheus_config { enable: true }`.  [default: no metrics]",
        ),
    ] = None,
    enable_batching: Annotated[
        bool,
        _flag(
            "enable_batching",
            "Run requests that wait at the same time as one batch.  [default: off]",
        ),
    ] = False,
    batching_parameters_file: Annotated[
        Path | None,
        _flag(
            "batching_parameters_file",
            "A file that sets the batch size, timeout, queue length and threads for "
            "--enable_batching.  [default: up to 1000 rows, no waiting, one thread for each core]",
        ),
    ] = None,
    rest_api_timeout_in_ms: Annotated[
        int,
        _flag(
            "rest_api_timeout_in_ms",
            "Milliseconds after which a REST or gRPC request fails, counting its upload.",
            min=1,
            max=2**31 - 1,
        ),
    ] = Settings.rest_api_timeout_in_ms,
    rest_api_num_threads: Annotated[
        int,
        _flag(
            "rest_api_num_threads",
            "How many REST and gRPC requests run at once when they are not batched. The default "
            "is 4 for each core.",
            min=1,
        ),
    ] = Settings.rest_api_num_threads,
    rest_api_enable_cors_support: Annotated[
        bool,
        _flag(
            "rest_api_enable_cors_support",
            "Let web pages from any site call the REST API.  [default: off]",
        ),
    ] = False,
    enable_serialization_as_tensor_content: Annotated[
        bool,
        _flag(
            "enable_serialization_as_tensor_content",
            "In gRPC replies, send numbers as raw bytes in tensor_content instead of in float_val "
            "and the like. It is faster for large outputs.  [default: off]",
        ),
    ] = False,
    max_body_bytes: Annotated[
        int,
        _flag(
            "max_body_bytes",
            "The largest REST body or gRPC message, in bytes, before and after decompression.",
            min=1,
        ),
    ] = Settings.max_body_bytes,
    max_reply_bytes: Annotated[
        int,
        _flag(
            "max_reply_bytes",
            "The largest reply, in bytes, both as the model's outputs and as JSON.",
            min=1,
        ),
    ] = Settings.max_reply_bytes,
    max_queued_requests: Annotated[
        int,
        _flag(
            "max_queued_requests",
            "How many requests may be waiting or running. Further ones are refused as unavailable.",
            min=1,
        ),
    ] = Settings.max_queued_requests,
    max_connections: Annotated[
        int,
        _flag(
            "max_connections",
            "How many connections may be open, or fewer if `ulimit -n` requires it. At the limit, "
            "the longest silent one is closed to make room.",
            min=1,
        ),
    ] = Settings.max_connections,
    max_num_load_retries: Annotated[
        int,
        _flag(
            "max_num_load_retries",
            "How many more times to try a version that failed to load. -1 is without limit.",
        ),
    ] = Settings.max_num_load_retries,
    load_retry_interval_micros: Annotated[
        int,
        _flag(
            "load_retry_interval_micros",
            "Microseconds between the attempts to load a version that failed.",
        ),
    ] = Settings.load_retry_interval_micros,
    enable_model_warmup: Annotated[
        bool,
        _flag(
            "enable_model_warmup/--no_model_warmup",
            "Run the warm-up requests that are saved with a version before it is given real ones.",
        ),
    ] = True,
    saved_model_tags: Annotated[
        str,
        _flag("saved_model_tags", "The tags of the SavedModel's graph to load, comma-separated."),
    ] = Settings.saved_model_tags,
    tensorflow_intra_op_parallelism: Annotated[
        int,
        _flag(
            "tensorflow_intra_op_parallelism",
            "How many threads one TensorFlow op may use. 0 is one for each core.",
            min=0,
        ),
    ] = 0,
    tensorflow_inter_op_parallelism: Annotated[
        int,
        _flag(
            "tensorflow_inter_op_parallelism",
            "How many TensorFlow ops may run at the same time. 0 is one for each core.",
            min=0,
        ),
    ] = 0,
) -> None:
    """Serve models with TensorFlow Serving's REST and gRPC APIs."""
    flags = {name: value for name, value in locals().items() if hasattr(Settings, name)}
    from samestep.serve import listeners, logs

    if model is not None and (model_base_path or model_config_file):
        raise InputError("Give only one of MODEL, --model_base_path and --model_config_file.")
    trained = _trained_model(model)
    if modules and trained is None:
        raise InputError("--module has no effect on a model that is already exported.")
    name = model_name or (_name_of(model) if model else Settings.model_name)
    with contextlib.ExitStack() as stack:
        folder = model or model_base_path
        if trained is not None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="samestep-model-"))
        flags.update(model_name=name, model_base_path=folder)
        settings = Settings(**flags)
        bound = stack.enter_context(listeners.prepare(settings))
        logs.log_to_stderr(logging.WARNING if quiet else logging.INFO)
        prepare_to_serve()
        if trained is not None:
            models.export(trained, Path(str(folder)), None, modules)
        console.load("samestep.serve.server").serve(settings, bound)


def _trained_model(model: str | None) -> Path | None:
    """MODEL, if it has to be exported first."""
    if model is not None and models.is_trained_model(model):
        return arguments.existing_run_folder(model)
    return None


def _name_of(model: str) -> str:
    """As `samestep export` names a model, so that the name needs no quoting in a URL."""
    path = Path(model).absolute()
    return config.plain_name(path.stem if path.is_file() else path.resolve().name)
