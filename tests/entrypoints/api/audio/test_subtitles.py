from moonlet.entrypoints.api.audio.subtitles import Cue, srt, vtt

CUES = [Cue(0.02, 59.9996, " a <b>\n\n& c"), Cue(3661.5, 3662, "d")]


def test_srt():
    assert srt(CUES) == "1\n00:00:00,020 --> 00:01:00,000\na <b> & c\n\n2\n01:01:01,500 --> 01:01:02,000\nd\n\n"


def test_vtt():
    assert vtt(CUES[:1]) == "WEBVTT\n\n00:00:00.020 --> 00:01:00.000\na &lt;b&gt; &amp; c\n\n"
