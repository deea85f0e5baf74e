import base64

import numpy as np
import pytest

from fixtures.samples import sound_file, tone, user
from fixtures.servers import serving_here
from moonlet.inputs.media.audio import decode_audio


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni) as server:
        yield server


def speak(server, format, **fields):
    sound = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(sound_file(tone(1))).decode(), "format": "wav"},
    }
    audio = {"voice": "Ethan", "format": format}
    return server.client.chat.completions.create(
        model="m", messages=user(sound), modalities=["text", "audio"], audio=audio, temperature=0, **fields
    )


@pytest.mark.parametrize("format", ["pcm16", "wav", "flac", "mp3", "opus"])
def test_speech_in_each_format_whole_and_streamed(server, script, format):
    script(server.engine, "Good morning.<|im_end|>")
    wanted = np.frombuffer(base64.b64decode(speak(server, "pcm16").choices[0].message.audio.data), "<i2") / 32768
    whole = speak(server, format).choices[0].message.audio
    deltas = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in speak(server, format, stream=True)]
    assert whole.transcript == "".join(delta.get("transcript") or "" for delta in deltas) == "Good morning."
    for data in base64.b64decode(whole.data), b"".join(base64.b64decode(delta.get("data") or "") for delta in deltas):
        got = np.frombuffer(data, "<i2") / 32768 if format == "pcm16" else decode_audio(data, 24000)
        if format in ("mp3", "opus"):
            assert 0 <= len(got) - len(wanted) < 2000 and 0.3 < got.std() / wanted.std() < 1.2
        else:
            assert np.array_equal(got, wanted)
