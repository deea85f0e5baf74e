"""How a server ends."""

import json
import os
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from fixtures.samples import user
from fixtures.servers import MOONLET, serving

pytestmark = pytest.mark.slow


def test_a_stream_that_outlasts_the_shutdown_timeout_is_told_why_it_ends(llama, tmp_path):
    body = {"messages": user("Hi"), "ignore_eos": True, "stream": True, "n": 128}
    with (tmp_path / "log").open("w") as log, serving(llama, "--shutdown-timeout", "1", log=log) as server:
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            next(lines := response.iter_lines())
            server.process.terminate()
            *_, error, done = filter(None, lines)
        server.process.wait(30)
    assert "shutting down" in json.loads(error[5:])["error"]["message"] and done == "data: [DONE]"
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("module", ["torch", "uvicorn.lifespan.on"])  # imported before the model is loaded, and after
def test_ctrl_c_ends_a_start_even_inside_an_import_that_would_swallow_it(llama, module):
    script = f"""
import os, signal, sys, time

class Careless:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            try:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(5)
            except BaseException:
                pass

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Careless())
from moonlet.entrypoints.cli.main import program
program()
"""
    command = [sys.executable, "-c", script, "serve", os.fspath(llama), "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_https(llama, tmp_path):
    (authority := trustme.CA()).issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    authority.configure_trust(context := ssl.create_default_context())
    command = [MOONLET, "serve", llama, "--port", "0", "--ssl-certfile", tmp_path / "pem", "--log-format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("curl")).split()[1]
            response = httpx.post(url, json={"messages": user("Hi"), "max_tokens": 1}, verify=context, trust_env=False)
        finally:
            process.terminate()
        line = json.loads(process.stderr.readlines()[-1])
    assert url.startswith("https:") and line["id"] == response.json()["id"]
