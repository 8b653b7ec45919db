# accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 8 recipes/sft_with_replay.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
