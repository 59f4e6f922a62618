"""Keys that people bring along from other servers' settings."""

COUNTERPARTS = {
    # TabbyAPI
    "network": "http_options",
    "host": "http_options.host",
    "port": "http_options.port",
    "model_dir": "model",
    "model_name": "model",
    "backend": "runner",
    "cache_size": "cache_tokens",
    "cache_mode": "cache_bits",
    "gpu_split": "gpus_per_replica",
    "gpu_split_auto": "gpus_per_replica",
    "tensor_parallel": "gpus_per_replica",
    "autosplit_reserve": "memory_fraction",
    "prompt_template": "chat_template",
    "draft_model_dir": "draft_model",
    "draft_model_name": "draft_model",
    "draft_num_tokens": "max_draft_tokens",
    "lora": "adapters",
    "loras": "adapters",
    "lora_dir": "adapters",
    # ExLlamaV2's generator
    "max_chunk_size": "chunk_size",
    "num_draft_tokens": "max_draft_tokens",
    "use_ngram_draft": "speculation",
    # vLLM
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "gpu_memory_utilization": "memory_fraction",
    # Ray Serve's deployments
    "num_replicas": "replicas",
    "autoscaling_config": "autoscaling",
}

WITHOUT_COUNTERPART = {
    "api_servers",
    "developer",
    "disable_auth",
    "draft_cache_mode",
    "dummy_model_names",
    "inline_model_loading",
    "logging",
    "override_preset",
    "reasoning",
    "rope_alpha",
    "rope_scale",
    "sampling",
    "tool_format",
    "use_as_default",
    "use_dummy_models",
    "vision",
}
