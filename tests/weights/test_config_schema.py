import json
import shutil

import pytest
from PIL import Image

from fixtures.copies import FORMATS, quantized
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.inputs.media.reader import MediaReader
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.config_schema import JsonConfig, NonNegativeFloat, PositiveInt, parse_config
from moonlet.weights.policy import Policy


class Inner(JsonConfig):
    size: PositiveInt
    eps: NonNegativeFloat = 1.0
    tied: bool = True
    ends: int | list[int] | None = None


class Outer(JsonConfig):
    text: Inner


def parsed(**keys):
    return parse_config({"text": {"size": 1} | keys, "unknown": [[]]}, Outer, "config.json").text


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("size", "128", 128),
        ("size", 128.0, 128),
        ("eps", "1e-05", 1e-5),
        ("eps", None, 1.0),
        ("tied", "False", False),
        ("ends", ["2", 7], [2, 7]),
    ],
)
def test_what_is_plain_is_taken_for_what_it_says(key, given, meant):
    assert repr(getattr(parsed(**{key: given}), key)) == repr(meant)


@pytest.mark.parametrize("key", ["size", "eps"])
@pytest.mark.parametrize("value", ["many", -1, True, [128], {}, float("nan"), 1e400, "inf", "1,024", 10**400])
def test_the_rest_is_refused_with_its_key_and_file(key, value):
    with pytest.raises(LoadError, match=rf"^text\.{key} in config\.json cannot be "):
        parsed(**{key: value})


def test_a_required_key_that_is_null_is_missing():
    with pytest.raises(LoadError, match=r"^config\.json lacks text\.size\.$"):
        parsed(size=None)


def each_key_spoiled(contents):
    """Yields each key with the contents in which it holds nonsense."""
    for key, value in contents.items():
        yield key, contents | {key: [[1]]}
        if isinstance(value, dict) and key not in ("speaker_id", "added_tokens_decoder"):
            for inner_key, spoiled in each_key_spoiled(value):
                yield inner_key, contents | {key: spoiled}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite", "smolvlm", "kimi_k2", "omni", "gptq", "auto_gptq", "fp4 modelopt"])
def test_nonsense_in_any_key_is_refused_by_name_or_changes_nothing(name, request, llama, tmp_path):
    if name in FORMATS:
        folder, _ = quantized(llama, tmp_path, FORMATS[name])
    else:
        folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "model")

    def outcome(with_prompter):
        spec = ModelSpec.of(EngineConfig.from_flags(model=str(folder)))
        if with_prompter:
            spec.prompter(MediaReader(spec.settings.media))
        return spec.estimate(Policy())

    before = outcome(with_prompter=False)
    for path in folder.glob("*config.json"):
        original = path.read_text()
        for key, spoiled in each_key_spoiled(json.loads(original)):
            path.write_text(json.dumps(spoiled))
            try:
                assert outcome(with_prompter=path.name != "config.json") == before, key
            except LoadError as error:
                assert key in str(error) and path.name in str(error)
        path.write_text(original)


def with_quotes(value):
    if isinstance(value, dict):
        return {key: with_quotes(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_quotes(each) for each in value]
    return str(value) if isinstance(value, int | float) else value


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "smolvlm", "kimi_k2", "omni"])
def test_quoting_every_number_and_truth_value_changes_no_answer(family, request, tmp_path):
    def answer():
        picture = [] if family == "granite" else [{"type": "image", "image": Image.new("RGB", (60, 40), "red")}]
        with LLM(folder) as llm:
            messages = [{"role": "user", "content": [*picture, {"type": "text", "text": "Hi"}]}]
            return chat_reply(llm, messages, greedy(2)).logprobs

    folder = shutil.copytree(request.getfixturevalue(family), tmp_path / "model")
    before = answer()
    for path in folder.glob("*config.json"):
        path.write_text(json.dumps(with_quotes(json.loads(path.read_text()))))
    assert answer() == before
