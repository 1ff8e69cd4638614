# NeMo 1's Llama config with CP, an interleaved pipeline and recompute, on a multiple of 4 GPUs.
# Copy it beside megatron_llama_config.yaml. The block acts only through the routes in docs/nemo.md.
defaults:
  - megatron_llama_config
  - _self_

model:
  mcore_gpt: true             # NeMo's older, non-Megatron-Core GPT has no slot to fill
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2
  overlap_p2p_comm: true      # two interleaved stages need this pair of settings
  batch_p2p_comm: false
  activations_checkpoint_granularity: full
  activations_checkpoint_method: uniform
  activations_checkpoint_num_layers: 1

  cp_attention:
    enabled: true
    backend: auto
    cp_comm_type: auto
