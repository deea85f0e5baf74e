"""Media made on the spot."""

import base64
import io

import av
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


def tone(seconds, rate=16000):
    """A rising note with some noise, as 16-bit samples."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).normal(0, 0.01, len(time)) if rate == 16000 else 0
    return ((0.3 * np.sin(2 * np.pi * (200 + 20 * time) * time) + noise) * 32767).astype(np.int16)


def _add_sound(container, codec, samples, rate):
    """`samples` is `[count]` or `[count, 2]`."""
    layout = "mono" if samples.ndim == 1 else "stereo"
    stream = container.add_stream(codec, rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
    frame.sample_rate, frame.pts = rate, 0
    return lambda: container.mux([*stream.encode(frame), *stream.encode(None)])


def sound_file(samples, rate=16000, format="wav", codec="pcm_s16le"):
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        _add_sound(container, codec, samples, rate)()
    return file.getvalue()


def video_file(frames, rate, sound=None, format="mov", codec="png", pixels="rgb24"):
    """Lossless by default, so that the frames decode to the same pixels."""
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height, pix_fmt=pixels)
        write_sound = sound is not None and _add_sound(container, "pcm_s16le", sound, 16000)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
        if write_sound:
            write_sound()
    return file.getvalue()


def media_part(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(data)}}


def prompt_text(llm, reply):
    return llm._engine.tokenizer.decode(reply.prompt_token_ids)
