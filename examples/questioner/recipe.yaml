model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 8
lora_dropout: 0.0
lora_target_modules: all-linear
output_dir: runs/questioner

max_steps: 16
max_turns: 3
num_generations: 8
per_device_train_batch_size: 16
max_completion_length: 20
learning_rate: 5.0e-4
lr_scheduler_type: constant

sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

eval_on_start: true
num_generations_eval: 2
per_device_eval_batch_size: 64
save_steps: 4
save_total_limit: 1
