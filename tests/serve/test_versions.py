import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from samestep.errors import InputError
from samestep.serve import versions
from samestep.serve.config import Batching, ModelConfig, Settings
from samestep.serve.metrics import Metrics


def answer(client, model="m"):
    return client.post(f"/v1/models/{model}:predict", json={"inputs": 1}).json().get("outputs")


def states(client):
    statuses = client.get("/v1/models/m").json().get("model_version_status", [])
    return {int(status["version"]): status["state"] for status in statuses}


@pytest.mark.slow
def test_a_new_version_takes_over_without_a_failed_request(serving, put_version, tmp_path):
    with serving(model_base_path=put_version(tmp_path, "009")) as client:

        def ask_until_swapped(_):
            seen = [answer(client)]
            while seen[-1] == 2:
                seen.append(answer(client))
            return seen

        assert answer(client) == 2
        with ThreadPoolExecutor(2) as pool:
            asking = pool.map(ask_until_swapped, range(2))
            put_version(tmp_path, 10, factor=3)
            assert [seen[-1] for seen in asking] == [3, 3]


def test_a_broken_version_leaves_the_old_in_service(serving, put_version, tmp_path, eventually):
    whole = put_version(tmp_path / "elsewhere", 2, factor=3) / "2"
    base = put_version(tmp_path / "m", 1)
    with serving(model_base_path=base) as client:
        shutil.copytree(whole, base / "2", ignore=shutil.ignore_patterns("*.data-*"))
        eventually(lambda: states(client) == {1: "AVAILABLE", 2: "END"})
        (status,) = client.get("/v1/models/m/versions/2").json()["model_version_status"]
        assert answer(client) == 2
        assert status["state"] == "LOADING" or status["status"]["error_code"] != "OK"

        shutil.copytree(whole / "variables", base / "2/variables", dirs_exist_ok=True)
        eventually(lambda: states(client) == {1: "END", 2: "AVAILABLE"})
        assert answer(client) == 3

        shutil.rmtree(base / "2")
        eventually(lambda: states(client) == {1: "AVAILABLE", 2: "END"})
        assert answer(client) == 2


def test_an_unloaded_version_is_freed_and_a_lost_folder_unloads_nothing(put_version, tmp_path):
    model = versions.Model(ModelConfig("m", put_version(tmp_path / "m", 1)), Settings(), Metrics())
    model.refresh()
    session = weakref.ref(model.find(None, None)[1].signature("serving_default")._session)
    put_version(tmp_path / "m", 2)
    gc.disable()
    try:
        model.refresh()
        assert session() is None
    finally:
        gc.enable()
    shutil.rmtree(tmp_path / "m")
    assert "cannot list" in model.refresh()[0]
    assert model.find(None, None)[0] == 2


def test_a_version_that_was_loaded_half_copied_is_not_kept(tmp_path, monkeypatch):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    module = tf.Module()
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)
    lookup = tf.function(lambda x: module.table[x], [tf.TensorSpec([], tf.string)])
    tf.saved_model.save(module, str(tmp_path / "m/1"), lookup)
    settings = Settings(file_system_poll_wait_seconds=0)
    model = versions.Model(ModelConfig("m", tmp_path / "m"), settings, Metrics())

    def after_a_poll():
        model.refresh()
        number, servable = model.find(None, None)
        outputs = servable.signature("serving_default")({"x": np.array(b"c", object)})
        return number, int(outputs["output_0"])

    assert after_a_poll() == (1, 2)
    copy = shutil.copytree(tmp_path / "m/1", tmp_path / "m/2") / "assets/words.txt"
    copy.write_text("a\n")
    with monkeypatch.context() as patch:  # The copy goes on while the version loads.
        load = versions.Servable
        patch.setattr(versions, "Servable", lambda *a: (load(*a), copy.write_text("a\nb\n"))[0])
        assert after_a_poll() == (1, 2)
    assert after_a_poll() == (2, -1)  # A stalled copy looks like a finished one.
    copy.write_text("a\nb\nc\n")
    assert after_a_poll() == (2, 2)
    loaded = model.find(None, None)[1]
    model.refresh()
    assert model.find(None, None)[1] is loaded


