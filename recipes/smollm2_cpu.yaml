model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
catalog: amazon
validation_size: 64
opponent: scripted
max_turns: 4
legal_moves: true
offers_in: percent
announce_last_turn: true
prompts:
  buyer_system: You are the buyer. Pay little.
  buyer_opening: "List price: {list_price}. Budget: {budget}. Turns: {max_turns}."
max_completion_length: 24

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj, down_proj]

warm_start_steps: 20
warm_start_batch_size: 6
warm_start_learning_rate: 1.5e-3
warm_start_deadline: true

max_steps: 16
num_generations: 8
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
learning_rate: 3.0e-4
adam_beta1: 0.6
lr_scheduler_type: constant
scale_rewards: none
sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

num_generations_eval: 1
per_device_eval_batch_size: 64
