import contextlib
import gzip
import io
import shutil
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from samestep import InputError
from samestep.formats import image_cache, pictures
from samestep.formats.images import open_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def square(value):
    return encoded(np.full((8, 8, 3), value, np.uint8))


def bomb(side):
    """A PNG's header is all that it takes to ask for gigabytes."""
    data = bytearray(square(0))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("orientation", "shown"),
    [
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (6, np.rot90(PIXELS, -1)),
        (8, np.rot90(PIXELS)),
    ],
)
def test_exif_turns(orientation, shown):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(pictures.decode(encoded(PIXELS, exif=exif)), shown)


def test_deep_transparent_palette_and_cmyk_pictures():
    def first(*args, **options):
        return pictures.decode(encoded(*args, **options))[0].tolist()

    assert first(np.array([[0, 0x8000, 0xFFFF]], np.uint16)) == [[0] * 3, [128] * 3, [255] * 3]
    assert first(np.array([[[0, 0, 0, 0], [255, 0, 0, 128]]], np.uint8)) == [
        [255] * 3,
        [255, 127, 127],
    ]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 8, 7, 1, 2, 3])
    assert first(palette, "GIF", transparency=1) == [[9, 8, 7], [255] * 3]
    assert first(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG", quality=100) == [[0, 255, 255]]


def test_public_odd_pictures_load_as_they_are_shown(shared_data):
    files = [f for f in (shared_data / "images-odd").rglob("*.*") if f.suffix != ".txt"]
    decoded = {file: pictures.decode(file.read_bytes()) for file in files}
    assert len(decoded) == 83
    upright, *turned = (
        pixels for file, pixels in sorted(decoded.items()) if file.parent.name == "exif"
    )
    for pixels in turned:
        assert np.abs(pixels.astype(int) - upright).mean() < 5
    for file, pixels in decoded.items():
        if file.parent.name == "pngsuite":  # Against libpng, through TensorFlow.
            data = file.read_bytes()
            shown = tf.io.decode_png(data, 3).numpy()
            if data[25] & 4 or b"tRNS" in data:  # For others, TensorFlow makes up a wrong alpha.
                alpha = tf.io.decode_png(data, 4).numpy()[..., 3:] / 255
                shown = shown * alpha + 255 * (1 - alpha)
            assert np.abs(pixels.astype(float) - shown).max() <= 1.5, file.name


def test_the_centre_is_kept_and_grey_is_luminance():
    wide = np.zeros((8, 24, 3), np.uint8)
    wide[:, 8:16] = 200, 100, 50
    assert (pictures.fit(wide, 4, 3) == (200, 100, 50)).all()
    assert pictures.fit(wide, 4, 1).tolist() == [[[124]] * 4] * 4


CLEAN = {"cat/1.png": square(10), "cat/2.png": square(20), "狗/1.png": square(30)}
MESSY = {
    "pets/cat/1.PNG": square(10),
    "pets/cat/2.jpg": square(20),
    "pets/狗/more/1": square(30),
    "pets/cat/._1.PNG": b"\0\5\x16\7",
    "pets/cat/.ipynb_checkpoints/1.png": square(99),
    "pets/cat/Thumbs.db": b"x",
    "pets/.DS_Store": b"x",
    "pets/README.txt": b"hello",
    "__MACOSX/pets/cat/._2.jpg": b"x",
}


@pytest.mark.parametrize("zipped", [False, True])
def test_a_messy_collection_reads_as_the_clean_one(tmp_path, zipped):
    clean, messy = write(tmp_path / "clean", CLEAN), write(tmp_path / "messy", MESSY)
    if zipped:
        messy = tmp_path / shutil.make_archive(tmp_path / "messy", "zip", messy)
    images = open_images(messy)
    assert (images.classes, images.skipped, images.size) == (["cat", "狗"], [], 8)
    assert [(pixels.max(), label) for pixels, label in images] == [(10, 0), (20, 0), (30, 1)]
    assert images.fingerprint() == open_images(clean).fingerprint()


def test_unreadable_files_are_named_and_skipped(tmp_path):
    jpeg = encoded(np.tile(PIXELS, (20, 20, 1)), "JPEG")
    bad = {
        "empty.jpg": b"",
        "huge.png": bomb(9000),
        "huger.png": bomb(60000),
        "page.jpg": b"<html>",
    }
    bad["torn.jpg"] = jpeg[: len(jpeg) // 2]
    images = open_images(
        write(tmp_path, CLEAN | {f"cat/{name}": data for name, data in bad.items()})
    )
    assert len(images) == 3
    causes = ["empty", "over the limit of 64 million", "over the limit", "not a picture", "damaged"]
    for line, name, cause in zip(images.skipped, bad, causes, strict=True):
        assert line.startswith(f"cat/{name}: {cause}")


def test_jpegs_are_decoded_late_and_the_same_ones_are_skipped(tmp_path, monkeypatch):
    random, picture = np.random.default_rng(0), Image.fromarray(np.tile(PIXELS, (9, 9, 1)))
    files = {}
    for number in range(400):
        options = {"progressive": bool(number % 2), "subsampling": number % 3}
        mode = random.choice(["RGB", "L", "CMYK"])
        data = bytearray(encoded(picture.convert(mode), "JPEG", **options))
        for place in random.integers(3, random.choice([200, len(data)]), number % 4):
            data[place] = random.integers(256)
        files[f"a/{number:03}.jpg"] = bytes(data[: None if number % 5 else random.integers(3, 999)])
    whole = {}
    for name, data in files.items():
        with contextlib.suppress(InputError):
            whole[name] = pictures.fit(pictures.decode(data), 8, 3)
    assert 100 < len(whole) < 350

    with monkeypatch.context() as patch:
        patch.delattr(pictures, "fit")
        images = open_images(write(tmp_path, files), size=8)
    assert [images.name_of(row) for row in range(len(images))] == list(whole)
    np.testing.assert_array_equal(images.rows_at(np.arange(len(images)))[0], list(whole.values()))


@pytest.mark.parametrize("mapped", [0, 1 << 20])
def test_rows_past_the_cache_are_decoded_again(tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(image_cache, "_MAPPED_BYTES", mapped)
    monkeypatch.setattr(image_cache, "CACHE_BYTES", 8 * 8 * 3)
    images = open_images(write(tmp_path, CLEAN))
    assert [pixels.max() for pixels, _ in images] == [10, 20, 30]
    assert images.rows_at(np.array([2, 0, 1]))[0].max((1, 2, 3)).tolist() == [30, 10, 20]
    shutil.rmtree(tmp_path / "cat")
    assert images[0][0].max() == 10
    with pytest.raises(InputError, match=r"cat/2\.png in .* has changed"):
        images[1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.png": square(0)}, "no readable pictures in class folders"),
        (
            {
                f"{split}/{name}": data
                for split in ("train", "test")
                for name, data in CLEAN.items()
            },
            "splits",
        ),
    ],
)
def test_other_layouts_are_explained(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_images(write(tmp_path, files))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_idx_files(tmp_path):
    x, y = np.arange(48, dtype=np.uint8).reshape(3, 4, 4), np.array([10, 2, 10], np.uint8)
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(x)),
        "train-labels-idx1-ubyte.gz": gzip.compress(idx(y)),
        "t10k-images.idx3-ubyte": idx(x[:1]),
        "t10k-labels.idx1-ubyte": idx(y[:1]),
    }
    images = open_images(write(tmp_path, files))
    assert (images.classes, images.labels.tolist()) == (["2", "10"], [1, 0, 1])
    np.testing.assert_array_equal(images[2][0][..., 0], x[2])
    assert len(open_images(tmp_path, held_out=True)) == 1
    assert open_images(tmp_path, size=8, channels=3)[0][0].shape == (8, 8, 3)

    write(tmp_path, {"t10k-labels.idx1-ubyte": idx(y)})
    with pytest.raises(InputError, match="1 pictures but"):
        open_images(tmp_path, held_out=True)
    write(tmp_path, {"t10k-images.idx3-ubyte": idx(x)[:-1]})
    with pytest.raises(InputError, match="ends too soon"):
        open_images(tmp_path, held_out=True)
    write(tmp_path, {"t10k-images.idx3-ubyte": struct.pack(">HBB3I", 0, 8, 3, 10**6, 999, 999)})
    with pytest.raises(InputError, match="16 GiB"):
        open_images(tmp_path, held_out=True)
