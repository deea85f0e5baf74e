"""The flags of `moonlet serve`, under the headings that they have in --help and in docs/flags.md."""

from moonlet.config import flag_translations as translations
from moonlet.config.flag import Flag
from moonlet.config.flag_values import (
    amount,
    api_key,
    cache_dtype,
    device,
    dtype,
    json_list,
    json_object,
    length,
    nonempty,
    space,
    speculation,
    template,
)
from moonlet.config.foreign_flags import foreign_flags

_MODEL = [
    Flag(
        "--model --model-path",
        str,
        "The model's name on the Hugging Face Hub, in Ollama or in LM Studio, or its folder. It may also be the first "
        "argument.",
    ),
    Flag("--config", nonempty, "Read flags from this YAML file. Flags on the command line win over it.", "translated"),
    Flag(
        "--hf-token",
        str,
        "The Hub's access token, for gated and private models. `HF_TOKEN` does the same.",
        "translated",
        bare=True,
        translate=translations.hf_token,
    ),
    Flag("--revision", str, "The branch, tag or commit to take from the Hub."),
    Flag(
        "--tokenizer", str, "Take the tokenizer and its chat template from this folder or Hub name, not from the model."
    ),
    Flag("--tokenizer-revision", str, "The branch, tag or commit of the tokenizer on the Hub."),
    Flag("--download-dir", str, "Keep downloads in this folder instead of the Hugging Face cache."),
    Flag("--local-files-only", None, "Use the model as it is on this disk, and never ask the Hub."),
    Flag(
        "--mmproj",
        str,
        "The path or name of the GGUF file that holds the vision and audio encoders. The default is the one beside "
        "the model.",
    ),
    Flag(
        "--hf-overrides",
        json_object,
        "Keys that replace those of config.json, as JSON. Model cards use it to turn on a longer context.",
    ),
    Flag(
        "--runner",
        str,
        "Whether the model generates text, or gives embeddings and scores. By default its files decide.",
    ),
    Flag(
        "--convert",
        str,
        "Run a Qwen3 or Qwen3-VL language model as an embedder (`embed`), or as a reranker that answers yes or no "
        "(`classify`).",
    ),
    Flag(
        "--pooler-config",
        json_object,
        "How a model pools, as JSON with `pooling_type` (CLS, MEAN or LAST), `use_activation` and `dimensions`.",
    ),
    Flag(
        "--load-format",
        str,
        "The format of the weights. With `dummy` they are seeded random numbers, which is for benchmarks and needs "
        "only config.json.",
    ),
    Flag(
        "--dtype",
        dtype,
        "The type of the weights that are not quantized. `float32` also turns off every shortcut that rounds.",
    ),
    Flag(
        "--quantization -q",
        str,
        "With `int8` or `int4`, quantize the weights while loading them. Any other name only checks that the "
        "checkpoint is stored that way.",
    ),
    Flag(
        "--quantize-towers",
        None,
        "Keep the vision and audio encoders in int8, which is faster and slightly less exact.",
    ),
    Flag(
        "--weight-cache",
        None,
        "Keep repacked weights on disk, so that the next start is quick. This applies to weights that were quantized "
        "while loading, and to other models of 0.25 to 4 GiB.",
    ),
    Flag(
        "--weight-cache-dir",
        str,
        "The folder for repacked weights, which is safe to delete. The default is `~/.cache/moonlet`.",
    ),
    Flag("--language-model-only", None, "Do not load the vision and audio encoders, and refuse requests with media."),
    Flag("--speech", None, "Load the part of Qwen3-Omni that speaks. `--no-speech` saves its memory."),
    Flag(
        "--dry-run", None, "Print the settings, the notices and the memory plan, and exit. This downloads no weights."
    ),
]

