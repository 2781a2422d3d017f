"""Decodes an image's bytes into what a person sees: turned as its EXIF says, in 8-bit RGB, and on white."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from fa2_recipes.data.rows import BadRow
from fa2_recipes.errors import first_line

MOST_PIXELS = 80_000_000
# Pillow reads more, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decoded(content: bytes) -> Image.Image:
    """The RGB image. Raises BadRow, whose cause follows the image's name."""
    with _explained():
        return _as_seen(_opened(content))


def checked_size(content: bytes) -> tuple[int, int]:
    """The width and the height that `decoded` gives. It fails where that does, and reads a JPEG at an eighth."""
    with _explained():
        image = _opened(content)
        if image.format not in ("JPEG", "MPO"):
            return _as_seen(image).size
        width, height = image.size
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        image.draft(None, (1, 1))
        _as_seen(image)
        return (height, width) if is_turned else (width, height)


def encoded(image: Image.Image) -> bytes:
    """An image that was given in Python, as the bytes of a PNG file."""
    with _explained():
        _check(image)
        seen = _as_seen(image.copy())
        seen.info = {}
        seen.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _opened(content: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    _check(image)
    return image


def _check(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise _too_large()
    # A phone's photo keeps a depth map or a preview as its second frame.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise BadRow("has several frames or pages", "Save the one that is meant as an image of its own.")


def _as_seen(image: Any) -> Image.Image:
    image.load()
    # Pillow writes the other tags anew, and fails on those that a camera gave an unusual type.
    for tag in set(exif := image.getexif()) - {ExifTags.Base.Orientation}:
        del exif[tag]
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_deep = image.mode.startswith("I;") or values.max() > 255
        white = 65535 if is_deep else 1 if image.mode == "F" and values.max() <= 1 else 255
        values[values == image.info.get("transparency")] = white
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers, too, pass over a damaged profile.
            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large() -> BadRow:
    return BadRow(f"has more than the limit of {MOST_PIXELS:,} pixels", "Scale it down.")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large() from error
    except UnidentifiedImageError as error:
        raise BadRow("is damaged, or in an unknown format", f"These are read: {', '.join(_FORMATS)}.") from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error) as error:
        raise BadRow(f"is damaged: {first_line(error).rstrip('.')}", "Replace it.") from error
