"""Decodes pictures: JPEG with simplejpeg; PNG and WebP with imagecodecs; other formats with Pillow."""

import io
import re
import struct
from functools import cache
from types import ModuleType

import numpy as np
import torch

from rondel.data.files import DataError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_MAX_PIXELS = 1 << 28
# libjpeg's warnings about files that real cameras and encoders write, and that every viewer shows.
# Its other warnings mean lost pixels, and only the text tells them apart.
_HARMLESS = re.compile("extraneous bytes|unknown JFIF revision|Invalid SOS parameters|Unknown Adobe")


@cache
def codecs() -> tuple[ModuleType, ModuleType]:
    try:
        import imagecodecs
        import PIL  # noqa: F401
        import simplejpeg
    except ImportError as error:
        raise ImportError(
            "Decoding images needs the extra rondel[images]: pip install simplejpeg imagecodecs pillow"
        ) from error
    return simplejpeg, imagecodecs


def _limit(height: int, width: int) -> None:
    if height * width > _MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {_MAX_PIXELS} pixels")


def _jpeg(data: bytes) -> np.ndarray:
    simplejpeg = codecs()[0]
    _limit(*simplejpeg.decode_jpeg_header(data, strict=False)[:2])
    try:
        return simplejpeg.decode_jpeg(data)
    except ValueError as warning:
        if not _HARMLESS.search(str(warning)):
            raise
    return _flawed_jpeg(data)


def _flawed_jpeg(data: bytes) -> np.ndarray:
    """Pillow gives the same pixels at half the speed, passes over warnings, and still raises errors.

    simplejpeg's `strict=False` will not do: it refuses a flawed header, and hides an error after a warning.
    """
    from PIL.JpegImagePlugin import JpegImageFile

    # Pillow skips padding, except right after the first two bytes. There it needs 0xFF first.
    picture = JpegImageFile(io.BytesIO(data[:2] + b"\xff\0" + data[2:]))
    if picture.mode != "CMYK":
        return np.array(picture.convert("RGB"))
    inks = np.array(picture, np.uint16)
    light = 255 - inks[..., 3:]
    return (light - (inks[..., :3] * light >> 8)).astype(np.uint8)  # rounded as simplejpeg does


def _bmp(data: bytes) -> np.ndarray:
    """imagecodecs crashes on a file that is shorter than its header claims."""
    from PIL.BmpImagePlugin import BmpImageFile

    picture = BmpImageFile(io.BytesIO(data))
    _limit(picture.height, picture.width)
    return np.array(picture.convert("RGB"))


def _rare(data: bytes) -> np.ndarray:
    from PIL import Image, UnidentifiedImageError

    try:
        picture = Image.open(io.BytesIO(data), formats=("GIF", "PPM", "TIFF"))
    except UnidentifiedImageError:
        formats = "JPEG, PNG, BMP, WebP, GIF, PPM or TIFF"
        raise ValueError(f"it starts with {data[:8]!r}, and is no sound {formats}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(error) from None
    # Pillow's own conversion would clip 16-bit grey to white.
    return np.array(picture).astype(np.uint16) if picture.mode[0] == "I" else np.array(picture.convert("RGB"))


def _other(data: bytes) -> np.ndarray:
    imagecodecs = codecs()[1]
    if data.startswith(b"\x89PNG"):
        _limit(*struct.unpack_from(">II", data, 16)[::-1])
        pixels = imagecodecs.png_decode(data)
    elif data.startswith(b"BM"):
        pixels = _bmp(data)
    elif data[8:12] == b"WEBP":
        pixels = imagecodecs.webp_decode(data, index=0)
    else:
        pixels = _rare(data)
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]


def decode(data: bytes, name: str) -> np.ndarray:
    """Return 3 x H x W RGB pixels, as a view of H x W x 3. The contents decide the format."""
    try:
        return (_jpeg(data) if data.startswith(b"\xff\xd8") else _other(data)).transpose(2, 0, 1)
    except (ValueError, RuntimeError, LookupError, OSError, SyntaxError, struct.error) as error:
        raise DataError(f"{name} cannot be decoded: {error}.") from None


def decode_image(data: bytes) -> torch.Tensor:
    """Decode a picture file's bytes, such as a JPEG's, to a uint8 RGB tensor of shape 3 x H x W."""
    if not isinstance(data, bytes):
        raise TypeError(f"Expected bytes, not {type(data).__name__}. Of a record, pass record[name][0].")
    return torch.from_numpy(np.ascontiguousarray(decode(data, "The image")))
