# accelerate launch --config_file recipes/accelerate/fsdp2.yaml --num_processes 8 recipes/sft_with_replay.py ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: true  # Only the first rank loads the model. A sequence of tasks needs false.
