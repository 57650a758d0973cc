import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from samestep.serve import codec, replies

PREDICT = "/v1/models/m:predict"


def body(signature, **keys):
    return json.dumps({"signature_name": signature, **keys})


@pytest.mark.parametrize(
    ("request_body", "reply"),
    [
        ('{"instances": [1, 2.5]}', '{"predictions": [2.0, 5.0]}'),
        ('{"instances": [{"x": 1}, {"x": 2}]}', '{"predictions": [2.0, 4.0]}'),
        ('{"instances": [[1], [2]], "signature_name": ""}', '{"predictions": [[2.0], [4.0]]}'),
        ('\ufeff {"inputs": 4} and more', '{"outputs": 8.0}'),
        ('{"inputs": {"x": [1], "extra": null}}', '{"outputs": [2.0]}'),
        ('{"inputs": [[], []]}', '{"outputs": [[], []]}'),
        ('{"inputs": [NaN, -Infinity, 1e39]}', '{"outputs": [NaN, -Infinity, Infinity]}'),
        (
            body("float32", inputs=[0.2, 1 / 3, 9e6, 3e-5, 16777216]),
            '{"outputs": [0.2, 0.333333343, 9e+06, 3e-05, 16777216.0]}',
        ),
        (body("float64", inputs=1 / 3), '{"outputs": 0.33333333333333331}'),
        (body("uint64", inputs=2**64 - 1), '{"outputs": 18446744073709551615}'),
        (body("bool", instances=[True, False]), '{"predictions": [true, false]}'),
        (body("string", inputs="你\0"), '{"outputs": "你\\u0000"}'),
        (
            body("string", instances=[{"b64": "aGk"}, "]" * 40]),
            f'{{"predictions": ["hi", "{"]" * 40}"]}}',
        ),
        (body("string", inputs='\\"' + "[" * 40), json.dumps({"outputs": '\\"' + "[" * 40})),
        (
            body("two", instances=[{"a": 1, "b": {"b64": "/wA="}}]),
            '{"predictions": [{"b_bytes": {"b64": "/wA="}, "twice": 2.0}]}',
        ),
        (body("total", inputs=[1, 2]), '{"outputs": {"total": 3.0, "x": [1.0, 2.0]}}'),
    ],
)
def test_predict(client, request_body, reply):
    response = client.post(PREDICT, content=request_body)
    assert (response.status_code, response.text.strip()) == (200, reply)
    assert response.headers["content-type"] == "application/json"


@pytest.mark.parametrize(
    ("request_body", "status", "message"),
    [
        ("", 400, "document is empty"),
        ('{"instances": [1', 400, "JSON Parse error"),
        ("[1]", 400, "must be a JSON object"),
        ("{}", 400, "Missing 'inputs' or 'instances'"),
        ('{"inputs": 1, "instances": [1]}', 400, "only one"),
        ('{"instances": []}', 400, "something in it"),
        ('{"instances": [[1], [2, 3]]}', 400, "ragged"),
        ('{"instances": [[1], 2]}', 400, "ragged"),
        ('{"instances": [1, [2]]}', 400, "[2] is not of expected type"),
        ('{"instances": [true]}', 400, "true is not of expected type: float32"),
        ('{"instances": [{"x": 1, "z": 1}]}', 400, 'with the keys ["x"]'),
        ('{"inputs": ' + "[" * 32 + "]" * 32 + "}", 400, "limit of 32 levels"),
        pytest.param('{"inputs": [' + "[]," * 4_000_000, 400, "4000000 lists", id="wide"),
        (body("regress", instances=[[""]]), 400, "shape (1, 1), and the model declares (None,)"),
        pytest.param("[" * 1_000_000, 400, "limit of 32 levels", id="deep"),
        pytest.param('{"inputs": ' + "9" * 9999 + "}", 400, "too many digits", id="digits"),
        pytest.param(body("int8", inputs="x" * 9999), 400, "xxx... is not", id="long"),
        (body(7, inputs=1), 400, "must be a string"),
        (body("nope", inputs=1), 400, '"nope" not found'),
        (body("int32", inputs=1.0), 400, "1.0 is not of expected type: int32"),
        (body("int32", inputs=2**31), 400, "outside the range of int32"),
        (body("bool", inputs=1), 400, "expected type: bool"),
        (body("string", inputs={"b64": "*"}), 400, "base64"),
        (body("string", inputs="\ud800"), 400, "surrogate"),
        (body("two", instances=[1]), 400, "must be an object"),
        (body("two", inputs={"a": [1]}), 400, "Missing named input: b"),
        (body("total", instances=[1]), 400, "first dimension"),
        (body("number", instances=["one"]), 400, "could not correctly convert string: one"),
        (body("float16", inputs=1.0), 501, "float32 inputs"),
        (body("halve", inputs=[1.0]), 400, "float32 outputs"),
    ],
)
def test_bad_requests(client, request_body, status, message):
    response = client.post(PREDICT, content=request_body)
    assert response.status_code == status
    assert message in response.json()["error"]
    assert len(response.text) < 700
    assert "sys." not in response.text


