# A small GPT on packed documents in the balanced layout, CP=2 x pipeline=2, interleaved:
#   make demo ARGS="--config configs/gpt_balanced.yaml"
cp_attention:
  layout: balanced       # zigzag | contiguous | balanced

model:                   # fields of Megatron's TransformerConfig
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 64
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
