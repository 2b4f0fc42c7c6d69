# One process, no GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
mixed_precision: "no"
num_machines: 1
num_processes: 1
