# The bundled model against the scripted seller on the public catalogue. benchmarks/learning.py varies this recipe.
model_name_or_path: tiny
catalog: amazon
validation_size: 128
opponent: scripted

max_steps: 200
num_generations: 8
per_device_train_batch_size: 32
gradient_accumulation_steps: 4 # 16 products a step
max_completion_length: 32
learning_rate: 1.0e-4
scale_rewards: none # scaled by the group, a cent saved counts as much as a deal, and half the episodes time out
warmup_steps: 3

sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

num_generations_eval: 4
per_device_eval_batch_size: 256
save_steps: 20
save_total_limit: 1
