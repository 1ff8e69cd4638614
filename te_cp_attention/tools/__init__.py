"""The `te-cp-attention` commands, and the launcher, workload and comparison that they share."""