@pytest.mark.parametrize(
    ("verb", "path", "status", "message"),
    [
        ("GET", "/v1/models", 400, "Missing model name"),
        ("GET", "/v1/models/m:predict", 400, "Malformed request: GET /v1/models/m:predict"),
        ("DELETE", "/v1/models/m", 400, "Malformed request: DELETE /v1/models/m"),
        ("POST", "/v1/models/m/versions/1/labels/a:predict", 400, "Malformed request"),
        ("POST", "/v1/models/m/labels/a:predict", 400, "version label: a"),
        ("POST", "/v1/models/x:predict", 404, "Servable not found for request: Latest(x)"),
        ("POST", "/v1/models/m/versions/2:predict", 404, "Specific(m, 2)"),
        ("GET", "/v1/models/a%2Fb", 404, "Could not find any versions of model a/b"),
        ("GET", "/v1/models/m/versions/2", 404, "Could not find version 2 of model m"),
        ("GET", "/elsewhere", 404, "Not Found"),
    ],
)
def test_bad_routes(client, verb, path, status, message):
    response = client.request(verb, path)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_status_and_metadata(client):
    assert client.get("/v1/models/%6D/versions/001").json() == {
        "model_version_status": [
            {
                "version": "1",
                "state": "AVAILABLE",
                "status": {"error_code": "OK", "error_message": ""},
            }
        ]
    }
    reply = client.get("/v1/models/m/metadata").json()
    assert reply["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert (signature["method_name"], signature["defaults"]) == ("tensorflow/serving/predict", {})
    assert signature["inputs"]["x"] == {
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False},
        "name": "serving_default_x:0",
    }


def test_classify_and_regress(client):
    def post(method, signature=None, **keys):
        return client.post(f"/v1/models/m:{method}", content=body(signature or method, **keys))

    assert post("classify", examples=[{"x": 0.25}]).json() == {
        "results": [[["yes", 0.25], ["no", 0.75]]]
    }
    reply = post("regress", context={"k": 3}, examples=[{"x": [1.0]}, {"x": 2.0}])
    assert reply.json() == {"results": [3.0, 6.0]}
    for examples in [], [1], [{"x": [1.0, 1]}], [{"x": None}], [{"k": 2**63}], [{"x": 1}]:
        assert post("regress", examples=examples).status_code == 400
    assert "cannot regress" in post("regress", "classify", examples=[{}]).json()["error"]


