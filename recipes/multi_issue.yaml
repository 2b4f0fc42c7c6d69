# A deal over several issues: a bundled model against the scripted trader, offline, on a CPU, in a few minutes.
game: multi_issue
model_name_or_path: tiny-trader # it comes warm-started on this catalogue; for your own issues, see docs/own-game.md
catalog: demo
opponent: scripted

max_steps: 80
num_generations: 4
per_device_train_batch_size: 64 # 16 scenarios a step
max_completion_length: 96 # the names of your own issues are spelled out in bytes
learning_rate: 1.0e-3
adam_beta1: 0.6
scale_rewards: none

# GRPO alone, since no teacher has beaten it on this model: see docs/results.md#the-multi-issue-recipe.
sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

num_generations_eval: 2
per_device_eval_batch_size: 256
save_strategy: "no"