_SERVER = [
    Flag("--host", nonempty, "The address to listen on."),
    Flag("--port", int, "The port to listen on. With 0, the system chooses a free one."),
    Flag(
        "--api-server-count -asc",
        int,
        "How many processes serve the API. They share the port, the engine and all limits. A server with several "
        "models always has one.",
    ),
    Flag(
        "--served-model-name",
        nonempty,
        "The names by which requests may ask for the model. Replies carry the first.",
        many=True,
    ),
    Flag(
        "--api-key",
        api_key,
        "Require one of these keys on every route, except for the health checks and the playground's files. "
        "`VLLM_API_KEY` does the same.",
        many=True,
    ),
    Flag("--ssl-certfile", nonempty, "Serve HTTPS with the certificate chain in this PEM file."),
    Flag(
        "--ssl-keyfile", nonempty, "The file with the certificate's private key, if `--ssl-certfile` does not hold it."
    ),
    Flag("--ssl-ca-certs", nonempty, "The file with the authorities that sign clients' certificates."),
    Flag("--ssl-cert-reqs", int, "Whether a client's certificate is not asked for (0), optional (1) or required (2)."),
    Flag("--ssl-ciphers", str, "The ciphers that TLS 1.2 may use, as an OpenSSL cipher list."),
    Flag(
        "--root-path", str, "The path prefix under which a proxy serves the API. Routes answer with it and without it."
    ),
    Flag(
        "--enable-force-include-usage", None, "End every stream of completions with its usage, even if it did not ask."
    ),
    Flag(
        "--return-tokens-as-token-ids",
        None,
        "Write tokens in log-probabilities as `token_id:123`, unless a request says not to.",
    ),
    Flag("--disable-fastapi-docs", None, "Do not describe the API at /openapi.json."),
    Flag(
        "--allowed-origins",
        json_list,
        "The origins whose web pages may call the server (CORS), as a JSON list. Its own origin and those on loopback "
        "always may. By default no others may, unless there is an `--api-key`, and then all may.",
    ),
    Flag("--allowed-methods", json_list, "The HTTP methods that those pages may use, as a JSON list."),
    Flag("--allowed-headers", json_list, "The headers that those pages may send, as a JSON list."),
    Flag("--allow-credentials", None, "Let those pages send credentials, such as cookies."),
    Flag("--shutdown-timeout", int, "How many seconds running requests get to finish after SIGTERM."),
    Flag(
        "--sse-keep-alive-interval",
        float,
        "After this many seconds of silence, a stream sends an event that keeps it open. With 0 it sends none.",
    ),
]

_SEVERAL_MODELS = [
    Flag(
        "--memory-limit",
        space,
        "The RAM for the server and all its loaded models together, as in `16GB`. Idle models are unloaded to stay "
        "within it. The default is what is free at the start.",
    ),
    Flag(
        "--enable-model-management",
        None,
        "Turn on the routes that add, replace, download and remove models. They take the first `--api-key`, and "
        "need one unless the server listens on loopback.",
    ),
]

_LOGS = [
    Flag("--log-format", str, "Write the log as `text`, or as `json` with one object on each line."),
    Flag(
        "--uvicorn-log-level --log-level",
        str.lower,
        "The lowest level that is logged. From `warning` up, requests are not logged.",
    ),
    Flag("--disable-uvicorn-access-log", None, "Do not log a line for each request."),
    Flag(
        "--disable-access-log-for-endpoints", str, "Do not log requests for these paths, which are separated by commas."
    ),
    Flag(
        "--enable-log-requests",
        None,
        "Log each request with its sampling parameters, even if the flags above turn the line off.",
    ),
    Flag("--max-log-len", int, "With `--enable-log-requests`, also log this many characters of each prompt."),
    Flag(
        "--otlp-traces-endpoint",
        str,
        "Send traces to the OpenTelemetry collector at this address. This needs `pip install opentelemetry-sdk "
        "opentelemetry-exporter-otlp`.",
    ),
]

