# Settings for a NeMo 2 Llama recipe: CP, an interleaved pipeline and recompute, on a multiple of
# 4 GPUs. NeMo 2 reads no YAML itself; docs/nemo.md has the lines that apply this file.
cp_attention:
  enabled: true
  backend: auto
  cp_comm_type: auto

strategy:                     # recipe.trainer.strategy
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2

model:                        # recipe.model.config
  overlap_p2p_comm: true      # two interleaved stages need this pair of settings
  batch_p2p_comm: false
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
