from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from moonlet import LLM, LoadError, RequestError, SamplingParams
from moonlet.layers.mla import EXPAND_FROM_KEYS, EXPAND_FROM_QUERIES, MLA
from moonlet.models.kimi.pixels import Sizing
from tests.support import kimi
from tests.support.miniatures import edited
from tests.support.oracle import assert_matches, greedy
from tests.support.samples import image_part, media_part, picture, prompt_text, user, video_file

TOLERANCE = 1e-4  # the other GELU in the tower or the projector is off by more
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read-file", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
    }
]


def tower_inputs(*items):
    """Each item is its frames and the size to shrink them to."""
    values, grids = [], []
    for frames, size in items:
        canvas = Image.new("RGB", [-(-side // 28) * 28 for side in size])
        for frame in frames:
            canvas.paste(frame.resize(size, Image.Resampling.BICUBIC))
            pixels = torch.tensor(np.asarray(canvas)).permute(2, 0, 1) / 127.5 - 1
            values.append(torch.nn.functional.unfold(pixels, 14, stride=14).T.view(-1, 3, 14, 14))
        grids.append([len(frames), canvas.height // 14, canvas.width // 14])
    return {"pixel_values": torch.cat(values), "image_grid_thw": torch.tensor(grids)}


@pytest.fixture(scope="module")
def k2(kimi_k2):
    with LLM(kimi_k2, dtype="float32") as llm:
        yield llm


@pytest.mark.parametrize("name", ["kimi_vl", "kimi_k2"])
@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}, {"max_num_batched_tokens": 5}], ids=str)
def test_text_and_images(name, settings, request):
    folder, small, large = request.getfixturevalue(name), picture(45, 71, 1), picture(280, 140, 2)
    with LLM(folder, dtype="float32", **settings) as llm:
        text = llm.chat("Grüße aus 東京, it's 2024!", greedy())
        seen = llm.chat(user(image_part(small), "and", image_part(large), "?"), greedy())
    oracle = kimi.oracle(folder)
    assert_matches(text, oracle, TOLERANCE)
    # 200 patches against a limit of 48 scale both sides by sqrt(0.24).
    assert_matches(seen, oracle, TOLERANCE, **tower_inputs(([small], small.size), ([large], (137, 68))))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_other_stored_formats(format, tmp_path):
    with LLM(kimi.k2(tmp_path, format), dtype="float32") as llm:
        assert_matches(llm.chat("Hello there", greedy()), kimi.oracle(tmp_path), TOLERANCE)


@pytest.mark.parametrize("quantization", [None, "int8", "compressed-tensors"])
def test_packed_weights_stay_as_they_are(kimi_k2, quantization):
    with LLM(kimi_k2, kernels="reference", quantization=quantization) as llm:
        down = llm._engine.client.core.loaded.network.decoder.blocks[1].mlp.branches[1].down.matrix(7)
    assert down.values.dtype == torch.uint8
    assert torch.equal(down.float(), kimi.oracle(kimi_k2).model.language_model.layers[1].mlp.experts.down_proj[7])


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8"}, "fp8 without blocks"),
        (kimi.compressed() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (kimi.compressed(symmetric=False), "asymmetric"),
        (kimi.compressed(actorder="group"), "actorder"),
        (kimi.compressed(group=16), "groups of 16"),
    ],
)
def test_any_other_format_is_refused_by_name(kimi_k2, tmp_path, quantization, name):
    with pytest.raises(LoadError, match=name):
        LLM(edited(kimi_k2, tmp_path, quantization_config=quantization))


@pytest.mark.parametrize(
    ("length", "settings", "expands"),
    [
        (EXPAND_FROM_KEYS - 1, {}, False),
        (EXPAND_FROM_KEYS, {}, True),
        (EXPAND_FROM_KEYS, {"batch_invariant": True}, False),
        (800, {"max_num_batched_tokens": EXPAND_FROM_QUERIES - 1}, False),
        (800, {"max_num_batched_tokens": EXPAND_FROM_QUERIES + 40, "kernels": "reference"}, True),
    ],
)
def test_both_forms_of_attention_beside_other_requests(kimi_k2, length, settings, expands, monkeypatch):
    calls, expanded = [], MLA._expanded
    monkeypatch.setattr(MLA, "_expanded", lambda *args: calls.append(expanded(*args)))
    prompts = [[5, 6, 7], [n * 7 % 400 for n in range(length)], [9] * 20]
    with LLM(kimi_k2, dtype="float32", **settings) as llm, ThreadPoolExecutor() as pool:
        replies = list(pool.map(llm.generate, prompts, [greedy(30), greedy(), greedy()]))
    assert bool(calls) == expands
    oracle = kimi.oracle(kimi_k2)
    for reply in replies:
        assert_matches(reply, oracle, 3e-4)


def test_video_is_cut_into_timestamped_chunks_and_mixes_with_images(k2, kimi_k2):
    frames, photo = [picture(60, 40, n) for n in range(18)], picture(30, 30, 99)
    reply = k2.chat(user(media_part("video", video_file(frames, 4)), "then", image_part(photo)), greedy())
    taken = [frames[n] for n in (0, 2, 4, 6, 8, 11, 13, 15, 17)]  # 9 evenly spaced, and 8.5 rounds to the even 8
    chunks = [(taken[n : n + 4], (60, 40)) for n in (0, 4, 8)]
    assert_matches(reply, kimi.oracle(kimi_k2), TOLERANCE, **tower_inputs(*chunks, ([photo], photo.size)))
    chunk = "<|media_begin|>video<|media_content|>" + "<|media_pad|>" * 6 + "<|media_end|>"
    assert f"00:00:00.000{chunk}00:00:02.000{chunk}00:00:04.250{chunk}then" in prompt_text(k2, reply)


@pytest.mark.parametrize(("name", "items"), [("kimi_k2", 4), ("kimi_vl", 7)])
def test_a_long_video_keeps_to_its_budget(name, items, request):
    video = media_part("video", video_file([picture(56, 56)] * 200, 1))
    with LLM(request.getfixturevalue(name), max_video_tokens=100) as llm:
        plain, reply = llm.chat("", greedy(1)), llm.chat(user(video), greedy(1))
        assert prompt_text(llm, reply).count("<|media_end|>") >= items
    assert reply.usage.prompt_tokens - plain.usage.prompt_tokens <= 100


@pytest.mark.parametrize(
    ("size", "tokens"), [((640, 480), 414), ((1920, 1080), 2691), ((1792, 1792), 4096), ((20000, 5), 256)]
)
def test_token_counts_at_the_published_limits(size, tokens):
    assert Sizing(14, 2, 16384, 512).tokens(size) == tokens


@pytest.mark.parametrize("token", ["<|im_end|>", "[EOS]"])
def test_either_end_token_stops_a_reply(kimi_vl, script, token):
    with LLM(kimi_vl) as llm:
        script(llm._engine, f"◁think▷Hm.◁/think▷Four.{token}more")
        reply = llm.chat("2 + 2?", SamplingParams(max_tokens=99))
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Four.", "stop")


def test_switching_thinking_off_closes_kimi_vls_block_at_once(kimi_vl, script):
    with LLM(kimi_vl) as llm:
        script(llm._engine, "◁think▷Four.<|im_end|>")
        reply = llm.chat("2 + 2?", SamplingParams(max_tokens=99), chat_template_kwargs={"enable_thinking": False})
        assert (reply.reasoning, reply.text) == ("", "Four.")
        with pytest.raises(RequestError, match="no place for tools"):
            llm.chat("Hi", tools=TOOLS)


def test_a_template_that_always_thinks_still_gives_its_answer_as_text(kimi_k2, script):
    with LLM(kimi_k2, chat_template=kimi.VL_TEMPLATE + "<think>") as llm:
        script(llm._engine, "Hm.</think>Four.<|im_end|>")
        reply = llm.chat("2 + 2?", chat_template_kwargs={"thinking": False})
    assert (reply.reasoning, reply.text) == ("Hm.", "Four.")


def test_ids_in_the_history_are_rewritten_and_stay_paired(k2):
    def turn(*ids, **fields):
        calls = [
            {"id": id, "type": "function", "function": {"name": "read-file", "arguments": '{"path":"é"}'}} for id in ids
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls} | fields

    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip("baa", "XYZ", strict=True)]
    history = [
        {"role": "user", "content": "Go"},
        turn("a", "b", reasoning="R"),
        *results[:2],
        turn("a", reasoning_content="S"),
        results[2],
    ]
    text = prompt_text(k2, k2.chat(history, greedy(1), tools=TOOLS))
    assert text.startswith(
        "# Tools\n\n## functions\nnamespace functions {\ntype read-file = (_: {\n  path?: string\n}) => any;"
    )
    assert (
        '<think>R</think><|tool_call_begin|>functions.read-file:0 {"path":"é"}<|tool_call_begin|>functions.read-file:1'
        in text
    )
    for expected in (
        "[functions.read-file:1]X",
        "[functions.read-file:0]Y",
        "<think>S</think>",
        "[functions.read-file:2]Z",
    ):
        assert expected in text