_ENGINE = [
    Flag(
        "--max-model-len --context-length",
        length,
        "The most tokens in a prompt and its reply together. `32k` is 32,000 and `32K` is 32,768. `auto` takes as "
        "many as fit in memory.",
    ),
    Flag("--max-num-seqs --max-running-requests", int, "The most sequences that each engine runs at once."),
    Flag(
        "--scheduling-policy",
        str,
        "The order in which waiting requests start. With `priority`, a request with a lower `priority` value starts "
        "sooner.",
    ),
    Flag(
        "--max-num-batched-tokens",
        amount,
        "The most tokens in one step. Longer prompts are prefilled in chunks. The default is 8,192 on a GPU and 1,024 "
        "on a CPU.",
    ),
    Flag(
        "--gpu-memory-utilization --device-memory-utilization --mem-fraction-static",
        float,
        "The share of each GPU's memory that moonlet may fill.",
    ),
    Flag(
        "--kv-cache-dtype",
        cache_dtype,
        "The type of the KV cache. On a GPU, `fp8` halves it, as E4M3 without scales. On a CPU, `fp8` and `int8` both "
        "give scaled int8 where the model's attention suits that.",
    ),
    Flag(
        "--kv-cache-memory-bytes",
        amount,
        "The size of each rank's KV cache. On a CPU the default is 4 GiB, or one full context if that is more.",
    ),
    Flag("--enable-prefix-caching", None, "Reuse the KV cache when a prompt starts like an earlier one."),
    Flag(
        "--prefix-cache-dir",
        str,
        "Also keep the prefix cache in this folder. It is safe to delete, and servers can share it.",
    ),
    Flag(
        "--prefix-cache-size",
        space,
        "The most that `--prefix-cache-dir` may hold, for all the servers that share it, as in `8GB`.",
    ),
    Flag(
        "--kv-offloading-size",
        float,
        "How many GiB of CPU RAM hold KV cache that is offloaded from the GPUs, summed over an engine's ranks.",
    ),
    Flag(
        "--enforce-eager --disable-cuda-graph",
        None,
        "Run each step anew, without CUDA graphs or the CPU's recorded steps.",
    ),
    Flag(
        "--batch-invariant",
        None,
        "On a CPU, make the results for Kimi's long prompts bit-exact in any batch, as other results already are. "
        "This costs some speed.",
    ),
    Flag("--engine-process", None, "Run the model in a process of its own. A server on a GPU does so by default."),
    Flag(
        "--speculative-config -sc",
        speculation,
        "Speculative decoding, as vLLM's JSON with the method `ngram`, `mtp` or `eagle3`. `none` turns it off. By "
        "default a checkpoint's own MTP head drafts if it has one, and a CPU also drafts with n-grams.",
    ),
    Flag(
        "--device",
        device,
        "Where the model runs. `auto` takes a GPU if there is one, and `cuda` stands for AMD's GPUs too.",
    ),
    Flag(
        "--kernels",
        str,
        "The kernels to use: those for a CPU's instruction set, `triton` or `torch` for a GPU, or the slow reference.",
    ),
    Flag(
        "--kernel-override",
        str,
        "On a GPU, give some ops to `torch` or to `triton` whatever the start-up checks would find, as in "
        "`experts=torch,linear=triton`. `moonlet doctor MODEL` lists the ops.",
    ),
    Flag(
        "--threads",
        int,
        "The number of threads in each rank. The default is the rank's share of the physical cores, within any CPU "
        "quota.",
    ),
]

_OFFLOADING = [
    Flag("--cpu-moe -cmoe", None, "With a GPU, keep all routed experts in CPU RAM and run them on the CPU."),
    Flag(
        "--n-cpu-moe -ncmoe",
        int,
        "Run the routed experts of this many layers on the CPU, starting with each rank's first.",
    ),
    Flag("--cpu-offload-gb", float, "Run enough layers' routed experts on the CPU to free this many GiB on each GPU."),
    Flag(
        "--expert-cache",
        space,
        "Keep only this much of each rank's experts in RAM, as in `8GB`, and read the others from disk.",
    ),
]

_PARALLELISM = [
    Flag(
        "--tensor-parallel-size -tp --tp --tp-size",
        int,
        "Split each layer over this many ranks. A rank is a GPU, or a process on a CPU.",
    ),
    Flag(
        "--pipeline-parallel-size -pp --pp-size",
        int,
        "Split the layers into this many stages, each with its own tensor-parallel ranks.",
    ),
    Flag(
        "--data-parallel-size -dp --dp --dp-size",
        int,
        "Run this many engines behind one address. Each has its own requests, KV cache and ranks.",
    ),
    Flag(
        "--enable-expert-parallel -ep",
        None,
        "Give each rank whole experts instead of a slice of every expert. Data-parallel engines then share one set of "
        "experts.",
    ),
    Flag(
        "--enable-dp-attention",
        None,
        "As in SGLang, divide the `--tp-size` ranks among `--dp-size` engines that share their experts.",
        "translated",
        translate=translations.dp_attention,
    ),
    Flag(
        "--all-reduce-quantization",
        str,
        "Compress the large all-reduces of prefill to this type, which is slightly less exact.",
    ),
    Flag("--nnodes -n", int, "The number of machines. Each gets the same number of ranks."),
    Flag("--node-rank -r", int, "The number of this machine, from 0. Machine 0 serves the API."),
    Flag("--master-addr", str, "The address of machine 0, as the others reach it."),
    Flag("--master-port", int, "The port on machine 0 at which the ranks meet."),
    Flag(
        "--data-parallel-size-local -dpl",
        int,
        "The number of engines on this machine, which may be 0. The default is an equal share.",
    ),
    Flag("--data-parallel-start-rank -dpr", int, "On a headless machine, the data-parallel rank of its first engine."),
    Flag(
        "--data-parallel-address -dpa",
        str,
        "The address of the machine that serves the API. The default is `--master-addr`.",
    ),
    Flag(
        "--data-parallel-rpc-port -dpp", int, "The port on that machine to which the other machines' engines connect."
    ),
    Flag("--headless", None, "Run ranks without serving the API. A `--node-rank` above 0 implies this."),
]

