"""Make Megatron, which assumes zigzag throughout, follow another token layout.

A slicer makes a `Cut`, and leaves it as a tag on the batch (`cuts`, `slicers`). A model takes
only batches that have one (`checks`, `recent`). RoPE and multi-token prediction then read the
cut (`rotary`, `rolling`). `patching` puts all that in place, and `objections` names what cannot
follow.

In zigzag all of this stands aside, unless Megatron has cut a pack as a whole row.
"""
