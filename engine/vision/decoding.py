"""From an image's file to the pixels that a person would see. Both processes do this, and it needs no torch."""

from io import BytesIO

from PIL import ExifTags, Image, ImageOps

from spillgate.engine.errors import RequestError

MAX_PIXELS = 2**26  # a phone's largest photograph has 50 million

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # some of Pillow's others run programs
_TURNED = 5, 6, 7, 8  # EXIF's orientations that swap the sides


def size_of(data: bytes) -> tuple[int, int]:
    """The width and the height that `decode` will give."""
    image = _open(data)
    # Finding a PNG's orientation means decoding it, so that is left to `decode`.
    is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _TURNED
    return (image.height, image.width) if is_turned else image.size


def decode(data: bytes) -> Image.Image:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    image, is_stated = (opened := _open(data)), "exif" in opened.info
    try:
        image = ImageOps.exif_transpose(image) if is_stated else image
        if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip rather than scale
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # each decoder fails in its own way
        raise RequestError("messages", f"An image is damaged: {error}") from error


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        image = None
    except Exception as error:
        raise RequestError("messages", f"An image is in none of the formats {', '.join(_FORMATS)}.") from error
    if image is None or image.width * image.height > MAX_PIXELS:
        raise RequestError("messages", f"An image may have at most {MAX_PIXELS:,} pixels.")
    return image
