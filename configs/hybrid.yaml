# Three gated-delta layers to one of attention, as in Qwen3.5. Packed documents in the balanced
# layout, CP=2 x pipeline=2, interleaved:
#   make demo ARGS="--config configs/hybrid.yaml"
cp_attention:
  layout: balanced

model:                   # fields of megatron-core 0.21's TransformerConfig
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 64
  normalization: RMSNorm
  activation_func: silu
  add_bias_linear: false
  experimental_attention_variant: gdn
  linear_attention_freq: 4   # every fourth layer is attention
  linear_num_key_heads: 1    # fewer than the CP ranks, which stock Megatron refuses
  linear_num_value_heads: 2
  linear_key_head_dim: 64
  linear_value_head_dim: 64
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

training:
  steps: 16
  seq_length: 512
  micro_batch_size: 1
  microbatches: 4
  learning_rate: 0.0005
  packed: true
