"""vLLM's flags that Spillgate lacks or spells otherwise: those of 0.36, and older ones that manifests still carry."""

from dataclasses import replace

from spillgate.server.cli.foreign import ANY_OTHER, ByKey, Foreign, Refused, Renamed, Respelled, Takes

_MARKS: dict[str, Takes] = {"!": "nothing", "+": "several"}


def _each(flag: Foreign, names: str) -> dict[str, Foreign]:
    """A name that ends in ! is a switch, and one that ends in + takes several values."""
    return {name.rstrip("!+"): replace(flag, takes=_MARKS.get(name[-1], "one")) for name in names.split()}


def _ignored(hint: str, names: str) -> dict[str, Foreign]:
    return _each(Foreign(hint=hint), names)


def _refused(remedy: str, names: str, unless: str = "") -> dict[str, Foreign]:
    return _each(Refused(hint=remedy, unless=tuple(unless.split())), names)


def _all_as(ours: str, theirs: str) -> dict[str, str]:
    return dict.fromkeys(theirs.split(), ours)


def _as_runner(pooling: str) -> Foreign:
    values = {"auto": None, "none": None, "generate": "generate"} | _all_as("pooling", pooling)
    return Respelled(name="runner", values=values, refusals={ANY_OTHER: "only generate, embed and score are served"})


SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-n": "nnodes",
    "-r": "node_rank",
    "-q": "quantization",
    "-O": "optimization_level",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-asc": "api_server_count",
}

