import pytest

from fixtures import gguf_files
from fixtures.gguf_files import opened
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM, LoadError, RequestError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy


@pytest.fixture
def model(smolvlm):
    return gguf_files.decoder(smolvlm)


@pytest.fixture
def mmproj(smolvlm):
    return gguf_files.mmproj(smolvlm, "idefics3", projector__scale_factor=2)


@pytest.fixture
def shards(model, tmp_path):
    model.write(tmp_path / "Q8_0" / "tiny-Q8_0.gguf", split_max_tensors=12, small_first_shard=True)
    return sorted(tmp_path.glob("Q8_0/*"))


def answer(path, *media, **settings):
    with LLM(path, dtype="float32", **settings) as llm:
        return chat_reply(llm, user(*media, "Hi"), greedy()).token_ids


def test_a_file_a_shard_and_a_folder_are_the_same_model(smolvlm, model, shards, tmp_path):
    wanted = answer(smolvlm)
    for path in shards[0], shards[0].parent, f"{tmp_path}:q8_0", model.write(tmp_path / "no suffix"):
        assert answer(path) == wanted


def test_a_missing_cut_or_renamed_shard_is_refused_by_name(shards, tmp_path):
    shards[2].write_bytes(shards[2].read_bytes()[:-100])
    with pytest.raises(LoadError, match=r"tiny-Q8_0-00003-of-00003\.gguf is cut off"):
        opened(shards[0])
    shards[1].unlink()
    with pytest.raises(LoadError, match=r"lacks the shard tiny-Q8_0-00002-of-00003\.gguf"):
        opened(shards[0])
    with pytest.raises(LoadError, match="has 0 of 21 tensors"):
        opened(shards[0].rename(tmp_path / "tiny.gguf"))


def test_the_mmproj_that_fits_is_found_among_others(shards, mmproj, kimi_vl, tmp_path):
    gguf_files.mmproj(kimi_vl, "kimivl").write(tmp_path / "mmproj-tiny-F32.gguf")
    assert opened(tmp_path).shards() == shards
    path = mmproj.write(tmp_path / "mmproj-model-F32.gguf")
    assert opened(tmp_path).shards() == [*shards, path]
    assert not opened(tmp_path).notices


def test_an_mmproj_may_be_named(smolvlm, model, mmproj, tmp_path):
    path, towers = model.write(tmp_path / "a" / "tiny.gguf"), mmproj.write(tmp_path / "b" / "towers.gguf")
    image = image_part(picture(32, 32), detail="low")
    assert answer(path, image, mmproj=str(towers)) == answer(smolvlm, image)


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"clip.projector_type": "pixtral"}, "its projector is pixtral"),
        ({"clip.projector_type": "kimivl"}, "another family's"),
        ({"clip.vision.projection_dim": 960}, "width 960, not 96"),
    ],
)
def test_one_that_is_named_must_fit(keys, fault, model, mmproj, tmp_path):
    mmproj.keys |= keys
    mmproj.write(tmp_path / "towers.gguf")
    with pytest.raises(LoadError, match=rf"towers\.gguf does not fit tiny\.gguf: .*{fault}"):
        opened(model.write(tmp_path / "tiny.gguf"), mmproj="towers.gguf")


def test_the_two_files_are_not_confused(model, mmproj, tmp_path):
    with pytest.raises(LoadError, match="holds only encoders"):
        opened(mmproj.write(tmp_path / "mmproj.gguf"))
    with pytest.raises(LoadError, match=r"--mmproj gone\.gguf is neither"):
        opened(model.write(tmp_path / "tiny.gguf"), mmproj="gone.gguf")


def test_a_file_without_towers_or_talker_serves_text_and_says_so(omni, tmp_path, caplog):
    with LLM(gguf_files.decoder(omni).write(tmp_path / "omni.gguf"), dtype="float32") as llm:
        assert chat_reply(llm, user("Hi"), greedy()).token_ids == answer(omni)
        with pytest.raises(RequestError, match=r"not image.*--mmproj"):
            llm.chat(user(image_part(picture(32, 32))))
    assert caplog.text.count("has no mmproj file") == caplog.text.count("cannot speak") == 1


def test_random_weights_are_refused(model, tmp_path):
    with pytest.raises(LoadError, match="dummy does not work with GGUF files"):
        LLM(model.write(tmp_path / "tiny.gguf"), load_format="dummy")


@pytest.fixture
def repository(hub, shards, model, mmproj, tmp_path):
    model.write(tmp_path / "tiny-Q4_K_M.gguf")
    mmproj.write(tmp_path / "mmproj-Q8_0.gguf")
    mmproj.write(tmp_path / "mmproj-F32.gguf", alignment=1024)
    (tmp_path / "config.json").write_text("{}")
    hub.publish("owner/tiny-GGUF", tmp_path)
    return "owner/tiny-GGUF"


def test_only_the_chosen_copy_and_one_mmproj_are_downloaded(repository, hub, smolvlm):
    image = image_part(picture(32, 32), detail="low")
    wanted = answer(smolvlm, image)
    assert answer(f"{repository}:Q8_0", image) == wanted
    files = [*(f"Q8_0/tiny-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)), "mmproj-Q8_0.gguf"]
    assert sorted(hub.downloads) == files

    hub.faults[""] = 503, ""
    assert answer(f"{repository}:Q8_0", image) == wanted


def test_a_plan_needs_only_the_headers(repository, hub, tmp_path):
    there, here = (
        ModelSpec.of(EngineConfig.from_flags(model=name), update=False) for name in (repository, str(tmp_path))
    )
    assert there.checkpoint.weight_files == ["tiny-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]
    assert there.estimate(Policy()).resident_bytes == here.survey(here.source(), Policy()).resident_bytes
    assert not hub.downloads


def test_another_architecture_is_refused_before_its_download(hub, model, tmp_path):
    model.architecture = "gemma2"
    hub.publish("owner/gemma", model.write(tmp_path / "gemma-Q4_K_M.gguf").parent)
    with pytest.raises(LoadError, match=r"is Gemma 2 \(gemma2\).*nearest that it runs is Gemma 3"):
        LLM("owner/gemma:Q4_K_M")
    assert not hub.downloads
