"""Tests that need `--device cuda`."""
