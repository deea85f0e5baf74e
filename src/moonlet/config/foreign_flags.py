"""The flags of vLLM and SGLang that moonlet does not honour, by reason.

One is refused if a deployment would be wrong without it: wired up otherwise, less guarded, or giving other answers.
"""

from moonlet.config.flag import noticed, refused

NOTICED = [
    *noticed(
        "it is always on",
        """--enable-auto-tool-choice! --enable-prompt-tokens-details! --trust-request-mm-kwargs! --enable-reasoning!
        --enable-chunked-prefill! --enable-server-load-tracking! --enable-tokenizer-info-endpoint! --log-error-stack!
        --enable-prompt-token-ids! --exclude-tools-when-tool-choice-none! --scheduler-reserve-full-isl!
        --interleave-mm-strings! --use-tqdm-on-load!""",
    ),
    *noticed("a model that can speak does so when a request asks for audio", "--omni --stage-configs-path="),
    *noticed("no code from a checkpoint is ever run", "--trust-remote-code --code-revision="),
    *noticed(
        "the model's own is used, which a GGUF file holds too",
        """--tokenizer= --tokenizer-revision= --tokenizer-mode=auto --skip-tokenizer-init --hf-config-path=
        --config-format=auto|hf --chat-template-content-format=auto""",
    ),
    *noticed("moonlet has one implementation of each model", "--model-impl=auto|vllm"),
    *noticed(
        "a page holds 16 tokens, and is keyed by SHA-256",
        "--block-size=16 --prefix-match-unit=16 --prefix-caching-hash-algo=sha256 --mm-hasher-algorithm=sha256",
    ),
    *noticed(
        "the cache has one size, which `--kv-cache-memory-bytes` sets",
        "--num-gpu-blocks-override= --enable-extensible-kv-cache --skip-mm-profiling --encoder-cache-size=",
    ),
    *noticed(
        "all layers attend to the whole context, and share one cache layout",
        """--disable-hybrid-kv-cache-manager --disable-sliding-window --kv-cache-dtype-skip-layers=*
        --kv-sharing-fast-prefill --swa-bounded-replay --prefix-cache-retention-interval=""",
    ),
    *noticed(
        "pages leave the cache in one way, which `--kv-offloading-size` and `--prefix-cache-dir` turn on",
        """--swap-space=0|0.0 --kv-offloading-backend=native --max-num-inflight-kv-loads=
        --max-async-kv-loads-per-step=""",
    ),
    *noticed(
        "only experts are offloaded, by `--cpu-offload-gb` or `--n-cpu-moe`",
        """--cpu-offload-params=* --offload-backend= --offload-group-size=0
        --offload-num-in-group= --offload-prefetch-step= --offload-params=*""",
    ),
    *noticed(
        "a request's context is not split between ranks",
        """--decode-context-parallel-size,-dcp=1 --prefill-context-parallel-size,-pcp=1 --dcp-comm-backend=
        --dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= --enable-hc-sp""",
    ),
    *noticed(
        "ranks are processes that moonlet starts, places and watches itself; `--nnodes` joins machines",
        """--distributed-executor-backend=mp|uni --ray-workers-use-nsight --distributed-timeout-seconds=
        --cpu-distributed-timeout-seconds= --numa-bind --numa-bind-nodes=* --numa-bind-cpus=* --enable-shm-tensor-arena
        --enable-batch-sharded-sampling --watchdog-config={}""",
    ),
    *noticed(
        "moonlet starts its data-parallel ranks itself, and those that share experts meet at every step",
        """--data-parallel-backend,-dpb= --data-parallel-coordinator-startup-timeout-seconds= --dp-sync-interval=
        --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s=
        --dp-supervisor-probe-failure-threshold= --disable-nccl-for-dp-synchronization --aggregate-engine-logging
        --enable-dbo --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule=
        --all2all-timeout-seconds= --elastic-ep-max-dp-size= --fault-tolerance-config={}""",
    ),
    *noticed(
        "each rank keeps the experts that it was given at the start, and reads no others",
        "--enable-eplb --eplb-config={} --expert-placement-strategy=linear --enable-ep-weight-filter! --ep-size=1",
    ),
    *noticed("encoders are whole on each rank, which share out the items", "--mm-encoder-tp-mode=data"),
    *noticed(
        "one process serves the API and prepares all media, on the CPU",
        """--api-server-count,-asc=1 --renderer-num-workers= --mm-processor-cache-type= --mm-shm-cache-buffer-name=
        --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc= --mm-processor-device=cpu --mm-ipc-gpu-memory-gb=
        --mm-device-do-normalize --mm-tensor-refs-config={} --disable-frontend-multiprocessing""",
    ),
    *noticed(
        "videos are not pruned; `--max-video-tokens` bounds them", "--video-pruning-rate= --video-pruning-method="
    ),
    *noticed(
        "moonlet has one set of kernels, chosen for the hardware",
        """--moe-backend= --attention-backend= --attention-config,-ac={} --all2all-backend= --linear-backend=
        --kernel-config={} --ir-op-priority={} --enable-flashinfer-autotune --monokernel --use-fp64-gumbel
        --disable-custom-all-reduce --disable-cascade-attn --performance-mode= --additional-config={}
        --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= --calculate-kv-scales
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= --mm-encoder-fp8-scale-save-every-wrap""",
    ),
    *noticed(
        "moonlet has no graph compiler",
        "--compilation-config,-cc,-O={} --optimization-level= --jit-monitor-mode= --jit-monitor-verbose",
    ),
    *noticed(
        "every batch size has a graph",
        """--max-cudagraph-capture-size= --cudagraph-capture-sizes=* --cuda-graph-sizes=* --max-seq-len-to-capture=
        --cuda-graph-max-bs=""",
    ),
    *noticed(
        "a GPU always starts a step before the last one is read",
        "--async-scheduling! --async-scheduling-depth=2 --disable-async-output-proc --num-scheduler-steps=1",
    ),
    *noticed(
        "the scheduler decodes first, and fills `--max-num-batched-tokens` with prompts in their order",
        """--max-num-scheduled-tokens= --max-num-active-seqs= --long-prefill-token-threshold=0 --watermark=0|0.0
        --long-prefill-token-threshold-adaptive --pp-microbatch-min-tokens= --disable-chunked-mm-input
        --prefill-schedule-interval=1 --enable-prefill-hold --prefill-hold-ttft-weight= --prefill-hold-max-wait=
        --cache-aware-admission-window=0 --cache-aware-admission-threshold= --max-num-partial-prefills=
        --max-long-partial-prefills= --chunked-prefill-size=""",
    ),
    *noticed("the queue's bound is `--max-open-requests`", "--max-num-queued-reqs= --max-num-queued-tokens="),
    *noticed("the bound on text to tokenize is `--max-prompt-chars`", "--max-tokenize-tokens="),
    *noticed("a stream has a chunk for each step", "--stream-interval=1"),
    *noticed(
        "the loader fetches only the files that it needs, and reads one matrix at a time",
        """--safetensors-load-strategy= --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --model-loader-extra-config={} --ignore-patterns=* --release-weight-page-cache --pt-load-map-location=
        --shuffle-safetensors-files --max-parallel-loading-workers= --checkpoint-prepare-on-startup""",
    ),
    *noticed(
        "a stored format is read from the checkpoint, and `--quantization` takes no options",
        "--quantization-config={} --allow-deprecated-quantization",
    ),
    *noticed(
        "grammars are always llguidance's",
        """--structured-outputs-config={} --guided-decoding-backend=auto|guidance --guided-decoding-disable-fallback
        --guided-decoding-disable-any-whitespace --guided-decoding-disable-additional-properties""",
    ),
    *noticed(
        "reasoning is on or off, and marked as `--reasoning-parser` says",
        "--reasoning-config={} --reasoning-effort-map={} --anthropic-disabled-thinking-effort=auto",
    ),
    *noticed(
        "no supported model has such layers",
        """--mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend= --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds= --mamba-cache-dtype= --mamba-ssm-cache-dtype= --mamba-block-size=
        --mamba-cache-mode= --enable-mamba-shared-prefix-checkpoint --replayssm-buffer-len= --use-replayssm
        --gdn-prefill-backend= --kda-prefill-backend= --kda-decode-backend= --sparse-indexer-topk-backend=
        --engram-config={} --diffusion-config,-dc={} --pooler-config={} --enable-flash-late-interaction""",
    ),
    *noticed(
        "it tunes LoRA, which moonlet lacks",
        """--max-loras= --max-lora-rank= --max-expert-lora-rank= --lora-split-k-reduction= --lora-dtype=
        --enable-tower-connector-lora --max-cpu-loras= --fully-sharded-loras --lora-target-modules=*
        --enable-lora-embedding-modules --specialize-active-lora --enable-mixed-moe-lora-format
        --enable-moe-shared-loras --max-lora-cls-labels=""",
    ),
    *noticed(
        "the model stays loaded, and there is no /sleep",
        """--enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names=*
        --enable-cumem-allocator --enable-nccl-comm-suspend""",
    ),
    *noticed(
        "statistics are only at /metrics, which has one set of series",
        """--disable-log-stats --show-hidden-metrics-for-version= --kv-cache-metrics --kv-cache-metrics-sample=
        --custom-histogram-buckets={} --cudagraph-metrics --enable-mfu-metrics --enable-per-request-metrics
        --per-request-spec-decode-metrics=none --enable-logging-iteration-details""",
    ),
    *noticed(
        "a request has one span, and steps are not profiled",
        "--collect-detailed-traces=* --enable-layerwise-nvtx-tracing --profiler-config={} --enable-trace-replay",
    ),
    *noticed("replies are never logged", "--enable-log-outputs --enable-log-deltas"),
    *noticed("the log goes to standard error, in the form of `--log-format`", "--logging-config={} --log-config-file="),
    *noticed("`X-Request-Id` is echoed if a request has one", "--enable-request-id-headers"),
    *noticed(
        "each request asks for this itself, by `stream_options` or `return_tokens_as_token_ids`",
        "--enable-force-include-usage --return-tokens-as-token-ids",
    ),
    *noticed("replies are always the assistant's", "--response-role=assistant"),
    *noticed("replies have no `system_fingerprint`", "--fingerprint-mode=none --fingerprint-value="),
    *noticed("the API is described at /openapi.json alone", "--disable-fastapi-docs --enable-offline-docs"),
    *noticed("headers have uvicorn's own limits", "--h11-max-incomplete-event-size= --h11-max-header-count="),
    *noticed("certificates are read once, at the start", "--enable-ssl-refresh"),
    *noticed("variables without effect are named at the start", "--fail-on-environ-validation"),
    *noticed("Cohere's API is not served", "--cohere-is-reasoning-model --cohere-format="),
    *noticed("there are no plugins", "--endpoint-plugin-stop-timeout="),
    *noticed(
        "a request that brings a template or embeddings gets a 400",
        "--trust-request-chat-template --enable-prompt-embeds --enable-mm-embeds",
    ),
]

