import io

import ollama
import pytest

from fixtures.samples import image_part, picture, user


def test_an_image_is_seen_as_in_chat_completions(server):
    image = picture(64, 48)
    file = io.BytesIO()
    image.save(file, "PNG")
    expected = server.chat(messages=user(image_part(image), "What?"), temperature=0, max_tokens=2, logprobs=True).json()
    logprobs = [entry["logprob"] for entry in expected["choices"][0]["logprobs"]["content"]]

    client = ollama.Client(server.url)
    fields = {"options": {"temperature": 0, "num_predict": 2}, "logprobs": True}
    chatted = client.chat("m", [{"role": "user", "content": "What?", "images": [file.getvalue()]}], **fields)
    generated = client.generate("m", "What?", images=[file.getvalue()], **fields)
    for reply in chatted, generated:
        assert [entry.logprob for entry in reply.logprobs] == logprobs
    assert "vision" in client.show("m").capabilities
    with pytest.raises(ollama.ResponseError, match="does not support thinking"):
        client.generate("m", "What?", think=True)
