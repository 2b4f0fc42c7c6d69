# `tiny` with none of the teacher's settings given, to see what the guard makes of a teacher that misleads it.
model_name_or_path: tiny
catalog: amazon
opponent: scripted

max_steps: 50
num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 32
learning_rate: 2.0e-4
warmup_steps: 3

num_generations_eval: 4
per_device_eval_batch_size: 256
save_strategy: "no"