_REPLIES = [
    Flag("--seed", int, "The seed for requests that have none of their own, and for dummy weights."),
    Flag(
        "--generation-config",
        str,
        "Where sampling defaults come from. `auto` takes the checkpoint's, and `vllm` takes neutral ones.",
    ),
    Flag(
        "--override-generation-config",
        json_object,
        "Sampling defaults that win over the checkpoint's, as JSON: `temperature`, `top_p`, `top_k`, `min_p` and the "
        "three penalties. Its `max_new_tokens` limits every reply.",
    ),
    Flag("--max-logprobs", int, "The most alternatives that a request may ask for at each token."),
    Flag("--chat-template", template, "Use this Jinja chat template, given as its text or as a file."),
    Flag(
        "--chat-template-content-format",
        str,
        "Give the template each message's content as one `string`, or as a list of parts with `openai`. With `auto` "
        "it gets the form that it takes.",
    ),
    Flag(
        "--default-chat-template-kwargs",
        json_object,
        "Defaults for the chat template's variables, as JSON. A request may override them.",
    ),
    Flag(
        "--reasoning-parser", str, "The format in which the model marks its reasoning. The default is the model's own."
    ),
    Flag("--tool-call-parser", str, "The format in which the model writes tool calls. The default is the model's own."),
    Flag(
        "--tool-strict-level",
        str,
        "How tool calls are constrained under `tool_choice: auto`: not at all, to the tools' names, or to their "
        "parameters' schemas too.",
    ),
]

_MEDIA = [
    Flag(
        "--limit-mm-per-prompt",
        json_object,
        'The most items of each kind in a prompt, as in `{"image": 4}`. A kind that is not named may have 999.',
    ),
    Flag("--mm-processor-kwargs", json_object, "Defaults for a request's `mm_processor_kwargs`, as JSON."),
    Flag("--media-io-kwargs", json_object, "Defaults for a request's `media_io_kwargs`, as JSON."),
    Flag(
        "--mm-processor-cache-gb", float, "How many GiB of decoded and resized media to cache. With 0, none are cached."
    ),
    Flag(
        "--max-video-tokens",
        amount,
        "The most tokens for one video. Fewer frames are taken to stay within this, and within three quarters of the "
        "context.",
    ),
    Flag("--allowed-local-media-path", str, "Let `file:` URLs read from this folder."),
    Flag(
        "--allowed-media-domains",
        nonempty,
        "Fetch media only from these hosts. A host with a private address is reachable only if it is named here.",
        many=True,
    ),
]

_LIMITS = [
    Flag(
        "--request-memory-bytes",
        amount,
        "The RAM for the bodies, media and responses of all requests together. The default is 3 GiB, or with a GPU a "
        "quarter of the free RAM.",
    ),
    Flag("--client-timeout", float, "How many seconds a client may take to send or to read each MiB."),
    Flag("--max-body-bytes", amount, "The size of the largest request body."),
    Flag("--max-json-depth", int, "How deeply the JSON of a request may be nested."),
    Flag(
        "--max-open-requests --max-num-queued-reqs",
        int,
        "The most requests that may be running or waiting. Further ones get a 503 with `Retry-After`. With several "
        "keys, half of the places are reserved for them in equal parts.",
    ),
    Flag(
        "--max-realtime-sessions",
        int,
        "The most WebSockets that may be open at /v1/realtime. Further ones get a 503. Keys share them as they share "
        "`--max-open-requests`.",
    ),
    Flag(
        "--realtime-idle-timeout",
        float,
        "Close a Realtime session after this many seconds without an event or a reply.",
    ),
    Flag(
        "--response-store-bytes",
        amount,
        "The RAM for the responses that /v1/responses stores. With 0, none are stored.",
    ),
    Flag("--max-n", int, "The most replies that a request may ask for with `n`."),
    Flag(
        "--max-prompt-chars",
        amount,
        "The most characters that a prompt may have. The default is 16 for each token of the context, and at least a "
        "million.",
    ),
    Flag("--max-schema-bytes", amount, "The size of the largest output schema, and of a request's tools together."),
    Flag("--max-media-bytes", amount, "The size of the largest file that is fetched from a URL."),
    Flag("--media-fetch-timeout", float, "How many seconds fetching one URL may take, redirects included."),
    Flag("--media-decode-timeout", float, "How many seconds decoding one file may take. A large video gets more."),
    Flag("--max-media-memory-bytes", amount, "The most memory that decoding one file may take."),
    Flag("--max-image-pixels", amount, "The most pixels in an image or in a frame of a video."),
    Flag("--max-video-frames", amount, "The most frames in a video file, whether they are used or not."),
    Flag("--max-audio-seconds", int, "The length of the longest recording, in seconds."),
    Flag("--max-pdf-pages", int, "The most pages in a PDF."),
]

