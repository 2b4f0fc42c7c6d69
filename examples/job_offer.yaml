# A bundled model learns to hire in examples/job_offer.py, offline, on a CPU, in a few minutes.
game: examples.job_offer.JobOffer
model_name_or_path: tiny-trader # it spells any text, in bytes
prompts: brief
opponent: scripted
max_turns: 4
legal_moves: true

warm_start_steps: 100 # on random legal offers: it has never seen this game
warm_start_batch_size: 4
warm_start_learning_rate: 5.0e-3

max_steps: 40
num_generations: 8
per_device_train_batch_size: 64
max_completion_length: 40 # room for an action, and none for talk
learning_rate: 2.0e-3
adam_beta1: 0.6
scale_rewards: none
sdpo_lambda: 1.0 # GRPO alone: so small a model cannot read feedback
sdpo_lambda_final: 1.0

num_generations_eval: 2
per_device_eval_batch_size: 128
save_strategy: "no"
