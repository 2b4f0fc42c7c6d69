# zero3_offload.yaml on two machines of 8 GPUs, which share `output_dir`.
# On each, pass --machine_rank and --main_process_ip (that of machine 0). --num_processes counts all machines' GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: true # each rank loads only its shard
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
mixed_precision: bf16
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
