import re
import socket
from contextlib import closing

import pytest

from fixtures.copies import FORMATS, quantized
from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.cli.banner import banner
from moonlet.entrypoints.cli.main import main


def banner_lines(model, api_key=(), **flags):
    with closing(Engine(EngineConfig.from_flags(model=str(model), **flags))) as engine, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        text = banner(Service(engine, ServerOptions(api_key=api_key)), listener, tls=False)
    return dict(re.findall(r"^ *(\w+) +(.*)$", text, re.MULTILINE))


@pytest.fixture
def four_bit_copy(llama, tmp_path):
    return quantized(llama, tmp_path, FORMATS["awq"])[0]


def test_the_weights_are_described_as_they_are_held(llama, four_bit_copy):
    assert banner_lines(llama)["weights"].endswith(", 16-bit")
    assert "int8 (" in banner_lines(llama, quantization="int8")["weights"]
    assert "int4 (" in banner_lines(four_bit_copy)["weights"]
    assert "random" in banner_lines(llama, load_format="dummy")["weights"]


def test_a_plan_and_a_dry_run_name_the_same_formats(four_bit_copy, capsys):
    for line in ["plan", str(four_bit_copy), "--memory", "8GB"], ["serve", str(four_bit_copy), "--dry-run"]:
        assert main(line) == 0
        assert re.search(r"(as stored|are held as) .*int4 \(", capsys.readouterr().out)


def test_the_curl_line_names_the_variable_only_if_that_holds_a_key(llama, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-the-variable")
    lines = banner_lines(llama, api_key=["from-the-flag"])
    assert lines["access"] == "this machine only, with a key"
    assert "YOUR_KEY" in lines["curl"]
    assert "$VLLM_API_KEY" in banner_lines(llama, api_key=["from-the-variable"])["curl"]
