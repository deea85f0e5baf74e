import pytest

from moonlet import LoadError
from moonlet.config.speculative import Speculation, SpeculativeConfig
from moonlet.entrypoints.cli.launch import parse

RECIPE = '{"model":"lightseekorg/kimi-k2.5-eagle3-mla","method":"eagle3","num_speculative_tokens":3}'


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--speculative-config", RECIPE], Speculation("eagle3", 3, model="lightseekorg/kimi-k2.5-eagle3-mla")),
        (["-sc", '{"model": "a/Kimi-Eagle3"}'], Speculation("eagle3", 3, model="a/Kimi-Eagle3")),
        (["-sc.method", "suffix", "-sc.num_speculative_tokens", "8"], Speculation("ngram", 8)),
        (["-sc", '{"method": "ngram", "prompt_lookup_max": 4}'], Speculation("ngram", 15, (2, 4))),
        (["-sc", '{"model": "[ngram]", "prompt_lookup_min": 20}'], Speculation("ngram", 15, (20, 20))),
        (["--speculative-config", "none"], None),
        ([], None),
    ],
)
def test_spellings(flags, wanted):
    settings = parse(["m", *flags], {}).settings
    assert settings.speculative.speculation(gpu=True) == wanted and not settings.speculative.notices()
    assert settings.speculative.speculation(gpu=False) == (wanted if flags else Speculation("ngram", 15))


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp", "deepseek_mtp"])
def test_mtp_goes_by_any_of_its_names_and_needs_a_head(method):
    config = SpeculativeConfig(speculative_config={"method": method, "num_speculative_tokens": 2})
    assert config.speculation(gpu=True, has_mtp_head=True) == Speculation("mtp", 2)
    assert config.speculation(gpu=True, has_mtp_head=False) is None
    assert not config.notices()


def test_what_moonlet_lacks_is_noticed():
    medusa = SpeculativeConfig(speculative_config={"method": "medusa"})
    assert medusa.speculation(gpu=False) is None and "medusa" in medusa.notices()[0]
    ngram = SpeculativeConfig(speculative_config={"method": "ngram", "draft_tensor_parallel_size": 1})
    assert "draft_tensor_parallel_size" in ngram.notices()[0]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ('{"method": "eagle3"}', "model"),
        ('{"method": "ngram", "num_speculative_tokens": "3"}', "num_speculative_tokens"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}', "prompt_lookup_min"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(config, key):
    with pytest.raises(LoadError, match=key):
        parse(["m", "-sc", config], {})
