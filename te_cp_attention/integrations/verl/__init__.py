"""verl's Megatron engine, switched on by a `cp_attention` block in the job's own config.

verl imports `plugin` in each of its processes. That hands the block to every model (`hooks`), and
gives their engines our steps (`engines`). A microbatch then becomes one `Pack` (`packs`,
`routers`). With `share_prefixes`, a step's rows are first brought together by their prefixes
(`minibatches`, `dealing`, `steps`). `objections` names what cannot follow.
"""
