# Plain data parallelism: each GPU holds the whole model and its optimizer. Pass --num_processes for other than 8.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
