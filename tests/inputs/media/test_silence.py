import numpy as np
import pytest

from fixtures.samples import sound_file, tone
from fixtures.voice import at_level, noise, silence, spoken, use_detector
from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.silence import is_silent


@pytest.fixture(autouse=True, params=["built-in", "silero"])
def detector(request, monkeypatch):
    use_detector(monkeypatch, request.param)


def silent(samples):
    return is_silent(samples / np.float32(32768))


@pytest.mark.parametrize("seconds", [0.01, 0.3, 3, 30])
def test_faint_noise_of_any_length_is_silent(seconds):
    assert silent(silence(seconds, 16000))
    for kind in "white", "pink", "brown", "hum":
        assert silent(noise(kind, seconds, -85)) and silent(noise(kind, seconds, -40)), kind


def test_so_is_the_second_in_which_a_microphone_opens():
    hiss = noise("white", 1, -60)
    assert silent(hiss * np.linspace(0, 1, len(hiss), dtype=np.float32))


def test_so_is_noise_with_an_offset_a_click_digital_silence_or_compression():
    hiss = noise("pink", 3, -55)
    clicked = hiss.copy()
    clicked[20_000:20_100] = 20_000
    assert silent(hiss + 3000) and silent(clicked) and silent(np.pad(hiss, 16_100))
    assert is_silent(decode_audio(sound_file(hiss, format="mp3", codec="libmp3lame"), 16000))


@pytest.mark.parametrize("text", ["No", "Six", "What is the weather like in Paris today?"])
@pytest.mark.parametrize("level", [-20, -45, -65])
def test_quiet_speech_is_not_silent(text, level):
    speech = at_level(spoken(text, 16000), level)
    padded = np.pad(speech, 32_000)
    assert not silent(speech) and not silent(padded)
    assert not silent(padded + noise("pink", len(padded) / 16000, level - 8))


def test_a_loud_sound_is_left_to_the_model():
    assert not silent(tone(2))
