"""From training to serving, with nothing kept on the local disk between the commands."""

import pytest
from commands import as_json, samestep

from samestep.storage import remote, working_copy
from samestep.storage.remote import RemotePath


@pytest.mark.slow
def test_train_evaluate_predict_export_and_serve(remote_url, serving, tmp_path, monkeypatch):
    def on_a_new_machine(command, *words):
        monkeypatch.setattr(working_copy, "_COPIES", {})
        return command(*words)

    rows = "".join(f"a late goal {n},sport\nnew phones {n},tech\n" for n in range(10))
    (data := tmp_path / "news.csv").write_text(f"text,label\n{rows}")
    run, models = f"{remote_url}/run", f"{remote_url}/m"
    trained = samestep("train", "text", data, "--out", run, "--steps", 2, "--devices", 1)
    assert f"Wrote {run}/model.keras" in trained.stderr
    assert "report.html" in remote.folder(run).listing()
    assert on_a_new_machine(as_json, "evaluate", run, data)["examples"] == 20
    (predicted,) = on_a_new_machine(as_json, "predict", run, "a goal")

    uploaded, upload = [], RemotePath.upload
    monkeypatch.setattr(RemotePath, "upload", lambda *a: uploaded.append(a[0].name) or upload(*a))
    remote.folder(f"{models}/4/variables/abandoned").write_bytes(b"1")
    printed = on_a_new_machine(samestep, "export", run, models).stdout
    assert f"Exported version 5 to {models}/5" in printed
    assert uploaded[-1] == "saved_model.pb"
    with serving(model_base_path=models) as client:
        answer = client.rpc.predict({"text": ["a goal"]})
    assert answer["probability"][0] == pytest.approx(predicted["probability"], abs=1e-5)
