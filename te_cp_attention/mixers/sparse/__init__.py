"""Sparse attention: an indexer chooses some keys for each query, which then attends to those."""
