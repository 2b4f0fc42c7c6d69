# The LoRA recipe on 4-bit weights and with a smaller step, for a GPU of 24 GB. It has never run on one.
# It needs the `quantization` extra. The seller is the 4-bit model too.
model_name_or_path: Qwen/Qwen3.5-9B
dtype: bfloat16
load_in_4bit: true
bnb_4bit_quant_type: nf4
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
per_device_train_batch_size: 4 # half a group: the activations of a whole one would not fit
gradient_accumulation_steps: 8 # 4 products a step on one GPU
steps_per_generation: 4 # 16 episodes are played at once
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
per_device_eval_batch_size: 16
save_steps: 10
