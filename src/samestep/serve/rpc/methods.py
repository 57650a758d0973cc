"""The methods of TensorFlow Serving's PredictionService and ModelService."""

import asyncio
from typing import Any

import numpy as np

from samestep.errors import InputError
from samestep.serve import config, examples, protos
from samestep.serve.backend import Backend, Call
from samestep.serve.codec import DEFAULT_SIGNATURE, Arrays, quote
from samestep.serve.rpc import tensors
from samestep.serve.servable import Servable, Signature
from samestep.serve.status import Code, RequestError
from samestep.storage.remote import RemoteError

_TASK_METHODS = {"tensorflow/serving/classify": "classify", "tensorflow/serving/regress": "regress"}
_STATES = {"START": 10, "LOADING": 20, "AVAILABLE": 30, "UNLOADING": 40, "END": 50}
# What a value costs to convert, in the unit of `Backend.convert`.
_VALUE_COST = 4
_CLASS_COST = 64


class Methods:
    """Each method takes a parsed request, and fills in the empty response that it is given."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def predict(self, call: Call, request: Any, response: Any) -> None:
        backend = self._backend
        number, servable = self._find(call, request.model_spec)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = servable.signature(name, Code.FAILED_PRECONDITION)
        _check_inputs(request.inputs, signature)
        wanted = _wanted_outputs(request.output_filter, signature)
        cost = _VALUE_COST * sum(map(tensors.listed_values, request.inputs.values()))
        inputs = await backend.convert(cost, _read_inputs, request.inputs)
        outputs = await backend.run(call, signature, signature.defaults | inputs)

        def write_outputs() -> None:
            as_content = backend.settings.enable_serialization_as_tensor_content
            for key in wanted:
                tensors.from_array(outputs[key], response.outputs[key], as_content=as_content)

        await backend.convert(_VALUE_COST * sum(outputs[key].size for key in wanted), write_outputs)
        _write_spec(response.model_spec, call.model_name, number, name)

    async def classify(self, call: Call, request: Any, response: Any) -> None:
        await self._run_one_task(call, request, response, "classify")

    async def regress(self, call: Call, request: Any, response: Any) -> None:
        await self._run_one_task(call, request, response, "regress")

    async def multi_inference(self, call: Call, request: Any, response: Any) -> None:
        if not request.tasks:
            raise RequestError("A MultiInferenceRequest must have at least one task")
        number, servable = self._find(call, request.tasks[0].model_spec)
        tasks: dict[str, tuple[str, Signature]] = {}
        for task in request.tasks:
            if task.model_spec.name != call.model_name:
                raise RequestError(
                    "All ModelSpecs in a MultiInferenceRequest must access the same model name."
                )
            name = task.model_spec.signature_name or DEFAULT_SIGNATURE
            if name in tasks:
                raise RequestError(f"Duplicate evaluation of signature: {name}")
            if not (method := _TASK_METHODS.get(task.method_name)):
                raise RequestError(
                    f"Unsupported signature method_name: {quote(task.method_name)}. "
                    f"It must be one of {quote(list(_TASK_METHODS))}.",
                    Code.UNIMPLEMENTED,
                )
            tasks[name] = method, examples.signature_for(servable, name, method)
        records = await self._records(request.input)
        for name, (method, signature) in tasks.items():
            result = response.results.add()
            field = "classification_result" if method == "classify" else "regression_result"
            await self._run_examples(call, method, signature, records, getattr(result, field))
            _write_spec(result.model_spec, call.model_name, number, name)

    async def get_model_metadata(self, call: Call, request: Any, response: Any) -> None:
        number, servable = self._find(call, request.model_spec)
        if not request.metadata_field:
            raise RequestError("GetModelMetadataRequest must specify at least one metadata_field")
        for field in request.metadata_field:
            if field != "signature_def":
                raise RequestError(f"Metadata field {field[:256]} is not supported")
        signatures = protos.message("SignatureDefMap")
        signatures.signature_def.update(servable.serialized_signatures)
        packed = response.metadata["signature_def"]
        packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
        packed.value = signatures.SerializeToString()
        _write_spec(response.model_spec, call.model_name, number, "")

    async def get_model_status(self, call: Call, request: Any, response: Any) -> None:
        for status in self._backend.models.status(*_read_spec(call, request.model_spec)):
            response.model_version_status.add(
                version=min(status.version, 2**63 - 1),
                state=_STATES[status.state],
                status={"error_code": status.code, "error_message": status.error},
            )

    async def reload_config(self, call: Call, request: Any, response: Any) -> None:
        if not self._backend.settings.allow_reload_config_requests:
            raise RequestError(
                "This server does not let clients change its models. "
                "Start it with --allow_reload_config_requests.",
                Code.PERMISSION_DENIED,
            )
        size = request.config.ByteSize()
        request.config.DiscardUnknownFields()
        if request.config.ByteSize() != size:
            raise RequestError(
                "The config has a field that is not supported. A model may have name, base_path, "
                "model_platform, model_version_policy and version_labels."
            )

        def reload() -> list[str]:
            models = config.models_from_message(request.config, "The request's config")
            return self._backend.models.reconfigure(models)

        try:
            problems = await asyncio.to_thread(reload)
        except InputError as error:
            raise RequestError(str(error)) from None
        except RemoteError as error:
            raise RequestError(str(error), Code.UNAVAILABLE) from None
        if problems:
            raise RequestError("; ".join(problems), Code.FAILED_PRECONDITION)
        response.status.SetInParent()

    def _find(self, call: Call, spec: Any) -> tuple[int, Servable]:
        return self._backend.models.find(*_read_spec(call, spec))

    async def _run_one_task(self, call: Call, request: Any, response: Any, method: str) -> None:
        number, servable = self._find(call, request.model_spec)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = examples.signature_for(servable, name, method)
        records = await self._records(request.input)
        await self._run_examples(call, method, signature, records, response.result)
        _write_spec(response.model_spec, call.model_name, number, name)

    async def _records(self, given: Any) -> np.ndarray:
        with_context = given.example_list_with_context
        listed = given.example_list.examples or with_context.examples
        if not listed:
            raise RequestError("Input is empty.")
        cost = _VALUE_COST * len(listed)
        return await self._backend.convert(cost, examples.records, listed, with_context.context)

    async def _run_examples(
        self, call: Call, method: str, signature: Signature, records: np.ndarray, result: Any
    ) -> None:
        outputs = await self._backend.run(call, signature, {"inputs": records})
        write = _write_classifications if method == "classify" else _write_regressions
        cost = _CLASS_COST * max(array.size for array in outputs.values())
        await self._backend.convert(cost, write, outputs, len(records), result)


def _read_spec(call: Call, spec: Any) -> tuple[str, int | None, str | None]:
    """The model's name, and the version or the label that the request asks for."""
    if not spec.name:
        raise RequestError("ModelSpec has no name specified.")
    call.model_name = spec.name
    version = spec.version.value if spec.HasField("version") else None
    return call.model_name, version, spec.version_label or None


