"""Megatron, Bridge, NeMo, Hugging Face and TransformerEngine's layers."""