REFUSED = [
    *refused(
        "one server balances a fixed set of data-parallel ranks; a router can stand before several whole servers",
        """--data-parallel-rank,-dpn= --data-parallel-hybrid-lb,-dph --data-parallel-external-lb,-dpe
        --data-parallel-multi-port-external-lb,-dpm --enable-elastic-ep --enable-fault-tolerance
        --headless-client-handshake-address=""",
    ),
    *refused(
        "servers share caches only through `--prefix-cache-dir`. An offloading connector means `--kv-offloading-size`",
        "--kv-transfer-config={} --ec-transfer-config={} --ec-manager-config={}",
    ),
    *refused("no cache events are published for a router", "--kv-events-config={} --ec-events-config={}"),
    *refused("a server runs the whole of a request", "--mm-encoder-only --tokens-only --enable-scale-out"),
    *refused("merge the adapter into the checkpoint", "--enable-lora --lora-modules=* --default-mm-loras={}"),
    *refused(
        "models only generate; there are no embeddings or scores",
        "--runner=auto|generate --convert=auto|none --task=auto|generate|transcription",
    ),
    *refused(
        "make the change in a copy of the checkpoint's config.json",
        "--hf-overrides={} --model-class-overrides={} --rope-scaling={} --rope-theta=",
    ),
    *refused(
        "no outside code is loaded",
        """--middleware= --logits-processors=* --io-processor-plugin= --tool-parser-plugin= --reasoning-parser-plugin=
        --worker-cls=auto --worker-extension-cls= --scheduler-cls=""",
    ),
    *refused("tools run in the client", "--tool-server="),
    *refused("the server speaks HTTP, on `--host` and `--port`", "--uds= --grpc --grpc-port="),
    *refused("choose GPUs with `CUDA_VISIBLE_DEVICES`", "--device-ids="),
    *refused("log-probabilities are always the model's own", "--logprobs-mode=raw_logprobs"),
    *refused("ban tokens in each request, with `logit_bias` or `bad_words`", "--masked-token-ids=*"),
    *refused("text is not watermarked", "--watermark-config={}"),
    *refused(
        "there is no link to a trainer, for weights or for the model's inner values",
        """--weight-transfer-config={} --model-share-config={} --aux-output-config={} --enable-return-routed-experts
        --return-sampling-mask""",
    ),
]

