# The quick start of the first release: `tiny` against a frozen copy of itself.
model_name_or_path: tiny
catalog: demo
max_turns: 8 # with the usual 6, so short a run gains about half as much

max_steps: 20
num_generations: 8
per_device_train_batch_size: 32
gradient_accumulation_steps: 4 # 16 products a step
max_completion_length: 32
learning_rate: 1.5e-4
warmup_steps: 1
adam_beta1: 0.6
scale_rewards: none

# Unscaled advantages are small, so even this weight gives the teacher a real say.
teacher_model_kind: base
feedback_position: opening
sdpo_lambda: 0.97
sdpo_lambda_final: 0.99
sdpo_lambda_steps: 10

num_generations_eval: 6
per_device_eval_batch_size: 252
save_strategy: "no"
