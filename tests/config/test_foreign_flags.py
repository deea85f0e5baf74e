from pathlib import Path

import pytest

from moonlet import LoadError
from moonlet.config.flags import FLAGS
from moonlet.entrypoints.cli.launch import parse

ALL = [flag for group in FLAGS.values() for flag in group]


def test_each_flag_of_vllm_0_36_is_known_once():
    names = [name for flag in ALL for name in flag.names.split()]
    assert len(names) == len({*names})
    assert {*Path(__file__).with_name("vllm_flags.txt").read_text().split()} <= {*names}


def words(flag):
    return [flag.name, "7"] if flag.read else [f"--no-{flag.name[2:]}" if flag.is_harmless(True) else flag.name]


def test_each_is_named():
    noticed = FLAGS["Accepted from vLLM"]
    [notice] = parse(["M", *(word for flag in noticed for word in words(flag))], {}).notices
    assert notice.removesuffix(".").split(": ")[1].split(", ") == [words(flag)[0] for flag in noticed]
    for flag in FLAGS["Refused"]:
        with pytest.raises(LoadError, match=f"{words(flag)[0]} is not supported"):
            parse(["M", *words(flag)], {})


def test_what_asks_for_nothing_passes_in_silence():
    line = "M --no-enable-lora --tokenizer-mode auto --distributed-executor-backend mp --cpu-offload-gb 0 -dp 1"
    assert parse(line.split(), {}).notices == []


def test_other_spellings():
    line = "M --tp-size 2 --mem-fraction-static 0.8 --spec-method ngram --spec-tokens 3 --disable-radix-cache -O3"
    line += " --structured-outputs-config.backend xgrammar --structured-outputs-config.reasoning_parser qwen3"
    settings = parse(line.split(), {}).settings
    assert settings.chat.reasoning_parser == "qwen3"
    assert (settings.parallel.ranks, settings.device.gpu_memory_utilization, settings.cache.enable_prefix_caching) == (
        2,
        0.8,
        False,
    )
    assert settings.speculative.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
