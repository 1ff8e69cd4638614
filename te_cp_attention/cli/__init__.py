"""The `te-cp-attention` command."""
