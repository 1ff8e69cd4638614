"""The kernels of the mixers, each with a torch twin; their trials and their selection."""
