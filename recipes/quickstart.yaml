# A bundled model learns from the coach against the scripted seller, offline, on a CPU, in about a minute.
model_name_or_path: tiny-coachable
catalog: demo
opponent: scripted

max_steps: 4 # the coach has taught most of what it knows by then
num_generations: 4
per_device_train_batch_size: 128 # 32 products a step, so that the coach has seen enough after the first
max_completion_length: 32
learning_rate: 2.0e-4
adam_beta1: 0.6
scale_rewards: none

feedback: coach
teacher_model_kind: base
sdpo_lambda: 0.5
sdpo_lambda_final: 0.5

num_generations_eval: 4
per_device_eval_batch_size: 252
save_strategy: "no"