# How vLLM compiles, schedules, loads, lays out and watches its work; and settings of features that a flag below, or a
# request, would have to ask for.
_INSIDES = """
    additional_config aggregate_engine_logging! all2all_backend all2all_timeout_seconds allow_deprecated_quantization!
    api_server_count async_scheduling! async_scheduling_depth cache_aware_admission_threshold
    cache_aware_admission_window calculate_kv_scales! cohere_format cohere_is_reasoning_model! collect_detailed_traces+
    compilation_config cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cuda_graph_sizes+
    cudagraph_capture_sizes+ cudagraph_metrics! data_parallel_address data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_supervisor_port
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
    dcp_q_replicate! disable_async_output_proc! disable_cascade_attn! disable_custom_all_reduce! disable_fastapi_docs!
    disable_frontend_multiprocessing! disable_hybrid_kv_cache_manager! disable_logprobs_during_spec_decoding!
    disable_nccl_for_dp_synchronization! distributed_executor_backend distributed_timeout_seconds
    dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval
    elastic_ep_max_dp_size enable_batch_sharded_sampling! enable_chunked_prefill! enable_cumem_allocator! enable_dbo!
    enable_elastic_ep! enable_ep_weight_filter! enable_eplb! enable_extensible_kv_cache! enable_fault_tolerance!
    enable_flash_late_interaction! enable_flashinfer_autotune! enable_hc_sp! enable_layerwise_nvtx_tracing!
    enable_lora_bias! enable_lora_embedding_modules! enable_mamba_cache_stochastic_rounding!
    enable_mamba_shared_prefix_checkpoint! enable_mfu_metrics! enable_mixed_moe_lora_format! enable_moe_shared_loras!
    enable_nccl_comm_suspend! enable_offline_docs! enable_prefill_hold! enable_shm_tensor_arena! enable_ssl_refresh!
    endpoint_plugin_stop_timeout eplb_config eplb_log_balancedness! eplb_step_interval eplb_window_size
    expert_placement_strategy fail_on_environ_validation! fault_tolerance_config fingerprint_mode fingerprint_value
    fully_sharded_loras! gdn_prefill_backend guided_decoding_backend guided_decoding_disable_fallback! ignore_patterns+
    ir_op_priority jit_monitor_mode jit_monitor_verbose! kda_decode_backend kda_prefill_backend kernel_config
    kv_cache_metrics! kv_cache_metrics_sample linear_backend logits_processor_pattern
    long_lora_scaling_factors lora_dtype lora_extra_vocab_size lora_split_k_reduction lora_target_modules+ mamba_backend
    mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds mamba_prefill_backend
    mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port max_async_kv_loads_per_step
    max_cudagraph_capture_size max_expert_lora_rank max_lora_cls_labels
    max_num_inflight_kv_loads max_parallel_loading_workers max_seq_len_to_capture model_loader_extra_config
    model_share_config moe_backend monokernel! multi_step_stream_outputs! num_lookahead_slots num_redundant_experts
    num_scheduler_steps numa_bind! numa_bind_cpus+ numa_bind_nodes+ offload_backend offload_num_in_group offload_params+
    offload_prefetch_step optimization_level override_attention_dtype override_neuron_config performance_mode
    pp_microbatch_min_tokens preemption_mode prefill_hold_max_wait prefill_hold_ttft_weight
    prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location
    ray_workers_use_nsight! release_weight_page_cache! renderer_num_workers replayssm_buffer_len
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_delay_factor
    scheduler_reserve_full_isl! show_hidden_metrics_for_version shuffle_safetensors_files! sleep_mode_backend
    sleep_mode_offload_cudagraph! sleep_preserve_parameter_names+ sparse_indexer_topk_backend specialize_active_lora!
    speculative_disable_by_batch_size speculative_disable_mqa_scorer! speculative_draft_tensor_parallel_size
    speculative_max_model_len stream_interval tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type
    ubatch_size use_fp64_gumbel! use_replayssm! use_tqdm_on_load! use_v2_block_manager! watchdog_config watermark
    worker_use_ray!
"""
_MEDIA = """
    disable_chunked_mm_input! disable_mm_preprocessor_cache!
    ec_events_config ec_manager_config ec_transfer_config enable_mm_embeds! enable_multimodal_encoder_data_parallel!
    encoder_cache_size interleave_mm_strings! media_io_kwargs
    mm_device_do_normalize! mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_every_wrap! mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
    mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
    mm_processor_device mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
    mm_tensor_refs_config skip_mm_profiling! trust_request_mm_kwargs! video_pruning_method video_pruning_rate
"""
_IGNORED = {
    **_ignored("", _INSIDES),
    **_ignored("", _MEDIA),
    **_ignored("always on", "enable_request_id_headers! enable_server_load_tracking! per_request_spec_decode_metrics"),
    **_ignored("a request may ask for it anyway", "return_sampling_mask!"),
    **_ignored(
        "a request for it gets an error",
        """enable_prompt_embeds! enable_prompt_token_ids! enable_scale_out! enable_tokenizer_info_endpoint!
        enable_trace_replay! trust_request_chat_template! weight_transfer_config""",
    ),
    **_ignored(
        "see --log-level and --enable-log-requests",
        """disable_access_log_for_endpoints disable_uvicorn_access_log! enable_log_deltas! enable_log_outputs!
        enable_logging_iteration_details! log_config_file log_error_stack! logging_config max_log_len
        uvicorn_log_level""",
    ),
    **_ignored(
        "see --target-itl-ms",
        """long_prefill_token_threshold long_prefill_token_threshold_adaptive! max_long_partial_prefills
        max_num_partial_prefills max_num_scheduled_tokens prefill_schedule_interval""",
    ),
    **_ignored("see --max-num-seqs", "max_num_active_seqs"),
    **_ignored("see --kv-offloading-size", "swap_space kv_offloading_backend max_cpu_loras"),
    **_ignored("a request's head may hold 64 KiB", "h11_max_header_count h11_max_incomplete_event_size"),
    **_ignored("the template shows it", "chat_template_content_format reasoning_parser_plugin tool_parser_plugin"),
    **_ignored("only /metrics is exported", "custom_histogram_buckets kv_events_config otlp_traces_endpoint"),
    **_ignored("config.json is read, which Mistral publishes beside params.json", "config_format"),
}

