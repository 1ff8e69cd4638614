# te-cp-attention run --config configs/trl_dpo.yaml trl dpo --config configs/trl_dpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: tuned
max_length: 8192
per_device_train_batch_size: 2

nproc_per_node: 2
fsdp: true
env:
  ACCELERATE_USE_PARALLELISM_CONFIG: true
  PARALLELISM_CONFIG_CP_SIZE: 2

cp_attention:
  enabled: true
  share_prefixes: true
