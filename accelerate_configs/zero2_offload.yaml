# DeepSpeed ZeRO-2 on GPUs, with Adam and the fp32 master weights in host memory. For more GPUs, pass --num_processes.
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
mixed_precision: bf16
num_machines: 1
num_processes: 1
