# A deal over several issues: a bundled model against the population, offline, on a CPU, in a few minutes.
game: multi_issue
model_name_or_path: tiny-dealer # it comes warm-started on this catalogue; for your own issues, see docs/formats.md
catalog: demo
opponent: scripted:population

max_steps: 100
num_generations: 4
per_device_train_batch_size: 64 # 16 scenarios
num_iterations: 2 # to play a batch costs more than to learn from it
max_completion_length: 96 # the names of your own issues are spelled out in bytes
learning_rate: 5.0e-4
adam_beta1: 0.6
scale_rewards: none
sdpo_lambda: 1.0 # GRPO alone
sdpo_lambda_final: 1.0

num_generations_eval: 1
per_device_eval_batch_size: 256
save_strategy: "no"
