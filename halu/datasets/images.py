"""Read a picture's file, and decode it to the pixels that a person would see."""

import io
import math
from typing import TYPE_CHECKING

from halu.errors import BadExample
from halu.store.files import locate

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 250_000_000
"""Above the 200 megapixels of the largest phone cameras."""
MAX_SIDE = 4096
MAX_IMAGE_BYTES = 256 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# HEIC is listed although it cannot be decoded, so that such photos are reported and not passed over.
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"),
)


def read_image(uri: str) -> bytes:
    """Return the bytes of a picture on disk or S3. Raises BadExample if the file is absent, unreadable or too large."""
    try:
        with locate(uri).open() as file:
            if file.size() > MAX_IMAGE_BYTES:
                raise BadExample(f"the file is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Save a smaller copy.")
            return file.read()
    except FileNotFoundError as error:
        raise BadExample(f"there is no file {uri}. Check its name, and data.images.") from error
    except OSError as error:
        raise BadExample(f"cannot read the file: {error}. Check its permissions.") from error


def decode_image(content: bytes) -> "Image":
    """Return an upright RGB picture, scaled down if a side is over `MAX_SIDE`. Raises BadExample."""
    from PIL import Image, ImageOps

    # Pillow's own limit would refuse real photos.
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    available = set(Image.registered_extensions().values())
    try:
        image = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in available])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if (scale := MAX_SIDE / max(image.size)) < 1:
            # A JPEG can be decoded at a fraction of its size, in a fraction of the memory.
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        ImageOps.exif_transpose(image, in_place=True)
        picture = _rgb(image)
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
    except Image.DecompressionBombError as error:
        raise BadExample(f"the image is past the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        cause = f"it is not one of {', '.join(FORMATS)}" if content else "the file is empty"
        raise BadExample(f"cannot decode the image: {cause}. Save it again as JPEG or PNG.") from error
    # Pillow's decoders raise a dozen unrelated types on damaged files.
    except Exception as error:
        raise BadExample(f"cannot decode the image: {error}. Save it again as JPEG or PNG.") from error
    return picture


def _rgb(image: "Image") -> "Image":
    """Convert a picture of any mode to 8-bit RGB, with white behind its transparent parts."""
    import numpy as np
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow would clip these to 255, leaving a white picture.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("32-bit samples have no agreed white; save it with 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(image, mask=image)
    return picture