def test_typed_markers_stay_text(k2):
    typed = "<|media_pad|><|kimi_k25_video_placeholder|></think><|im_end|><|reserved_token_600|>"
    reply = k2.chat(typed, greedy(1))
    assert typed in prompt_text(k2, reply)
    assert [token - kimi.RANKS for token in reply.prompt_token_ids if token >= kimi.RANKS] == [3, 17, 2, 3, 17, 22]


def test_a_very_long_run_is_cut_where_moonshots_tokenizer_cuts_it(k2):
    encode = k2._engine.tokenizer.encode_text
    assert encode("x " + "the" * 9000) == encode("x " + "the" * 8333 + "t") + encode("he" + "the" * 666)


def test_dummy_weights_need_no_files_follow_the_seed_and_have_the_stored_size(kimi_k2, tmp_path):
    folder = edited(kimi_k2, tmp_path)
    for path in folder.glob("model*"):
        path.unlink()
    replies = []
    for seed in 1, 1, 2:
        with LLM(folder, load_format="dummy", seed=seed) as llm:
            replies.append(llm.chat(user(image_part(picture(30, 30))), greedy()).logprobs)
    assert replies[0] == replies[1] != replies[2]
    with LLM(kimi_k2) as real, LLM(folder, load_format="dummy") as llm:
        assert llm._engine.memory.weight_bytes == real._engine.memory.weight_bytes
