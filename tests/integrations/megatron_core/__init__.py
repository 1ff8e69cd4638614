"""Tests against real Megatron-Core. Not named `megatron`, which could shadow it."""
