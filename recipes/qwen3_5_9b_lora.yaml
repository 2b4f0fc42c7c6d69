# Qwen3.5-9B with LoRA, against itself with the adapters off. This recipe has never run on a GPU.
# It is sized for a GPU of 80 GB.
#   negotiation-trl train --config qwen3_5_9b_lora --accelerate_config single_gpu
model_name_or_path: Qwen/Qwen3.5-9B
dtype: bfloat16
use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: all-linear
catalog: amazon

reasoning: native
max_completion_length: 300
max_context_length: 3072
temperature: 1.0
opponent:
  temperature: 0.7

max_steps: 60
num_generations: 8
per_device_train_batch_size: 8 # a whole group, so that its opening is computed once
gradient_accumulation_steps: 16 # 16 products a step on one GPU; divide it by the number of GPUs
cache_implementation: static # decoding replays CUDA graphs
loss_type: turn
learning_rate: 3.0e-5
adam_beta2: 0.95
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
bf16: true
activation_checkpointing: true
use_liger_kernel: true # needs the `liger` extra; off where there is no GPU

# This teacher scales GRPO's advantages and never changes their sign.
teacher_model_kind: base
distillation_mode: reweight

num_generations_eval: 4
per_device_eval_batch_size: 64
save_steps: 10
