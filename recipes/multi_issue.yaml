# A deal over several issues: a bundled model against the scripted trader, offline, on a CPU, in a few minutes.
game: multi_issue
model_name_or_path: tiny-trader
catalog: demo
opponent: scripted

warm_start_steps: 100 # for issues of your own, whose names the model has never seen, take about 400
warm_start_batch_size: 16
warm_start_learning_rate: 1.0e-3

max_steps: 60
num_generations: 8
per_device_train_batch_size: 128 # 16 scenarios a step
max_completion_length: 64
learning_rate: 4.0e-4

sdpo_lambda: 1.0
sdpo_lambda_final: 1.0

num_generations_eval: 2
per_device_eval_batch_size: 256
save_strategy: "no"
