"""What to write in place of the keys that TRL or transformers once had, or that this package's recipes lack."""

RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "no_cuda": "use_cpu",
    "push_to_hub_token": "hub_token",
    "push_to_hub_model_id": "hub_model_id",
    "include_tokens_per_second": "include_num_input_tokens_seen",
    "use_liger_loss": "use_liger_kernel",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "dataset_config_name": "dataset_config",
    "dataset_configs": "dataset_config",
}
_DROPPED = [
    *["save_safetensors", "group_by_length", "half_precision_backend", "fp16_backend", "fp16_opt_level"],
    *["jit_mode_eval", "past_index", "ray_scope", "use_mps_device", "torchdynamo"],
    *["vllm_device", "vllm_dtype", "vllm_enable_prefix_caching"],
]
ADVICE = {
    **{old: f"It is now called `{new}`." for old, new in RENAMED.items()},
    **dict.fromkeys(_DROPPED, "TRL or transformers has dropped it. Remove it."),
    "max_prompt_length": "TRL no longer cuts prompts. Remove it and filter the dataset, or write "
    "`max_context_length` to have longer prompts refused.",
    "warmup_ratio": "Write `warmup_steps`, which takes a value below 1 as a share of the steps.",
    "logging_dir": "Write `env: {TENSORBOARD_LOGGING_DIR: FOLDER}`.",
    "push_to_hub_organization": "Write `hub_model_id: ORGANIZATION/NAME`.",
    "gradient_checkpointing_use_reentrant": "Write `gradient_checkpointing_kwargs: {use_reentrant: true}`.",
    **{
        name: f"It is a server's setting. Write `opponent: {{name: URL, {name}: N}}`."
        for name in ("max_requests", "max_total_tokens", "outage_timeout")
    },
    "datasets": "Mixtures are not supported. Save the mixture as one dataset, and write `dataset_name`.",
}
