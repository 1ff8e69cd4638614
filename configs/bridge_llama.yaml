# Overrides for a Megatron-Bridge Llama recipe: CP, an interleaved pipeline and recompute, on a
# multiple of 4 GPUs. The block acts only through the routes in docs/nemo.md.
model:
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2
  overlap_p2p_comm: true      # two interleaved stages need this pair of settings
  batch_p2p_comm: false
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

  cp_attention:
    enabled: true
    backend: auto
    cp_comm_type: auto
