# The bundled model against a frozen copy of itself: offline, on a CPU, in a few minutes.
model_name_or_path: tiny
catalog: demo

max_steps: 30
num_generations: 8
per_device_train_batch_size: 32
gradient_accumulation_steps: 4 # 16 products a step
max_completion_length: 32
learning_rate: 2.0e-4
warmup_steps: 3

# The steadier teacher, at a small and constant weight.
teacher_model_kind: base
sdpo_lambda: 0.9
sdpo_lambda_final: 0.9

num_generations_eval: 6
per_device_eval_batch_size: 252
save_strategy: "no"