_ONE_MACHINE = "only `spillgate serve` runs on several machines"  # and its own flags take the place of these
_REFUSED = {
    **_refused(
        "one port serves all the engines; for a router of your own, start a server for each (docs/scaling.md)",
        "data_parallel_rank data_parallel_external_lb! data_parallel_hybrid_lb! data_parallel_multi_port_external_lb!",
        unless="0",
    ),
    **_refused(_ONE_MACHINE, "nnodes data_parallel_size_local", unless="1"),
    **_refused(_ONE_MACHINE, "node_rank data_parallel_start_rank headless!", unless="0"),
    **_refused("leave it out, as machines meet at the first one's address", "headless_client_handshake_address"),
    **_refused("choose GPUs with CUDA_VISIBLE_DEVICES", "device_ids"),
    **_refused("--cpu-offload-gb moves experts, and caches the busiest", "offload_group_size", unless="0"),
    **_refused("only experts are offloaded", "cpu_offload_params+", unless="experts mlp.experts"),
    **_refused(
        "merge the adapter into the model, and serve that",
        """default_mm_loras enable_prompt_adapter! enable_tower_connector_lora!
        max_prompt_adapter_token max_prompt_adapters prompt_adapters+ qlora_adapter_name_or_path""",
    ),
    **_refused(
        "no plug-in is loaded; leave it out, or do its work in a proxy",
        """io_processor_plugin middleware model_class_overrides scheduler_cls tool_server worker_cls
        worker_extension_cls""",
        unless="auto",
    ),
    **_refused("no plug-in is loaded; use a request's logit_bias, bad_words or grammar", "logits_processors+"),
    **_refused("end TLS at a proxy", "ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers", unless="0"),
    **_refused("--allowed-origins allows all; narrow it at a proxy", "allowed_methods allowed_headers", '* ["*"]'),
    **_refused("have the page send its key in the Authorization header", "allow_credentials!"),
    **_refused("bound the queue with --max-num-queued-reqs", "max_num_queued_tokens"),
    **_refused("/tokenize takes whatever fits in a request; narrow that at a proxy", "max_tokenize_tokens"),
    **_refused("a model's own code is pinned by --revision or --tokenizer-revision", "code_revision"),
    **_refused("give the differences in --hf-overrides", "hf_config_path"),
    **_refused("leave it out, or set sliding_window in --hf-overrides", "disable_sliding_window!"),
    **_refused("use --quantization int8, fp8 or int4, or a quantized checkpoint", "quantization_config"),
    **_refused(
        "leave it out, as --kv-cache-dtype says it all",
        "kv_cache_dtype_skip_layers+ quantization_param_path",
    ),
    **_refused("list them as suppress_tokens in --override-generation-config", "masked_token_ids+"),
    **_refused("leave it out, for logprobs from before penalties and filters", "logprobs_mode", unless="raw_logprobs"),
    **_refused("leave it out, as replies are the assistant's", "response_role", unless="assistant"),
    **_refused("set the request's field of that name", "return_tokens_as_token_ids!"),
    **_refused("set the request's stream_options.include_usage", "enable_force_include_usage!"),
    **_refused("send no tools with such a request", "exclude_tools_when_tool_choice_none!"),
    **_refused("mark the request's tools as strict", "tool_strict_level", unless="auto"),
    **_refused(
        "leave it out, as the template shows how the model reasons; see --default-chat-template-kwargs",
        "anthropic_disabled_thinking_effort reasoning_config reasoning_effort_map",
        unless="auto",
    ),
    **_refused("leave it out, and send token ids to /v1/completions", "skip_tokenizer_init! tokens_only!"),
    **_refused("leave it out, and use the HTTP API", "grpc! grpc_port"),
    **_refused("leave it out, and see --idle-sleep-after and `spillgate preload`", "checkpoint_prepare_on_startup!"),
    **_refused(
        "leave it out, as replies have no such part",
        "aux_output_config enable_per_request_metrics! enable_return_routed_experts!",
    ),
    **_refused("only models that write text token by token are served", "diffusion_config mm_encoder_only!"),
    **_refused(
        "leave it out, as drafts are always verified exactly",
        """spec_decoding_acceptance_method typical_acceptance_sampler_posterior_alpha
        typical_acceptance_sampler_posterior_threshold""",
        unless="rejection_sampler",
    ),
}
_GRAMMAR_KEYS = {
    **_refused("leave it out, as the white space in JSON is bounded anyway", "disable_any_whitespace!"),
    **_refused("set additionalProperties in the schema", "disable_additional_properties!"),
}

