# DeepSpeed ZeRO-3: the weights are sharded too, and Adam and the fp32 master weights are in host memory.
# Pass --num_processes for more GPUs. With no GPU, pass --mixed_precision no.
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
num_machines: 1
num_processes: 1
