# Full fine-tuning of Qwen3.5-9B against a frozen copy of itself. This recipe has never run on a GPU.
# It is sized for a GPU of 80 GB, and 200 GB of host memory.
#   negotiation-trl train --config qwen3_5_9b --accelerate_config zero2_offload
# Keep ZeRO-Offload: without it, the weights and the optimizer are held in fp32 on the GPU.
model_name_or_path: Qwen/Qwen3.5-9B
dtype: bfloat16
catalog: amazon

# The game is the default one. These four settings change it, each at a price:
# list_price: listed         # 468 list prices differ from the paper's
# test_split: last           # trains on the paper's test set
# show_price_history: true   # the current price equals the secret cost for 392 products
# below_cost: lift           # an ask of 1.05 times the cost gives the cost away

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
learning_rate: 3.0e-6
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.01
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
max_grad_norm: 1.0
bf16: true
activation_checkpointing: true
use_liger_kernel: true # needs the `liger` extra; off where there is no GPU

# This teacher scales GRPO's advantages and never changes their sign.
teacher_model_kind: base # the seller's weights, so it takes no more memory
distillation_mode: reweight
sdpo_lambda: 0.9
sdpo_lambda_final: 0.5
sdpo_lambda_steps: 20

num_generations_eval: 4
per_device_eval_batch_size: 64
save_steps: 10
save_total_limit: 2 # each is about 145 GB
