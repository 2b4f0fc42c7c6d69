# A pretrained model learns to bargain against the scripted seller, on the public catalogue and a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
catalog: amazon
validation_size: 64
opponent: scripted
max_turns: 4

# Alone, a model this small can neither keep the format, nor work out a share of its budget, nor count its turns.
legal_moves: true
offers_in: percent
announce_last_turn: true
max_completion_length: 24 # room for the action alone, since talk would not sway this seller
prompts: # with no title, all episodes share one opening, which is computed once
  buyer_system: You are the buyer. Pay little.
  buyer_opening: "List price: {list_price}. Budget: {budget}. Turns: {max_turns}."

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj, down_proj]

# An erratic script, which earns less than the linear one, shows it the range of sensible offers.
warm_start_steps: 50
warm_start_batch_size: 3
warm_start_learning_rate: 2.0e-3
warm_start_deadline: true

max_steps: 20
num_generations: 6
per_device_train_batch_size: 24 # 4 products a step
learning_rate: 4.0e-4
adam_beta1: 0.6
lr_scheduler_type: constant
scale_rewards: none

# GRPO alone: see docs/results.md#a-pretrained-model.
sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

num_generations_eval: 1
per_device_eval_batch_size: 64