def _write_spec(spec: Any, model_name: str, version: int, signature_name: str) -> None:
    spec.name, spec.signature_name = model_name, signature_name
    spec.version.value = min(version, 2**63 - 1)


def _check_inputs(inputs: Any, signature: Signature) -> None:
    dtypes = signature.input_dtypes
    extra = [name for name in inputs if name not in dtypes]
    missing = [name for name in dtypes if name not in inputs and name not in signature.defaults]
    if extra or missing:
        raise RequestError(
            f"The inputs do not match the signature. Sent extra: {quote(extra)}. "
            f"Missing but required: {quote(missing)}."
        )
    for name, tensor in inputs.items():
        if (sent := tensors.dtype_name(tensor)) != dtypes[name]:
            raise RequestError(f"Input '{name}' is {sent}, and the model expects {dtypes[name]}")


def _read_inputs(inputs: Any) -> Arrays:
    return {name: tensors.to_array(tensor, name) for name, tensor in inputs.items()}


def _wanted_outputs(output_filter: Any, signature: Signature) -> list[str]:
    wanted: list[str] = []
    for name in output_filter:
        if name not in signature.output_names:
            raise RequestError(
                f"output tensor alias not found in signature: {name[:256]}. "
                f"The outputs are {quote(signature.output_names)}."
            )
        if name in wanted:
            raise RequestError(f"duplicate output tensor alias: {name}")
        wanted.append(name)
    return wanted or signature.output_names


def _write_classifications(outputs: Arrays, count: int, result: Any) -> None:
    labels, scores = examples.labels_and_scores(outputs, count)
    for row_labels, row_scores in zip(labels.tolist(), scores.tolist(), strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(row_labels, row_scores, strict=True):
            classes.add(label=label.decode(errors="replace"), score=score)


def _write_regressions(outputs: Arrays, count: int, result: Any) -> None:
    for value in examples.regression_values(outputs, count).tolist():
        result.regressions.add(value=value)
