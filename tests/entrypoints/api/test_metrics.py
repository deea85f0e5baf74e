from prometheus_client.parser import text_string_to_metric_families

from fixtures.samples import image_part, picture, user
from fixtures.servers import serving_here


def test_metrics_count_a_request(server):
    def read():
        samples = (
            s for family in text_string_to_metric_families(server.http.get("/metrics").text) for s in family.samples
        )
        return {(s.name, s.labels.get("finished_reason")): s.value for s in samples if s.labels["model_name"] == "m"}

    before, usage = (
        read(),
        server.chat(messages=user(image_part(picture(9, 9))), max_tokens=5, ignore_eos=True).json()["usage"],
    )
    added = {
        key[0].removeprefix("vllm:"): value - before.get(key, 0)
        for key, value in read().items()
        if key[1] in (None, "length")
    }
    assert (added["prompt_tokens_total"], added["generation_tokens_total"]) == (usage["prompt_tokens"], 5)
    assert (
        added["request_success_total"],
        added["inter_token_latency_seconds_count"],
        added["mm_cache_queries_total"],
    ) == (1, 4, 1)
    assert {"num_requests_running", "kv_cache_usage_perc", "cache_config_info", "num_preemptions_total"} <= added.keys()


def test_hits_and_bytes_are_counted_by_tier(llama, tmp_path):
    def counts(server, *resets):
        for reset in resets:
            if reset is not None:
                server.http.post(f"/reset_prefix_cache{reset}")
            server.http.post("/v1/completions", json={"model": "m", "prompt": [*range(30, 70)], "max_tokens": 1})
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name.endswith("_total")]
        return {s.labels.get("source", s.name[5:-6]): s.value for s in samples}

    with serving_here(llama, prefix_cache_dir=tmp_path) as server:
        counts(server, None)
    page = next(tmp_path.glob("*/*.page")).stat().st_size - 4
    with serving_here(llama, prefix_cache_dir=tmp_path) as server:
        got = counts(server, None, None, "", "?reset_external=true")  # from disk, memory, disk and nowhere
    assert (got["device"], got["host"], got["disk"], got["prompt_tokens_cached"]) == (32, 0, 64, 96)
    assert (got["prefix_cache_queries"], got["prefix_cache_hits"]) == (160, 32)
    assert (got["external_prefix_cache_queries"], got["external_prefix_cache_hits"]) == (128, 64)
    assert got["kv_offload_load_bytes"] == 4 * page
