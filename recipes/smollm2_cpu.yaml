# A pretrained model as buyer and frozen seller on the public catalogue, sized for two CPU cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
catalog: amazon
validation_size: 32
prompts: brief
max_turns: 3

# Untaught, this model writes no readable action.
warm_start_steps: 130
warm_start_batch_size: 2
warm_start_learning_rate: 3.0e-4

max_steps: 6
num_generations: 4
per_device_train_batch_size: 4
gradient_accumulation_steps: 4 # 4 products a step
max_completion_length: 40
temperature: 0.7
learning_rate: 5.0e-6
lr_scheduler_type: constant

teacher_model_kind: base
feedback_position: opening
sdpo_lambda_final: 0.9

num_generations_eval: 2
per_device_eval_batch_size: 32
save_strategy: "no"
