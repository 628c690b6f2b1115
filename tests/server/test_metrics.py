def test_a_prompt_counts_once_and_each_step_is_sized(server):
    names = {
        "cached": ("vllm:prompt_tokens_cached_total", {}),
        "device": ("vllm:prompt_tokens_cached_by_source_total", {"source": "device"}),
        "computed": ("vllm:request_prefill_kv_computed_tokens_sum", {}),
        "n": ("vllm:request_params_n_sum", {}),
        "max_tokens": ("vllm:request_params_max_tokens_sum", {}),
        "choices": ("vllm:request_inference_time_seconds_count", {}),
    }

    def read():
        return {key: server.metric(name, **labels) for key, (name, labels) in names.items()}

    prompt = list(range(150, 110, -1))
    server.ask(prompt=prompt)
    before = read()
    server.ask(prompt=prompt, n=2, max_tokens=3)
    grown = {key: value - before[key] for key, value in read().items()}
    assert grown == {"cached": 32, "device": 32, "computed": 8, "n": 2, "max_tokens": 3, "choices": 2}
    assert server.metric("vllm:iteration_tokens_total_sum") == server.metric("spillgate:step_tokens_total")
    steps = server.metric("spillgate:replayed_steps_total") + server.metric("spillgate:eager_steps_total")
    assert server.metric("vllm:iteration_tokens_total_count") == steps