def test_retries_are_counted(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    tries = []
    monkeypatch.setattr(versions, "Servable", lambda *_: tries.append(1) or 1 / 0)
    settings = Settings(max_num_load_retries=2, load_retry_interval_micros=0)
    model = versions.Model(ModelConfig("m", tmp_path), settings, Metrics())
    for _ in range(9):
        model.refresh()
    assert len(tries) == 3


def test_the_config_file_is_read_again(serving, put_version, tmp_path, eventually, caplog):
    base = put_version(put_version(tmp_path / "m", 1), 2, factor=3)
    config = tmp_path / "models.config"

    def configure(name, stable):
        (tmp_path / "next").write_text(
            f"model_config_list {{\r\n config {{ name: '{name}' base_path: '{base}' # both\r\n"
            "model_platform: 'tensorflow' model_version_policy { specific { versions: [1, 2] } }"
            f"version_labels {{ key: 'stable' value: {stable} }} }} }}",
            "utf-8-sig",
        )
        (tmp_path / "next").replace(config)

    configure("m", 1)
    with serving(model_config_file=config, model_config_file_poll_wait_seconds=0.05) as client:
        assert [answer(client, m) for m in ("m", "m/versions/1", "m/labels/stable")] == [3, 2, 2]
        configure("m", 2)
        eventually(lambda: answer(client, "m/labels/stable") == 3)
        configure("m", 7)
        eventually(lambda: "names version 7, which is not loaded" in caplog.text)
        config.write_text("")
        eventually(lambda: "has no model_config_list" in caplog.text)
        assert answer(client, "m/labels/stable") == 3
        configure("other", 1)
        eventually(lambda: answer(client, "other") == 3)
        assert client.get("/v1/models/m").status_code == 404


def test_an_empty_folder_waits_and_a_broken_one_is_refused(
    serving, put_version, tmp_path, eventually
):
    with serving(model_base_path=tmp_path) as client:
        assert client.post("/v1/models/m:predict").status_code == 404
        put_version(tmp_path, 1)
        eventually(lambda: answer(client) == 2)
    (tmp_path / "1/saved_model.pb").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"cannot be served: .*/1 does not load"):
        versions.Models([ModelConfig("m", tmp_path)], Settings(), Metrics())
    with pytest.raises(InputError, match="is one SavedModel"):
        Settings(model_base_path=tmp_path / "1").read_models()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("name: 'm' base_path: '.' logging_config {}", 'no field named "logging_config"'),
        ("name: 'm' base_path: '.' } config { name: 'm' base_path: '.'", "listed twice"),
        ("name: 'm' base_path: 'hdfs://host/m'", "only s3:// and gs://"),
        ("name: 'm' base_path: 'no/such'", "is not a folder"),
        ("name: 'm'", "no base_path"),
        ("base_path: '.'", "needs a name"),
        ("name: 'm' base_path: '.' version_labels { key: 'a-b' value: 1 }", "label 'a-b'"),
        ("name 'm'", r"models\.config:1:"),
    ],
)
def test_bad_model_configs(tmp_path, entry, message):
    (tmp_path / "models.config").write_text(f"model_config_list {{ config {{ {entry} }} }}")
    with pytest.raises(InputError, match=message):
        Settings(model_config_file=tmp_path / "models.config").read_models()


def test_batching_parameters(tmp_path):
    def read(text):
        (tmp_path / "b").write_text(text)
        return Settings(
            enable_batching=True, batching_parameters_file=tmp_path / "b"
        ).read_batching()

    assert read("max_batch_size { value: 4 } batch_timeout_micros { value: 0 }") == Batching(4)
    for text in "num_batch_threads { value: 0 }", "pad_variable_length_inputs: true":
        with pytest.raises(InputError, match=text.split()[0].rstrip(":")):
            read(text)
