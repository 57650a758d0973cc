"""A reply's size is bounded, and writing it takes little more memory than it has bytes."""

import json
import socket
import tracemalloc

import grpc
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.serve import admission, replies, servable

PREDICT = "/v1/models/m:predict"
TABLE = np.random.default_rng(0).normal(size=(4, 256)).astype("float32")


@pytest.fixture(scope="module")
def embeddings(tmp_path_factory):
    def signature(function, shape):
        return tf.function(function).get_concrete_function(tf.TensorSpec(shape, tf.int32, "x"))

    signatures = {
        "serving_default": signature(lambda x: tf.gather(TABLE, x), [None]),
        "tokens": signature(lambda x: tf.gather(TABLE, x), [None, None]),
        "frames": signature(lambda x: tf.gather(TABLE, x[::1000]), [None]),
    }
    folder = tmp_path_factory.mktemp("embeddings")
    tf.saved_model.save(tf.Module(), str(folder / "1"), signatures)
    return folder


shapes = st.lists(st.integers(0, 4), max_size=3)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 5), st.lists(shapes, min_size=1, max_size=2), st.integers(1, 30))
def test_a_reply_is_the_same_in_pieces_of_any_size(rows, row_shapes, piece):
    outputs = {
        name: np.arange(rows * np.prod(shape, dtype=int)).reshape(rows, *shape)
        for name, shape in zip("ab", row_shapes, strict=False)
    }
    if "b" in outputs:
        outputs["b"] = outputs["b"].astype(bytes).astype(object)
    lists = {k: (v.astype(str) if k == "b" else v).tolist() for k, v in outputs.items()}
    by_row = [{name: lists[name][row] for name in lists} for row in range(rows)]
    expected = (lists, by_row) if "b" in lists else (lists["a"], lists["a"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replies, "PIECE_VALUES", piece)
        assert "".join(replies.columns(outputs)) == json.dumps({"outputs": expected[0]})
        assert "".join(replies.predictions(outputs)) == json.dumps({"predictions": expected[1]})


@pytest.mark.parametrize("shape", [(100, 500), (1, 50_000)])
def test_writing_takes_little_more_than_the_reply(shape, monkeypatch):
    monkeypatch.setattr(replies, "PIECE_VALUES", 1000)
    outputs = {"y": np.random.default_rng(0).normal(size=shape).astype("float32")}
    tracemalloc.start()
    try:
        body = replies.encode(replies.predictions(outputs), 1 << 30)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(body)


def test_a_large_reply_is_refused_before_the_model_computes_it(serving, embeddings, monkeypatch):
    rows, call = [], servable.Signature.__call__
    monkeypatch.setattr(
        servable.Signature, "__call__", lambda s, x: rows.append(len(x["x"])) or call(s, x)
    )
    with serving(model_base_path=embeddings, max_reply_bytes=1 << 20) as client:

        def ask(inputs, name=""):
            return client.post(PREDICT, json={"inputs": inputs, "signature_name": name})

        refused = ask([1] * 2000), ask([[1] * 100] * 20, "tokens")
        assert [reply.status_code for reply in refused] == [413, 413]
        assert "--max_reply_bytes" in refused[0].json()["error"]
        with pytest.raises(grpc.RpcError, match="max_reply_bytes") as caught:
            client.rpc.predict({"x": [1] * 2000})
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert max(rows) == 3

        assert ask([[1] * 2000], "tokens").status_code == 413
        assert ask([1] * 1000).status_code == 413  # As JSON. Its tensor fits.
        (output,) = client.rpc.predict({"x": [1] * 1000}).values()
        np.testing.assert_array_equal(output, TABLE[[1] * 1000])
        np.testing.assert_array_equal(
            np.float32(ask([2] * 200).json()["outputs"]), TABLE[[2] * 200]
        )
        assert len(ask([1] * 2000, "frames").json()["outputs"]) == 2


def test_unread_replies_count_against_the_limit(serving, embeddings, eventually, monkeypatch):
    monkeypatch.setattr(admission, "HELD_BODIES", 1)
    body = json.dumps({"inputs": [1] * 3000}).encode()  # Its reply has about 10 MB.
    head = f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with serving(model_base_path=embeddings, max_reply_bytes=11_000_000) as client:
        with socket.socket() as idle:
            idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            idle.connect(("127.0.0.1", client.base_url.port))
            idle.sendall(head.encode() + body)
            eventually(lambda: client.backend.admission._reply_bytes > 9_000_000)
            assert client.post(PREDICT, content=body).status_code == 503
            assert client.post(PREDICT, json={"inputs": [1]}).status_code == 200
        eventually(lambda: client.backend.admission._reply_bytes == 0)