_RENAMED = {
    "device_memory_utilization": "gpu_memory_utilization",
    "override_pooler_config": "pooler_config",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "speculative_model": "speculative_config.model",
    "speculative_model_quantization": "speculative_config.quantization",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "ngram_prompt_lookup_min": "speculative_config.prompt_lookup_min",
    "ngram_prompt_lookup_max": "speculative_config.prompt_lookup_max",
}

_NO_BITSANDBYTES = "--quantization int4 also rounds a 16-bit checkpoint to 4 bits at load"
_RESPELLED = [
    Respelled(name="hf_token", values={"true": None}, takes="one or none"),
    Respelled(name="model_impl", values={"vllm": "auto"}),
    Respelled(
        name="tokenizer_mode",
        values=_all_as("auto", "auto hf mistral slow") | {each: each for each in ("deepseek_v4", "deepseek_v41")},
        refusals={ANY_OTHER: "leave it out, and if the model has no chat template, give one with --chat-template"},
    ),
    Respelled(name="log_level", values={"critical": "error", "warn": "warning"}),
    Respelled(
        name="attention_backend",
        values={"flashinfer": "flashinfer", "reference": "reference", ANY_OTHER: "auto"}
        | _all_as("triton", "triton triton_attn triton_mla"),
    ),
    Respelled(
        name="load_format",
        values=_all_as("auto", "fastsafetensors hf instanttensor mistral runai_streamer"),
        refusals=_all_as("use a safetensors copy", "npcache pt runai_streamer_sharded sharded_state tensorizer")
        | {"bitsandbytes": _NO_BITSANDBYTES},
    ),
    Respelled(
        name="generation_config",
        values={"auto": "auto", "vllm": "vllm"},
        refusals={ANY_OTHER: "give auto or vllm, and another folder's settings as --override-generation-config"},
    ),
    Respelled(
        name="kv_cache_dtype",
        values=_all_as("auto", "bfloat16 float16")
        | _all_as("fp8", "fp8_ds_mla fp8_e5m2 fp8_inc fp8_per_token_head")
        | _all_as("nvfp4", "nvfp4_4over6 nvfp4_ds_mla")
        | {"turboquant_k8v4": "k8v4"},
    ),
    Respelled(
        name="quantization",
        values=_all_as("fp8", "fp8_per_block fp8_per_channel fp8_per_tensor ptpc_fp8")
        | _all_as("int8", "experts_int8 int8_per_channel_weight_only"),
        refusals={"bitsandbytes": _NO_BITSANDBYTES},
    ),
]

VLLM_FLAGS: dict[str, Foreign] = {
    **_IGNORED,
    **_REFUSED,
    **{theirs: Renamed(name=ours) for theirs, ours in _RENAMED.items()},
    **{flag.name: flag for flag in _RESPELLED},
    **{f"guided_decoding_{key}": flag for key, flag in _GRAMMAR_KEYS.items()},
    "task": _as_runner("embed embedding score"),
    "convert": _as_runner("classify embed"),  # a reranker is converted to classify
    "structured_outputs_config": ByKey(
        keys=_GRAMMAR_KEYS
        | _refused("leave it out, as a grammar holds for the answer alone", "enable_in_reasoning!")
        | {"reasoning_parser": Renamed(name="reasoning_parser")}
    ),
    "attention_config": ByKey(
        keys={"hisparse_config": Renamed(name="hisparse_config")} | _refused("attention is causal", "use_non_causal!")
    ),
}
