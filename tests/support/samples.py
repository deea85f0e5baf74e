"""Media made on the spot."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Smooth random colours, so that resampling and position both matter."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data, type="application/octet-stream"):
    return f"data:{type};base64,{base64.b64encode(data).decode()}"


def image_part(image, **options):
    return {"type": "image_url", "image_url": {"url": data_url(encoded(image), "image/png"), **options}}


def user(*parts):
    """A conversation of one message."""
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]
