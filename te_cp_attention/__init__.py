"""A drop-in for the attention of TransformerEngine, exact under context parallelism."""
