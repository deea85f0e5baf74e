import pytest

from fixtures.pooling import encoder
from moonlet.common.errors import LoadError
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.launch import parse
from moonlet.entrypoints.cli.several import dry_run_several


def test_one_model_is_served_as_ever():
    assert parse(["a"], {}).models is None
    assert parse([], {}).models.entries == []
    [entry] = parse(["a", "--memory-limit", "8GB", "--served-model-name", "x"], {}).models.entries
    assert (entry.settings.model.model, entry.names) == ("a", ["x"])


def test_each_model_has_the_servers_flags_and_its_own(tmp_path):
    config = tmp_path / "models.yaml"
    config.write_text("port: 1\nmodels:\n  - c\n  - model: d\n    served-model-name: 1.10\n    quantization: int4\n")
    launch = parse(["a", "b", "--config", str(config), "-q", "int8"], {})
    models = [(*entry.names, entry.settings.model.quantization) for entry in launch.models.entries]
    assert models == [("a", "int8"), ("b", "int8"), ("c", "int8"), ("1.10", "int4")]
    assert launch.options.port == 1
    config.write_text("models: [a]")
    with pytest.raises(LoadError, match="Only `moonlet serve`"):
        parse(["--config", str(config)], {}, COMMANDS["plan"])


@pytest.mark.parametrize(
    ("line", "models", "cause"),
    [
        ("a b --served-model-name x", "", "--served-model-name is for one model"),
        ("a b --revision main", "", "--revision is for one model"),
        ("a a", "", "Two models or adapters have the name a"),
        ("a b --nnodes 2 -tp 2", "", "a server of its own"),
        ("--enable-model-management --host 0.0.0.0", "", "needs an --api-key"),
        ("a", "[{model: b, lora-modules: a=folder}]", "have the name a"),
        ("a b --no-engine-process", "", "is for a single model"),
        ("", "[]", "Line 1 .* at least one"),
        ("", "[{dtype: float32}]", "include `model: NAME`"),
        ("", "[{model: a, port: 1}]", "--port is for the whole server"),
        ("", "\n- model: a\n  dtipe: float32", "^Line 3 .* did you mean --dtype"),
    ],
)
def test_refusals(tmp_path, line, models, cause):
    config = tmp_path / "models.yaml"
    config.write_text(models and f"models: {models}")
    with pytest.raises(LoadError, match=cause):
        parse([*line.split(), "--config", str(config)], {})


def test_a_dry_run_names_the_model_that_cannot_be_loaded(llama, tmp_path):
    encoder(tmp_path)
    with pytest.raises(LoadError) as raised:
        dry_run_several(parse([str(llama), str(tmp_path), "--enable-lora"], {}))
    assert str(raised.value).startswith(f"{tmp_path} cannot be loaded. LoRA")
