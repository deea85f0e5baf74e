import os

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


@pytest.mark.parametrize("text", ["- a", "a: [", "prot: 1"])
def test_a_wrong_file_is_an_error(tmp_path, text):
    (file := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(LoadError):
        parse(["M", "--config", str(file)], {})
