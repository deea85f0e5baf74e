import shlex
import shutil
import socket
from dataclasses import fields
from pathlib import Path

import pytest

from moonlet import LoadError
from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.config.flags import FLAGS
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.launch import LaunchLine, parse
from moonlet.entrypoints.cli.main import main
from moonlet.entrypoints.cli.manual import manual


def launch(line, **environment):
    return parse(shlex.split(line), environment)


@pytest.mark.parametrize(
    "line",
    [
        'M --max-model-len 32K --no-enable-prefix-caching --mm-processor-kwargs \'{"size": {"longest_edge": 5}}\'',
        "--model-path M --max_model_len=32768 --no_enable_prefix_caching --mm_processor_kwargs.size.longest_edge 5",
        "--max-model-len 1 --model M --max-model-len 32K --no-enable-prefix-caching "
        "--mm-processor-kwargs.size='{\"longest_edge\": 5}'",
    ],
)
def test_spellings(line):
    wanted = EngineConfig.from_flags(
        model="M", max_model_len=32768, enable_prefix_caching=False, mm_processor_kwargs={"size": {"longest_edge": 5}}
    )
    assert launch(line) == LaunchLine(wanted, ServerOptions(), [])


def test_lengths_and_the_default_address():
    assert [launch(f"M --max-model-len {text}").settings.scheduler.max_model_len for text in ("32k", "-1", "auto")] == [
        32000,
        None,
        None,
    ]
    assert launch("M").options.host == "127.0.0.1"


def test_flags_and_variables_without_effect_share_one_line():
    line = "M --trust-remote-code -cc.pass_config.fuse true --enable-auto-tool-choice -tp 1 --mm-encoder-tp-mode data"
    result = launch(
        line + """ --kv-transfer-config '{"kv_connector": "SimpleCPUOffloadConnector"}'""",
        VLLM_ROCM_USE_AITER="1",
        VLLM_API_KEY="k",
        HOME="/",
    )
    [notice] = result.notices
    assert notice.endswith(": --trust-remote-code, --compilation-config, VLLM_ROCM_USE_AITER.")
    assert result.options.api_key == ["k"]


@pytest.mark.parametrize(
    "flags",
    ["--api-key ''", "--api-key=", "--api-key k ' '", "--api-key", "--host ''", "--ssl-certfile=", "--config ''"],
)
def test_an_empty_value_opens_nothing(flags, capsys):
    with pytest.raises(SystemExit):
        launch(f"M {flags}")
    assert flags.split()[0].strip("=") in capsys.readouterr().err.splitlines()[-1]


def test_an_empty_key_variable_stops_only_a_server_that_has_no_other_key():
    with pytest.raises(LoadError, match=r"VLLM_API_KEY .* it is empty"):
        launch("M", VLLM_API_KEY="")
    assert launch("M --api-key k", VLLM_API_KEY="").options.api_key == ["k"]
    for command in "chat", "run-batch", "plan":
        assert not parse(["M"], {"VLLM_API_KEY": ""}, COMMANDS[command]).notices
    assert parse(["--url", "u"], {"VLLM_API_KEY": "k"}, COMMANDS["chat"]).options.api_key is None


def test_variables_that_change_results_or_limits_are_honoured_or_refused():
    limits = {"VLLM_MAX_IMAGE_PIXELS": "900", "VLLM_MAX_N_SEQUENCES": "2", "VLLM_ENABLE_RESPONSES_API_STORE": "0"}
    result = launch("M --max-n 3", VLLM_BATCH_INVARIANT="1", VLLM_USE_MODELSCOPE="False", **limits)
    assert result.settings.device.batch_invariant
    assert result.settings.media.max_image_pixels == 900
    assert (result.options.max_n, result.options.response_store_bytes, result.notices) == (3, 0, [])
    wrong = {"VLLM_USE_MODELSCOPE": "True", "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0", "VLLM_MAX_IMAGE_PIXELS": "many"}
    for name, value in wrong.items():
        with pytest.raises(LoadError, match=name):
            launch("M", **{name: value})


def test_a_chat_with_a_server_refuses_the_engines_flags():
    with pytest.raises(LoadError, match="--seed cannot be used with --url"):
        parse(["--url", "u", "--seed", "1"], {}, COMMANDS["chat"])


