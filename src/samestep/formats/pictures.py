"""Decode one picture to the pixels that a viewer shows, and resize it for a model."""

import functools
import io
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from samestep.errors import InputError
from samestep.formats import bit_depth

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
# Pillow reads more formats, but it opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")
# For each layout of 16-bit colour, the one that makes Pillow read the other byte of each value.
_LOW_BYTES = {"LA;16B": "ARGB"} | {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in [("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L")]
}

# Pillow warns about odd EXIF data, which it handles, and about large sizes, which `read` refuses.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Decoded(NamedTuple):
    pixels: np.ndarray
    rescaled: bool
    """Whether the picture has more than 8 bits, and does not fill the usual range for its type."""


def decode(data: bytes) -> np.ndarray:
    return read(data).pixels


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def read(data: bytes, *, guess_range: bool = True, draft: bool = False) -> Decoded:
    """Decode to uint8 RGB: rotated as EXIF says, on white if transparent, and the first frame only.

    Args:
        guess_range: Whether to scale a picture of more than 8 bits as `bit_depth` says. Runs
            stored by version 0.1.0 were trained with one fixed scale, and keep it.
        draft: Whether a JPEG may come at an eighth of its size. That is several times quicker, and
            still finds the same damage.
    """
    too_large = InputError(f"over the limit of {MAX_PIXELS // 10**6} million pixels")
    try:
        opened = _open(data)
        if opened.width * opened.height > MAX_PIXELS:
            raise too_large
        if draft:
            opened.draft(None, (1, 1))
        image, rescaled = _eight_bits(opened, data, guess_range)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return Decoded(np.asarray(image.convert("RGB")), rescaled)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError("not a picture" if data else "empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise InputError(f"damaged ({error})") from None


def _open(data: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _eight_bits(
    opened: ImageFile.ImageFile, data: bytes, guess_range: bool
) -> tuple[Image.Image, bool]:
    """The upright picture with 8 bits a channel, and whether its range is unusual."""
    layout = _layout(opened.tile[0].args) if opened.tile else None
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):
        values, bits = _grey_values(opened, np.asarray(image))
    elif layout in _LOW_BYTES:
        values, bits = _colour_values(data, layout, np.asarray(image)), 16
    else:
        return image, False
    with tf.device("CPU:0"):
        pixels, unusual = map(np.array, bit_depth.to_eight_bits(values, bits))
    if not guess_range:
        stored = np.asarray(image) if values.ndim == 2 else values
        scale = 1 / 256 if bits else 255 if stored.max() <= 1 else 1
        pixels = np.clip(np.nan_to_num(stored * scale), 0, 255).astype(np.uint8)
    if "transparency" in image.info:
        pixels[(np.atleast_3d(values) == image.info["transparency"]).all(axis=2)] = 255
    if image.mode == "RGBA":
        pixels = np.dstack([pixels, np.asarray(image)[..., 3]])
    return Image.fromarray(pixels), bool(unusual)


def _grey_values(opened: Image.Image, values: np.ndarray) -> tuple[np.ndarray, int | None]:
    """The values as the file means them, and its bits for a positive integer (None for floats)."""
    if opened.mode == "F":
        return values, None
    tags = getattr(opened, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2:  # Signed.
        return values, bits - 1
    # Pillow holds unsigned 32-bit values as signed ones. TensorFlow takes only native byte order.
    return values.astype(np.uint32), bits


def _colour_values(data: bytes, layout: str, high_bytes: np.ndarray) -> np.ndarray:
    """All 16 bits of R, G and B. Pillow keeps the high byte, so decode again for the low one."""
    again, swapped = _open(data), _LOW_BYTES[layout]
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    low_bytes = np.asarray(ImageOps.exif_transpose(again))[..., : 1 if layout == "LA;16B" else 3]
    return high_bytes[..., :3].astype(np.uint16) << 8 | low_bytes


def _layout(decoder_arguments: Any) -> Any:
    """What Pillow calls the raw mode: how the file lays out a pixel's bytes."""
    return decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments


def fit_in_graph(pixels: tf.Tensor, size: int, channels: int) -> tf.Tensor:
    """The centre square of a uint8 picture at `size`. Training and exports both run these ops."""
    height, width = tf.shape(pixels)[0], tf.shape(pixels)[1]
    side = tf.minimum(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    square = pixels[top : top + side, left : left + side]
    values = tf.image.resize(square, (size, size), antialias=True)
    if pixels.shape[-1] == 3 and channels == 1:
        values = tf.reduce_sum(values * [0.299, 0.587, 0.114], -1, keepdims=True)
    values = tf.broadcast_to(values, (size, size, channels))
    return tf.saturate_cast(tf.round(values), tf.uint8)


def fit(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    if pixels.shape == (size, size, channels):
        return pixels
    with tf.device("CPU:0"):
        return _fitter(pixels.shape[-1], size, channels)(tf.constant(pixels)).numpy()


@functools.cache
def _fitter(given_channels: int, size: int, channels: int) -> Any:
    function = tf.function(lambda pixels: fit_in_graph(pixels, size, channels), autograph=False)
    return function.get_concrete_function(tf.TensorSpec([None, None, given_channels], tf.uint8))


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(buffer, "PNG")
    return buffer.getvalue()