def test_body_limits(serving, kitchen):
    small, large = b'{"inputs": 1}', b'{"inputs": 1' + b" " * 3000 + b"}"
    zipped = {"content-encoding": "gzip"}
    with serving(model_base_path=kitchen, max_body_bytes=3000) as client:
        assert client.post(PREDICT, content=gzip.compress(small), headers=zipped).json() == {
            "outputs": 2.0
        }
        for content, headers, status in [
            (large, {}, 413),
            (iter([large[:2000], large[2000:]]), {}, 413),
            (gzip.compress(large * 100), zipped, 413),
            (gzip.compress(small)[:-3], zipped, 400),
            (gzip.compress(small) * 2, zipped, 400),
            (small, zipped, 400),
            (small, {"content-encoding": "br"}, 400),
        ]:
            response = client.post(PREDICT, content=content, headers=headers)
            assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_body_that_inflates_in_many_pieces(client):
    content = gzip.compress(b'{"inputs": 1' + b" " * 5_000_000 + b"}")
    response = client.post(PREDICT, content=content, headers={"content-encoding": "gzip"})
    assert response.json() == {"outputs": 2.0}


def test_cors_is_off_until_asked_for(client, serving, kitchen):
    assert "access-control-allow-origin" not in client.get("/v1/models/m").headers
    with serving(model_base_path=kitchen, rest_api_enable_cors_support=True) as opened:
        response = opened.options(PREDICT, headers={"origin": "http://localhost"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    arrays.arrays(
        st.sampled_from(sorted(set(codec.JSON_TYPES) - {"string"})),
        arrays.array_shapes(min_dims=0, max_dims=4, max_side=3),
    )
)
def test_any_array_survives_the_codec_exactly(array):
    written = json.loads("".join(replies.columns({"y": array})))["outputs"]
    np.testing.assert_array_equal(np.array(written, array.dtype), array, strict=True)
    document = codec.parse(json.dumps({"inputs": array.tolist()}).encode())
    read = codec.predict_inputs(document, {"x": array.dtype.name})["x"]
    np.testing.assert_array_equal(read, array, strict=True)


@pytest.fixture(scope="module")
def public(serving, public_models, tmp_path_factory):
    entries = "".join(
        f'config {{ name: "{path.name.removeprefix("saved_model_")}" base_path: "{path}" '
        "model_version_policy { all {} } }"
        for path in public_models.glob("saved_model_*")
    )
    config = tmp_path_factory.mktemp("public") / "models.config"
    config.write_text(f"model_config_list {{ {entries} }}")
    with serving(model_config_file=config, enable_batching=True) as client:
        yield lambda path, **keys: client.post(f"/v1/models/{path}", json=keys).json()


@pytest.mark.parametrize(
    "model", ["cpu", "tf2_cpu", "2_versions/versions/123", "2_versions/versions/124"]
)
def test_public_half_plus_two(public, model):
    model = f"half_plus_two_{model}"
    assert public(f"{model}:predict", instances=[1.0, 2.0, 5.0]) == {"predictions": [2.5, 3.0, 4.5]}
    assert public(f"{model}:predict", instances=[[1.0, 2.0], [3.0, 4.0]]) == {
        "predictions": [[2.5, 3.0], [3.5, 4.0]]
    }
    assert public(f"{model}:predict", inputs=[3.0, 4.0]) == {"outputs": [3.5, 4.0]}
    assert public(f"{model}:regress", signature_name="regress_x_to_y", examples=[{"x": 80.0}]) == {
        "results": [42]
    }
    assert public(
        f"{model}:classify", signature_name="classify_x_to_y", examples=[{"x": 20.0}]
    ) == {"results": [[["", 12]]]}


def test_public_half_plus_three_and_counter(public):
    assert public("half_plus_three:predict", instances=[1.0, 2.0, 5.0]) == {
        "predictions": [3.5, 4.0, 5.5]
    }
    steps = [("incr_counter_by", {"delta": 3}), ("incr_counter", {}), ("get_counter", {})]
    counts = [public("counter:predict", signature_name=s, inputs=i)["outputs"] for s, i in steps]
    assert counts == [3, 4, 4]
