"""What has been released keeps working. Add to these lists at a release, and never take from them."""

import dataclasses
import inspect

import pytest

import moonlet
from moonlet.config.engine import CHOICES, OPTIONS
from moonlet.entrypoints.cli.commands import COMMANDS
from tests.support.replies import chat_reply, generate_reply
from tests.support.servers import serving_here

# In order, since all but the keyword-only can be built by position.
CLASSES = {
    "Audio": "pcm sample_rate",
    "CallArguments": "index text",
    "CallStart": "index id name",
    "Finish": "reason stop_reason usage",
    "Logprobs": "value rank top",
    "Reasoning": "text",
    "Reply": """text reasoning tool_calls audio finish_reason stop_reason usage token_ids logprobs prompt_token_ids
        prompt_logprobs""",
    "Start": "prompt_token_ids cached_tokens prompt_logprobs",
    "Text": "text",
    "Token": "id logprobs",
    "ToolCall": "id name arguments",
    "Usage": "prompt_tokens completion_tokens cached_tokens reasoning_tokens",
}
SAMPLING = """min_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty logit_bias
    seed allowed_token_ids bad_words structured_outputs thinking_token_budget truncate_prompt_tokens stop stop_token_ids
    ignore_eos include_stop_str_in_output skip_special_tokens """
SETTINGS = """model revision download_dir load_format dtype quantization quantize_towers weight_cache weight_cache_dir
    language_model_only speech device kernels threads enforce_eager batch_invariant tensor_parallel_size
    pipeline_parallel_size enable_expert_parallel all_reduce_quantization nnodes node_rank master_addr master_port
    max_model_len max_num_seqs max_num_batched_tokens gpu_memory_utilization kv_cache_dtype kv_cache_memory_bytes
    enable_prefix_caching seed generation_config max_logprobs chat_template default_chat_template_kwargs
    reasoning_parser tool_call_parser tool_strict_level media_io_kwargs limit_mm_per_prompt mm_processor_cache_gb
    max_pdf_pages mm_processor_kwargs max_video_tokens max_image_pixels max_video_frames max_audio_seconds
    max_media_bytes media_fetch_timeout max_prompt_chars max_schema_bytes allowed_local_media_path
    allowed_media_domains"""
VALUES = {
    "dtype": "auto bfloat16 float16 float32",
    "quantization": "int8 int4 compressed-tensors fp8",
    "kernels": "auto avx512_vnni avx512 avx2_vnni avx2 neon_dot portable triton reference",
    "device": "auto cpu cuda",
    "kv_cache_dtype": "auto fp8",
    "all_reduce_quantization": "int8 int4",
    "load_format": "auto safetensors dummy",
    "generation_config": "auto vllm",
    "reasoning_parser": "kimi kimi_k2 qwen3",
    "tool_call_parser": "granite hermes kimi_k2",
    "tool_strict_level": "off function parameter",
}
FLAGS = {
    "serve": " ".join("--" + name.replace("_", "-") for name in SETTINGS.split())
    + """ --model-path -q -tp --tp -pp -ep --dry-run --host --port --served-model-name --api-key --allowed-origins
    --allowed-methods --allowed-headers --allow-credentials --shutdown-timeout --sse-keep-alive-interval --headless
    --max-body-bytes --max-json-depth --max-open-requests --max-n
    --enable-chunked-prefill --trust-remote-code --block-size
    --decode-context-parallel-size -dcp --mm-encoder-tp-mode --mm-processor-cache-type --speculative-config -sc
    --moe-backend --attention-backend --attention-config -ac --all2all-backend --compilation-config -cc
    --max-cudagraph-capture-size --async-scheduling --disable-hybrid-kv-cache-manager
    --disable-log-stats""",
    "chat": "--system --max-tokens --temperature --thinking --speak --voice",
    "plan": "--devices --memory --bandwidth",
    "bench": "--model --api-key --requests --concurrency --input-tokens --output-tokens --image --ignore-eos --json",
    "doctor": "",
}