_OTHER_SPELLINGS = [
    Flag(
        "--spec-method",
        str,
        "This sets `method` in `--speculative-config`.",
        "translated",
        translate=translations.speculative_key("method"),
    ),
    Flag(
        "--spec-model",
        str,
        "This sets `model` in `--speculative-config`.",
        "translated",
        translate=translations.speculative_key("model"),
    ),
    Flag(
        "--spec-tokens",
        int,
        "This sets `num_speculative_tokens` in `--speculative-config`.",
        "translated",
        translate=translations.speculative_key("num_speculative_tokens"),
    ),
    Flag(
        "--disable-radix-cache",
        None,
        "This is SGLang's name for `--no-enable-prefix-caching`.",
        "translated",
        translate=translations.disable_radix_cache,
    ),
    Flag(
        "--kv-transfer-config",
        json_object,
        "A connector that offloads to RAM sets `--kv-offloading-size`. Any other connector is refused.",
        "translated",
        translate=translations.kv_transfer,
    ),
    Flag(
        "--structured-outputs-config",
        json_object,
        "Its `reasoning_parser` sets `--reasoning-parser`. Grammars are always llguidance's, whatever the `backend`, "
        "and keys that would change them are refused.",
        "translated",
        translate=translations.structured_outputs,
    ),
]

_ADAPTERS = [
    Flag("--enable-lora", None, "Let requests use LoRA adapters. `--lora-modules` implies it."),
    Flag(
        "--lora-modules",
        nonempty,
        "The adapters to load at the start, each as `NAME=PATH` or as JSON with a `name` and a `path`. A path is a "
        "folder or a name on the Hub.",
        many=True,
    ),
    Flag("--max-loras", int, "The most adapters in one step. Requests for others wait. The default is 256."),
    Flag("--max-lora-rank", int, "Refuse adapters of a higher rank. By default any rank is taken."),
    Flag(
        "--max-cpu-loras",
        int,
        "The most adapters that are kept in memory while idle. The others are read again when a request names them. "
        "By default all are kept.",
    ),
    Flag(
        "--allow-runtime-lora-updating",
        None,
        "Serve the routes that load and unload adapters. `VLLM_ALLOW_RUNTIME_LORA_UPDATING` does the same.",
    ),
]

_TRAINING = [
    Flag(
        "--server-dev-mode",
        None,
        "Serve the routes that pause the engine, put it to sleep and update its weights. `VLLM_SERVER_DEV_MODE` does "
        "the same.",
    ),
    Flag(
        "--logprobs-mode",
        str,
        "What is reported for generated tokens. Raw values are the model's own, and processed ones are those that "
        "the token was sampled from, after biases, penalties, grammars, temperature, min-p, top-k and top-p.",
    ),
    Flag(
        "--return-sampling-mask",
        None,
        "On `/inference/v1/generate`, report the tokens that min-p, top-k and top-p left at each position.",
    ),
    Flag("--enable-return-routed-experts", None, "Report the experts that each token was routed to, in every layer."),
]

FLAGS: dict[str, list[Flag]] = {
    "Model": _MODEL,
    "Server": _SERVER,
    "Several models": _SEVERAL_MODELS,
    "Logs and traces": _LOGS,
    "Engine": _ENGINE,
    "Models larger than memory": _OFFLOADING,
    "Several devices": _PARALLELISM,
    "Replies": _REPLIES,
    "Media": _MEDIA,
    "Adapters": _ADAPTERS,
    "Training": _TRAINING,
    "Limits": _LIMITS,
    "Other spellings": _OTHER_SPELLINGS,
    "Accepted from vLLM": foreign_flags("serve", "noticed"),
    "Refused": foreign_flags("serve", "refused"),
}

SERVE_FLAGS = [flag for group in FLAGS.values() for flag in group]
