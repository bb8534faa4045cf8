"""Decodes pictures: JPEG through simplejpeg (libjpeg-turbo), the other formats through imagecodecs."""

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
_HARMLESS = re.compile("extraneous bytes|unknown JFIF revision|Invalid SOS parameters|Unknown Adobe")
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # starts a JPEG segment, or ends the picture
_BETWEEN_SCANS = re.compile(rb"\xff[\xc4\xcc\xda-\xdd\xe0-\xef\xfe]")  # tables, scans and comments


@cache
def codecs() -> tuple[ModuleType, ModuleType]:
    try:
        import imagecodecs
        import simplejpeg
    except ImportError as error:
        raise ImportError(
            "Decoding images needs the extra rondel[images]: pip install simplejpeg imagecodecs"
        ) from error
    return simplejpeg, imagecodecs


def _limit(height: int, width: int) -> None:
    if height * width > _MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {_MAX_PIXELS} pixels")


def _jpeg(data: bytes) -> np.ndarray:
    simplejpeg = codecs()[0]
    height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    _limit(height, width)
    try:
        return simplejpeg.decode_jpeg(data)
    except ValueError as warning:
        if not _HARMLESS.search(str(warning)):
            raise
    # libjpeg reports only its first warning, and `strict=False` then hides errors too. So the markers are
    # checked here, and a pattern in the last row shows whether the decoder got that far.
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[-1].flat = pattern = np.arange(3 * width) * 97 % 251
    simplejpeg.decode_jpeg(_cleaned(data, colorspace), buffer=pixels, strict=False)
    if (pixels[-1].flat == pattern).all():
        raise ValueError("its scans are damaged")
    return pixels


def _cleaned(data: bytes, colorspace: str) -> bytes:
    """Check a JPEG's markers, and remove the harmless flaws of its header, which `strict=False` refuses."""
    if data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise ValueError("it is cut short")
    header, scans, at = bytearray(data[:2]), b"", 2
    while (marker := _MARKER.search(data, at)) and marker[0] != b"\xff\xd9":
        at = marker.end() + max(2, int.from_bytes(data[marker.end() : marker.end() + 2], "big"))
        segment = bytearray(data[marker.start() : at])
        if scans and not _BETWEEN_SCANS.match(segment):
            raise ValueError(f"it has the unexpected marker {marker[0].hex()} at byte {marker.start()}")
        if re.match(rb"(?s)\xff\xe0..JFIF\0.", segment):
            segment[9] = 1  # the major version
        elif re.match(rb"(?s)\xff\xee..Adobe.{6}[^\0]", segment):
            segment[15] = 2 if colorspace == "YCCK" else 1  # the colour transform that libjpeg assumes
        if not scans and marker[0] == b"\xff\xda":
            scans = data[marker.start() :]
        elif not scans:
            header += segment
    return bytes(header) + scans


def _other(data: bytes) -> np.ndarray:
    imagecodecs = codecs()[1]
    if data.startswith(b"\x89PNG"):
        _limit(*struct.unpack_from(">II", data, 16)[::-1])
        pixels = imagecodecs.png_decode(data)
    elif data.startswith(b"BM"):
        _limit(*map(abs, struct.unpack_from("<ii", data, 18)[::-1]))
        pixels = imagecodecs.bmp_decode(data)
    elif data[8:12] == b"WEBP":
        pixels = imagecodecs.webp_decode(data, index=0)
    else:
        raise ValueError(f"it starts with {data[:8]!r}, which is not JPEG, PNG, BMP or WebP")
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]


def decode(data: bytes, name: str) -> np.ndarray:
    """Return 3 x H x W RGB pixels, as a view of H x W x 3. The contents decide the format."""
    try:
        return (_jpeg(data) if data.startswith(b"\xff\xd8") else _other(data)).transpose(2, 0, 1)
    except (ValueError, RuntimeError, LookupError, struct.error) as error:
        raise DataError(f"{name} cannot be decoded: {error}.") from None


def decode_image(data: bytes) -> torch.Tensor:
    """Decode a JPEG, PNG, BMP or WebP file's bytes to a uint8 RGB tensor of shape 3 x H x W."""
    if not isinstance(data, bytes):
        raise TypeError(f"Expected bytes, not {type(data).__name__}. Of a record, pass record[name][0].")
    return torch.from_numpy(np.ascontiguousarray(decode(data, "The image")))
