# torchrun --nproc-per-node 2 -m te_cp_attention run --config configs/trl.yaml examples/finetune_trl.py
cp_attention:
  enabled: true
