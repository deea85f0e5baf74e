"""Turns a decoded frame of video into the picture that a player shows."""

import struct

import av
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from moonlet.inputs.media.colour import from_signal
from moonlet.inputs.media.image import as_seen


def as_played(frame: av.VideoFrame) -> Image.Image:
    """Pixels that are not square, and the rows of an interlaced frame, are left for the caller to stretch."""
    # `frame.side_data` would make a cycle, and so keep the frame until the next garbage collection.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]
    translucent = any(component.is_alpha for component in frame.format.components)
    # FFmpeg applies the frame's colour matrix and range.
    image = Image.fromarray(frame.to_ndarray(format="rgba" if translucent else "rgb24"))
    if frame.interlaced_frame:  # One field is kept, since two moments woven together comb whatever moves.
        image = image.resize((image.width, (image.height + 1) // 2), Image.Resampling.NEAREST)
    profile = side_data.get("ICC_PROFILE")
    if profile:
        image.info["icc_profile"] = bytes(profile)
    image = as_seen(image)
    if not profile:
        image = from_signal(image, frame.color_primaries, frame.color_trc)

    matrix = side_data.get("DISPLAYMATRIX")
    if matrix:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if a * d < b * c:  # A negative determinant mirrors the picture, which FFmpeg's angle leaves out.
            image = ImageOps.flip(image)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
