# A seller that holds up against strangers: a bundled model meets the population, offline, on a CPU.
model_name_or_path: tiny-reader # it writes legal moves only, in percent of its limit, and stands by its offers
catalog: demo
role: seller
opponent: scripted:population

# So that it must read its situation, and cannot tell the budget from the list price.
budget_ratio: [0.65, 1.0]
min_turns: 3
max_turns: 8
first_mover: either

max_steps: 400
num_generations: 4
per_device_train_batch_size: 128 # 32 situations
num_iterations: 2 # to play a batch costs more than to learn from it
temperature: 1.5 # or it hardly leaves the schedule that it opened with
max_completion_length: 24
learning_rate: 1.0e-3
adam_beta1: 0.6
scale_rewards: none
sdpo_lambda: 1.0 # GRPO alone: this model cannot read feedback
sdpo_lambda_final: 1.0

num_generations_eval: 3
per_device_eval_batch_size: 252
save_strategy: "no"