TEMPLATE = "chat_template_kwargs mm_processor_kwargs media_io_kwargs reasoning_effort thinking enable_thinking "
CHAT = TEMPLATE + "messages tools tool_choice parallel_tool_calls add_generation_prompt continue_final_message "
GENERATING = SAMPLING + "model request_id stream cache_salt priority response_format guided_json guided_regex "
GENERATING += "guided_choice guided_grammar "
OPENAI = GENERATING + "n stream_options prompt_logprobs return_token_ids return_prompt_text return_tokens_as_token_ids "
OPENAI += "user max_tokens logprobs add_special_tokens "
MESSAGES = GENERATING + TEMPLATE + "messages system max_tokens stop_sequences tools tool_choice output_config "
POSTS = {
    "/v1/chat/completions": OPENAI + CHAT + "max_completion_tokens top_logprobs include_reasoning modalities audio",
    "/v1/completions": OPENAI + "prompt echo",
    "/v1/responses": GENERATING
    + TEMPLATE
    + """input instructions max_output_tokens tools tool_choice parallel_tool_calls reasoning text metadata store
    include prompt_cache_key""",
    "/v1/messages": MESSAGES + "output_format metadata",
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/audio/transcriptions": GENERATING + "file language prompt max_completion_tokens",
    "/tokenize": CHAT + "model prompt add_special_tokens return_token_strs",
    "/detokenize": "model tokens",
}
GETS = "/ /health /ping /version /metrics /v1/models"
METRICS = """prompt_tokens_total generation_tokens_total prefix_cache_queries_total prefix_cache_hits_total
    time_to_first_token_seconds_bucket inter_token_latency_seconds_bucket e2e_request_latency_seconds_bucket
    request_queue_time_seconds_bucket request_prefill_time_seconds_bucket request_decode_time_seconds_bucket
    request_prompt_tokens_bucket request_generation_tokens_bucket request_success_total num_requests_running
    num_requests_waiting kv_cache_usage_perc num_preemptions_total mm_cache_queries_total mm_cache_hits_total
    cache_config_info"""


def lost(released, present):
    return set(released.split()) - set(present)


def field_names(kind):
    return [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize("name", CLASSES)
def test_classes(name):
    released = CLASSES[name].split()
    assert name in moonlet.__all__ and field_names(getattr(moonlet, name))[: len(released)] == released
    getattr(moonlet, name)(*released)  # whatever was added has a default


def test_other_names_and_arguments():
    assert not lost("LLM SamplingParams Event MoonletError EngineError LoadError RequestError", moonlet.__all__)
    assert all(issubclass(getattr(moonlet, f"{k}Error"), moonlet.MoonletError) for k in ("Engine", "Load", "Request"))
    assert isinstance(error := moonlet.RequestError("wrong", "n"), ValueError) and error.field == "n"
    assert not lost(SAMPLING + "max_tokens logprobs prompt_logprobs", field_names(moonlet.SamplingParams))
    assert not lost(SETTINGS, OPTIONS)
    assert not any(lost(values, CHOICES[name]) for name, values in VALUES.items())
    inspect.signature(moonlet.LLM).bind(model="m", dtype="auto", quantization=None, max_model_len=8)


def test_methods(llm):
    params = moonlet.SamplingParams(max_tokens=2, temperature=0)
    options = {"tools": None, "tool_choice": "none", "chat_template_kwargs": {}, "mm_processor_kwargs": {}}
    reply = chat_reply(llm, "Hi", params, voice=None, **options)
    assert isinstance(reply, moonlet.Reply) and chat_reply(llm, [{"role": "user", "content": "Hi"}], params) == reply
    assert [*llm.stream(messages="Hi", sampling_params=params, **options)][-1].usage == reply.usage
    assert generate_reply(llm, reply.prompt_token_ids, params).token_ids == reply.token_ids
    assert isinstance(generate_reply(llm, "Hi", params), moonlet.Reply)
    assert not lost("close __enter__ __exit__", dir(llm))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    flags = [flag for group in COMMANDS[command].flags.values() for flag in group if flag.treatment != "refused"]
    assert not lost(FLAGS[command], (name for flag in flags for name in flag.names.split()))


def test_routes_fields_and_metrics(llama):
    with serving_here(llama) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        for path, fields in POSTS.items():
            [body] = paths[path]["post"]["requestBody"]["content"].values()
            assert not lost(fields, body["schema"]["properties"]), path
        assert all(server.http.get(path).is_success for path in GETS.split()) and server.http.post("/ping").is_success
        lines = server.http.get("/metrics").text.splitlines()
    assert not lost(METRICS, (line.partition("{")[0].removeprefix("vllm:") for line in lines if "model_name=" in line))
