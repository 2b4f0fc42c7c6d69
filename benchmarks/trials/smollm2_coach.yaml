# The coach on a pretrained model, cut down to what one core can do in minutes.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
catalog: amazon
validation_size: 64
opponent: scripted
max_turns: 3
prompts:
  buyer_system: Buy low.
  buyer_opening: "List {list_price}. Budget {budget}."
  seller_system: Sell high.
  seller_opening: "List {list_price}. Cost {cost}."

use_peft: true
lora_target_modules: ['model\.layers\.(1[89]|2\d)\..*_proj'] # the backward pass stops at the last 12 of 30 layers
lora_dropout: 0.0

warm_start_steps: 100
warm_start_batch_size: 2
warm_start_learning_rate: 2.0e-3
warm_start_deadline: true

max_steps: 3
num_generations: 4
per_device_train_batch_size: 16
gradient_accumulation_steps: 3
max_completion_length: 28
temperature: 0.7
learning_rate: 3.0e-4
adam_beta1: 0.6
scale_rewards: none

feedback: coach
teacher_model_kind: base
teacher_guard: false
sdpo_lambda: 0.5
sdpo_lambda_final: 0.5

num_generations_eval: 1
per_device_eval_batch_size: 64
save_strategy: "no"