def test_an_offloading_connector_gives_the_size():
    line = "M -tp 2 --kv-transfer-config.kv_connector SimpleCPUOffloadConnector"
    extra = " --kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use"
    endings = "", f"{extra} {2**29}", f"{extra}_per_rank {2**30}", " --kv-offloading-size 3"
    assert [launch(line + ending).settings.cache.kv_offloading_size for ending in endings] == [8, 0.5, 2, 3]
    with pytest.raises(LoadError, match="a number of bytes"):
        launch(f"{line}{extra} much")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --tensor-paralel-size 8", "did you mean --tensor-parallel-size"),
        ("M -tp 3 --nnodes 2", "--nnodes 2 does not divide"),
        ("M -tp 2 --nnodes 2 --node-rank 2", "from 0 to 1"),
        ("M --headless", "--node-rank"),
        ("M --gpu-memory-utilization 90", "at most 1"),
        ("M -dp 2 --data-parallel-rank 1", "--data-parallel-rank is not supported"),
        ("M -dp 2 -ep -pp 2", "does not work with --pipeline-parallel-size"),
        ("M -dp 2 -tp 2 --nnodes 4", "within one machine"),
        ("M -dp 4 -dpr 2 --headless", "4 data-parallel ranks from rank 2 on"),
        ("M -dp 4 -dpl 2 -dpr 2", "needs --headless"),
        ("M -dp 2 -dpl 0 --headless", "some data-parallel ranks"),
        ("M -dpl 0", "above 1"),
        ("M --tp 6 --dp 4 --enable-dp-attention", "must divide --tp-size 6"),
        ("""M --kv-transfer-config '{"kv_connector": "NixlConnector"}'""", "--kv-transfer-config is not supported"),
        ("M --api-key.a b", "takes no JSON"),
        ("M --mm-processor-kwargs.fps", "has no value"),
        ("M --no-trust-request-mm-kwargs", "--no-trust-request-mm-kwargs is not supported"),
        ("M --video-pruning-rate 0.5", "--video-pruning-rate is not supported"),
        ("M --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("M --swap-space 4", "There is no flag --swap-space"),
        ("M --max-num-seqs 0", "at least 1"),
        ("M --kv-offloading-size nan", "a number of at least 0"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(LoadError, match=message):
        launch(line)


@pytest.mark.parametrize(
    ("line", "ranks", "engines", "shares_experts"),
    [
        ("-dp 4 -tp 2", 8, range(4), False),
        ("-dp 4 -dpl 2 -dpr 2 -ep --headless", 4, range(2, 4), True),
        ("-dp 4 -dpl 0", 4, range(0), False),
        ("-dp 4 -tp 4 --nnodes 2 --node-rank 1", 16, range(2, 4), False),
        ("--tp-size 8 --dp-size 2", 16, range(2), False),
        ("--tp-size 8 --dp-size 2 --enable-dp-attention", 8, range(2), True),
        ("--tp-size 8 --enable-dp-attention", 8, range(1), False),
    ],
)
def test_data_parallel_layouts_of_vllm_and_sglang(line, ranks, engines, shares_experts):
    settings = launch(f"M {line}").settings
    assert (settings.parallel.all_ranks, settings.parallel.local_engines, settings.parallel.shares_experts) == (
        ranks,
        engines,
        shares_experts,
    )


def test_the_variable_for_a_compressed_all_reduce_is_honoured():
    result = launch("M", VLLM_ROCM_QUICK_REDUCE_QUANTIZATION="INT4")
    assert (result.settings.parallel.all_reduce_quantization, result.notices) == ("int4", [])
    assert launch("M", VLLM_ROCM_QUICK_REDUCE_QUANTIZATION="NONE").settings.parallel.all_reduce_quantization is None


def test_invalid_json_is_an_error_even_in_a_noticed_flag(capsys):
    with pytest.raises(SystemExit):
        launch("M --compilation-config '{oops'")
    assert "--compilation-config" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "t.jinja").write_text("é{{ messages }}", encoding)
    assert launch(f"M --chat-template {tmp_path}/t.jinja").settings.chat.chat_template == "é{{ messages }}"


def test_a_dry_run_needs_only_the_config_and_says_when_the_machine_is_too_small(kimi_k2, tmp_path, capsys, monkeypatch):
    shutil.copy(kimi_k2 / "config.json", tmp_path)
    monkeypatch.setattr("moonlet.loading.hardware.available_memory", lambda: 2**20)
    assert main(["serve", str(tmp_path), "-tp", "3", "--api-key", "hunter2", "--dry-run"]) == 0
    output = "".join(capsys.readouterr())
    assert all(text in output for text in ("\n2 ", "Cache a token", "would not start")) and "hunter2" not in output


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "/no/such/model", "--port", str(taken.getsockname()[1])]) == 1
    assert "choose another --port" in capsys.readouterr().err


def test_every_setting_has_a_flag_and_the_docs_match_the_table():
    honoured = {flag.field for group in FLAGS.values() for flag in group if flag.treatment == "honoured"}
    assert honoured == {*OPTIONS, *(field.name for field in fields(ServerOptions))}
    assert (Path(__file__).parents[3] / "docs" / "flags.md").read_text().endswith(manual()), "run `make docs`"


def test_a_json_flag_from_a_file_saved_on_windows():
    settings = parse(["M", "--limit-mm-per-prompt", '\ufeff{\r\n  "image": 2\r\n}\r\n'], {}).settings
    assert settings.media.limit_mm_per_prompt == {"image": 2}
