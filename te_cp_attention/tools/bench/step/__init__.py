"""`bench --step`: a replay of real Megatron layers, plus a schedule that plays their times."""
