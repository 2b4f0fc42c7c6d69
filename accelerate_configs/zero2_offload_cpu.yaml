# DeepSpeed ZeRO-2 and its CPU Adam with no GPU.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: false
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
mixed_precision: "no"
num_machines: 1
num_processes: 1
