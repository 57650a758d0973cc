import gc
import itertools
import tempfile

import object_stores
import pytest
import tensorflow as tf

from samestep.errors import InputError
from samestep.serve import versions
from samestep.serve.config import ModelConfig, Settings
from samestep.serve.metrics import Metrics
from samestep.storage import remote


def test_serving_from_an_object_store(serving, put_version, remote_url, tmp_path, eventually):
    local = put_version(put_version(tmp_path, 1), 2, factor=3)
    object_stores.upload(local / "1", f"{remote_url}/1")
    with serving(model_base_path=remote_url) as client:
        assert client.rpc.predict({"x": 1.0}) == {"y": 2}
        object_stores.upload(local / "2", f"{remote_url}/2")
        eventually(lambda: client.rpc.predict({"x": 1.0}) == {"y": 3})
    with pytest.raises(InputError, match="is one SavedModel"):
        Settings(model_base_path=f"{remote_url}/1").read_models()


def test_a_half_uploaded_version_is_never_served(remote_url, tmp_path, monkeypatch):
    (tmp_path / "word").write_text("read late")
    module = tf.Module()
    module.asset, module.weight = tf.saved_model.Asset(tmp_path / "word"), tf.Variable(2.0)
    answer = tf.function(lambda: (tf.io.read_file(module.asset), 1 * module.weight), ())
    tf.saved_model.save(module, str(tmp_path / "saved"), answer)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))

    model = versions.Model(ModelConfig("m", remote.folder(remote_url)), Settings(), Metrics())
    object_stores.upload(tmp_path / "saved", f"{remote_url}/1")
    assert model.refresh() == []
    needed = ["saved_model.pb", "assets/word", "variables/variables.index"]
    needed.append("variables/variables.data-00000-of-00001")
    for number, last in zip(itertools.count(2), needed):
        object_stores.upload(tmp_path / "saved", f"{remote_url}/{number}", but=[last])
        assert "does not load" in model.refresh()[0]
        assert model.find(None, None)[0] == number - 1
        object_stores.upload(tmp_path / "saved", f"{remote_url}/{number}")
        assert model.refresh() == []
        assert model.find(None, None)[0] == number
    outputs = model.find(None, None)[1].signature("serving_default")({})
    assert [output.item() for output in outputs.values()] == [b"read late", 2]
    gc.collect()
    assert len(list(tmp_path.glob("tmp*/samestep-model-*"))) == 1
