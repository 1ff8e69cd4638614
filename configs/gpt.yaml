# The default of `make demo`: a small GPT on four ranks, CP=2 x pipeline=2, interleaved.
cp_attention:
  enabled: true
  backend: auto          # auto | fused | flash | sdpa
  cp_comm_type: auto     # auto | p2p | all_gather | a2a | a2a+p2p, or a list with one per layer

model:                   # fields of Megatron's TransformerConfig
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 64
  activation_func: gelu
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

training:
  steps: 16
  seq_length: 256
  micro_batch_size: 2
  microbatches: 4
  learning_rate: 0.0005
  packed: false
