"""TransformerEngine's spellings, which end here as the arguments of `attend`."""
