"""Videos with the timing, tags and tracks that recorders give them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from moonlet.inputs.media.clip import Sampling
from moonlet.inputs.media.video import VideoFile


def numbered(count):
    """Grey frames, which `numbers` tells apart."""
    return [Image.new("RGB", (32, 16), (8 * n,) * 3) for n in range(count)]


def number_of(frame):
    return round(np.mean(frame) / 8)


def sampled(data, indices):
    """The clip and its frames, decoded in this process. `indices` chooses them from the clip."""
    video = VideoFile(data)
    frames = None
    while frames is None:
        frames = video.sample(Sampling(indices(video.clip)))
    return video.clip, frames


def numbers(data, seconds):
    """The clip, and which of the `numbered` frames it shows at these times."""
    clip, frames = sampled(data, lambda clip: [int(time * clip.rate) for time in seconds])
    return clip, [number_of(frame) for frame in frames]


def first_frame(data):
    _, [frame] = sampled(data, lambda clip: [0])
    return Image.fromarray(frame)


def film(frames, times=None, format="mp4", codec="libx264rgb", pixels="rgb24", rate=1, **more):
    """Without loss. `sounds` has a track's samples by their start for each track; `adjust` gets the open file."""
    frames = [av.VideoFrame.from_image(each) if isinstance(each, Image.Image) else each for each in frames]
    options = ({"qp": "0", "preset": "ultrafast"} if codec.startswith("libx26") else {}) | more.get("options", {})
    layout = more.get("layout", "mono")
    with av.open(file := io.BytesIO(), "w", format) as out:
        stream = out.add_stream(codec, rate, options, width=frames[0].width, height=frames[0].height, pix_fmt=pixels)
        tracks = [(out.add_stream("pcm_s16le", 16000, layout=layout), each) for each in more.get("sounds", ())]
        more.get("adjust", id)(out)
        packets = []
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = round(times[number] * rate) if times else number, Fraction(1, rate)
            packets += stream.encode(frame)
        packets += stream.encode()
        for track, pieces in tracks:
            for start, samples in pieces.items():
                sound = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
                sound.sample_rate, sound.time_base, sound.pts = 16000, Fraction(1, 16000), start * 16000
                packets += track.encode(sound)
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def tagged(**tags):
    """An `adjust` that sets attributes of the video's encoder."""
    return lambda out: [setattr(out.streams.video[0].codec_context, *tag) for tag in tags.items()]
