# The run of qwen3_5_9b.yaml on 8 GPUs: the seller on a vLLM server of its own, the buyer on a second, six ranks to train.
# It is sized for GPUs of 80 GB, and has never run on one. docs/speed.md has the three commands that start it.
model_name_or_path: Qwen/Qwen3.5-9B
dtype: bfloat16
catalog: amazon

reasoning: native
max_completion_length: 300
max_context_length: 3072
temperature: 1.0
opponent:
  name: http://localhost:8001/v1#Qwen/Qwen3.5-9B
  temperature: 0.7
  concurrency: 24
  # A chat server cannot close unfinished thinking by force, so this seller answers without it.
  extra_body:
    chat_template_kwargs:
      enable_thinking: false

use_vllm: true
vllm_mode: server
vllm_server_base_url: http://localhost:8000
overlap: true # the servers play the next batch while the ranks update

max_steps: 60
num_generations: 8
per_device_train_batch_size: 8 # a whole group, so that its opening is computed once
gradient_accumulation_steps: 3 # 18 products a step on six ranks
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

num_generations_eval: 4
per_device_eval_batch_size: 24
save_steps: 10
save_total_limit: 2 # each is about 145 GB

# This teacher scales GRPO's advantages and never changes their sign.
distillation_mode: reweight # with the live weights, since a frozen copy would take 18 GB of each GPU
