"""Time one rank of a context-parallel group, beside TransformerEngine where it is installed."""
