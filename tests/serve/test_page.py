import base64

import pytest
import tensorflow as tf

HOSTILE = '<img src=x onerror="window.hit=1">'


def save(path, function, name, dtype):
    module = tf.Module()
    module.call = tf.function(function, [tf.TensorSpec([None], dtype, name)], autograph=False)
    tf.saved_model.save(module, str(path / "1"), module.call)


def classify(text):
    classes, probabilities = tf.constant([[HOSTILE, "=plain"]]), tf.constant([[0.25, 0.75]])
    return {"label": text, "classes": classes, "probabilities": probabilities}


def measure(data):
    return {"width": tf.shape(tf.io.decode_png(data[0]))[1:2]}


def draw(seed):
    return {"image_bytes": tf.io.encode_png(tf.zeros([1, 4, seed[0], 3], tf.uint8))}


@pytest.fixture(scope="module")
def site(serving, kitchen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    save(folder / "text", classify, "text", tf.string)
    save(folder / "picture", measure, "image_bytes", tf.string)
    save(folder / "gan", draw, "seed", tf.int32)
    paths = {HOSTILE: folder / "text", "picture": folder / "picture", "gan": folder / "gan"}
    entries = [f"config {{ name: '{n}' base_path: '{p}' }}" for n, p in paths.items()]
    entries.append(f"config {{ name: 'kitchen' base_path: '{kitchen}' }}")
    (folder / "config").write_text(f"model_config_list {{ {' '.join(entries)} }}")
    with serving(model_config_file=folder / "config") as client:
        yield str(client.base_url)


@pytest.fixture
def page(browser, site):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    errors, urls = [], []
    page.on(
        "console", lambda m: m.type == "error" and "400" not in m.text and errors.append(m.text)
    )
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(site)
    yield page
    assert errors == []
    assert [url for url in urls if not url.startswith((site, "data:"))] == []
    page.close()


def test_a_sentence_and_its_classes_stay_text(page):
    page.fill("#text", f"你好 {HOSTILE}")
    page.press("#text", "Enter")
    assert page.inner_text("#answer dd") == f"你好 {HOSTILE}"
    assert page.locator("#answer td").all_inner_texts() == [
        "=plain",
        "",
        "75.0%",
        HOSTILE,
        "",
        "25.0%",
    ]
    assert page.evaluate("window.hit") is None


def test_dropping_and_choosing_a_picture(page):
    page.select_option("#model", "picture")
    page.wait_for_selector("#picture-field")
    png = tf.io.encode_png(tf.zeros([2, 7, 3], tf.uint8)).numpy()
    transfer = page.evaluate_handle(
        """(b64) => {
            const transfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(b64), (c) => c.charCodeAt(0));
            transfer.items.add(new File([bytes], "a.png"));
            return transfer;
        }""",
        base64.b64encode(png).decode(),
    )
    page.dispatch_event("#picture-field", "drop", {"dataTransfer": transfer})
    assert page.inner_text("#answer dd") == "7"
    page.set_input_files("#picture", {"name": "a.png", "mimeType": "image/png", "buffer": b"no"})
    assert "Unknown image file format" in page.wait_for_selector("#error").inner_text()


def test_a_generated_picture_is_shown(page):
    page.select_option("#model", "gan")
    page.fill("#seed", "9")
    page.click("#send")
    image = page.wait_for_selector("#answer img")
    assert image.evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 9


def test_any_other_model_gets_a_request_to_edit(page):
    page.select_option("#model", "kitchen")
    page.wait_for_selector("#json")
    page.click("#send")
    assert page.inner_text("#answer dd") == "0"
    page.fill("#json", '{"inputs": [2, NaN]}')
    page.click("#send")
    assert page.inner_text("#answer dd") == '[4,"NaN"]'
