from prometheus_client.parser import text_string_to_metric_families

from tests.support.samples import image_part, picture, user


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
