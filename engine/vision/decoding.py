"""From an image's file to the pixels that a person would see. Both processes do this, and it needs no torch."""

from contextlib import suppress
from io import BytesIO

from PIL import ExifTags, Image

from spillgate.engine.errors import RequestError

MAX_PIXELS = 2**26  # a phone's largest photograph has 50 million
MAX_SIDE, MAX_RATIO = 2**13, 200  # it may pass only one of them, as a processor may pad a thin image to a square

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # some of Pillow's others run programs
_UPRIGHT = {  # by EXIF's orientation. From 5 on, they swap the sides
    number: Image.Transpose[name]
    for number, name in enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
}


def size_of(data: bytes) -> tuple[int, int]:
    """The width and the height that `decode` will give."""
    image = _open(data)
    return (image.height, image.width) if 5 <= _orientation(image) <= 8 else image.size


def decode(data: bytes) -> Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    image = _open(data)
    turn = _UPRIGHT.get(_orientation(image))
    try:
        image = image if turn is None else image.transpose(turn)
        if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip rather than scale
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # each decoder fails in its own way
        raise RequestError("messages", f"An image is damaged: {error}") from error


def _orientation(image: Image.Image) -> int:
    """Only from what lies before the pixels, so that it needs no decoding. Viewers ignore damaged EXIF too."""
    with suppress(Exception):
        if "exif" in image.info:
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        image = None
    except Exception as error:
        raise RequestError("messages", f"An image is in none of the formats {', '.join(_FORMATS)}.") from error
    if image is None or image.width * image.height > MAX_PIXELS:
        raise RequestError("messages", f"An image may have at most {MAX_PIXELS:,} pixels.")
    if max(image.size) > max(MAX_SIDE, MAX_RATIO * min(image.size)):
        message = f"An image's side of over {MAX_SIDE:,} pixels may be at most {MAX_RATIO} times the other."
        raise RequestError("messages", message)
    return image
