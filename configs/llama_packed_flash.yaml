# A small Llama on packed documents, with CP, an interleaved pipeline and recompute. The backward
# pass goes through flash-attn's varlen kernel, so this needs a GPU and flash-attn:
#   make demo ARGS="--config configs/llama_packed_flash.yaml"
# Add `--backend auto` to run it anywhere.
model:                   # fields of Megatron's TransformerConfig
  num_layers: 4
  hidden_size: 256
  ffn_hidden_size: 704
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 128
  normalization: RMSNorm
  activation_func: silu
  gated_linear_unit: true
  add_bias_linear: false
  context_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 2
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

  cp_attention:
    enabled: true
    backend: flash
    cp_comm_type: p2p

training:
  steps: 10
  seq_length: 1024
  micro_batch_size: 1
  microbatches: 4
  learning_rate: 0.0003
  packed: true
