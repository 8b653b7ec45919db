# accelerate launch --config_file recipes/accelerate/zero3.yaml --num_processes 8 recipes/sft_with_replay.py ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 2
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
