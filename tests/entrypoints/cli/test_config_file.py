import os
import shlex

import pytest

from moonlet import LoadError
from moonlet.entrypoints.cli.launch import parse

CONFIG = "model: M\r\nport: 1\r\nserved_model_name: [a, é]\r\nenable-prefix-caching: false\r\nhf-token: secret\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_the_file(tmp_path, encoding, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    (file := tmp_path / "c.yaml").write_text(CONFIG + "limit-mm-per-prompt:\n  image: 2\n", encoding)
    launch = parse(["--port", "2", "--config", str(file)], {})
    settings, options = launch.settings, launch.options
    assert (settings.model.model, settings.cache.enable_prefix_caching, settings.media.limit_mm_per_prompt) == (
        "M",
        False,
        {"image": 2},
    )
    assert (options.port, options.served_model_name, os.environ["HF_TOKEN"]) == (2, ["a", "é"], "secret")
    assert parse(["N", f"--config={file}"], {}).settings.model.model == "N" and "secret" not in repr(launch)


@pytest.fixture
def configured(tmp_path):
    def launch(text):
        (tmp_path / "c.yaml").write_text(text)
        return parse(["M", "--config", str(tmp_path / "c.yaml")], {})

    return launch


@pytest.mark.parametrize(
    "text",
    ["0123456", "1.10", "1_000", "0x1F", "12:30:00", "1e3", ".inf", "yes", "No", "on", "true", "2024-01-02", "é"],
)
def test_text_stays_as_it_is_written(configured, text):
    options = configured(f"api-key: {text}\nserved-model-name: [a, {text}]\nroot-path: {text}").options
    assert (options.api_key, options.served_model_name, options.root_path) == ([text], ["a", text], text)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("port: 010\nmax-model-len: 32K\nclient-timeout: 1e3", "--port 010 --max-model-len 32K --client-timeout 1e3"),
        ("tool-strict-level: off", "--tool-strict-level off"),
        ("enforce-eager: yes\nspeech: 'False'", "--enforce-eager --no-speech"),
        ("no_speech: true\nno-enforce-eager: off", "--no-speech --enforce-eager"),
        ("port: 1\nport: 2\napi_key: a\napi-key: b", "--port 2 --api-key b"),
        ("allowed-origins: []\nallowed-methods: [GET]", """--allowed-origins [] --allowed-methods '["GET"]'"""),
        ("""limit-mm-per-prompt: '{"image": 2}'""", "--limit-mm-per-prompt.image 2"),
        ("media-io-kwargs.a: 2\nmedia-io-kwargs: {b: 1}", "--media-io-kwargs.a 2 --media-io-kwargs.b 1"),
        ("host: &name a\n<<: {port: 1}\nroot-path: *name", "--host a --port 1 --root-path a"),
        ("---\n# nothing", ""),
    ],
)
def test_a_file_means_what_the_command_line_does(configured, text, flags):
    assert configured(text) == parse(["M", *shlex.split(flags)], {})


def test_values_inside_a_json_flag(configured):
    text = "{a: False, b: '1.10', c: 1e3, d: 007, e: 2024-01-02, f: null, g: ['no', {1: 2}]}"
    wanted = {"a": False, "b": "1.10", "c": 1000, "d": "007", "e": "2024-01-02", "f": None, "g": ["no", {"1": 2}]}
    assert configured(f"default-chat-template-kwargs: {text}").settings.chat.default_chat_template_kwargs == wanted


def test_an_item_is_never_read_as_a_flag(configured):
    assert configured("api-key: [a, --port, -1]").options.api_key == ["a", "--port", "-1"]


@pytest.mark.parametrize(
    "value",
    [
        "",
        "#Xy7",
        "&Xy7",
        "!Xy7",
        "!Xy7 b",
        "~",
        "null",
        "''",
        "' '",
        "[]",
        "[a, '']",
        "\n- a\n-",
        "{Xy7: 1}",
        "a\napi-key:",
    ],
)
def test_a_key_without_a_value_stops_the_start(configured, value):
    with pytest.raises(LoadError, match=r"Line \d of .*--api-key") as raised:
        configured(f"api-key: {value}\n")
    assert "Xy7" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "maps flags to values"),
        ("port: 1\napi-key: *Xy7", "Line 2 .* not valid YAML"),
        ("prot: 1", "did you mean --port"),
        ("port: [1, 2]", "plain text"),
        ("port: 1.5", "--port cannot be '1.5'"),
        ("quantization:", "--quantization has no value"),
        ("speech: maybe", "true or false"),
        ("default-chat-template-kwargs: {thinking: no}", "ambiguous"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_wrong_file_is_an_error(configured, text, message):
    with pytest.raises(LoadError, match=message):
        configured(text)