BENCH = [
    *noticed(
        "requests are streamed chat completions",
        "--backend=openai-chat --endpoint=/v1/chat/completions --stream! --skip-chat-template --enable-multimodal-chat",
    ),
    *noticed(
        "prompts are common words, and the server counts their tokens",
        "--tokenizer= --tokenizer-mode= --skip-tokenizer-init --trust-remote-code --disable-shuffle --oversample",
    ),
    *noticed("all prompts have one length, and share nothing", "--random-range-ratio=0|0.0 --random-prefix-len=0"),
    *noticed(
        "replies are greedy, unless `--extra-body` says otherwise",
        """--temperature=0|0.0 --top-p= --top-k= --min-p= --frequency-penalty= --presence-penalty= --logprobs=
        --repetition-penalty= --chat-template-kwargs={}""",
    ),
    *noticed("one request warms the server up", "--num-warmups=1 --ready-check-timeout-sec= --probe-request-rate="),
    *noticed(
        "the report has one form",
        """--percentile-metrics= --metric-percentiles= --goodput=* --label= --metadata=* --save-detailed --disable-tqdm!
        --append-result --plot-timeline --timeline-itl-thresholds=* --plot-dataset-stats --request-id-prefix=
        --profile""",
    ),
    *refused(
        "prompts are random; `--image` adds a picture",
        """--dataset-name=random --dataset-path= --hf-name= --hf-subset= --hf-split= --hf-output-len=
        --sharegpt-output-len= --custom-output-len= --random-mm-base-items-per-request= --random-mm-bucket-config=
        --random-mm-limit-mm-per-prompt= --random-mm-num-mm-items-range-ratio=""",
    ),
    *refused(
        "requests arrive at one rate, as a Poisson process",
        "--burstiness=1|1.0 --ramp-up-strategy= --ramp-up-start-rps= --ramp-up-end-rps= --self-timed",
    ),
    *refused("all requests name one model", "--lora-modules=* --lora-assignment="),
    *refused("the only header is that of `--api-key`, and certificates are always checked", "--header=* --insecure"),
]
