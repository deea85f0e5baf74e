from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli import batch_ids

# These say where the model is, or how to fetch and cache it. Its files and the context are covered by themselves.
COVERED_OTHERWISE = [
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "download_dir",
    "local_files_only",
    "mmproj",
    "load_format",
    "weight_cache",
    "weight_cache_dir",
    "mm_processor_cache_gb",
]


def test_each_option_that_could_change_an_answer_is_part_of_the_ids():
    settings = EngineConfig.from_flags(model="m")
    options = {
        name for config in (settings.model, settings.sampling, settings.chat, settings.media) for name in vars(config)
    }
    listed = {name for key, names in vars(batch_ids).items() if key.endswith("_OPTIONS") for name in names}
    assert not options - listed - set(COVERED_OTHERWISE), "add the new option to a list in batch_ids.py, or here"
