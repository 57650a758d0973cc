"""TensorFlow Serving's REST routes."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samestep.serve import codec, examples, replies
from samestep.serve.backend import Backend, Call
from samestep.serve.codec import Arrays
from samestep.serve.rest import bodies
from samestep.serve.servable import Servable, Signature
from samestep.serve.status import RequestError

_MODEL = (
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,30})|/labels/(?P<label>[^/:]+))?"
)
_ROUTES = {
    "GET": re.compile(_MODEL + "(/(?P<action>metadata))?", re.IGNORECASE | re.ASCII),
    "POST": re.compile(_MODEL + ":(?P<action>predict|classify|regress)", re.IGNORECASE | re.ASCII),
}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}
_BYTES_PER_VALUE = 16
_SENT_AT_ONCE = 1 << 18


class _Decoded(NamedTuple):
    signature: Signature
    inputs: Arrays
    write_reply: Callable[[Arrays], Iterator[str]]


class Api:
    """The ASGI application for everything under /v1/."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.ExitStack() as unread:
            try:
                if request.method == "OPTIONS" and "origin" in request.headers:
                    response = _json("{}")
                else:
                    async with self._backend.call("REST") as call:
                        response = _json(await self._answer(request, call))
                        call.held.close()
                        unread.enter_context(self._backend.admission.reply(len(response.body)))
            except RequestError as error:
                response = error_response(str(error), error.status)
            if self._backend.settings.rest_api_enable_cors_support:
                response.headers.update(_CORS_HEADERS)
            await _send_in_pieces(response, send)

    async def _answer(self, request: Request, call: Call) -> str | bytearray:
        backend = self._backend
        path = request.scope["raw_path"].decode(errors="replace")
        route = _ROUTES.get(request.method)
        if not (match := route and route.fullmatch(path)):
            if request.method == "GET" and path == "/v1/models":
                raise RequestError("Missing model name in request.")
            raise RequestError(f"Malformed request: {request.method[:20]} {path[:256]}")
        name = call.model_name = unquote(match["name"])
        action = call.api = (match["action"] or "status").lower()
        version = None if match["version"] is None else int(match["version"])
        label = None if match["label"] is None else unquote(match["label"])

        if action == "status":
            statuses = [
                {
                    "version": str(status.version),
                    "state": status.state,
                    "status": {"error_code": status.code.name, "error_message": status.error},
                }
                for status in backend.models.status(name, version, label)
            ]
            return json.dumps({"model_version_status": statuses}, indent=1)
        number, servable = backend.models.find(name, version, label)
        if action == "metadata":
            spec = {"name": name, "signature_name": "", "version": str(number)}
            metadata = {"signature_def": {"signature_def": servable.metadata}}
            return json.dumps({"model_spec": spec, "metadata": metadata}, indent=1)

        body = await bodies.read(request, backend.admission, backend.settings.max_body_bytes)
        with backend.admission.request(len(body)):
            decoded = await backend.convert(len(body), _decode, servable, action, body)
            del body  # Its memory is freed before the model runs.
            outputs = await backend.run(call, decoded.signature, decoded.inputs)
            cost = _BYTES_PER_VALUE * sum(array.size for array in outputs.values())
            pieces, limit = decoded.write_reply(outputs), backend.settings.max_reply_bytes
            return await backend.convert(cost, replies.encode, pieces, limit)


def error_response(message: str, status: int) -> Response:
    return _json(json.dumps({"error": message}), status)


def _json(text: str | bytearray, status: int = HTTPStatus.OK) -> Response:
    body = bytearray(text, "utf-8") if isinstance(text, str) else text
    body += b"\n"
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(memoryview(body), status, headers, "application/json")


async def _send_in_pieces(response: Response, send: Send) -> None:
    """Each piece waits until the client has read the one before, so the body is never copied."""
    status, body = response.status_code, response.body
    await send({"type": "http.response.start", "status": status, "headers": response.raw_headers})
    for start in range(0, len(body), _SENT_AT_ONCE):
        piece, more = bytes(body[start : start + _SENT_AT_ONCE]), start + _SENT_AT_ONCE < len(body)
        await send({"type": "http.response.body", "body": piece, "more_body": more})


def _decode(servable: Servable, action: str, body: bytearray) -> _Decoded:
    document = codec.parse(body)
    name = codec.signature_name(document)
    if action == "predict":
        signature = servable.signature(name)
        inputs = codec.predict_inputs(document, signature.input_dtypes)
        write = replies.predictions if "instances" in document else replies.columns
        return _Decoded(signature, inputs, write)
    signature = examples.signature_for(servable, name, action)
    records = examples.records_from_json(document)
    write_results = replies.classifications if action == "classify" else replies.regressions
    return _Decoded(
        signature, {"inputs": records}, functools.partial(write_results, count=len(records))
    )
